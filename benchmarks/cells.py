"""Simulated tables that aren't plain Normal samples: surveys, counts, ordinal answers and censored amounts.

Plain NumPy, with known truth. Variables are named x0, x1, …
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit


class Simulated(NamedTuple):
    """A table, and the true values behind it by name. Loadings are (K, p)."""

    frame: pd.DataFrame
    truth: dict[str, np.ndarray]


def _table(x: np.ndarray, **columns: np.ndarray) -> pd.DataFrame:
    return pd.concat([pd.DataFrame(columns), pd.DataFrame(x).add_prefix("x")], axis=1)


def _scattered(rng: np.random.Generator, shape: tuple[int, ...], share: float, low: float, high: float) -> np.ndarray:
    """Zeros, but for a `share` of entries of either sign whose sizes lie between `low` and `high`."""
    return rng.uniform(low, high, shape) * rng.choice([-1, 0, 1], shape, p=[share / 2, 1 - share, share / 2])


def survey(seed: int, rows: int = 1300, variables: int = 18, gaps: float = 0.0) -> Simulated:
    """A sample of so many `rows`, in two studies with three factors and the covariate `age`.

    The chance of being sampled varies tenfold with the first factor, with its product with age, and with the noise
    of the last variable. `weight` is its inverse. A share `gaps` of the cells is missing.
    """
    rng = np.random.default_rng(seed)
    people = 10 * rows
    study = np.arange(people) % 2
    age = rng.standard_normal(people)
    loadings = rng.uniform(0.6, 1.0, variables) * (np.arange(variables) % 3 == np.arange(3)[:, None])
    effects = rng.normal(0, 0.3, variables)
    means = rng.standard_normal((2, variables))
    scores = rng.standard_normal((people, 3))
    noise = rng.normal(0, 0.7, (people, variables))
    x = means[study] + np.outer(age, effects) + scores @ loadings + noise
    x[rng.random(x.shape) < gaps] = np.nan

    chance = 0.06 + 0.54 * expit(scores[:, 0] * (1.5 + age) + noise[:, -1])
    frame = _table(x, study=study, age=age, weight=1 / chance)[rng.random(people) < chance]
    return Simulated(
        frame[:rows], {"loadings": loadings, "effects": effects, "means": means, "noise": np.full(means.shape, 0.49)}
    )


def counts(seed: int, rows: int, variables: int, level: float) -> Simulated:
    """Negative binomial counts whose logarithms average `level`, with three batches and three factors.

    The rows with `case` 1 are unbalanced over the batches, are sequenced to half the depth, and differ in a tenth of
    the variables.
    """
    rng = np.random.default_rng(seed)
    study = np.arange(rows) % 3
    case = (rng.random(rows) < 0.3 + 0.2 * study).astype(int)
    loadings = _scattered(rng, (3, variables), 0.15, 0.2, 0.5)
    effects = _scattered(rng, (variables,), 0.1, 0.4, 1.0)
    means = rng.normal(level, 1.5, variables) + rng.normal(0, 0.4, (3, variables))
    depth = rng.lognormal(0, 0.3, rows) * np.take([1, 2, 0.7], study) / (1 + case)
    dispersion = 1 / rng.uniform(5, 20, variables)
    log_rate = means[study] + np.outer(case, effects) + rng.standard_normal((rows, 3)) @ loadings
    mean = depth[:, None] * np.exp(log_rate)
    x = rng.poisson(mean * rng.gamma(1 / dispersion, dispersion, mean.shape))
    truth = {"loadings": loadings, "effects": effects, "depth": depth, "dispersion": dispersion, "mean": mean}
    return Simulated(_table(x, study=study, case=case), truth)


def likert(seed: int, rows: int = 1500, scales: int = 4, levels: int = 4, correlation: float = 0.3) -> Simulated:
    """Correlated `scales` of six items in three studies. Every other item is rarely endorsed, and the rest mostly."""
    rng = np.random.default_rng(seed)
    items = np.arange(6 * scales)
    loadings = rng.uniform(0.6, 0.85, len(items)) * (items // 6 == np.arange(scales)[:, None])
    correlations = np.where(np.eye(scales), 1.0, correlation)
    scores = rng.standard_normal((rows, scales)) @ np.linalg.cholesky(correlations).T
    latent = scores @ loadings + rng.normal(0, np.sqrt(1 - (loadings**2).sum(0)), (rows, len(items)))
    thresholds = 0.5 * (np.arange(levels - 1) - (levels - 2) / 2) + np.where(items % 2, -1.1, 1.1)[:, None]
    answers = 1 + (latent[..., None] > thresholds).sum(2)
    truth = {"loadings": loadings, "correlations": correlations, "thresholds": thresholds}
    return Simulated(_table(answers, study=np.arange(rows) % 3), truth)


def censored(seed: int, rows: int = 300, variables: int = 300, factors: int = 6, density: float = 0.15) -> Simulated:
    """Sparse factors and unit noise in three batches. The lowest quarter of each variable is empty."""
    rng = np.random.default_rng(seed)
    study = rng.permutation(rows) % 3
    loadings = _scattered(rng, (factors, variables), density, 0.5, 1.2)
    means = rng.standard_normal((3, variables))
    mean = means[study] + rng.standard_normal((rows, factors)) @ loadings
    x = rng.normal(mean)
    x[x <= np.quantile(x, 0.25, axis=0)] = np.nan
    return Simulated(_table(x, study=study), {"loadings": loadings, "means": means, "mean": mean})
