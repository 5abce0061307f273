"""Posterior predictive checks: features of each study's table, beside the same features of simulated tables."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

Feature = Callable[[np.ndarray], np.ndarray]  # from a table, with NaN where missing, to a vector
ALARM = 4.0  # standard deviations beyond the simulated tables' own distances


def _standard(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """z-scores, which are zero where missing; the columns' variances; and their counts."""
    counts = (seen := ~np.isnan(x)).sum(0).clip(1)
    centred = np.where(seen, x - x.sum(0, where=seen) / counts, 0.0)
    variance = (centred * centred).sum(0) / counts
    return centred / np.sqrt(np.where(variance > 0, variance, 1.0)), variance, counts


def correlations(x: np.ndarray) -> np.ndarray:
    z, _, counts = _standard(x)
    z /= np.sqrt(counts)
    return (z.T @ z)[np.tri(len(counts), k=-1, dtype=bool)]


def log_variances(x: np.ndarray) -> np.ndarray:
    return np.log(_standard(x)[1].clip(1e-300))


def shapes(x: np.ndarray) -> np.ndarray:
    """Each variable's skewness, and the logarithm of its kurtosis over a Normal's."""
    z, _, counts = _standard(x)
    cubes = z * z * z
    return np.r_[cubes.sum(0) / counts, np.log(((cubes * z).sum(0) / counts).clip(1) / 3)]


def log_odds_ratios(z: np.ndarray) -> np.ndarray:
    no, yes = (z == 0) * 1.0, (z == 1) * 1.0
    ratios = (yes.T @ yes + 0.5) * (no.T @ no + 0.5) / ((yes.T @ no + 0.5) * (no.T @ yes + 0.5))
    return np.log(ratios[np.tri(len(ratios), k=-1, dtype=bool)])


def sum_scores(z: np.ndarray) -> np.ndarray:
    """The share of rows that say yes to at most 0, 1, 2, … items."""
    return np.bincount((z == 1).sum(1), minlength=z.shape[1] + 1).cumsum() / len(z)


CONTINUOUS: dict[str, Feature] = {"correlations": correlations, "variances": log_variances, "shapes": shapes}
BINARY: dict[str, Feature] = {"pairwise tables": log_odds_ratios, "sum scores": sum_scores}


class CheckPlan(NamedTuple):
    features: Mapping[str, Feature]
    columns: np.ndarray
    most_rows: int = 1000  # of each study


class Checks(NamedTuple):
    table: pd.DataFrame  # study and check × distance, p_value and flagged
    points: pd.DataFrame  # check, study, and each entry's predicted and observed value


def compare_tables(
    observed: np.ndarray, simulated: Iterable[np.ndarray], study: pd.Categorical, features: Mapping[str, Feature]
) -> Checks:
    """A table's `distance` is the root mean square of its entries' z-scores among all the tables.

    A check is `flagged` if the observed table is the farthest of all, and by a wide margin.
    """
    members = {label: np.flatnonzero(study == label) for label in study.categories}
    missing, keys = np.isnan(observed), [(label, name) for label in members for name in features]
    tables = (np.where(missing, np.nan, table) for group in ([observed], simulated) for table in group)
    values = [[features[name](table[members[label]]) for label, name in keys] for table in tables]
    verdicts, points = [], []
    for (label, name), entries in zip(keys, map(np.stack, zip(*values, strict=True)), strict=True):
        # The observed table counts as one more, so under the model its rank is no more extreme than chance.
        spread = entries.std(0)
        scores = (entries - entries.mean(0))[:, spread > 1e-9] / spread[spread > 1e-9]
        distances = np.sqrt((scores**2).sum(1) / max(scores.shape[1], 1))
        ours, others = distances[0], distances[1:]
        flagged = ours > max(others.max(), others.mean() + ALARM * others.std())
        verdicts.append((ours, (distances >= ours).mean(), flagged))
        points.append(
            pd.DataFrame({"predicted": entries[1:].mean(0), "observed": entries[0]}).assign(
                check=name, study=[label] * len(spread)
            )
        )
    index = pd.MultiIndex.from_tuples(keys, names=["study", "check"])
    return Checks(
        pd.DataFrame(verdicts, index, ["distance", "p_value", "flagged"]), pd.concat(points, ignore_index=True)
    )
