"""Measures for method studies. They take arrays or pandas objects, and match rows and columns by position."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from multistudy.diagnostics.batches import batch_share, z_scores

__all__ = [
    "batch_signal",
    "covariance_error",
    "f1",
    "frobenius_error",
    "mcc",
    "retained_signal",
    "rv",
    "support_recovery",
]


def _pair(estimate: ArrayLike, truth: ArrayLike, axes: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Both as arrays, if they agree in shape or in its first `axes`."""
    first, second = np.asarray(estimate, float), np.asarray(truth, float)
    if first.shape[:axes] != second.shape[:axes]:
        raise ValueError(f"The shapes {first.shape} and {second.shape} don't match.")
    return first, second


def _inner(first: np.ndarray, second: np.ndarray) -> float:
    """tr(AA'BB'), with no variable × variable array."""
    return float(((first.T @ second) ** 2).sum())


def rv(estimate: ArrayLike, truth: ArrayLike) -> float:
    """Robert and Escoufier's RV coefficient of two matrices with the same rows, from 0 to 1.

    It is the cosine between AA' and BB', so it ignores the rotation, order, sign and number of columns.
    """
    a, b = (matrix.reshape(len(matrix), -1) if matrix.size else matrix for matrix in _pair(estimate, truth, 1))
    return _inner(a, b) and _inner(a, b) / (_inner(a, a) * _inner(b, b)) ** 0.5


def frobenius_error(estimate: ArrayLike, truth: ArrayLike, relative: bool = False) -> float:
    """‖estimate − truth‖, over ‖truth‖ if `relative`."""
    a, b = _pair(estimate, truth)
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) if relative else 1))


def covariance_error(
    loadings: ArrayLike, truth: ArrayLike, noise: ArrayLike = 0, true_noise: ArrayLike = 0, relative: bool = False
) -> float:
    """The `frobenius_error` of WW' + diag(noise), for loadings W (variable × factor), without forming it."""
    a, b = _pair(loadings, truth, 1)
    ours, true = (a, np.asarray(noise) * np.ones(len(a))), (b, np.asarray(true_noise) * np.ones(len(b)))

    def inner(a: np.ndarray, u: np.ndarray, b: np.ndarray, v: np.ndarray) -> float:
        return _inner(a, b) + (a**2).sum(1) @ v + (b**2).sum(1) @ u + u @ v

    squared = max(inner(*ours, *ours) - 2 * inner(*ours, *true) + inner(*true, *true), 0)
    return float(np.sqrt(squared / (inner(*true, *true) if relative else 1)))


def _counts(selected: ArrayLike, truth: ArrayLike) -> tuple[int, int, int, int]:
    """True positives, false positives, false negatives and true negatives. Whatever is not zero counts as yes."""
    a, b = (values != 0 for values in _pair(selected, truth))
    return int((a & b).sum()), int((a & ~b).sum()), int((~a & b).sum()), int((~a & ~b).sum())


def mcc(selected: ArrayLike, truth: ArrayLike) -> float:
    """Matthews' correlation between what was selected and what is not zero in truth; 0 if either is constant."""
    hit, false, missed, absent = _counts(selected, truth)
    scale = (hit + false) * (hit + missed) * (absent + false) * (absent + missed)
    return (hit * absent - false * missed) / scale**0.5 if scale else 0.0


def f1(selected: ArrayLike, truth: ArrayLike) -> float:
    """The harmonic mean of precision and recall; 1 if there was nothing to find and nothing was selected."""
    hit, false, missed, _ = _counts(selected, truth)
    return 2 * hit / (2 * hit + false + missed) if hit + false + missed else 1.0


def support_recovery(loadings: ArrayLike, truth: ArrayLike) -> pd.Series:
    """How well sparse loadings (variable × factor) find the true non-zeros, once factors are matched to true ones.

    The loadings of a factor too many are all false, and those of one too few are all missed.
    """
    a, b = _pair(loadings, truth, 1)
    a, b = (np.pad(matrix, [(0, 0), (0, max(a.shape[1], b.shape[1]) - matrix.shape[1])]) for matrix in (a, b))
    a = a[:, linear_sum_assignment(abs(b.T @ a) / np.linalg.norm(a, axis=0).clip(1e-300), maximize=True)[1]]
    hit, false, missed, _ = _counts(a, b)
    return pd.Series({"found": hit, "false": false, "missed": missed, "mcc": mcc(a, b), "f1": f1(a, b)})


def _coded(labels: Any, rows: int) -> np.ndarray:
    """Numbers as they are, and text or categories as indicators."""
    if labels is None:
        return np.zeros((rows, 0))
    return pd.get_dummies(pd.DataFrame(labels), drop_first=True).to_numpy(float)


def batch_signal(table: ArrayLike, batch: ArrayLike, covariates: ArrayLike | None = None) -> float:
    """The share of the standardised variables' variance that batch means account for, beyond any `covariates`.

    Chance alone gives about (batches − 1) / rows.
    """
    x = np.asarray(table, float)
    return batch_share(z_scores(x), pd.factorize(np.asarray(batch))[0], _coded(covariates, len(x)))


def retained_signal(before: ArrayLike, after: ArrayLike, batch: ArrayLike, signal: ArrayLike) -> float:
    """How much of the effect of `signal`, such as case status, a correction keeps: 1 is all, and 0 is none.

    It is the slope of the effects that anyone would see `after` on those that are seen within batches `before`.
    """
    first, second = _pair(before, after)
    terms, batches = _coded(signal, len(first)), np.eye(len(set(codes := pd.factorize(np.asarray(batch))[0])))[codes]
    spread = np.where((spread := np.nanstd(first, 0)) > 0, spread, 1.0)

    def effects(x: np.ndarray, others: np.ndarray) -> np.ndarray:
        filled = np.where(np.isnan(x), pd.DataFrame(x).groupby(codes).transform("mean").fillna(0), x)
        return (terms - terms.mean(0)) @ np.linalg.lstsq(np.c_[terms, others], filled / spread)[0][: terms.shape[1]]

    was, now = effects(first, batches), effects(second, np.ones(len(second)))
    return float((was * now).sum() / (was**2).sum())
