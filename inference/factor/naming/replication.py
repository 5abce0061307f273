"""Axes that replicate: the varimax axes of many half-samples, matched and averaged. Loadings are (K, p).

Tucker's congruence of two loading vectors is their cosine. That between the two halves of a split shows how well half
the rows pin an axis down, and the Spearman-Brown formula carries it over to all the rows.
"""

from typing import NamedTuple

import numpy as np

from multistudy.inference.factor.naming.rows import SEED, SampledRows, leading_axes
from multistudy.inference.factor.rotation import varimax

RELIABLE = 0.7  # the least reliability of a named factor
FEWEST_SPLITS, MOST_SPLITS = 8, 32
MOST_ROTATED = 2000  # variables, from which the varimax rotation is found


class Axes(NamedTuple):
    """Varimax axes, averaged over half-samples."""

    loadings: np.ndarray  # (K, p)
    reliability: np.ndarray  # (K,): the congruence to expect between the fits to two such tables


def congruence(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tucker's congruence of each row of `first` with each row of `second`."""
    return _unit(first) @ _unit(second).T


def match(target: np.ndarray, loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `target`, the place of its own match among as many or more `loadings`, and their congruence."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    pairs = congruence(target, loadings)
    rows, places = linear_sum_assignment(abs(pairs), maximize=True)
    return places, pairs[rows, places]


def average_axes(rows: SampledRows, count: int, noise: np.ndarray) -> Axes:
    """So many axes of `rows` that have these `noise` variances, with their reliability.

    More splits are made while some axis is too near `RELIABLE` to tell.
    """
    x = rows.evened()
    rng = np.random.default_rng(SEED)
    average = _varimax_axes(x, count, noise)
    solutions: list[np.ndarray] = []
    while True:
        for _ in range(FEWEST_SPLITS):
            solutions += [_varimax_axes(x[half], count, noise) for half in rows.halves(rng)]
        for _ in range(3):
            matched = np.stack([_in_order_of(average, solution) for solution in solutions])
            average = matched.mean(0)

        agreement = (_unit(matched[::2]) * _unit(matched[1::2])).sum(2)
        mean = agreement.mean(0)
        error = agreement.std(0) / np.sqrt(len(agreement))
        low, reliability, high = (_spearman_brown(mean + z * error, 2 / rows.share) for z in (-2, 0, 2))
        if len(agreement) >= MOST_SPLITS or not ((low < RELIABLE) & (high > RELIABLE)).any():
            return Axes(average.astype(float), reliability)


def _varimax_axes(x: np.ndarray, count: int, noise: np.ndarray) -> np.ndarray:
    _, loadings = leading_axes(x, count, noise)
    strongest = np.argsort((loadings**2).sum(0))[-MOST_ROTATED:]
    return varimax(loadings[:, strongest]).astype(np.float32) @ loadings


def _in_order_of(target: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    places, congruences = match(target, loadings)
    return np.copysign(np.float32(1), congruences)[:, None] * loadings[places]


def _unit(loadings: np.ndarray) -> np.ndarray:
    return loadings / np.linalg.norm(loadings, axis=-1, keepdims=True).clip(1e-20)


def _spearman_brown(reliability: np.ndarray, times: float) -> np.ndarray:
    """The reliability with so many `times` the rows."""
    reliability = reliability.astype(float).clip(0, 1)
    return times * reliability / (1 + (times - 1) * reliability)
