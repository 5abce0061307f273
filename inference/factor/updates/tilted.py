"""A spike or a slab multiplied by one loading's likelihood, exp(bφ − aφ²/2).

Under each `SlabFamily` the product has moments in closed form, and can be sampled exactly.
It is the variational factor of a loading, and its full conditional.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import erfc, ndtr
from numpyro.distributions import constraints

from multistudy.inference.factor.updates.base import NaturalParameters
from multistudy.models.arrays import Array
from multistudy.models.distributions.spike_slab import mixture_moments
from multistudy.models.priors.spike_slab import SlabFamily


class TiltedMoments(NamedTuple):
    """The normalising constant and the moments of a prior density times the likelihood."""

    log_evidence: Array
    mean: Array
    variance: Array
    statistic: Array  # E T(φ)


def tilt(family: SlabFamily, dispersion: Array | float, likelihood: NaturalParameters) -> TiltedMoments:
    """The moments of a `family`'s density with λ = `dispersion`, times the `likelihood`."""
    if family.laplace:
        return _tilt_laplace(family.moment, dispersion, likelihood)
    return (tilt_normal_mom if family.moment else tilt_normal)(dispersion, likelihood)


def tilt_normal(dispersion: Array | float, likelihood: NaturalParameters) -> TiltedMoments:
    """N(0, λ) times the likelihood is N(m, v), with v = 1/(a + 1/λ) and m = bv."""
    a, b = likelihood
    v = 1 / (a + 1 / dispersion)
    m = b * v
    return TiltedMoments((jnp.log(v / dispersion) + b**2 * v) / 2, m, v, (m**2 + v) / 2)


def tilt_normal_mom(dispersion: Array | float, likelihood: NaturalParameters) -> TiltedMoments:
    """The MOM slab (φ²/λ) N(0, λ) times the likelihood is ∝ φ² N(φ; m, v), with v = 1/(a + 1/λ) and m = bv.

    Its evidence is √(v/λ) exp(m²/2v) (m² + v)/λ, and its moments follow from the Normal's first four.
    """
    a, b = likelihood
    v = 1 / (a + 1 / dispersion)
    m = b * v
    normal_square = m**2 + v
    log_evidence = (jnp.log(v / dispersion * (normal_square / dispersion) ** 2) + b**2 * v) / 2
    mean = m * (1 + 2 * v / normal_square)
    variance = v * (m**4 + 3 * v**2) / normal_square**2
    return TiltedMoments(log_evidence, mean, variance, (mean**2 + variance) / 2)


def _tilt_laplace(moment: bool, dispersion: Array | float, likelihood: NaturalParameters) -> TiltedMoments:
    """A Laplace slab times the likelihood is a mixture of two truncated Normals, times φ² for its MOM form."""
    unit, below, above = _sides(dispersion, likelihood)
    left = _half_moments(moment, below)
    right = _half_moments(moment, above)
    positive = jax.nn.sigmoid(right.log_mass - left.log_mass)
    mean, variance = mixture_moments(positive, left._replace(mean=-left.mean), right)
    constant = (unit / dispersion) ** 3 / 4 if moment else unit / dispersion / 2
    return TiltedMoments(
        jnp.logaddexp(left.log_mass, right.log_mass) + jnp.log(constant),
        unit * mean,
        unit**2 * variance,
        unit * (positive * right.mean + (1 - positive) * left.mean),
    )


def _sides(dispersion: Array | float, likelihood: NaturalParameters) -> tuple[Array, Array, Array]:
    """With |φ| = unit · u: the unit, and the t of `_Half` on the negative and on the positive side."""
    a, b = likelihood
    unit = jax.lax.rsqrt(jnp.maximum(a, 1e-12))
    return unit, (-b - 1 / dispersion) * unit, (b - 1 / dispersion) * unit


class _Half(NamedTuple):
    """The density ∝ u^(2·moment) exp(tu − u²/2) on u > 0."""

    log_mass: Array
    mean: Array
    variance: Array


def _half_moments(moment: bool, t: Array) -> _Half:
    log_mass, ratios = _half_line_integrals(t)
    if moment:
        log_mass += jnp.log(ratios[0] * ratios[1])
        ratios = ratios[2:]
    return _Half(log_mass, ratios[0], ratios[0] * (ratios[1] - ratios[0]))


def _half_line_integrals(t: Array) -> tuple[Array, list[jax.Array]]:
    """log I₀ and the ratios Iₖ / Iₖ₋₁ for k = 1…4, where Iₖ = ∫₀^∞ uᵏ exp(tu − u²/2) du.

    Iₖ₊₁ = t Iₖ + k Iₖ₋₁ cancels badly for very negative t, where it runs backwards instead.
    """
    far = t < -6
    near_t = jnp.where(far, 0.0, t)
    log_near = near_t**2 / 2 + jnp.log(math.sqrt(math.pi / 2) * erfc(-near_t / math.sqrt(2)))
    forward = [near_t + jnp.exp(-log_near)]
    for k in (1, 2, 3):
        forward.append(near_t + k / forward[-1])

    far_t = jnp.where(far, t, -6.0)
    depth = 16
    backward = [2 * depth / (jnp.sqrt(far_t**2 + 4 * depth) - far_t)]
    for k in range(depth - 1, -1, -1):
        backward.insert(0, max(k, 1) / (backward[0] - far_t))

    ratios = [jnp.where(far, back, forth) for back, forth in zip(backward[1:5], forward, strict=True)]
    return jnp.where(far, jnp.log(backward[0]), log_near), ratios


def _half_quantile(moment: bool, t: Array, survival: Array) -> Array:
    """Invert the survival function of `_Half`. Its logarithm is concave, so Newton's method converges."""
    whole = _half_moments(moment, t)
    target = whole.log_mass + jnp.log(survival)

    def newton(_: int, u: Array) -> Array:
        log_mass, (first, second, *_rest) = _half_line_integrals(t - u)
        weight = u**2 + 2 * u * first + first * second if moment else 1.0
        log_tail = log_mass + jnp.log(weight)
        inverse_hazard = jnp.exp(log_tail) / (u**2 if moment else 1.0)
        return u + (t * u - u**2 / 2 + log_tail - target) * inverse_hazard

    return jax.lax.fori_loop(0, 20, newton, whole.mean)


def normals_needed(family: SlabFamily) -> int:
    """How many standard Normal numbers make one `Tilted` draw."""
    if family.laplace:
        return 2
    return 3 if family.moment else 1


class Tilted(dist.Distribution):
    """The distribution ∝ a `family`'s density with λ = `dispersion`, times the `likelihood`."""

    pytree_data_fields = ("dispersion", "likelihood")
    pytree_aux_fields = ("family",)
    support = constraints.real

    def __init__(self, family: SlabFamily, dispersion: Array | float, likelihood: NaturalParameters) -> None:
        self.family = family
        self.dispersion = dispersion
        self.likelihood = likelihood
        super().__init__(batch_shape=jnp.broadcast_shapes(jnp.shape(dispersion), *map(jnp.shape, likelihood)))

    def log_prob(self, value: Array) -> jax.Array:
        """The log density at `value`."""
        a, b = self.likelihood
        log_prior = self.family.distribution(self.dispersion).log_prob(value)
        log_evidence = tilt(self.family, self.dispersion, self.likelihood).log_evidence
        return log_prior + b * value - a * value**2 / 2 - log_evidence

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Exact draws."""
        return self.from_normals(jax.random.normal(key, (normals_needed(self.family), *self.shape(sample_shape))))

    def from_normals(self, normals: Array) -> Array:
        """Exact draws, each made from the standard `normals` that lie along the first axis."""
        moment = self.family.moment
        u = normals[0]
        uniforms = ndtr(normals[1:])
        if self.family.laplace:
            unit, below, above = _sides(self.dispersion, self.likelihood)
            log_odds = _half_moments(moment, above).log_mass - _half_moments(moment, below).log_mass
            positive = uniforms[0] < jax.nn.sigmoid(log_odds)
            size = unit * _half_quantile(moment, jnp.where(positive, above, below), ndtr(u))
            return jnp.where(positive, size, -size)

        unit = jax.lax.rsqrt(self.likelihood.precision + 1 / self.dispersion)
        t = self.likelihood.information * unit
        if moment:
            # The target is ∝ (t + u)² N(u). Folded, that is (t² + u²) N(u), a mixture of χ₁ and χ₃ for |u|.
            # A uniform that chose χ₃ is reused for its other two squares. The sign follows from the unfolded density.
            u = jnp.sqrt(u**2 - 2 * jnp.log(jnp.minimum(uniforms[0] * (1 + t**2), 1.0)))
            u = jnp.where(uniforms[1] * 2 * (t**2 + u**2) < (t + u) ** 2, u, -u)
        return unit * (t + u)
