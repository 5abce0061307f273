"""Seconds and memory for every model, prior and engine, and for all that follows a fit, beside other libraries.

python benchmarks/speed.py [fits] [engines] [stages] [WORKLOAD ...]
"""

import argparse
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from graphs import ROWS, elasso, trees
from peers import factor_peers
from timing import afresh, first_and_repeat, seconds, show
from workloads import simulate

import multistudy as ms

SEED = 1000
FITS = ["batch-250", "bands-1500", "batch-5000", "msfa-100", "msfa-500", "msfr-42", "ising-10", "ising-50"]
GAPPED = ["batch-250", "batch-5000", "msfr-42"]
PRIORS = ["mom", "normal", "laplace", "laplace-mom", "mgp", "flat"]
ENGINES = [
    *(("batch-250", prior, "em" if prior == "flat" else "vi", 0) for prior in PRIORS[1:]),
    *(("batch-250", "mom", method, 0) for method in ("svi", "em", "gibbs")),
    *(("msfa-100", prior, "em" if prior == "flat" else "vi", 0) for prior in PRIORS if prior != "mgp"),
    *(("msfa-100", "mgp", method, 0) for method in ("svi", "em", "gibbs")),
    ("msfr-20", "mgp", "nuts", 0),
    ("ising-10", None, None, 0.2),
    ("ising-10", None, "vi", 0),
    ("ising-50", None, "vi", 0),
    ("ising-5", None, "nuts", 0),
]


def case(name: str, prior: str | None = None, gaps: float = 0) -> tuple[Any, Any, dict[str, Any]]:
    """The model, the table, and its columns' roles."""
    if name.startswith("ising"):
        rng, items = np.random.default_rng(SEED), int(name.split("-")[1])
        frame = trees(rng, items, ROWS.get(items, 100), [0, 0, 1, 1])[0]
        return (
            ms.MultiIsing(),
            frame.mask((rng.random(frame.shape) < gaps) & (frame.columns != "group")),
            {"study": "group"},
        )
    work = simulate(name, SEED).with_gaps(gaps, SEED)
    model = ms.MultiStudyFactors() if work.specific.size else ms.FactorRegression()
    return replace(model, prior=prior or model.prior), work.frame, {"study": "study", "covariates": work.terms}


def fit(name: str, prior: str | None = None, method: str | None = None, gaps: float = 0) -> dict[str, float]:
    """From the DataFrame to the main table."""
    warnings.simplefilter("ignore", ms.ConvergenceWarning)
    (model, frame, roles), main = case(name, prior, gaps), "edges" if name.startswith("ising") else "loadings"
    return first_and_repeat(lambda: getattr(ms.fit(model, ms.Studies(frame, **roles), method), main))


def peers(name: str, gaps: float = 0) -> dict[str, float]:
    if not name.startswith("ising"):
        return factor_peers(simulate(name, SEED), gaps)
    groups = [block.drop(columns="group").to_numpy() for _, block in case(name)[1].groupby("group")]
    return {"lasso": seconds(lambda: [elasso(z) for z in groups])}


def uncached(fit: Any) -> Any:
    """A copy of a fit that has computed nothing yet."""
    return type(fit)(replace(fit._result))


def stages(name: str) -> dict[str, dict[str, float]]:
    """Each on a copy of one fit, so that nothing is cached but compiled code. Peak memory only rises."""
    model, frame, roles = case(name)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        frame.to_csv(folder / "table.csv", index=False)
        result = ms.fit(model, ms.Studies(frame, **roles))
        other = replace(model, linked=False) if name.startswith("ising") else ms.FactorRegression(factors=0)
        rival = ms.fit(other, result.data)
        tasks = {
            "read": lambda: ms.read(folder / "table.csv", **roles),
            "corrected": lambda: uncached(result).corrected(),
            "report": lambda: uncached(result).report(folder / "report.html"),
            "idata": lambda: uncached(result).idata,
            "save": lambda: result.save(folder / "fit.nc"),
            "load": lambda: ms.load(folder / "fit.nc"),
            "compare": lambda: ms.compare({"ours": result, "rival": rival}),
        }
        if name.startswith("ising"):
            del tasks["corrected"]
        return {stage: first_and_repeat(task) for stage, task in tasks.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["fits", "engines", "stages"])
    parts = parser.parse_args().parts
    names = [name for part in parts for name in {"fits": FITS, "engines": [], "stages": []}.get(part, [part])]
    if names:
        show({name: afresh(fit, name) | afresh(peers, name) for name in names})
    if "fits" in parts:
        show(
            {
                f"{name}, a fifth missing": afresh(fit, name, None, None, 0.2) | afresh(peers, name, 0.2)
                for name in GAPPED
            }
        )
    if "engines" in parts:
        show({tuple(str(part or "") for part in engine): afresh(fit, *engine) for engine in ENGINES})
    if "stages" in parts:
        sizes = "batch-250", "batch-5000", "ising-10"
        show({(name, stage): times for name in sizes for stage, times in afresh(stages, name).items()})
