"""Cells that show only an interval in which a latent Normal value lies: ordinal answers, and values below a limit."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr
from numpyro.distributions import constraints

from multistudy.models.arrays import Array

FAR = 1e3  # stands for an infinite threshold, whose gradient would be NaN


class OrderedProbit(dist.Distribution):
    """The number of `thresholds` that a latent N(`loc`, `scale`²) value exceeds.

    `loc` and `scale` have the batch shape (…, p). `thresholds` are (p, L − 1) and rise. An item with fewer than L
    levels ends in thresholds of `FAR`.
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive, "thresholds": constraints.real}  # noqa: RUF012
    support = constraints.nonnegative_integer

    def __init__(self, loc: Array, scale: Array, thresholds: Array) -> None:
        self.loc = loc
        self.scale = scale
        self.thresholds = thresholds
        super().__init__(jnp.broadcast_shapes(jnp.shape(loc), jnp.shape(scale)))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw the latent values, and count the thresholds below each."""
        latent = self.loc + self.scale * jax.random.normal(key, sample_shape + self.batch_shape)
        return jnp.sum(latent[..., None] > self.thresholds, -1)

    def bounds(self, value: Array) -> tuple[jax.Array, jax.Array]:
        """The thresholds below and above each level."""
        bounds = jnp.pad(self.thresholds, [(0, 0), (1, 1)], constant_values=((0, 0), (-FAR, FAR)))
        item = jnp.arange(len(bounds))
        level = jnp.asarray(value, int)
        return bounds[item, level], bounds[item, level + 1]

    def log_prob(self, value: Array) -> jax.Array:
        """The log probability that the latent value lies within the `bounds` of each level."""
        lower, upper = ((bound - self.loc) / self.scale for bound in self.bounds(value))
        # The Normal's lower tail is computed the more precisely, so an interval in the upper one is mirrored.
        mirrored = lower + upper > 0
        larger = log_ndtr(jnp.where(mirrored, -lower, upper))
        smaller = log_ndtr(jnp.where(mirrored, -upper, lower))
        return larger + jnp.log1p(-jnp.exp(smaller - larger))


class CensoredNormal(dist.Normal):
    """A Normal whose `censored` cells hold a limit, and are only known to lie below it. Draws are not censored."""

    pytree_data_fields = ("loc", "scale", "censored")

    def __init__(self, loc: Array, scale: Array, censored: Array) -> None:
        self.censored = censored
        super().__init__(loc, scale)

    def log_prob(self, value: Array) -> jax.Array:
        """The log density of a measured value, or the log probability of lying below a limit."""
        return jnp.where(self.censored, log_ndtr((value - self.loc) / self.scale), super().log_prob(value))
