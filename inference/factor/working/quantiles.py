"""Carrying counts from one negative binomial to another, as ComBat-seq does (Zhang, Parmigiani and Johnson, 2020)."""

import numpy as np
from scipy import stats

TAIL = 1e-9  # the probability beyond which a count is only rescaled


def matching_counts(
    counts: np.ndarray, mean: np.ndarray, dispersion: np.ndarray, new_mean: np.ndarray, new_dispersion: np.ndarray
) -> np.ndarray:
    """The whole numbers that lie in the new distributions where the middle of each of the `counts` lies in its own.

    Examples
    --------
    >>> counts, ones = np.array([0.0, 10, 40]), np.ones(3)
    >>> matching_counts(counts, np.array([0.3, 10, 10]), 0.1 * ones, np.array([0.5, 20, 10]), 0.1 * ones).tolist()
    [0.0, 20.0, 40.0]
    """
    own = stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean.clip(TAIL)))
    quantile = own.cdf(counts) - own.pmf(counts) / 2
    usual = (quantile > TAIL) & (quantile < 1 - TAIL)
    new = stats.nbinom(1 / new_dispersion, 1 / (1 + new_dispersion * new_mean.clip(TAIL)))
    return np.where(usual, new.ppf(np.where(usual, quantile, 0.5)), (counts * new_mean / mean.clip(TAIL)).round())
