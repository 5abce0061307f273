"""The origins and scales on which counts, ordinal answers and censored amounts are modelled."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtri

from multistudy.data.census import Shard
from multistudy.data.columns import refuse_cells
from multistudy.data.errors import DataError, listing
from multistudy.data.least_squares import learn_scaling
from multistudy.data.scaling import Scaling
from multistudy.data.studies import Studies
from multistudy.data.weights import for_population

LOG_VARIANCES = 0.01, 2.0  # the least and the most by which a variable's log counts are standardised
MOST_LEVELS = 15


def _by_study(values: np.ndarray, data: Studies) -> np.ndarray:
    """Each study's sum of `values` (n, p), leaving out NaN."""
    return pd.DataFrame(values).groupby(data.study).sum().reindex(range(len(data.studies)), fill_value=0).to_numpy()


# Counts


def require_counts(data: Studies) -> None:
    """Refuse cells that are no counts."""
    cells = pd.DataFrame(data.x, data.index, data.variables, copy=False)
    advice = "likelihood='counts' takes raw counts. Round estimated ones; for normalised values, use a `transform`."
    refuse_cells(cells, data.x < 0, "negative", advice)
    refuse_cells(cells, data.x % 1 > 0, "not a whole number", advice)


def log_depths(data: Studies) -> np.ndarray:
    """The logarithm of each row's depth, (n, 1)."""
    return np.zeros((len(data.x), 1)) if data.offset is None else data.offset[:, None]


def _log_rates(data: Studies) -> Studies:
    return data.subset(slice(None), np.log(data.x + 0.5) - log_depths(data))


def count_scaling(data: Studies) -> Scaling:
    """The scaling of the logarithms of the expected counts at a depth of one. Variables with no reads are left out."""
    rates = _log_rates(data)
    scaling = _centred_on_counts(for_population(learn_scaling(rates), rates, Shard()), data, 0)
    has_reads = np.nansum(data.x, 0) > 0
    if not (has_reads & scaling.modelled).any():
        raise DataError("No variable has counts that vary.")
    mean = np.exp(scaling.baseline(data) + log_depths(data))
    residuals = np.log((data.x + 1) / (mean + 1)) * (1 + 1 / mean)
    variance = np.nansum(residuals**2, 0) / scaling.counts.sum(0).clip(1)
    scale = np.sqrt(variance.clip(*LOG_VARIANCES)) * (has_reads & scaling.modelled)
    return replace(scaling, scale=scale, constant=_by_study(data.x, data) == 0, looks_unlogged=False)


def count_scaling_with_new_studies(scaling: Scaling, data: Studies) -> Scaling:
    """The `scaling` of counts, with a centre for each study of `data` that comes after the known ones."""
    extended = _centred_on_counts(scaling.with_new_studies(_log_rates(data)), data, len(scaling.centre))
    no_reads = _by_study(data.x, data)[len(scaling.centre) :] == 0
    return replace(extended, constant=np.vstack([scaling.constant, no_reads]))


def _centred_on_counts(scaling: Scaling, data: Studies, first: int) -> Scaling:
    """`scaling`, with the centres that give the studies from the `first` on their total counts, and half a read."""
    exposure = np.exp(scaling.covariates(data) @ scaling.slope + log_depths(data))
    exposure = _by_study(np.where(np.isnan(data.x), 0.0, exposure), data)
    centre = np.log((_by_study(data.x, data) + 0.5) / exposure.clip(1e-300))
    kept = (exposure == 0) | (np.arange(len(centre)) < first)[:, None]
    return replace(scaling, centre=np.where(kept, scaling.centre, centre))


# Ordinal answers


def _learn_levels(data: Studies) -> np.ndarray:
    """The answers that each item has, in rising order, (p, L). An item with fewer than L ends in NaN."""
    found = [np.unique(column[~np.isnan(column)]) for column in data.x.T]
    numbers = np.array([len(levels) for levels in found])
    if numbers.max() > MOST_LEVELS:
        raise DataError(
            f"likelihood='ordinal' takes items with up to {MOST_LEVELS} levels, and these have more: "
            f"{listing(data.variables[numbers > MOST_LEVELS])}. Leave them out, or use likelihood='normal'."
        )
    table = np.full((len(found), max(int(numbers.max()), 2)), np.nan)
    for row, levels in zip(table, found, strict=True):
        row[: len(levels)] = levels
    return table


def level_numbers(x: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The place, from 0, of the nearest of its item's `levels` to each answer in `x`."""
    midpoints = (levels[:, 1:] + levels[:, :-1]) / 2
    return np.where(np.isnan(x), np.nan, sum((x > midpoint for midpoint in midpoints.T), np.zeros(x.shape)))


def require_levels(data: Studies, levels: np.ndarray) -> None:
    """Refuse answers that are not among their items' `levels`. An item that the fit doesn't model may have any."""
    known = np.isnan(data.x) | np.isnan(levels[:, 1])
    for level in levels.T:
        known |= data.x == level
    cells = pd.DataFrame(data.x, data.index, data.variables, copy=False)
    refuse_cells(cells, ~known, "an answer that the fit never saw", "Recode or empty each, or fit with these rows.")


def ordinal_scaling(data: Studies) -> Scaling:
    """The scaling of latent values, which need none. Items with one level are left out."""
    levels = _learn_levels(data)
    scaling = for_population(learn_scaling(data), data, Shard())
    return replace(
        scaling,
        centre=np.zeros(scaling.centre.shape),
        slope=np.zeros(scaling.slope.shape),
        scale=1.0 - np.isnan(levels[:, 1]),
        looks_unlogged=False,
        levels=levels,
    )


# Censored amounts


def at_limits(data: Studies) -> Studies:
    """`data` with its limit in each censored cell."""
    assert data.censored is not None and data.schema.limits is not None
    return data.subset(slice(None), np.where(data.censored, data.schema.limits[data.study], data.x))


def roughly_imputed(data: Studies) -> Studies:
    """`data` in which each censored cell has its mean, were its variable Normal in each study, with one variance."""
    assert data.censored is not None and data.schema.limits is not None
    limits = data.schema.limits
    measured = _by_study(~np.isnan(data.x), data)
    below = _by_study(data.censored, data)
    share = (below + 0.25) / (below + measured + 0.5)
    z = ndtri(share)
    density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    # A Normal value that exceeds its limit does so by so many standard deviations on average.
    expected_excess = (measured * (density / (1 - share) - z)).sum(0)
    deviation = np.nansum(abs(data.x - limits[data.study]), 0) / expected_excess.clip(1e-300)
    means = limits - deviation * (density / share + z)
    imputed = np.where(data.censored, means[data.study], data.x)
    return data.from_parts(data.schema, replace(data.rows, x=imputed, censored=None))
