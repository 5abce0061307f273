"""Multiple Ising graphs on random trees: python benchmarks/graphs.py [--seeds 10] [--first 1000]

Four groups have the same tree, two pairs of trees, or four trees apart. Main effects are −1 and
couplings 1.5. The peer is eLasso, the method of IsingFit, here built on scikit-learn. Seconds are CPU time.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd

import multistudy as ms

SCENARIOS = {"same": [0, 0, 0, 0], "pairs": [0, 0, 1, 1], "apart": [0, 1, 2, 3]}
ROWS = {10: 100, 50: 200}


def trees(rng: np.random.Generator, items: int, rows: int, graph_of: list[int]) -> tuple[pd.DataFrame, np.ndarray]:
    """Exact draws, and the true edges (group, edge). Each item joins one of the three before it, in a random order."""
    forests = [
        (rng.permutation(items), np.arange(1, items) - rng.integers(1, np.arange(1, items).clip(max=3) + 1))
        for _ in set(graph_of)
    ]
    blocks, truth = [], np.zeros((len(graph_of), items, items), bool)
    for group, graph in enumerate(graph_of):
        names, parents = forests[graph]
        # Sum out the leaves towards the root; then each item is drawn given its parent alone.
        odds, z = np.full(items, np.exp(-1.0)), np.zeros((rows, items), int)
        for child in range(items - 1, 0, -1):
            odds[parents[child - 1]] *= (1 + odds[child] * np.exp(1.5)) / (1 + odds[child])
        for child in range(items):
            given = odds[child] * (np.exp(1.5 * z[:, parents[child - 1]]) if child else 1)
            z[:, child] = rng.random(rows) * (1 + given) < given
        truth[group, names[1:], names[parents]] = True
        blocks.append(pd.DataFrame(z[:, names.argsort()]).add_prefix("q").assign(group=group))
    return pd.concat(blocks, ignore_index=True), (truth | truth.mT)[:, *np.triu_indices(items, 1)]


def _lasso(x: np.ndarray, y: np.ndarray, price: float) -> np.ndarray:
    """The weights of the lasso logistic regression that is best when each weight costs `price` in deviance."""
    from sklearn.linear_model import LogisticRegression

    def criterion(model: LogisticRegression) -> float:
        return price * np.count_nonzero(model.coef_) - 2 * model.predict_log_proba(x)[np.arange(len(y)), y].sum()

    strengths = np.geomspace(0.99, 12, 25) / abs(x.T @ (y - y.mean())).max()
    with warnings.catch_warnings(action="ignore"):
        path = [
            LogisticRegression(C=c, l1_ratio=1, solver="liblinear", intercept_scaling=100).fit(x, y) for c in strengths
        ]
    return min(path, key=criterion).coef_[0]


def _standard(z: np.ndarray) -> np.ndarray:
    return (z - z.mean(0)) / z.std(0).clip(1e-9)


def elasso(z: np.ndarray) -> np.ndarray:
    """Edges that both items' lasso regressions select, with penalties chosen by the extended BIC (γ = 0.25)."""
    (rows, items), chosen = z.shape, np.zeros((z.shape[1],) * 2, bool)
    for item in np.flatnonzero(z.std(0)):
        rest = np.arange(items) != item
        chosen[item, rest] = _lasso(_standard(z[:, rest]), z[:, item], np.log(rows * (items - 1) ** 0.5)) != 0
    return (chosen & chosen.T)[np.triu_indices(items, 1)]


def shared_lasso(groups: list[np.ndarray]) -> np.ndarray:
    """The data-shared lasso (Ollier and Viallon 2017), by BIC: a weight is a common part plus the group's own."""
    z, member = np.vstack(groups), np.eye(len(groups)).repeat([len(own) for own in groups], 0)
    chosen = np.zeros((len(groups), z.shape[1], z.shape[1]), bool)
    for item in np.flatnonzero(z.std(0)):
        x = _standard(z[:, (rest := np.arange(z.shape[1]) != item)])
        own = (member[..., None] * x[:, None]).reshape(len(z), -1) / member.mean(0).repeat(x.shape[1]) ** 0.5
        weights = _lasso(np.c_[x, own], z[:, item], np.log(len(z))).reshape(1 + len(groups), -1)
        chosen[:, item, rest] = (weights[0] != 0) | (weights[1:] != 0)
    return (chosen & chosen.mT)[:, *np.triu_indices(z.shape[1], 1)]


def measure(items: int, scenario: str, seed: int) -> dict[str, float]:
    import arviz_stats

    frame, truth = trees(np.random.default_rng(seed), items, ROWS[items], SCENARIOS[scenario])
    row, fits = {}, {}
    for method in "gibbs", "vi":
        start = time.process_time()
        fits[method] = ms.fit(ms.MultiIsing(plain=True), ms.Studies(frame, "group"), method)
        selected = fits[method].edges["probability"].to_numpy() > 0.5
        row |= {f"{method} seconds": time.process_time() - start, f"{method} wrong": (selected != truth.ravel()).sum()}
    start = time.process_time()
    default = ms.fit(ms.MultiIsing(), ms.Studies(frame, "group")).edges["probability"].to_numpy() > 0.5
    row |= {"default seconds": time.process_time() - start, "default wrong": (default != truth.ravel()).sum()}
    peer = [elasso(block.drop(columns="group").to_numpy()) for _, block in frame.groupby("group")]
    row["eLasso wrong"] = (np.stack(peer) != truth).sum()

    edges, posterior = fits["gibbs"].edges, fits["gibbs"].idata.posterior
    selected = posterior["coupling"].to_numpy()[:, :, edges["probability"].to_numpy().reshape(truth.shape) > 0.5]
    watched = np.concat([selected, posterior["edge_count"].to_numpy()], axis=2)
    row |= {"ESS": np.median(arviz_stats.ess(selected)), "R-hat": arviz_stats.rhat(watched).max()}
    if fits["gibbs"].likelihood == "exact":
        pseudo, kept = (
            ms.fit(ms.MultiIsing("pseudo", plain=True), ms.Studies(frame, "group")).edges,
            edges["probability"] > 0.5,
        )
        widths = [(table["upper"] - table["lower"])[kept].mean() for table in (pseudo, edges)]
        row |= {
            "pseudo gap": (pseudo["probability"] - edges["probability"]).abs().mean(),
            "pseudo width": widths[0] / widths[1],
        }
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first", type=int, default=1000)
    options = parser.parse_args()
    cases = [
        (p, name, options.first + i) for p in ROWS for name in SCENARIOS for i in range(options.seeds if p == 10 else 2)
    ]
    table = pd.DataFrame([measure(*case) for case in cases], pd.MultiIndex.from_tuples(cases))
    rules = {
        name: "median" if "seconds" in name else {"ESS": "min", "R-hat": "max"}.get(name, "mean") for name in table
    }
    print(table.groupby(level=[0, 1], sort=False).agg(rules).round(3).to_string())
