"""Posterior predictive checks: statistics of each study's table, beside the same statistics of simulated tables."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from multistudy.data import Studies
from multistudy.diagnostics.result import CheckPlan, Result, Statistic, spaced

REPLICATES = 100
ALARM = 4.0  # standard deviations beyond the simulated tables' own distances


def _z_scores(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """z-scores, which are zero where missing; the columns' variances; and their numbers of observed cells."""
    seen = ~np.isnan(x)
    counts = seen.sum(0).clip(1)
    centred = np.where(seen, x - x.sum(0, where=seen) / counts, 0.0)
    variance = (centred * centred).sum(0) / counts
    return centred / np.sqrt(np.where(variance > 0, variance, 1.0)), variance, counts


def correlations(x: np.ndarray) -> np.ndarray:
    """The correlation of each pair of variables."""
    z, _, counts = _z_scores(x)
    z /= np.sqrt(counts)
    return (z.T @ z)[np.tri(len(counts), k=-1, dtype=bool)]


def log_variances(x: np.ndarray) -> np.ndarray:
    """The logarithm of each variable's variance."""
    _, variance, _ = _z_scores(x)
    return np.log(variance.clip(1e-300))


def shapes(x: np.ndarray) -> np.ndarray:
    """Each variable's skewness, and the logarithm of its kurtosis over a Normal's."""
    z, _, counts = _z_scores(x)
    cubes = z * z * z
    kurtosis = (cubes * z).sum(0) / counts
    return np.r_[cubes.sum(0) / counts, np.log(kurtosis.clip(1) / 3)]


def log_odds_ratios(z: np.ndarray) -> np.ndarray:
    """The log odds ratio of each pair of binary items, with a half added to each cell."""
    no = (z == 0) * 1.0
    yes = (z == 1) * 1.0
    ratios = (yes.T @ yes + 0.5) * (no.T @ no + 0.5) / ((yes.T @ no + 0.5) * (no.T @ yes + 0.5))
    return np.log(ratios[np.tri(len(ratios), k=-1, dtype=bool)])


def sum_scores(z: np.ndarray) -> np.ndarray:
    """The share of rows that say yes to at most 0, 1, 2, … items."""
    return np.bincount((z == 1).sum(1), minlength=z.shape[1] + 1).cumsum() / len(z)


def sum_score_quantiles(z: np.ndarray) -> np.ndarray:
    """The mean sum of a row's levels within each tenth of the rows, from the lowest tenth to the highest."""
    sums = np.sort(np.nansum(z, axis=1))
    return np.array([part.mean() for part in np.array_split(sums, min(10, len(sums)))])


def share_at_the_lowest(x: np.ndarray) -> np.ndarray:
    """The share of each variable's cells that have its lowest value, as those at a detection limit do."""
    return (x == np.fmin.reduce(x)).mean(0)


def share_of_zeros(x: np.ndarray) -> np.ndarray:
    """The share of each variable's counts that are zero."""
    return (x == 0).sum(0) / (~np.isnan(x)).sum(0).clip(1)


def dispersions(x: np.ndarray) -> np.ndarray:
    """The logarithm of the ratio of each variable's variance to its mean, with a little added to both."""
    _, variance, counts = _z_scores(x)
    return np.log((variance + 0.01) / (np.nansum(x, 0) / counts + 0.01))


def correlations_of_logarithms(x: np.ndarray) -> np.ndarray:
    """The correlation of each pair of variables of counts, as log(1 + x)."""
    return correlations(np.log1p(x))


def answer_frequencies(x: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The share of each item's answers that are each of its `levels` (p, L), which end in NaN."""
    shares = (x[..., None] == levels).sum(0) / (~np.isnan(x)).sum(0).clip(1)[:, None]
    return shares[~np.isnan(levels)]


COUNTS: dict[str, Statistic] = {
    "correlations": correlations_of_logarithms,
    "zeros": share_of_zeros,
    "dispersions": dispersions,
}
CONTINUOUS: dict[str, Statistic] = {"correlations": correlations, "variances": log_variances, "shapes": shapes}
BINARY: dict[str, Statistic] = {"pairwise tables": log_odds_ratios, "sum scores": sum_scores}
ORDINAL: dict[str, Statistic] = {"correlations": correlations, "sum scores": sum_score_quantiles}


def continuous_plan(result: Result, rng: np.random.Generator) -> CheckPlan:
    """The checks of continuous data, on up to 60 of the modelled variables: the more studies, the fewer."""
    most = int(np.clip(200 // len(result.sizes) ** 0.5, 10, 60))
    columns = np.sort(rng.permutation(np.flatnonzero(result.modelled))[:most])
    return CheckPlan(CONTINUOUS, columns, eligible=like_the_population(result.data, rng))


def like_the_population(data: Studies, rng: np.random.Generator) -> np.ndarray | None:
    """Under survey weights, which rows to keep so that they are a plain sample of the population."""
    if data.weight is None:
        return None
    largest = pd.Series(data.weight).groupby(data.study).transform("max").to_numpy()
    return rng.random(len(largest)) * largest < data.weight


class Checks(NamedTuple):
    """The outcome of the checks."""

    table: pd.DataFrame  # study and check × distance, p_value and flagged
    points: pd.DataFrame  # check, study, and each entry's predicted and observed value


def run_checks(result: Result) -> Checks:
    """Check a fit on as many of its rows and variables as that needs."""
    result.require_rows("the checks and the report")
    data = result.data
    rng = np.random.default_rng(result.options.seed)
    plan = result.check_plan(rng)
    eligible = True if plan.eligible is None else plan.eligible
    members = (np.flatnonzero((data.study == s) & eligible) for s in range(len(data.studies)))
    rows = np.concat([rng.permutation(own)[: plan.most_rows] for own in members])

    draws = spaced(result.without_new_draws.parameter_draws, REPLICATES)
    simulated = result.simulate(draws, rows, plan.columns, result.options.seed)
    study = pd.Categorical.from_codes(data.study[rows], data.studies)
    return compare_tables(result.sound[np.ix_(rows, plan.columns)], simulated, study, plan.statistics)


def compare_tables(
    observed: np.ndarray, simulated: Iterable[np.ndarray], study: pd.Categorical, statistics: Mapping[str, Statistic]
) -> Checks:
    """Set each study's `observed` table among the `simulated` ones, by each of the `statistics`."""
    members = {label: np.flatnonzero(study == label) for label in study.categories}
    keys = [(label, name) for label in members for name in statistics]
    missing = np.isnan(observed)
    tables = (np.where(missing, np.nan, table) for table in chain([observed], simulated))
    values = [[statistics[name](table[members[label]]) for label, name in keys] for table in tables]

    verdicts, points = [], []
    for (label, name), entries in zip(keys, map(np.stack, zip(*values, strict=True)), strict=True):
        verdicts.append(_verdict(entries))
        pairs = pd.DataFrame({"predicted": entries[1:].mean(0), "observed": entries[0]})
        points.append(pairs.assign(check=name, study=[label] * len(pairs)))
    index = pd.MultiIndex.from_tuples(keys, names=["study", "check"])
    table = pd.DataFrame(verdicts, index, ["distance", "p_value", "flagged"])
    return Checks(table, pd.concat(points, ignore_index=True))


def _verdict(entries: np.ndarray) -> tuple[float, float, bool]:
    """The distance, p-value and flag of the first of some tables' statistics, (table, entry).

    A table's distance is the root mean square of its entries' z-scores among all the tables. The observed
    table counts as one of them, so under the model its rank is no more extreme than chance. It is flagged
    if it is the farthest of all, and by a wide margin.
    """
    deviation = entries.std(0)
    varies = deviation > 1e-9
    z = (entries - entries.mean(0))[:, varies] / deviation[varies]
    distances = np.sqrt((z**2).sum(1) / max(z.shape[1], 1))
    observed, simulated = distances[0], distances[1:]
    flagged = observed > max(simulated.max(), simulated.mean() + ALARM * simulated.std())
    return observed, (distances >= observed).mean(), flagged
