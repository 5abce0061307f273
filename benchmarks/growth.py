"""How time and memory grow: python benchmarks/growth.py [tenfold] [largest] [iteration] [streaming]"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from graphs import trees
from pyarrow.parquet import ParquetWriter
from timing import afresh, first_and_repeat, peak_gb, seconds, show
from workloads import simulate, sparse_loadings

import multistudy as ms

FACTORS = 6


def blocks(rows: int, variables: int, batches: int, gaps: float) -> Iterator[pd.DataFrame]:
    """Shifted batches with sparse factors, made a little at a time so that the maker needs no memory."""
    rng = np.random.default_rng(1000)
    loadings, shifts = sparse_loadings(rng, (FACTORS, variables), 0.2, 0.5, 1), rng.normal(0, 2, (batches, variables))
    for start in range(0, rows, height := 2**21 // variables):
        study = np.arange(start, min(start + height, rows)) % batches
        x = rng.normal(shifts[study] + rng.standard_normal((len(study), FACTORS)) @ loadings)
        x[rng.random(x.shape) < gaps] = np.nan
        yield pd.DataFrame(np.c_[study, x], columns=["study", *(f"x{j}" for j in range(variables))])


def in_memory(rows: int, variables: int, batches: int = 4, gaps: float = 0) -> dict[str, float]:
    """`added` is what fitting adds to the peak memory, in multiples of the table, after half a GB for JAX."""
    cells, start = np.empty((rows, 1 + variables)), 0
    for block in blocks(rows, variables, batches, gaps):
        cells[start : (start := start + len(block))] = block
    frame, before, found = pd.DataFrame(cells, columns=block.columns, copy=False), peak_gb(), []
    times = first_and_repeat(lambda: found.append(ms.fit(ms.FactorRegression(), ms.Studies(frame, "study")).loadings))
    times["peak GB"] = peak_gb()  # over the repeats too
    return times | {"added": (times["peak GB"] - before - 0.5) / cells.nbytes * 1e9, "factors": found[0].shape[1]}


def graphs(items: int, method: str) -> dict[str, float]:
    frame, truth = trees(np.random.default_rng(1000), items, 500, [0, 0, 1, 1])
    start, edges = time.perf_counter(), ms.fit(ms.MultiIsing(), ms.Studies(frame, "group"), method).edges
    mcc = ms.measures.mcc(edges["probability"] > 0.5, truth.ravel())
    return {"first": time.perf_counter() - start, "peak GB": peak_gb(), "MCC": mcc}


def iteration() -> dict[str, float]:
    """The median of the last iterations of vi on msfa-5000, and NumPy's best x W' and U'x with the 8 true factors."""
    data, moments, iterations = ms.Studies(simulate("msfa-5000", 1000).frame, "study"), [], []
    weights, products = np.ones((8, data.x.shape[1])), []
    for _ in range(5):
        fit = ms.fit(
            ms.MultiStudyFactors(), data, tolerance=1e-9, progress=lambda _: moments.append(time.perf_counter())
        )
        iterations += list(np.diff(moments[-len(fit.objective) :]))
        products += [seconds(lambda: (data.x @ weights.T).T @ data.x) for _ in range(5)]
    return {"iteration": statistics.median(iterations), "products": min(products)}


def write(path: Path, rows: int, gaps: float) -> None:
    parts = (pa.Table.from_pandas(block, preserve_index=False) for block in blocks(rows, 200, 4, gaps))
    with ParquetWriter(path, (first := next(parts)).schema, use_dictionary=False) as file:
        file.write_table(first)
        for part in parts:
            file.write_table(part)


def stream(path: Path) -> dict[str, float]:
    start, fit = time.perf_counter(), ms.fit(ms.FactorRegression(), ms.read(path, "study", on_disk=True), "svi")
    sizes = {"file GB": path.stat().st_size / 1e9, "peak GB": peak_gb()}
    return {
        "seconds": time.perf_counter() - start,
        **sizes,
        "passes": fit.iterations,
        "factors": fit.loadings.shape[1],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tenfold", "largest", "iteration", "streaming"])
    parts = parser.parse_args().parts
    if "tenfold" in parts:
        shapes = [(500, 2000), (5000, 2000), (500, 20_000), (10_000, 100), (100_000, 100)]
        shapes += [(5000, 100, 4, 0.1), (50_000, 100, 4, 0.1)]
        show({str(shape): afresh(in_memory, *shape) for shape in shapes})
    if "largest" in parts:
        rows = {
            str(shape): afresh(in_memory, *shape) for shape in [(1_000_000, 200), (2000, 50_000), (10_000, 1000, 200)]
        }
        show(rows | {f"Ising, 200 items, {method}": afresh(graphs, 200, method) for method in ("vi", "gibbs")})
    if "iteration" in parts:
        show({"msfa-5000": afresh(iteration)})
    if "streaming" in parts:
        with tempfile.TemporaryDirectory() as folder:
            for gaps in 0, 0.01:
                afresh(write, path := Path(folder, "rows.parquet"), 2_000_000, gaps)
                show({f"2,000,000 × 200, {gaps:.0%} missing": afresh(stream, path)})
