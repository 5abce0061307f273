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


class Variates:
    """Hands out each number once. So take all that a compiled loop needs before entering it."""

    def __init__(self, key: jax.Array, pools: tuple[jax.Array, jax.Array] | None = None) -> None:
        self.key, self._pools, self._used = key, pools, [0, 0]

    @classmethod
    def supply(cls, key: jax.Array, task: Callable[["Variates"], T]) -> T:
        """Run `task`, after a dry run that counts its needs."""
        (own_key, key), dry = jax.random.split(key), cls(key)
        jax.eval_shape(lambda: task(dry))
        signed = jax.random.uniform(own_key, (sum(dry._used),), minval=jnp.finfo(jnp.zeros(()).dtype).eps - 1)
        first, second = jnp.split(signed, dry._used[:1])
        return task(cls(key, jax.lax.optimization_barrier((math.sqrt(2) * erfinv(first), (second + 1) / 2))))

    def _take(self, pool: int, shape: tuple[int, ...]) -> jax.Array:
        start = self._used[pool]
        self._used[pool] += math.prod(shape)
        return jnp.zeros(shape) if self._pools is None else self._pools[pool][start : self._used[pool]].reshape(shape)

    def normal(self, *shape: int) -> jax.Array:
        return self._take(0, shape)

    def uniform(self, *shape: int) -> jax.Array:
        return self._take(1, shape)

    def accepts(self, log_ratio: Array) -> jax.Array:
        """Metropolis's verdicts. NaN is refused."""
        return jnp.log(self.uniform(*log_ratio.shape)) < log_ratio

    def gamma(self, concentration: Array, *shape: int) -> tuple[jax.Array, jax.Array]:
        """One try of Marsaglia and Tsang's sampler, and whether it succeeded, as over 95% do.

        Failure doesn't depend on a chain's state, so the chain may simply keep its value.
        """
        small, z = concentration < 1, self.normal(*shape)
        d = concentration + small - 1 / 3
        cube = (1 + z / jnp.sqrt(9 * d)) ** 3
        threshold = z**2 / 2 + d * (1 - cube + jnp.log(cube))
        log_uniform = jnp.log(self.uniform(*shape))
        # Given success, what is left of the uniform is uniform again. It lowers a concentration that was raised by 1.
        lowering = jnp.exp(jnp.where(small, (log_uniform - threshold) / concentration, 0.0).clip(-600))
        return d * cube * lowering, log_uniform < threshold
