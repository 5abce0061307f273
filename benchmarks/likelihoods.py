"""Counts, ordinal answers, detection limits and weights, beside their peers in R.

    python benchmarks/likelihoods.py [PART ...] [--seeds FIRST COUNT] [--counts FILE --samples FILE]

It needs Rscript with limma, edgeR, sva and psych. The real counts have genes in rows, and their sample sheet has the
columns id, batch and one condition with two levels.
"""

import argparse
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cells
import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

import multistudy as ms

COUNTS = ms.FactorRegression(likelihood="counts")
Row = dict[str, object]


def in_r(method: str, frame: pd.DataFrame) -> tuple[np.ndarray, float]:
    """The result of a method of peers.R for a table with the variables x0, x1, …; and its CPU seconds."""
    with TemporaryDirectory() as folder:
        frame.filter(regex="^x").to_csv(Path(folder, "x.csv"), index=False)
        frame.filter(["study", "case"]).to_csv(Path(folder, "labels.csv"), index=False)
        command = ["Rscript", str(Path(__file__).with_name("peers.R")), method, folder]
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        return pd.read_csv(Path(folder, "out.csv")).to_numpy().squeeze(), float(done.stdout.split()[-1])


def discoveries(frame: pd.DataFrame, peers: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    """For both recipes and each of the `peers`, the variables on which `case` has an effect, at an FDR of 5%."""
    for name, model, transform in ("counts", COUNTS, None), ("log1p", ms.FactorRegression(), "log1p"):
        fit = ms.fit(model, ms.Studies(frame, "study", "case", transform=transform))
        yield name, fit.effects()["q_value"].to_numpy() < 0.05
    for name in peers:
        yield name, in_r(name, frame)[0] < 0.05


def power(seed: int, peers: list[str], **shape: float) -> Iterator[Row]:
    frame, truth = cells.counts(seed, **shape)
    real = truth["effects"] != 0
    for name, found in discoveries(frame, peers):
        yield {"method": name, "found": found[real].mean(), "false": (found & ~real).sum() / max(found.sum(), 1)}


def congruences(truth: np.ndarray, loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each true factor's signed congruence with its match among `loadings` (p, K), and that match's column."""
    cosines = truth / np.linalg.norm(truth, axis=1, keepdims=True) @ (loadings / np.linalg.norm(loadings, axis=0))
    factors, columns = linear_sum_assignment(abs(cosines), maximize=True)
    return np.bincount(factors, cosines[factors, columns], len(truth)), columns


def likert(seed: int) -> Iterator[Row]:
    frame, truth = cells.likert(seed)
    for likelihood in "ordinal", "normal":
        fit = ms.fit(ms.FactorRegression(likelihood=likelihood), ms.Studies(frame, "study"))
        match, columns = congruences(truth["loadings"], fit.loadings.to_numpy())
        row: Row = {"method": likelihood, "factors": fit.loadings.shape[1], "least congruence": abs(match).min()}
        if len(columns) == len(match):
            found = fit.factor_correlations.to_numpy()[np.ix_(columns, columns)] * np.sign(np.outer(match, match))
            row["worst correlation"] = abs(found - truth["correlations"]).max()
        yield row
    match, _ = congruences(truth["loadings"], in_r("psych", frame)[0])
    yield {"method": "psych, told the rank", "least congruence": abs(match).min()}


def censored(seed: int) -> Iterator[Row]:
    frame, truth = cells.censored(seed)
    empty = frame.filter(regex="^x").isna().to_numpy()
    for below_limit in True, False:
        fit = ms.fit(ms.FactorRegression(), ms.Studies(frame, "study", below_limit=below_limit))
        errors = (fit.fitted().to_numpy() - truth["mean"])[empty]
        yield {"method": f"below_limit={below_limit}", "bias": errors.mean(), "mean distance": abs(errors).mean()}


def weights(seed: int) -> Iterator[Row]:
    """The share of 90% intervals that hold the population's value."""
    frame, truth = cells.survey(seed)

    def covered(table: pd.DataFrame, values: np.ndarray) -> np.ndarray:
        return ((table["lower"] <= values.ravel()) & (values.ravel() <= table["upper"])).to_numpy()

    for name, keywords in {"weighted": {"weights": "weight"}, "unweighted": {"ignore": "weight"}}.items():
        fit = ms.fit(ms.FactorRegression(), ms.Studies(frame, "study", "age", **keywords), draws=100)
        loadings = truth["loadings"][abs(truth["loadings"] @ fit.loadings.to_numpy()).argmax(0)].T
        age = np.average(frame["age"], weights=fit.data.weight)
        yield {
            "method": name,
            "factors": loadings.shape[1],
            "loadings": covered(fit.intervals("loadings"), loadings)[loadings.ravel() != 0].mean(),
            "means": covered(fit.intervals("means"), (truth["means"] + age * truth["effects"]).T).mean(),
            "noise": covered(fit.intervals("noise"), truth["noise"]).mean(),
            "coefficients": covered(fit.intervals("coefficients"), truth["effects"]).mean(),
            "effects()": covered(fit.effects(), truth["effects"]).mean(),
        }


def real_table(counts: Path, samples: Path) -> pd.DataFrame:
    sheet = pd.read_csv(samples, index_col="id")
    x = pd.read_csv(counts, index_col=0)[sheet.index].to_numpy().T
    labels = {"study": sheet["batch"].to_numpy(), "case": pd.factorize(sheet.drop(columns="batch").iloc[:, 0])[0]}
    return pd.concat([pd.DataFrame(labels), pd.DataFrame(x).add_prefix("x")], axis=1)


def thinned(frame: pd.DataFrame, seed: int) -> Iterator[Row]:
    """Half the samples of each batch and condition lose half their reads. They are the cases, and none is different."""
    rng = np.random.default_rng(seed)
    shuffled = frame.iloc[rng.permutation(len(frame))].sort_values(["study", "case"], kind="stable")
    half = np.arange(len(frame)) % 2
    x = shuffled.filter(regex="^x")
    reads = pd.DataFrame(rng.binomial(x, 1 / (1 + half[:, None])), x.index, x.columns)
    for name, found in discoveries(pd.concat([shuffled[["study"]].assign(case=half), reads], axis=1), ["voom"]):
        yield {"method": name, "false discoveries": found.sum()}


def untouched(frame: pd.DataFrame) -> Iterator[Row]:
    for name, found in discoveries(frame, ["voom", "edgeR"]):
        yield {"method": name, "discoveries": found.sum()}

    def correct() -> tuple[np.ndarray, float]:
        start = time.process_time()
        corrected = ms.fit(COUNTS, ms.Studies(frame, "study", "case")).corrected().to_numpy()
        return corrected, time.process_time() - start

    x = frame.filter(regex="^x").to_numpy()
    results = {"uncorrected": (x, np.nan), "counts": correct(), "ComBat-seq": in_r("ComBat_seq", frame)}
    for name, (corrected, seconds) in results.items():
        logged = np.log1p(corrected / corrected.sum(1, keepdims=True) * np.median(x.sum(1)))
        yield {
            "method": name,
            "batch signal": ms.measures.batch_signal(logged, frame["study"], frame[["case"]]),
            "separation": ms.measures.batch_separation(logged, frame["study"]),
            "uneven": ms.measures.uneven_variances(logged, frame["study"]),
            "zeros kept": (corrected[x == 0] == 0).mean(),
            "CPU seconds": seconds,
        }


def show(title: str, rows: list[Row]) -> None:
    table = pd.DataFrame(rows).groupby("method", sort=False)
    worst = {"least congruence": "min", "worst correlation": "max"}
    summary = table.agg({name: worst.get(name, "mean") for name in table.obj.columns[1:]})
    print(f"{title}\n{summary.round(3).to_string(na_rep='')}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    parser.add_argument("--seeds", nargs=2, type=int, default=(100, 5), metavar=("FIRST", "COUNT"))
    parser.add_argument("--counts", type=Path)
    parser.add_argument("--samples", type=Path)
    chosen = parser.parse_args()

    parts: dict[str, Callable[[int], Iterator[Row]]] = {
        "counts-bulk": partial(power, peers=["voom", "sva"], rows=36, variables=2000, level=4.0),
        "counts-sparse": partial(power, peers=["edgeR"], rows=600, variables=500, level=-1.0),
        "likert": likert,
        "censored": censored,
        "weights": weights,
    }
    if chosen.counts:
        frame = real_table(chosen.counts, chosen.samples)
        parts["thinned"] = partial(thinned, frame)
        if not chosen.parts or "untouched" in chosen.parts:
            show("untouched", list(untouched(frame)))
    first, count = chosen.seeds
    for name, part in parts.items():
        if not chosen.parts or name in chosen.parts:
            show(name, [row for seed in range(first, first + count) for row in part(seed)])


if __name__ == "__main__":
    main()
