"""Empirical Bayes for quantities that each study estimates with its own error: how much do they truly differ?

Estimates have a row for each study, and `information` holds their sampling precisions.
"""

import numpy as np

ROUNDS = 3


def between_variance(estimates: np.ndarray, information: np.ndarray, centre: bool = True) -> float:
    """The variance of the true values, pooled over the columns: about each column's mean or, if not `centre`, zero.

    It is the method of moments of random-effects meta-analysis, with the weights of maximum likelihood.
    """
    variance = 0.04
    for _ in range(ROUNDS):
        weights = information / (1 + information * variance)
        own_share = weights / weights.sum(0).clip(1e-300) * centre
        deviations = estimates - (own_share * estimates).sum(0)
        excess = (weights * deviations) ** 2 - weights * (1 - own_share)
        variance = max(variance + excess.sum() / (weights**2 * (1 - own_share)).sum().clip(1e-300), 0.0)
    return float(variance)


def study_levels(estimates: np.ndarray, information: np.ndarray) -> np.ndarray:
    """What each study's estimates have in common, (S, 1). No one precise estimate can dominate it."""
    weights = information / (1 + information * 0.04)
    return (weights * estimates).sum(1, keepdims=True) / weights.sum(1, keepdims=True).clip(1e-300)


def shrunken(estimates: np.ndarray, information: np.ndarray, centre: bool = True) -> np.ndarray:
    """The posterior means of the true values' deviations. They are all zero if the estimates differ only by chance."""
    variance = between_variance(estimates, information, centre)
    weights = information / (1 + information * variance)
    common = (weights * estimates).sum(0) / weights.sum(0).clip(1e-300) * centre
    return variance * weights * (estimates - common)
