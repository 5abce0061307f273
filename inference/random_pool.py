"""The random numbers of one Gibbs sweep, cut from a single draw.

On a CPU, each place that calls JAX's generator takes a third of a second to compile, and a sweep has dozens.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.scipy.special import erfinv

from multistudy.models.arrays import Array

T = TypeVar("T")
NORMAL, UNIFORM = 0, 1
GAMMA_TRIES = 13  # so that all fail with a chance below rounding


class RandomPool:
    """Hands out each number once. So take all that a compiled loop needs before entering it."""

    def __init__(self, key: jax.Array, numbers: tuple[jax.Array, jax.Array] | None = None) -> None:
        self.key = key  # for the next sweep
        self._numbers = numbers
        self._used = [0, 0]

    @classmethod
    def supply(cls, key: jax.Array, task: Callable[["RandomPool"], T]) -> T:
        """Run `task` with a pool, after a dry run that counts its needs."""
        counter = cls(key)
        jax.eval_shape(lambda: task(counter))
        own_key, next_key = jax.random.split(key)
        lowest = jnp.finfo(jnp.zeros(()).dtype).eps - 1
        signed = jax.random.uniform(own_key, (sum(counter._used),), minval=lowest)
        first, second = jnp.split(signed, [counter._used[NORMAL]])
        numbers = math.sqrt(2) * erfinv(first), (second + 1) / 2
        return task(cls(next_key, jax.lax.optimization_barrier(numbers)))

    def _take(self, kind: int, shape: tuple[int, ...]) -> jax.Array:
        start = self._used[kind]
        self._used[kind] += math.prod(shape)
        if self._numbers is None:
            return jnp.zeros(shape)
        return self._numbers[kind][start : self._used[kind]].reshape(shape)

    def normal(self, *shape: int) -> jax.Array:
        """Standard Normal numbers."""
        return self._take(NORMAL, shape)

    def uniform(self, *shape: int) -> jax.Array:
        """Uniform numbers between 0 and 1."""
        return self._take(UNIFORM, shape)

    def accepts(self, log_ratio: Array) -> jax.Array:
        """Whether Metropolis accepts each proposal with this `log_ratio`. NaN is refused."""
        return jnp.log(self.uniform(*log_ratio.shape)) < log_ratio

    def gamma(self, concentration: Array, *shape: int) -> tuple[jax.Array, jax.Array]:
        """One try of Marsaglia and Tsang's Gamma sampler, and whether it succeeded, as over 95% do.

        Failure doesn't depend on a chain's state, so the chain may simply keep its value.
        """
        small = concentration < 1
        z = self.normal(*shape)
        d = concentration + small - 1 / 3
        cube = (1 + z / jnp.sqrt(9 * d)) ** 3
        threshold = z**2 / 2 + d * (1 - cube + jnp.log(cube))
        log_uniform = jnp.log(self.uniform(*shape))
        # Given success, what is left of the uniform is uniform again. It lowers a concentration that was raised by 1.
        lowering = jnp.exp(jnp.where(small, (log_uniform - threshold) / concentration, 0.0).clip(-600))
        return d * cube * lowering, log_uniform < threshold

    def wishart_roots(self, freedom: Array, size: int) -> jax.Array:
        """Lower triangular roots (S, size, size) of standard Wishart draws, by Bartlett's decomposition."""
        degrees = freedom[:, None] - jnp.arange(size)
        tries, succeeded = self.gamma(degrees.clip(1) / 2, GAMMA_TRIES, *degrees.shape)
        chi_squares = 2 * tries.sum(0, where=succeeded & (succeeded.cumsum(0) == 1))
        below_diagonal = jnp.tril(self.normal(len(degrees), size, size), -1)
        return (below_diagonal + jnp.sqrt(chi_squares)[:, None] * jnp.eye(size)) * (degrees > 0)[:, None]
