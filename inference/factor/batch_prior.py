"""Starting the batch effects, and learning the widths of their prior by empirical Bayes.

Each study's own unshrunken estimate of a deviation has a known sampling error. What the estimates scatter beyond that
is the prior's width. It is learned before the search for the factors and after it, and is a constant of every fit.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from multistudy.inference.factor.batch_updates import SignalSums
from multistudy.inference.factor.shrinkage import between_variance, study_levels
from multistudy.inference.factor.state import SHARED, State
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.models.arrays import Array
from multistudy.models.batch_effects import BatchEffects, BatchPrior

NARROWEST = 0.01  # of a gain's or a level's prior
NARROWEST_NOISE = 0.03
FEWEST_FACTOR_ROWS, MOST_FACTOR_ROWS = 2.0, 2500.0  # a tighter prior would change little, and slow NUTS


class OwnEstimates(NamedTuple):
    """What each study's rows alone say about its deviations, by one step of Fisher's scoring; and how precisely."""

    log_gain: Array
    gain_information: Array
    log_noise: Array  # of g² r, which the residuals show whatever the gain is
    effect_level: Array
    effect_information: Array

    @classmethod
    def of(cls, totals: Totals, sums: SignalSums, batch: BatchEffects) -> "OwnEstimates":
        """The estimates, from the `sums` that were taken at the values in `batch`."""
        precision = batch.precision
        information = (precision * (sums.effect + 2 * sums.effect_factor + sums.factor)).clip(1e-9)
        log_gain = batch.log_gain + precision * (sums.effect_residual + sums.factor_residual) / information
        excess = jnp.where(totals.counts > 0, precision * sums.residual / totals.counts.clip(1e-9) - 1, 0.0)
        effect_information = (precision * sums.effect).sum(1, keepdims=True).clip(1e-9)
        effect_score = (precision * sums.effect_residual).sum(1, keepdims=True)
        return cls(
            log_gain,
            information,
            2 * batch.log_gain + batch.log_noise + excess.clip(max=3),
            batch.effect_level + effect_score / effect_information,
            effect_information,
        )


def overall_levels(totals: Totals, prior: BatchPrior) -> np.ndarray:
    """The logarithm of each study's variance, over all its variables and against the average study's, (S, 1)."""
    freedom = (np.broadcast_to(totals.counts, totals.squares.shape) - 1).clip(0).sum(1, keepdims=True)
    squares = np.asarray(totals.squares).sum(1, keepdims=True)
    levels = np.log(np.where(squares > 0, squares, 1.0) / np.where(squares > 0, freedom.clip(1), 1.0))
    return levels - (prior.shares * levels).sum()


def with_batch_effects(state: State, totals: Totals, prior: BatchPrior, variable_precision: Array) -> State:
    """`state` with batch effects that start at each study's overall scale."""
    levels = overall_levels(totals, prior)
    zeros = np.zeros(totals.squares.shape)
    identities = np.tile(np.eye(state.loadings.width), (len(levels), 1, 1))
    effect_level = levels / 2 * bool(totals.terms)
    batch = BatchEffects(zeros, zeros, effect_level, levels, levels, identities, variable_precision)
    return state._replace(batch_prior=prior).with_batch(batch)


def learn_prior(totals: Totals, statistics: SufficientStats, own: OwnEstimates, state: State, shapes: bool) -> State:
    """`state` with the prior's widths estimated. Unless `shapes`, Ω stays near I.

    A further study's deviations are measured from the known studies' average, and its levels stay free.
    """
    batch = state.batch
    prior = state.batch_prior
    assert batch is not None and prior is not None
    centre = bool(prior.shares.any())

    def width(estimates: Array, information: Array, least: float) -> np.float64:
        return np.sqrt(max(between_variance(np.asarray(estimates), np.asarray(information), centre), least**2))

    def width_beyond_levels(estimates: Array, information: Array, least: float) -> np.float64:
        return width(estimates - study_levels(np.asarray(estimates), np.asarray(information)), information, least)

    noise_information = (np.broadcast_to(totals.counts, totals.squares.shape) - 1).clip(1e-9) / 2
    gain_width = width_beyond_levels(own.log_gain, own.gain_information, NARROWEST)
    # The residuals show g² r. Where a variable has no signal, its gain is known only from its prior.
    gain_variance = 1 / (own.gain_information + gain_width**-2)
    log_ratio = own.log_noise - 2 * gain_variance * own.gain_information * own.log_gain
    ratio_information = 1 / (1 / noise_information + 4 * gain_variance)
    noise_width = width_beyond_levels(log_ratio, ratio_information, NARROWEST_NOISE)
    learned = prior._replace(log_gain=gain_width, log_noise=noise_width)
    if centre:
        noise_level = batch.noise_level + study_levels(np.asarray(own.log_noise), noise_information)
        learned = learned._replace(
            effect_level=width(own.effect_level, own.effect_information, NARROWEST),
            noise_level=width(noise_level, noise_information.sum(1, keepdims=True), NARROWEST),
        )

    if factors := state.structure.shared:
        rows = totals.sizes[:, None]
        span = slice(state.spans[SHARED].start, state.spans[SHARED].start + factors)
        covariance = np.asarray(statistics.gram)[:, span, span] / (rows * np.exp(batch.factor_level))[..., None]
        if centre:
            size = np.trace(covariance, axis1=1, axis2=2)[:, None]
            level = batch.factor_level + size / (prior.shares * size).sum() - 1
            learned = learned._replace(factor_level=width(level, rows * factors / 2, NARROWEST))
        if shapes:
            nu = worth_in_rows(covariance, rows, centre)
            learned = learned._replace(factor_rows=np.maximum(nu - factors, FEWEST_FACTOR_ROWS))
    return state._replace(batch_prior=learned)


def worth_in_rows(covariance: Array, rows: Array, centre: bool) -> np.float64:
    """The ν of a Wishart(ν, I/ν) that scatters as the studies' `covariance`s do, beyond the chance of their `rows`."""
    # An entry off the diagonal has the variance 1/ν, and one on it twice that.
    k, m = np.tril_indices(covariance.shape[1])
    entries = (covariance[:, k, m] - (k == m)) / np.sqrt(1 + (k == m))
    variance = between_variance(np.asarray(entries), np.asarray(rows) * np.ones(len(k)), centre)
    return 1 / np.maximum(variance, 1 / MOST_FACTOR_ROWS)
