"""The updates of the Normal likelihood: what the engines regress, and the noise precisions τ."""

import math

import numpy as np

from multistudy.inference.conjugate import Gamma
from multistudy.models.arrays import Array
from multistudy.models.base import Observations
from multistudy.models.likelihoods import NormalLikelihood

NOISE_FLOOR = 1e-4  # the least noise variance of a standardised variable, under maximum likelihood
KNOWN = 1e6  # the shape of a Gamma factor that stands for a fixed value


def working_response(observations: Observations) -> np.ndarray:
    """The values (n, p) that are regressed on the covariates and the scores: the data less any offset."""
    return observations.x if observations.offset is None else observations.x - observations.offset


def update_precision(likelihood: NormalLikelihood, counts: Array, residual_squares: Array) -> Gamma:
    """The distribution of each τ_sj, given the number n of observed cells and their expected residual sum of squares.

        Gamma(shape + n/2, rate + RSS/2)

    It is VI's q(τ) and, given drawn weights and scores, the Gibbs sampler's full conditional.
    EM takes its mean, (shape + n/2) / (rate + RSS/2), which is the mode in log τ.
    """
    if likelihood.precision_prior is None:
        counts = counts + 1e-12  # a variable that a study never measured stays at the floor
        return Gamma(counts / 2, residual_squares.clip(NOISE_FLOOR * counts) / 2)
    shape, rate = likelihood.precision_prior
    return Gamma(shape + counts / 2, rate + residual_squares / 2)


def held(precision: Array) -> Gamma:
    """Factors that keep the `precision` as it is: for counts and ordinal answers, whose own updates set it."""
    return Gamma(KNOWN + 0 * precision, KNOWN / precision)


def expected_log_likelihood(precision: Gamma, counts: Array, residual_squares: Array) -> Array:
    """E log p(x | weights, scores, τ), summed over all the cells."""
    return (counts * (precision.expected_log - math.log(2 * math.pi)) - precision.mean * residual_squares).sum() / 2


def precision_divergence(likelihood: NormalLikelihood, precision: Gamma) -> Array | float:
    """The divergence of all the precisions from their prior."""
    if likelihood.precision_prior is None:
        return 0.0
    return precision.kl_divergence(*likelihood.precision_prior).sum()
