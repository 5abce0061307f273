"""Non-local slabs and the spike-and-slab mixture, for use in any NumPyro model.

>>> slab = NormalMOM(scale=0.5)
>>> effect = SpikeAndSlab(0.2, spike=dist.Normal(0.0, 0.05), slab=slab)
>>> round(float(effect.variance), 3)
0.152
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample


class _MomentDensity(dist.Distribution):
    """A density centred on zero, multiplied by x² so that it vanishes there. Events are scalars."""

    arg_constraints: ClassVar[dict[str, Any]] = {"scale": constraints.positive}
    reparametrized_params: ClassVar[list[str]] = ["scale"]
    support = constraints.real

    def __init__(self, scale: ArrayLike = 1.0, *, validate_args: bool | None = None) -> None:
        self.scale = scale
        super().__init__(batch_shape=jnp.shape(scale), validate_args=validate_args)

    def _local(self) -> dist.Distribution:
        """The density before it is multiplied by x²."""
        raise NotImplementedError

    def _magnitude(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draws of |x| / scale."""
        raise NotImplementedError

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        size_key, sign_key = jax.random.split(key)
        shape = self.shape(sample_shape)
        return self._magnitude(size_key, shape) * jax.random.rademacher(sign_key, shape) * self.scale

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        local, zero = self._local(), jnp.equal(value, 0)
        # Keeping zero out of the logarithm keeps the gradient of a mixture finite there.
        log_square = jnp.where(zero, -jnp.inf, 2 * jnp.log(jnp.abs(jnp.where(zero, 1.0, value))))
        return log_square - jnp.log(local.variance) + local.log_prob(value)

    @property
    def mean(self) -> jax.Array:
        return jnp.zeros(self.batch_shape)


class NormalMOM(_MomentDensity):
    """The Normal moment prior of Johnson and Rossell (2010).

        p(x) = (x² / σ²) N(x; 0, σ²)

    `scale` is σ. The modes lie at ±√2 σ.
    """

    def _local(self) -> dist.Distribution:
        return dist.Normal(0.0, self.scale)

    def _magnitude(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.linalg.norm(jax.random.normal(key, (3, *shape)), axis=0)

    @property
    def variance(self) -> jax.Array:
        return 3 * jnp.square(self.scale)


class LaplaceMOM(_MomentDensity):
    """The Laplace moment prior of Avalos-Pacheco, Rossell and Savage (2022).

        p(x) = x² / (4λ³) exp(−|x| / λ)

    `scale` is λ. The modes lie at ±2λ.
    """

    def _local(self) -> dist.Distribution:
        return dist.Laplace(0.0, self.scale)

    def _magnitude(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.exponential(key, (3, *shape)).sum(0)

    @property
    def variance(self) -> jax.Array:
        return 12 * jnp.square(self.scale)


class SpikeAndSlab(dist.Distribution):
    """A mixture of two distributions on the real line, with the indicator summed out.

        p(x) = (1 − ζ) spike(x) + ζ slab(x)

    `probs` is ζ; pass a sampled 0/1 indicator for the explicit form. The three arguments broadcast
    to the batch shape, and events are scalars.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"probs": constraints.unit_interval}
    pytree_data_fields = ("probs", "spike", "slab")
    support = constraints.real

    def __init__(
        self, probs: ArrayLike, spike: dist.Distribution, slab: dist.Distribution, *, validate_args: bool | None = None
    ) -> None:
        self.probs, self.spike, self.slab = jnp.asarray(probs) * 1.0, spike, slab
        shape = jnp.broadcast_shapes(jnp.shape(probs), spike.batch_shape, slab.batch_shape)
        super().__init__(batch_shape=shape, validate_args=validate_args)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        choice_key, spike_key, slab_key = jax.random.split(key, 3)
        return jnp.where(
            jax.random.bernoulli(choice_key, self.probs, self.shape(sample_shape)),
            self.slab.expand(self.batch_shape).sample(slab_key, sample_shape),
            self.spike.expand(self.batch_shape).sample(spike_key, sample_shape),
        )

    def _joint(self, value: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """log p(value, spike) and log p(value, slab)."""
        return (jnp.log1p(-self.probs) + self.spike.log_prob(value), jnp.log(self.probs) + self.slab.log_prob(value))

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        return jnp.logaddexp(*self._joint(value))

    def inclusion(self, value: ArrayLike) -> jax.Array:
        """The probability that `value` came from the slab."""
        spike, slab = self._joint(value)
        return jax.nn.sigmoid(slab - spike)

    @property
    def mean(self) -> jax.Array:
        return mixture_moments(self.probs, self.spike, self.slab)[0]

    @property
    def variance(self) -> jax.Array:
        return mixture_moments(self.probs, self.spike, self.slab)[1]


def mixture_moments(weight: jax.Array, first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
    """Mean and variance of a mixture of two things that have both, with `weight` on the second."""
    gap = second.mean - first.mean
    within = (1 - weight) * first.variance + weight * second.variance
    return first.mean + weight * gap, within + weight * (1 - weight) * gap**2
