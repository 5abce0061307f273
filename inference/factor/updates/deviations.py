"""Updates of deviations that average to zero over the studies, such as the logarithms of the gains.

They are not conjugate, but their log density is nearly quadratic. So an optimiser takes one Newton step, and the
sampler proposes from the Normal that the step is based on. Each column of studies is accepted or refused by itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array

# From changes (S, m) of the deviations to each one's own term of the log density
LogDensity = Callable[[Array], Array]
# From that, the shape (S, m) and the studies' shares (S, 1), to the changes to make
DeviationUpdate = Callable[[LogDensity, tuple[int, ...], Array], Array]


class _Approximation(NamedTuple):
    """A Normal approximation to the density, among the changes that keep the average at zero."""

    log_density: Array  # (m,): the true one, where the approximation was made
    mean: Array
    precision: Array


def _balanced(change: Array, precision: Array, shares: Array) -> Array:
    """`change`, with its average brought to zero by moving most the entries of least `precision`."""
    return change - shares / precision * (shares * change).sum(0) / _leeway(precision, shares)


def _leeway(precision: Array, shares: Array) -> Array:
    return (shares**2 / precision).sum(0).clip(1e-300)


def _approximate(log_density: LogDensity, here: Array, shares: Array) -> _Approximation:
    def with_gradient(change: Array) -> tuple[Array, Array]:
        value, pullback = jax.vjp(log_density, change)
        return value, pullback(jnp.ones_like(value))[0]

    (value, gradient), (_, curvature) = jax.jvp(with_gradient, (here,), (jnp.ones_like(here),))
    precision = abs(curvature) + 1e-3
    step = _balanced(gradient / precision, precision, shares)
    # Far from the mode, a whole step would overshoot.
    return _Approximation(value.sum(0), here + step / jnp.abs(step).max(0).clip(1), precision)


def newton_step(log_density: LogDensity, shape: tuple[int, ...], shares: Array) -> Array:
    """Changes that move towards the mode, and never lower the density."""
    here = _approximate(log_density, jnp.zeros(shape), shares)
    return jnp.where(log_density(here.mean).sum(0) > here.log_density, here.mean, 0.0)


def metropolis_step(pool: RandomPool, log_density: LogDensity, shape: tuple[int, ...], shares: Array) -> Array:
    """Changes that leave the density invariant."""
    normals = pool.normal(*shape)

    def propose(start: jax.Array, returning: jax.Array) -> tuple[Array, tuple[Array, Array]]:
        """Go out to a proposal or, if `returning`, to zero. Also give the log of density times proposal density."""
        value, mean, precision = _approximate(log_density, start, shares)
        end = jnp.where(returning, 0.0, mean + _balanced(normals / jnp.sqrt(precision), precision, shares))
        log_proposal = (jnp.log(precision) - precision * (end - mean) ** 2).sum(0) + jnp.log(_leeway(precision, shares))
        return end, (end, value + log_proposal / 2)

    both_ways: Any = jax.lax.scan(propose, jnp.zeros(shape), jnp.array([False, True]))[1]  # type: ignore[arg-type]
    (proposal, _), (forward, backward) = both_ways
    return jnp.where(pool.accepts(backward - forward), proposal, 0.0)
