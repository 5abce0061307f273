"""The spike-and-slab mixture."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from multistudy.models.arrays import Array


class SpikeAndSlab(dist.Distribution):
    """A mixture of two distributions on the real line, with the indicator summed out.

        p(x) = (1 − ζ) spike(x) + ζ slab(x)

    The three arguments broadcast to the batch shape, and events are scalars.

    Parameters
    ----------
    probs : array
        ζ, the probability of the slab. For the explicit form, pass a sampled 0/1 indicator.
    spike, slab : Distribution
        The narrow component and the wide one.

    Examples
    --------
    >>> effect = SpikeAndSlab(0.2, spike=dist.Normal(0.0, 0.05), slab=dist.Normal(0.0, 1.0))
    >>> round(float(effect.variance), 3)
    0.202
    >>> round(float(effect.inclusion(0.5)), 3)
    1.0
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"probs": constraints.unit_interval}
    pytree_data_fields = ("probs", "spike", "slab")
    support = constraints.real

    def __init__(
        self, probs: ArrayLike, spike: dist.Distribution, slab: dist.Distribution, *, validate_args: bool | None = None
    ) -> None:
        self.probs = jnp.asarray(probs) * 1.0
        self.spike = spike
        self.slab = slab
        shape = jnp.broadcast_shapes(jnp.shape(probs), spike.batch_shape, slab.batch_shape)
        super().__init__(batch_shape=shape, validate_args=validate_args)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Exact draws, of shape `sample_shape + batch_shape`."""
        choice_key, spike_key, slab_key = jax.random.split(key, 3)
        return jnp.where(
            jax.random.bernoulli(choice_key, self.probs, self.shape(sample_shape)),
            self.slab.expand(self.batch_shape).sample(slab_key, sample_shape),
            self.spike.expand(self.batch_shape).sample(spike_key, sample_shape),
        )

    def _joint(self, value: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """log p(value, spike) and log p(value, slab)."""
        return jnp.log1p(-self.probs) + self.spike.log_prob(value), jnp.log(self.probs) + self.slab.log_prob(value)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log density at `value`. Its gradients are finite also where `probs` is 0 or 1."""
        return _log_mixture(*jnp.broadcast_arrays(self.probs, self.spike.log_prob(value), self.slab.log_prob(value)))

    def inclusion(self, value: ArrayLike) -> jax.Array:
        """The probability that `value` came from the slab."""
        spike, slab = self._joint(value)
        return jax.nn.sigmoid(slab - spike)

    @property
    def mean(self) -> jax.Array:
        """The mixture's mean."""
        return mixture_moments(self.probs, self.spike, self.slab)[0]

    @property
    def variance(self) -> jax.Array:
        """The mixture's variance."""
        return mixture_moments(self.probs, self.spike, self.slab)[1]


@jax.custom_jvp
def _log_mixture(probs: Array, log_spike: Array, log_slab: Array) -> jax.Array:
    return jnp.logaddexp(jnp.log1p(-probs) + log_spike, jnp.log(probs) + log_slab)


@_log_mixture.defjvp
def _log_mixture_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[jax.Array, jax.Array]:
    """Automatic differentiation would multiply a weight of zero by the infinite slope of its logarithm."""
    probs, log_spike, log_slab = primals
    d_probs, d_spike, d_slab = tangents
    total = _log_mixture(*primals)
    largest = jnp.log(jnp.finfo(total.dtype).max) / 2
    spike_ratio = jnp.exp((log_spike - total).clip(max=largest))
    slab_ratio = jnp.exp((log_slab - total).clip(max=largest))
    inclusion = jnp.exp(jnp.where(probs > 0, jnp.log(jnp.where(probs > 0, probs, 1.0)) + log_slab - total, -jnp.inf))
    return total, (slab_ratio - spike_ratio) * d_probs + (1 - inclusion) * d_spike + inclusion * d_slab


def mixture_moments(weight: jax.Array, first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of a mixture of two things that have both, with `weight` on the second."""
    gap = second.mean - first.mean
    within = (1 - weight) * first.variance + weight * second.variance
    return first.mean + weight * gap, within + weight * (1 - weight) * gap**2
