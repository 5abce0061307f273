"""Detection limits: empty cells whose values are known to lie below them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from multistudy.data.columns import find
from multistudy.data.errors import DataError

BelowLimit = bool | float | Mapping[Any, float] | None
FEWEST_FOR_FAILURE = 10  # variables, from which a row with no value can be told to be a failed sample
NEARLY_EMPTY = 0.8  # of a row's cells


def given_limits(below_limit: BelowLimit, variables: pd.Index) -> np.ndarray:
    """Each variable's limit in its own units, as the keyword `below_limit` gives them, with NaN where it doesn't."""
    limits = np.full(len(variables), np.nan)
    if below_limit is True:
        return limits
    by_name = below_limit if isinstance(below_limit, Mapping) else dict.fromkeys(variables, below_limit)
    values = pd.to_numeric(pd.Series(list(by_name.values()), dtype=object), errors="coerce").to_numpy(float)
    if not np.isfinite(values).all():
        raise DataError("`below_limit` takes True, False, a number, or a dict of numbers by variable.")
    limits[variables.get_indexer(pd.Index(find(variables, list(by_name), "variable"), tupleize_cols=False))] = values
    return limits


def with_further_studies(known: np.ndarray, given: np.ndarray, x: np.ndarray, study: np.ndarray) -> np.ndarray:
    """The limits (S, p) of the `known` studies, and then of the others in `study`.

    Those have the `given` limits, or else their lowest values in `x`. Where a study has no value at all, the variable
    counts as never measured, and its limit is NaN.
    """
    lowest = np.array([np.fmin.reduce(x[study == s]) for s in range(len(known), study.max(initial=0) + 1)])
    lowest = lowest.reshape(-1, x.shape[1])
    return np.vstack([known, np.where(np.isnan(given) | np.isnan(lowest), lowest, given)])


def censored_cells(x: np.ndarray, limits: np.ndarray, absent: np.ndarray | None) -> np.ndarray:
    """Which cells of `x` lie below their `limits`: the empty ones, but for `absent` cells and failed samples."""
    empty = np.isnan(x)
    share = empty.mean(1, keepdims=True)
    # A row with no value may just be a low one, if variables are few or other rows come close to that.
    failed = (share == 1) & (x.shape[1] >= FEWEST_FOR_FAILURE) & (share[share < 1] < NEARLY_EMPTY).all()
    censored = empty & ~np.isnan(limits) & ~failed
    return censored if absent is None else censored & ~absent
