"""Networks that differ, or don't: python benchmarks/differences.py [--seeds 5] [--first 2000] [--survey TABLE ...]

Four groups of 20 items have one graph with cycles. In some workloads, ten of the last group's couplings are changed.
Where nothing differs, the peer is the same model with the groups pooled, which is right. Then come an informative
sample, and votes with near-duplicates and absences. With tables of the General Social Survey (items named `con…` or
`nat…`, and a column `age_group`), one age group of each is also cut into three at random.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import multistudy as ms


class Workload(NamedTuple):
    """How a graph and its answers are made."""

    rows: int  # in each group
    density: float
    sizes: tuple[float, float]  # of the couplings
    negative: float  # the share of the couplings that are
    changed: int = 0
    levels: int = 2


WORKLOADS = {
    "same": Workload(400, 0.21, (0.3, 1.2), 0.5),
    "changed": Workload(400, 0.21, (0.3, 1.2), 0.5, changed=10),
    "weak": Workload(1000, 0.53, (0.1, 0.5), 0.0),
    "ordinal": Workload(400, 0.21, (0.08, 0.25), 0.5, changed=10, levels=4),
}


def answers(rng: np.random.Generator, couplings: np.ndarray, rows: int, levels: int = 2) -> np.ndarray:
    """Rows from one network, each the end of its own Gibbs run. `couplings` are by edge, and all levels are alike."""
    items = round((1 + (1 + 8 * len(couplings)) ** 0.5) / 2)
    matrix = np.zeros((items, items))
    matrix[np.triu_indices(items, 1)] = couplings
    matrix += matrix.T
    scores = np.arange(levels) - (levels - 1) / 2
    z = rng.choice(scores, (rows, items))
    for item in np.tile(np.arange(items), 150):
        totals = np.exp(np.outer(z @ matrix[item], scores)).cumsum(1)
        z[:, item] = scores[(totals < rng.random((rows, 1)) * totals[:, -1:]).sum(1)]
    return (z - scores[0]).astype(int)


def as_table(groups: list[np.ndarray]) -> pd.DataFrame:
    """The groups' answers, with a column `group`."""
    tables = [pd.DataFrame(z).add_prefix("q").assign(group=s) for s, z in enumerate(groups)]
    return pd.concat(tables, ignore_index=True)


def simulate(rng: np.random.Generator, workload: Workload, items: int = 20) -> tuple[pd.DataFrame, np.ndarray]:
    """A table, and the true couplings (group, edge)."""
    edges = items * (items - 1) // 2
    signs = np.where(rng.random(edges) < workload.negative, -1, 1)
    truth = np.tile(signs * rng.uniform(*workload.sizes, edges) * (rng.random(edges) < workload.density), (4, 1))
    for edge in rng.permutation(edges)[: workload.changed]:
        truth[-1, edge] += (-0.9 if truth[-1, edge] > 0 else 0.9) * workload.sizes[1]
    return as_table([answers(rng, couplings, workload.rows, workload.levels) for couplings in truth]), truth


def informative_sample(rng: np.random.Generator, couplings: np.ndarray, rows: int) -> pd.DataFrame:
    """Two groups in which people who agree on the first two items are three times as likely to be sampled."""
    population = as_table([answers(rng, couplings, 3 * rows // 2) for _ in range(2)])
    chance = np.where(population["q0"] == population["q1"], 1, 1 / 3)
    return population.assign(weight=1 / chance)[rng.random(len(population)) < chance]


def roll_calls(rng: np.random.Generator, items: int, rows: int = 500) -> pd.DataFrame:
    """Two groups' votes along one party line. Two are nearly copies of others, and a tenth miss those four."""
    side = rng.choice([-1, 1], (rows, 1)) + 0.5 * rng.normal(size=(rows, 1))
    z = (rng.logistic(size=(rows, items)) < side * rng.uniform(1, 5, items) + rng.normal(size=items)) * 1.0
    z[:, [1, 3]] = abs(z[:, [0, 2]] - (rng.random((rows, 2)) < 0.02))
    z[rng.random(rows) < 0.1, :4] = np.nan
    return as_table(np.split(z, 2))


def _error(estimates: object, truth: np.ndarray) -> float:
    return float(np.sqrt(np.mean((np.asarray(estimates) - truth) ** 2)))


def _coverage(edges: pd.DataFrame, truth: np.ndarray) -> float:
    return float(((edges["lower"] <= truth) & (truth <= edges["upper"]))[truth != 0].mean())


def measure(name: str, seed: int) -> dict[str, float]:
    frame, truth = simulate(np.random.default_rng(seed), WORKLOADS[name])
    model = ms.MultiIsing(ordinal=WORKLOADS[name].levels > 2)
    start = time.process_time()
    fit = ms.fit(model, ms.Studies(frame, "group"))
    seconds = time.process_time() - start
    pooled = None if WORKLOADS[name].changed else ms.fit(model, ms.Studies(frame, ignore="group"))

    true = truth.ravel()
    absent = (fit.evidence["verdict"] == "absent").to_numpy()
    first, second = np.triu_indices(len(truth), 1)
    differs = (truth[first] != truth[second]).ravel()
    found = differs[fit.different().index]
    return {
        "error": _error(fit.edges["coupling"], true),
        "pooled error": np.nan if pooled is None else _error(pooled.edges["coupling"], truth),
        "coverage": _coverage(fit.edges, true),
        "absent but true": (true[absent] != 0).mean(),
        "missing called absent": absent[true == 0].mean(),
        "true differences": differs.sum(),
        "found": found.sum(),
        "false": (~found).sum(),
        "converged": fit.converged,
        "CPU seconds": seconds,
    }


def measure_weights(seed: int) -> dict[str, float]:
    """On ten items whose first two have no edge, though the sampling makes it look so."""
    rng = np.random.default_rng(seed)
    truth = np.r_[0, rng.uniform(0.4, 1.0, 44) * (rng.random(44) < 0.3)]
    frame = informative_sample(rng, truth, 1500)
    row = {}
    for name, roles in {"weighted": {"weights": "weight"}, "unweighted": {"ignore": "weight"}}.items():
        edges = ms.fit(ms.MultiIsing(), ms.Studies(frame, "group", **roles)).edges
        row[f"{name} error"] = _error(edges["coupling"], np.tile(truth, 2))
        row[f"{name} false edge"] = edges.at[0, "coupling"]
        row[f"{name} coverage"] = _coverage(edges, np.tile(truth, 2))
    return row


def measure_votes(seed: int) -> dict[str, float]:
    data = ms.Studies(roll_calls(np.random.default_rng(seed), 10), "group")
    exact, pseudo = (ms.fit(ms.MultiIsing(likelihood), data) for likelihood in ("exact", "pseudo"))
    return {
        "exact converged": exact.converged,
        "pseudo converged": pseudo.converged,
        "gap in probability": (exact.edges["probability"] - pseudo.edges["probability"]).abs().mean(),
    }


def measure_split(survey: pd.DataFrame, seed: int) -> dict[str, float]:
    rows = survey[survey["age_group"] == survey["age_group"].mode()[0]].filter(regex="^(con|nat)")
    groups = np.random.default_rng(seed).permutation(len(rows)) % 3
    fit = ms.fit(ms.MultiIsing(ordinal=bool(rows.max(axis=None) > 1)), ms.Studies(rows.assign(group=groups), "group"))
    return {
        "no difference found": fit.different().empty,
        "no network differs": fit.network_differences["probability_differs"].max() <= 0.95,
        "converged": fit.converged,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first", type=int, default=2000)
    parser.add_argument("--survey", type=Path, nargs="+", default=[])
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    for name in WORKLOADS:
        table = pd.DataFrame([measure(name, seed) for seed in seeds]).astype(float)
        print(name, table.agg(["mean", "sem", "median"]).T.round(3).to_string(), end="\n\n", sep="\n", flush=True)
    for other in measure_weights, measure_votes:
        print(pd.DataFrame(map(other, seeds)).mean().round(3).to_string(), end="\n\n", flush=True)
    for path in options.survey:
        splits = [measure_split(pd.read_csv(path), options.first + i) for i in range(10)]
        print(f"Of 10 random splits of {path.name}:", pd.DataFrame(splits).sum().to_string(), sep="\n", flush=True)
