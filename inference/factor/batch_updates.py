"""The updates of the batch effects (see `models/batch_effects.py`), given the scores' sufficient statistics.

Ω and τ are conjugate. The gains, the noise ratios and the levels move by a `DeviationUpdate`: VI keeps them as point
estimates and steps towards their mode, and the Gibbs sampler draws them. Both use the same conditional densities.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from multistudy.inference.conjugate import Gamma
from multistudy.inference.factor.state import EFFECTS, SHARED, State
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.inference.factor.updates.deviations import DeviationUpdate
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
from multistudy.models.batch_effects import DEVIATIONS, BatchEffects, BatchPrior

LEAST_NOISE = 1e-10  # of a standardised cell. It keeps the levels finite in a study whose rows are all alike.


def _log_prior(deviations: Array, width: Array) -> Array:
    return -((deviations / width) ** 2) / 2


def log_prior_of_deviations(batch: BatchEffects, prior: BatchPrior) -> Array:
    """The log prior density of the gains, the noise ratios and the levels."""
    total = jnp.zeros(())
    for name in DEVIATIONS:
        deviations = getattr(batch, name)
        width = getattr(prior, name)
        total += _log_prior(deviations, width).sum() - deviations.size * jnp.log(width * math.sqrt(2 * math.pi))
    return total


# The gains and the noise


class SignalSums(NamedTuple):
    """Sums over each study's rows, (S, p), of the residual e, the covariates' part V and the shared factors' part F."""

    residual: Array  # Σ E e²
    effect_residual: Array  # Σ E V e
    factor_residual: Array  # Σ E F e
    effect: Array  # Σ E V²
    effect_factor: Array  # Σ E V F
    factor: Array  # Σ E F²

    def residual_after(self, effect_change: Array, factor_change: Array) -> Array:
        """Σ E e², were V and F multiplied by the exponentials of these changes."""
        v = jnp.expm1(effect_change)
        f = jnp.expm1(factor_change)
        linear = v * self.effect_residual + f * self.factor_residual
        quadratic = v**2 * self.effect + 2 * v * f * self.effect_factor + f**2 * self.factor
        return (self.residual - 2 * linear + quadratic).clip(0)


def signal_sums(totals: Totals, statistics: SufficientStats, state: State) -> SignalSums:
    """All that the likelihood of the gains and of the noise depends on."""
    assert state.batch_prior is not None
    second_moments = statistics.second_moments(totals)
    place = np.arange(state.score_span.stop)[:, None]
    is_effect, is_factor = ((place >= state.spans[n].start) & (place < state.spans[n].stop) for n in (EFFECTS, SHARED))
    slope = jnp.zeros(statistics.cross.shape[1:]).at[state.spans[EFFECTS]].set(state.batch_prior.slope)

    def of_study(study: Array) -> SignalSums:
        def times_gram(weights: Array) -> Array:
            return statistics.cross[study] - statistics.residual_cross(totals, study, weights)

        weights = state.of_study(study)
        residual_cross = statistics.residual_cross(totals, study, weights.mean)
        doubt = second_moments[study] * weights.variance
        effect = weights.mean * is_effect + slope
        factor = weights.mean * is_factor
        effect_cross = times_gram(effect) if totals.terms else jnp.zeros(())
        terms = SignalSums(
            residual=doubt - weights.mean * (statistics.cross[study] + residual_cross),
            effect_residual=effect * residual_cross - doubt * is_effect,
            factor_residual=factor * residual_cross - doubt * is_factor,
            effect=effect * effect_cross + doubt * is_effect,
            effect_factor=factor * effect_cross,
            factor=factor * times_gram(factor) + doubt * is_factor,
        )
        return SignalSums(*(term.sum(0) for term in terms))

    sums = jax.lax.map(of_study, jnp.arange(len(totals.sizes)))
    return sums._replace(residual=totals.squares + sums.residual + LEAST_NOISE * totals.counts)


def update_gains(
    update: DeviationUpdate, totals: Totals, sums: SignalSums, batch: BatchEffects, prior: BatchPrior
) -> tuple[BatchEffects, Array]:
    """Update the effects' levels and then the gains. Also returns the residual squares (S, p) that they leave."""
    precision = batch.precision

    # The likelihood of a level is quadratic in exp(change) − 1, so the variables can be summed first.
    linear = (precision * sums.effect_residual).sum(1, keepdims=True)
    quadratic = (precision * sums.effect).sum(1, keepdims=True)

    def of_level(change: Array) -> Array:
        log_likelihood = jnp.expm1(change) * (linear - jnp.expm1(change) * quadratic / 2)
        return log_likelihood + _log_prior(batch.effect_level + change, prior.effect_level)

    level_change = update(of_level, linear.shape, prior.shares) if totals.terms else jnp.zeros(linear.shape)

    # A gain scales the noise too. So far as the data fix the noise, r has to give way, or the gain could hardly move.
    noise_information = totals.sizes.mean() / 2
    give = noise_information / (noise_information + prior.log_noise**-2)

    def of_gain(change: Array) -> Array:
        log_precision_change = -2 * (1 - give) * change
        squares = sums.residual_after(level_change + change, change)
        log_likelihood = (
            totals.counts * log_precision_change - precision * jnp.exp(log_precision_change) * squares
        ) / 2
        of_noise = _log_prior(batch.log_noise - 2 * give * change, prior.log_noise)
        return log_likelihood + of_noise + _log_prior(batch.log_gain + change, prior.log_gain)

    change = update(of_gain, precision.shape, prior.shares)
    updated = batch._replace(
        effect_level=batch.effect_level + level_change,
        log_gain=batch.log_gain + change,
        log_noise=batch.log_noise - 2 * give * change,
    )
    return updated, sums.residual_after(level_change + change, change)


def update_noise_ratios(
    update: DeviationUpdate, totals: Totals, residual_squares: Array, batch: BatchEffects, prior: BatchPrior
) -> BatchEffects:
    """Update the noise's levels, its ratios, and then the split between the two."""

    def change_of(name: str, counts: Array, scaled_squares: Array) -> Array:
        def log_density(change: Array) -> Array:
            log_likelihood = -(counts * change + scaled_squares * jnp.exp(-change)) / 2
            return log_likelihood + _log_prior(getattr(batch, name) + change, getattr(prior, name))

        return update(log_density, scaled_squares.shape, prior.shares)

    scaled_squares = residual_squares * batch.precision
    counts = jnp.broadcast_to(totals.counts, scaled_squares.shape)
    level_change = change_of("noise_level", counts.sum(1, keepdims=True), scaled_squares.sum(1, keepdims=True))
    change = change_of("log_noise", counts, scaled_squares * jnp.exp(-level_change))
    level = batch.noise_level + level_change
    ratios = batch.log_noise + change

    # Only the priors say how much of a study's noise is its level, so the two steps above would crawl along that.
    def of_transfer(transfer: Array) -> Array:
        of_ratios = totals.variables * _log_prior(ratios.mean(1, keepdims=True) - transfer, prior.log_noise)
        return of_ratios + _log_prior(level + transfer, prior.noise_level)

    transfer = update(of_transfer, level.shape, prior.shares)
    return batch._replace(noise_level=level + transfer, log_noise=ratios - transfer)


def pooled_sums(totals: Totals, residual_squares: Array, batch: BatchEffects) -> tuple[Array, Array]:
    """The cells and the residual squares (p,) of all the studies, on the scale of τ: what its Gamma update takes."""
    return totals.counts.sum(0) * jnp.ones(totals.variables), (residual_squares * batch.relative_precision).sum(0)


def in_each_study(variable_precision: Gamma, batch: BatchEffects) -> Gamma:
    """The factors (S, p) that a factor of τ implies for the studies' noise precisions."""
    rate = variable_precision.rate / batch.relative_precision
    return type(variable_precision)(jnp.broadcast_to(variable_precision.shape, rate.shape), rate)


# The variances along the factors


class WishartConditional(NamedTuple):
    """Each study's Ω ~ Wishart(freedom, rate⁻¹), with the rate as its eigenvalues and eigenvectors."""

    freedom: Array  # (S, 1)
    values: Array  # (S, K)
    vectors: Array  # (S, K, K)
    active: Array  # (K,): Ω is the identity for the other columns
    log_evidence: Array  # the log density of all the shared scores with Ω integrated out, over that under N(0, I)

    def _rate_to_the(self, power: float) -> Array:
        return self.vectors * self.values[:, None] ** power @ self.vectors.mT

    def _padded(self, matrices: Array) -> Array:
        return jnp.where(self.active[:, None] & self.active, matrices, jnp.eye(len(self.active)))

    @property
    def mean(self) -> Array:
        """E Ω."""
        return self._padded(self.freedom[..., None] * self._rate_to_the(-1))

    def draw(self, pool: RandomPool) -> Array:
        """A draw of Ω."""
        root = self._rate_to_the(-0.5) @ pool.wishart_roots(self.freedom[:, 0], len(self.active))
        return self._padded(root @ root.mT)


def update_factor_levels(
    update: DeviationUpdate, totals: Totals, statistics: SufficientStats, state: State
) -> tuple[BatchEffects, WishartConditional]:
    """Update the factors' levels with Ω integrated out, and give the conditional of Ω that follows."""
    batch = state.batch
    prior = state.batch_prior
    assert batch is not None and prior is not None
    (active,) = state.loadings.active
    span = state.spans[SHARED]
    squares, vectors = jnp.linalg.eigh(statistics.gram[:, span, span] * (active[:, None] & active))
    rows = totals.sizes[:, None]
    nu = prior.factor_rows + active.sum()

    def log_likelihood(level: Array) -> Array:
        log_determinant = jnp.log1p(squares * jnp.exp(-level) / nu).sum(1, keepdims=True)
        return -(rows * active.sum() * level + (nu + rows) * log_determinant) / 2

    def log_density(change: Array) -> Array:
        level = batch.factor_level + change
        return log_likelihood(level) + _log_prior(level, prior.factor_level)

    level = batch.factor_level + update(log_density, rows.shape, prior.shares)
    k = jnp.arange(len(active))
    normaliser = gammaln((nu + rows - k) / 2) - gammaln((nu - k) / 2) - rows / 2 * jnp.log(nu / 2)
    log_evidence = log_likelihood(level).sum() + jnp.where(active, normaliser, 0.0).sum() + squares.sum() / 2
    conditional = WishartConditional(nu + rows, nu + squares * jnp.exp(-level), vectors, active, log_evidence)
    return batch._replace(factor_level=level), conditional


def log_score_ratio(totals: Totals, statistics: SufficientStats, state: State) -> Array:
    """The log density of all the scores under their studies' present precisions, over that under N(0, I)."""
    precision = state.score_precision
    gram = statistics.gram[:, state.score_span, state.score_span]
    change = precision - jnp.eye(precision.shape[1])
    return (totals.sizes @ jnp.linalg.slogdet(precision).logabsdet - (change * gram).sum()) / 2
