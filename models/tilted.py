"""Spikes and slabs multiplied by one loading's Gaussian likelihood, exp(bφ − aφ²/2).

Each of the four shapes has the form

    p(φ | λ) ∝ φ^(2·moment) λ^(−power) exp(−T(φ) / λ)

with T = φ²/2 (Normal; λ is a variance) or T = |φ| (Laplace; λ is a scale). So a Gamma prior on 1/λ
is conjugate, and the product with the likelihood has closed-form moments.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import erfc, ndtr
from numpyro.distributions import constraints

from multistudy.models.arrays import Array
from multistudy.models.distributions import LaplaceMOM, NormalMOM, mixture_moments


class Tilt(NamedTuple):
    """The normalising constant and moments of a prior density times the likelihood."""

    log_evidence: Array
    mean: Array
    variance: Array
    statistic: Array  # E T(φ)


@dataclass(frozen=True)
class Shape:
    """One of the Normal and Laplace densities or their moment (MOM) forms."""

    laplace: bool = False
    moment: bool = False

    @property
    def degree(self) -> int:
        """T(cφ) = c^degree T(φ)."""
        return 1 if self.laplace else 2

    @property
    def power(self) -> float:
        return (3 if self.moment else 1) / self.degree

    @property
    def normals(self) -> int:
        """How many standard Normal draws make one `Tilted` draw."""
        return 2 if self.laplace else 3 if self.moment else 1

    def statistic(self, value: Array) -> Array:
        return value.__array_namespace__().abs(value) ** self.degree / self.degree

    def distribution(self, width: Array | float) -> dist.Distribution:
        """The density with λ = `width`."""
        if self.laplace:
            return LaplaceMOM(width) if self.moment else dist.Laplace(0.0, width)
        return NormalMOM(width**0.5) if self.moment else dist.Normal(0.0, width**0.5)

    def tilt(self, width: Array | float, a: Array, b: Array) -> Tilt:
        if self.laplace:
            return _tilt_laplace(self.moment, width, a, b)
        v = 1 / (a + 1 / width)
        mean, variance = b * v, v
        squared_constant = v / width
        if self.moment:
            second = mean**2 + v
            squared_constant *= (second / width) ** 2
            mean, variance = mean * (1 + 2 * v / second), v * (mean**4 + 3 * v**2) / second**2
        return Tilt((jnp.log(squared_constant) + b**2 * v) / 2, mean, variance, (mean**2 + variance) / 2)


class _Half(NamedTuple):
    """The density ∝ u^(2·moment) exp(tu − u²/2) on u > 0."""

    log_mass: Array
    mean: Array
    variance: Array


def _half_line(t: Array) -> tuple[Array, list[jax.Array]]:
    """log I₀ and the ratios Iₖ / Iₖ₋₁ for k = 1…4, where Iₖ = ∫₀^∞ uᵏ exp(tu − u²/2) du.

    Iₖ₊₁ = t Iₖ + k Iₖ₋₁ cancels badly for very negative t, where it runs backwards instead.
    """
    far = t < -6
    near_t, far_t = jnp.where(far, 0.0, t), jnp.where(far, t, -6.0)
    log_near = near_t**2 / 2 + jnp.log(math.sqrt(math.pi / 2) * erfc(-near_t / math.sqrt(2)))
    forward = [near_t + jnp.exp(-log_near)]
    for k in (1, 2, 3):
        forward.append(near_t + k / forward[-1])
    depth = 16
    backward = [2 * depth / (jnp.sqrt(far_t**2 + 4 * depth) - far_t)]
    for k in range(depth - 1, -1, -1):
        backward.insert(0, max(k, 1) / (backward[0] - far_t))
    ratios = [jnp.where(far, back, forth) for back, forth in zip(backward[1:5], forward, strict=True)]
    return jnp.where(far, jnp.log(backward[0]), log_near), ratios


def _half(moment: bool, t: Array) -> _Half:
    log_mass, ratios = _half_line(t)
    if moment:
        log_mass, ratios = log_mass + jnp.log(ratios[0] * ratios[1]), ratios[2:]
    return _Half(log_mass, ratios[0], ratios[0] * (ratios[1] - ratios[0]))


def _sides(width: Array | float, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """With |φ| = unit · u: the unit, and t on the negative and the positive side."""
    unit = jax.lax.rsqrt(jnp.maximum(a, 1e-12))
    return unit, (-b - 1 / width) * unit, (b - 1 / width) * unit


def _tilt_laplace(moment: bool, width: Array | float, a: Array, b: Array) -> Tilt:
    unit, below, above = _sides(width, a, b)
    left, right = _half(moment, below), _half(moment, above)
    positive = jax.nn.sigmoid(right.log_mass - left.log_mass)
    mean, variance = mixture_moments(positive, left._replace(mean=-left.mean), right)
    constant = (unit / width) ** 3 / 4 if moment else unit / width / 2
    return Tilt(
        jnp.logaddexp(left.log_mass, right.log_mass) + jnp.log(constant),
        unit * mean,
        unit**2 * variance,
        unit * (positive * right.mean + (1 - positive) * left.mean),
    )


def _invert_half(moment: bool, t: Array, survival: Array) -> Array:
    """Invert the survival function of `_Half`. Its logarithm is concave, so Newton's method converges."""
    whole = _half(moment, t)
    target = whole.log_mass + jnp.log(survival)

    def newton(_: int, u: Array) -> Array:
        log_mass, (first, second, *_rest) = _half_line(t - u)
        weight = u**2 + 2 * u * first + first * second if moment else 1.0
        log_tail = log_mass + jnp.log(weight)
        inverse_hazard = jnp.exp(log_tail) / (u**2 if moment else 1.0)
        return u + (t * u - u**2 / 2 + log_tail - target) * inverse_hazard

    return jax.lax.fori_loop(0, 20, newton, whole.mean)


class Tilted(dist.Distribution):
    """The density ∝ `form`(φ | λ = `width`) exp(bφ − aφ²/2): one loading given all else."""

    pytree_data_fields = ("width", "a", "b")
    pytree_aux_fields = ("form",)
    support = constraints.real

    def __init__(self, form: Shape, width: Array | float, a: Array, b: Array) -> None:
        self.form, self.width, self.a, self.b = form, width, a, b
        super().__init__(batch_shape=jnp.broadcast_shapes(jnp.shape(width), jnp.shape(a), jnp.shape(b)))

    def log_prob(self, value: Array) -> jax.Array:
        prior = self.form.distribution(self.width).log_prob(value)
        evidence = self.form.tilt(self.width, self.a, self.b).log_evidence
        return prior + self.b * value - self.a * value**2 / 2 - evidence

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.transform(jax.random.normal(key, (self.form.normals, *self.shape(sample_shape))))

    def transform(self, normals: Array) -> Array:
        """Exact draws, each made from `form.normals` standard Normal ones, which lie along the first axis."""
        moment, u, uniforms = self.form.moment, normals[0], ndtr(normals[1:])
        if self.form.laplace:
            unit, below, above = _sides(self.width, self.a, self.b)
            positive = uniforms[0] < jax.nn.sigmoid(_half(moment, above).log_mass - _half(moment, below).log_mass)
            size = unit * _invert_half(moment, jnp.where(positive, above, below), ndtr(u))
            return jnp.where(positive, size, -size)
        unit = jax.lax.rsqrt(self.a + 1 / self.width)
        t = self.b * unit
        if moment:
            # The target is ∝ (t + u)² N(u). Folded, that is (t² + u²) N(u), a mixture of χ₁ and χ₃ for |u|.
            # A uniform that chose χ₃ is reused for its other two squares. The sign follows from the unfolded density.
            u = jnp.sqrt(u**2 - 2 * jnp.log(jnp.minimum(uniforms[0] * (1 + t**2), 1.0)))
            u = jnp.where(uniforms[1] * 2 * (t**2 + u**2) < (t + u) ** 2, u, -u)
        return unit * (t + u)
