"""The random choices of the sampler: independence proposals, and picks among candidates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit

from multistudy.inference.graph.likelihoods import Line, NormalPrior, laplace
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array

CANDIDATES = 32  # for each update of a hyperparameter


class Noise(NamedTuple):
    """The random numbers for updating K parameters in S groups, each (S, K)."""

    logistic: jax.Array
    log_uniform: jax.Array
    uniform: jax.Array


def draw_noise(pool: RandomPool, rounds: Array, groups: int) -> Noise:
    """The noise for each of `rounds` (round, K), along a first axis."""
    uniform = pool.uniform(len(rounds), 3, groups, rounds.shape[1])
    return Noise(logit(uniform[:, 0]), jnp.log(uniform[:, 1]), uniform[:, 2])


def pick(log_weights: Array, uniform: Array) -> jax.Array:
    """An index along the last axis, drawn in proportion to the exponential of `log_weights`."""
    size = log_weights.shape[-1]
    weights = jnp.exp(log_weights - log_weights.max(-1, keepdims=True))
    totals = weights @ np.triu(np.ones((size, size))) if size <= 64 else weights.cumsum(-1)  # the first is quicker
    return (totals < uniform[..., None] * totals[..., -1:]).sum(-1)


class Logistic(NamedTuple):
    """A proposal with heavier tails than the conditional that it stands for."""

    mode: jax.Array
    scale: jax.Array

    @classmethod
    def around(cls, mode: jax.Array, precision: jax.Array) -> "Logistic":
        """The proposal for a conditional that is nearly Normal, with this `mode` and `precision`."""
        return cls(mode, 0.6 * jax.lax.rsqrt(precision))

    def draw(self, noise: Array) -> jax.Array:
        """The draw that standard logistic `noise` gives."""
        return self.mode + self.scale * noise

    def log_prob(self, value: Array) -> jax.Array:
        """The log density at `value`."""
        distance = jnp.abs(value - self.mode) / self.scale
        return -distance - jnp.log(self.scale * (1 + jnp.exp(-distance)) ** 2)


def independence_step(
    line: Line, current: Array, anchor: Array, prior: NormalPrior, noise: Noise, unit: Array | float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """A new value for a parameter, or a spare one if it is zero; and that value's log importance weight.

    The proposal is built at a fixed `anchor`, so it doesn't depend on the current value.
    """
    proposal = Logistic.around(*laplace(line, current, anchor, prior, unit))
    fresh = proposal.draw(noise.logistic)
    new = line.log_likelihood(fresh - current) + prior.log_prob(fresh) - proposal.log_prob(fresh)
    old = prior.log_prob(current) - proposal.log_prob(current)
    accept = (current == 0) | (noise.log_uniform < new - old)
    return jnp.where(accept, fresh, current), jnp.where(accept, new, old)
