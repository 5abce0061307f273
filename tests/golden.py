"""Small fits of every model and engine, and their results, through public names alone.

`python tests/golden.py` saves each fit into `tests/saved/format-N/`, with the results that it gave. Run it once
with the release that introduces format N. Later releases must open those files and give the same results.
"""

import gzip
import json
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import multistudy as ms

SAVED = Path(__file__).with_name("saved")
SHORT = {"chains": 2, "draws": 10, "warmup": 25}


def amounts(seed, sites=("north", "south")):
    """Amounts of 10 variables, with two shared factors, one of each site's own, two covariates and a plate."""
    truth, rng, rows = np.random.default_rng(0), np.random.default_rng(seed), 80 * len(sites)
    shared = np.kron(np.eye(2), np.ones(5)) * truth.uniform(0.8, 1.2, 10)
    own = truth.choice([-1.0, 0.0, 1.0], (3, 10))
    site, plate, stage = np.arange(rows) % len(sites), rng.integers(3, size=rows), rng.integers(2, size=rows)
    age = rng.uniform(20, 70, rows).round(1)
    logs = rng.normal(size=(rows, 2)) @ shared + rng.normal(size=(rows, 1)) * own[site]
    logs += truth.normal(size=(3, 10))[site]
    logs += np.c_[age / 50, stage, plate == 1] @ truth.normal(size=(3, 10)) + rng.normal(0, 0.4, (rows, 10))
    frame = pd.DataFrame(np.exp(3 + logs / 3).round(3), columns=[f"x{j}" for j in range(10)])
    labels = {"site": np.array(sites)[site], "plate": np.array(["p1", "p2", "p3"])[plate], "age": age}
    return frame.assign(id=[f"{i:03}" for i in range(rows)], stage=np.where(stage, "late", "early"), **labels)


def answers(seed):
    """Five yes/no items in three groups. The first two go together everywhere, and the last two in one group."""
    rng = np.random.default_rng(seed)
    group, z = np.arange(240) % 3, rng.integers(2, size=(240, 5))
    z[:, 1] = np.where(rng.random(240) < 0.6, z[:, 0], z[:, 1])
    z[:, 4] = np.where((rng.random(240) < 0.7) & (group == 2), z[:, 3], z[:, 4])
    return pd.DataFrame(2.0 - z, columns=list("abcde")).assign(group=np.array(["young", "middle", "old"])[group])


def with_gaps(frame, columns):
    gone = np.random.default_rng(0).random(frame.shape) < 0.05
    return frame.mask(gone & frame.columns.isin(columns))


def factor_data(kind, folder):
    frame, roles = amounts(1), {"study": "site", "covariates": "age + stage", "id": "id"}
    gapped = with_gaps(frame, ["x0", "x3", "x7"])
    if kind == "complete":
        return ms.Studies(frame, **roles, ignore="plate")
    if kind == "rich":
        return ms.Studies(gapped.assign(same=2.0), **roles, remove="plate", reference="south", transform="log1p")
    gapped.to_parquet(Path(folder, "rows.parquet"))
    return ms.read(Path(folder, "rows.parquet"), **roles, ignore="plate", transform="log1p", on_disk=True)


def graph_data(kind):
    frame = answers(1) if kind == "complete" else with_gaps(answers(1), ["a", "d"])
    return ms.Studies(frame, "group", coding={1: 1, 2: 0})


# Each fit's model, engine, data, and whether its draws are saved.
CASES = {
    "regression-vi": (lambda: ms.FactorRegression(), "vi", "rich", False),
    "regression-em": (lambda: ms.FactorRegression(ms.SpikeSlabPrior.published("mom")), "em", "complete", True),
    "regression-svi-on-disk": (lambda: ms.FactorRegression("laplace", factors=3), "svi", "on disk", True),
    "regression-gibbs": (lambda: ms.FactorRegression(), "gibbs", "complete", True),
    "regression-nuts": (lambda: ms.FactorRegression(ms.SpikeSlabPrior.published("normal")), "nuts", "complete", True),
    "factors-vi": (lambda: ms.MultiStudyFactors(), "vi", "rich", True),
    "factors-vi-sparse": (lambda: ms.MultiStudyFactors("mom"), "vi", "complete", False),
    "factors-em": (lambda: ms.MultiStudyFactors("flat", 2, 1), "em", "rich", True),
    "factors-svi": (lambda: ms.MultiStudyFactors(), "svi", "complete", True),
    "factors-gibbs": (lambda: ms.MultiStudyFactors(), "gibbs", "rich", True),
    "factors-nuts": (lambda: ms.MultiStudyFactors(), "nuts", "complete", True),
    "graphs-gibbs": (lambda: ms.MultiIsing(plain=True), "gibbs", "gaps", True),
    "graphs-gibbs-pseudo": (lambda: ms.MultiIsing("pseudo", prior=ms.GraphPrior.published()), "gibbs", "gaps", True),
    "graphs-vi": (lambda: ms.MultiIsing("pseudo"), "vi", "complete", True),
    "graphs-nuts": (lambda: ms.MultiIsing(linked=False, plain=True), "nuts", "complete", True),
    # Format 1 had only the plain models.
    "regression-vi-extended": (lambda: ms.FactorRegression(), "vi", "rich", False),
    "factors-gibbs-extended": (lambda: ms.MultiStudyFactors(composition="differs"), "gibbs", "complete", True),
    "factors-vi-background-extended": (lambda: ms.MultiStudyFactors("mom", shared=1), "vi", "complete", False),
    "graphs-gibbs-extended": (lambda: ms.MultiIsing(), "gibbs", "gaps", True),
}


def fitted(name, folder):
    model, method, kind, _ = CASES[name]
    data = graph_data(kind) if name.startswith("graphs") else factor_data(kind, folder)
    with warnings.catch_warnings(action="ignore", category=ms.ConvergenceWarning):
        return ms.fit(model() if name.endswith("extended") else replace(model(), plain=True), data, method, **SHORT)


def graph_results(fit):
    tables = {name: getattr(fit, name) for name in ("edges", "evidence", "relatedness", "differences", "coding")}
    tables |= {"log_density": fit.log_density(), "new log_density": fit.log_density(with_gaps(answers(2), ["b"])[:12])}
    return tables | {"draws": fit.idata["posterior"]["main"].mean(["chain", "draw"]).to_pandas()}


def factor_results(fit, name):
    _, method, kind, has_draws = CASES[name]
    tables = {key: getattr(fit, key) for key in ("loadings", "noise", "means", "coefficients", "variance_explained")}
    tables |= {"specific_loadings": pd.concat(fit.specific_loadings), "objective": fit.objective}
    if hasattr(fit, "inclusion"):
        tables |= {"inclusion": fit.inclusion, "specific_inclusion": pd.concat(fit.specific_inclusion)}
    if hasattr(fit, "criteria"):
        tables["criteria"] = fit.criteria
    later = with_gaps(amounts(2, ("north", "south", "west")), ["x1"]).assign(same=2.0)
    known = later[later["site"] != "west"][:12]
    rows = {"known": known, "unseen": later[later["site"] == "west"]} | ({} if kind == "on disk" else {"own": None})
    for label, new in rows.items():
        for key in "scores", "fitted", "corrected", "log_density":
            tables[f"{label} {key}"] = getattr(fit, key)(new)[:12]
        tables[f"{label} specific_scores"] = pd.concat(fit.specific_scores(new))[:12]
    if has_draws and method != "em" and kind != "on disk":
        tables |= {f"intervals of {key}": fit.intervals(key)[:24] for key in ("loadings", "coefficients", "scores")}
        tables["covariance"] = fit.covariance("south", ["x0", "x1", "x8"])
    return tables


def results(fit, name):
    """Each of a fit's tables as plain lists, under its name."""
    tables = graph_results(fit) if name.startswith("graphs") else factor_results(fit, name)
    as_text = {key: pd.DataFrame(table).to_json(orient="split", double_precision=12) for key, table in tables.items()}
    return {key: json.loads(text) for key, text in as_text.items()}


def record(name):
    with tempfile.TemporaryDirectory() as folder:
        fit, scratch = fitted(name, folder), Path(folder, "fit.nc")
        fit.save(scratch, draws=CASES[name][3])
        target = SAVED / f"format-{xr.load_datatree(scratch).attrs['format_version']}"
        target.mkdir(exist_ok=True)
        (target / f"{name}.nc.gz").write_bytes(gzip.compress(scratch.read_bytes(), mtime=0))
        found = json.dumps(results(ms.load(scratch), name))
        (target / f"{name}.json.gz").write_bytes(gzip.compress(found.encode(), mtime=0))
        print(name, " ".join(fit.summary().split()))


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        record(case)
