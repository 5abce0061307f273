"""Whether the factors are really there, beside mofapy2: python benchmarks/replication.py [FILE:STUDY:COLUMN ...]

A FILE is a further CSV table with its studies in STUDY, whose variables start at COLUMN. For each table:

- `named` and `replicated` count the factors of fits to two random halves of the rows. A factor replicates if its match
  in the other half has a congruence above 0.7. `gap` is that congruence less the factor's `reliability`.
- `stable` of the `whole` table's factors keep a congruence of 0.9 under another seed, with the rows and the columns
  shuffled and 2% of the rows dropped.
- `shuffled` is the number of specific factors that `MultiStudyFactors` finds under shuffled study labels.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from peers import mofa_factors
from real import MOFA_FACTORS, bladder, cohorts, from_file
from scipy.optimize import linear_sum_assignment

import multistudy as ms


def congruences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each column's congruence with its own match among those of `second`, or 0 if there are too few of them."""
    cosines = abs(first.T @ second) / np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    result = np.zeros(first.shape[1])
    rows, columns = linear_sum_assignment(cosines, maximize=True)
    result[rows] = cosines[rows, columns]
    return result


def fit(model: object, values: pd.DataFrame, study: pd.Series, seed: int = 0) -> ms.FactorFit:
    return ms.fit(model, ms.Studies(pd.concat([values, study.rename("study")], axis=1), "study"), seed=seed)


def mofa_loadings(values: pd.DataFrame, study: pd.Series) -> np.ndarray:
    centred = values - values.groupby(study).transform("mean")
    factors = min(MOFA_FACTORS, values.shape[1] - 1, len(values) // 2)
    return mofa_factors((centred / centred.std()).to_numpy(), pd.factorize(study)[0], factors)[1]


def split_halves(model: object, values: pd.DataFrame, study: pd.Series, seed: int, peer: bool) -> dict[str, float]:
    turn = pd.Series(np.random.default_rng(seed).random(len(study)), study.index).groupby(study).rank()
    halves = [(values[turn % 2 == side], study[turn % 2 == side]) for side in (0, 1)]
    fits = [fit(model, *half) for half in halves]
    first, second = (own.standardised_loadings.to_numpy() for own in fits)
    seen = np.r_[congruences(first, second), congruences(second, first)]
    expected = pd.concat([own.reliability for own in fits]).to_numpy()
    figures = {"named": len(seen) / 2, "replicated": (seen > 0.7).sum() / 2, "gap": (seen - expected)[seen > 0].mean()}
    if peer:
        first, second = (mofa_loadings(*half) for half in halves)
        figures["mofapy2 named"] = (first.shape[1] + second.shape[1]) / 2
        figures["mofapy2 replicated"] = (congruences(first, second) > 0.7).sum()
    return figures


def perturbed(model: object, values: pd.DataFrame, study: pd.Series, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    other = values.sample(frac=0.98, random_state=rng).sample(frac=1, axis=1, random_state=rng)
    first = fit(model, values, study).standardised_loadings
    second = fit(model, other, study[other.index], seed).standardised_loadings.loc[first.index]
    return {"whole": first.shape[1], "stable": (congruences(first.to_numpy(), second.to_numpy()) > 0.9).sum()}


def under_shuffled_labels(values: pd.DataFrame, study: pd.Series, seed: int) -> dict[str, float]:
    shuffled = study.sample(frac=1, random_state=seed).set_axis(study.index)
    specific = fit(ms.MultiStudyFactors(), values, shuffled).specific_loadings
    return {"shuffled": sum(own.shape[1] for own in specific.values())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="FILE:STUDY:COLUMN")
    parser.add_argument("--splits", type=int, default=2)
    parser.add_argument("--multi-study", action="store_true", help="judge MultiStudyFactors, with no peer")
    chosen = parser.parse_args()
    tables = {} if chosen.tables else {"bladder": bladder, "ovarian": cohorts}
    for path, *columns in (entry.rsplit(":", 2) for entry in chosen.tables):
        tables[Path(path).name] = partial(from_file, path, *columns)

    model = ms.MultiStudyFactors() if chosen.multi_study else ms.FactorRegression()
    rows = {}
    for name, table in tables.items():
        values, study = table()
        splits = [split_halves(model, values, study, 1000 + k, not chosen.multi_study) for k in range(chosen.splits)]
        rows[name] = pd.DataFrame(splits).mean().to_dict() | perturbed(model, values, study, 1000)
        rows[name] |= under_shuffled_labels(values, study, 1000)
        print(name, {key: round(float(value), 2) for key, value in rows[name].items()}, flush=True)
    print("In all:", pd.DataFrame(rows).drop("gap").sum(axis=1).to_string(), sep="\n")
