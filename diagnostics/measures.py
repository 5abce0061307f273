"""Measures for method studies. They take arrays or pandas objects, and match rows and columns by position."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from multistudy.diagnostics.batches import batch_share, separation, uneven_share, z_scores

__all__ = [
    "batch_separation",
    "batch_signal",
    "covariance_error",
    "f1",
    "frobenius_error",
    "mcc",
    "retained_signal",
    "rv",
    "support_recovery",
    "uneven_variances",
]


def _pair(estimate: ArrayLike, truth: ArrayLike, axes: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Both as arrays, if they agree in shape or in its first `axes`."""
    first = np.asarray(estimate, float)
    second = np.asarray(truth, float)
    if first.shape[:axes] != second.shape[:axes]:
        raise ValueError(f"The shapes {first.shape} and {second.shape} don't match.")
    return first, second


def _inner(first: np.ndarray, second: np.ndarray) -> float:
    """tr(AA'BB'), with no variable × variable array."""
    return float(((first.T @ second) ** 2).sum())


def rv(estimate: ArrayLike, truth: ArrayLike) -> float:
    """Robert and Escoufier's RV coefficient: the cosine between AA' and BB'.

    It ignores the rotation, order, sign and number of the columns.

    Parameters
    ----------
    estimate, truth : arrays (variable, factor)
        A and B, with the same rows.

    Returns
    -------
    float
        From 0, for unrelated columns, to 1.

    Examples
    --------
    >>> rv([[1, 0], [0, 1], [0, 0]], [[0, -2], [2, 0], [0, 0]])
    1.0
    """
    a, b = (matrix.reshape(len(matrix), -1) if matrix.size else matrix for matrix in _pair(estimate, truth, 1))
    return _inner(a, b) and _inner(a, b) / (_inner(a, a) * _inner(b, b)) ** 0.5


def frobenius_error(estimate: ArrayLike, truth: ArrayLike, relative: bool = False) -> float:
    """The Frobenius norm of an estimate's error.

    Parameters
    ----------
    estimate, truth : arrays
        Of one shape.
    relative : bool
        Whether to divide by the norm of `truth`.

    Returns
    -------
    float
        The root of the sum of the squared differences.
    """
    a, b = _pair(estimate, truth)
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) if relative else 1))


def covariance_error(
    loadings: ArrayLike, truth: ArrayLike, noise: ArrayLike = 0, true_noise: ArrayLike = 0, relative: bool = False
) -> float:
    """The Frobenius error of the covariance WW' + diag(noise), without forming it.

    Parameters
    ----------
    loadings, truth : arrays (variable, factor)
        The estimated and the true W. They may have different numbers of factors.
    noise, true_noise : arrays (variable,)
        The estimated and the true noise variances.
    relative : bool
        Whether to divide by the norm of the true covariance.

    Returns
    -------
    float
        The root of the sum of the squared differences.
    """
    a, b = _pair(loadings, truth, 1)
    estimated = a, np.asarray(noise) * np.ones(len(a))
    true = b, np.asarray(true_noise) * np.ones(len(b))

    def inner(a: np.ndarray, u: np.ndarray, b: np.ndarray, v: np.ndarray) -> float:
        return _inner(a, b) + (a**2).sum(1) @ v + (b**2).sum(1) @ u + u @ v

    squared = max(inner(*estimated, *estimated) - 2 * inner(*estimated, *true) + inner(*true, *true), 0)
    return float(np.sqrt(squared / (inner(*true, *true) if relative else 1)))


class _Confusion(NamedTuple):
    """The numbers of true positives, false positives, false negatives and true negatives."""

    found: int
    false: int
    missed: int
    absent: int


def _confusion(selected: ArrayLike, truth: ArrayLike) -> _Confusion:
    a, b = (values != 0 for values in _pair(selected, truth))
    return _Confusion(int((a & b).sum()), int((a & ~b).sum()), int((~a & b).sum()), int((~a & ~b).sum()))


def mcc(selected: ArrayLike, truth: ArrayLike) -> float:
    """Matthews' correlation between a selection and the truth.

    Parameters
    ----------
    selected, truth : arrays
        Of one shape. Whatever is not zero counts as yes.

    Returns
    -------
    float
        From −1 to 1, and 0 if either array is constant.
    """
    found, false, missed, absent = _confusion(selected, truth)
    scale = (found + false) * (found + missed) * (absent + false) * (absent + missed)
    return (found * absent - false * missed) / scale**0.5 if scale else 0.0


def f1(selected: ArrayLike, truth: ArrayLike) -> float:
    """The harmonic mean of a selection's precision and recall.

    Parameters
    ----------
    selected, truth : arrays
        Of one shape. Whatever is not zero counts as yes.

    Returns
    -------
    float
        From 0 to 1, and 1 if there was nothing to find and nothing was selected.
    """
    found, false, missed, _ = _confusion(selected, truth)
    return 2 * found / (2 * found + false + missed) if found + false + missed else 1.0


def support_recovery(loadings: ArrayLike, truth: ArrayLike) -> pd.Series:
    """How well sparse loadings find the true non-zeros, once their factors are matched to the true ones.

    The loadings of a factor too many are all false, and those of one too few are all missed.

    Parameters
    ----------
    loadings, truth : arrays (variable, factor)
        The estimated and the true loadings.

    Returns
    -------
    Series
        The numbers of loadings that were `found`, `false` and `missed`, with `mcc` and `f1`.
    """
    a, b = _pair(loadings, truth, 1)
    factors = max(a.shape[1], b.shape[1])
    a, b = (np.pad(matrix, [(0, 0), (0, factors - matrix.shape[1])]) for matrix in (a, b))
    _, matched = linear_sum_assignment(abs(b.T @ a) / np.linalg.norm(a, axis=0).clip(1e-300), maximize=True)
    a = a[:, matched]
    found, false, missed, _ = _confusion(a, b)
    return pd.Series({"found": found, "false": false, "missed": missed, "mcc": mcc(a, b), "f1": f1(a, b)})


def _coded(labels: Any, rows: int) -> np.ndarray:
    """Numbers as they are, and text or categories as indicators."""
    if labels is None:
        return np.zeros((rows, 0))
    return pd.get_dummies(pd.DataFrame(labels), drop_first=True).to_numpy(float)


def batch_signal(table: ArrayLike, batch: ArrayLike, covariates: ArrayLike | None = None) -> float:
    """The share of the standardised variables' variance that the batches' means account for.

    Parameters
    ----------
    table : array (row, variable)
        The data, before or after correction.
    batch : array (row,)
        Each row's batch.
    covariates : array (row,) or (row, covariate), optional
        Numbers or labels whose effects are set aside first.

    Returns
    -------
    float
        From 0 to 1. Chance alone gives about (batches − 1) / rows.
    """
    x = np.asarray(table, float)
    return batch_share(z_scores(x), pd.factorize(np.asarray(batch))[0], _coded(covariates, len(x)))


def _batch_codes(batch: ArrayLike) -> np.ndarray:
    codes, batches = pd.factorize(np.asarray(batch))
    if len(batches) < 2:
        raise ValueError("This measure compares batches, and there is only one.")
    return codes


def uneven_variances(table: ArrayLike, batch: ArrayLike) -> float:
    """The share of the variables whose variance differs more than twofold between the two largest batches.

    Parameters
    ----------
    table : array (row, variable)
        The data, before or after correction.
    batch : array (row,)
        Each row's batch. There must be two or more.

    Returns
    -------
    float
        From 0 to 1. For Normal data, chance alone gives about 0.07 with 30 rows a batch, and under 0.01 with 60.
    """
    return uneven_share(np.asarray(table, float), _batch_codes(batch))


def batch_separation(table: ArrayLike, batch: ArrayLike) -> float:
    """How poorly the batches mix, by each row's 10 nearest neighbours in the 10 leading principal components.

    Parameters
    ----------
    table : array (row, variable)
        The data, before or after correction.
    batch : array (row,)
        Each row's batch. There must be two or more.

    Returns
    -------
    float
        The shortfall of neighbours from other batches: about 0 if they mix as by chance, and 1 if there are none.
    """
    return separation(z_scores(np.asarray(table, float)), _batch_codes(batch))


def retained_signal(before: ArrayLike, after: ArrayLike, batch: ArrayLike, signal: ArrayLike) -> float:
    """How much of a real effect a correction keeps.

    It is the slope of the effects that anyone would see after correction on those seen within batches before it.

    Parameters
    ----------
    before, after : arrays (row, variable)
        The data before and after correction.
    batch : array (row,)
        Each row's batch.
    signal : array (row,)
        What has the effect, such as case status: numbers or labels.

    Returns
    -------
    float
        1 if all of the effect is kept, and 0 if none is.
    """
    original, corrected = _pair(before, after)
    terms = _coded(signal, len(original))
    codes, batches = pd.factorize(np.asarray(batch))
    deviation = np.nanstd(original, 0)
    deviation = np.where(deviation > 0, deviation, 1.0)

    def effects(x: np.ndarray, others: np.ndarray) -> np.ndarray:
        filled = np.where(np.isnan(x), pd.DataFrame(x).groupby(codes).transform("mean").fillna(0), x)
        coefficients = np.linalg.lstsq(np.c_[terms, others], filled / deviation)[0]
        return (terms - terms.mean(0)) @ coefficients[: terms.shape[1]]

    within_batches = effects(original, np.eye(len(batches))[codes])
    overall = effects(corrected, np.ones(len(corrected)))
    return float((within_batches * overall).sum() / (within_batches**2).sum())
