"""Batch correction: the rows of one batch, as they would be in another."""

from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    """What sets a batch apart, for each variable."""

    mean: np.ndarray  # at the average covariates
    noise: np.ndarray  # the variance


def average_batch(means: np.ndarray, noise: np.ndarray, sizes: np.ndarray, counts: np.ndarray) -> Batch:
    """The size-weighted mean of the batches' `means` (S, p), and their `noise` pooled over the observed `counts`."""
    return Batch(np.average(means, 0, sizes), (noise * counts).sum(0) / counts.sum(0).clip(1))


def correct(
    x: np.ndarray, fitted: np.ndarray, unwanted: np.ndarray, batch: Batch, target: Batch, varies: np.ndarray
) -> np.ndarray:
    """Move rows of one batch to the `target`, in any units.

        corrected = fitted − unwanted − mean + target mean + (x − fitted) √(target noise / noise)

    Parameters
    ----------
    x, fitted : arrays (n, p)
        The data, and their noise-free mean.
    unwanted : array (n, p)
        The part of `fitted` to take out, beyond the batch's mean: its own factors, and covariates to remove.
    batch, target : Batch
        The rows' own batch, and the one that they are to resemble.
    varies : array of bool (p,)
        Whether the batch has more than one value of a variable. One that doesn't is only shifted,
        since rescaling its residual would give it the factors' values.
    """
    has_noise = batch.noise > 0
    stretch = np.sqrt(np.divide(target.noise, batch.noise, out=np.ones(len(has_noise)), where=has_noise))
    removed = x - fitted
    removed *= 1 - stretch
    removed += unwanted
    removed *= varies
    removed += batch.mean - target.mean
    return np.subtract(x, removed, out=removed)
