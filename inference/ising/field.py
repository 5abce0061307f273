"""Updates of the prior's sparsity ν, links Θ and lean m, shared by the sampler and by VI.

ν and each link are moved by weighing a set of candidates. The sampler draws them at random and picks
one; VI lays them on a grid and takes their mean.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.models import GraphPrior, MRFEdgePrior
from multistudy.models.arrays import Array
from multistudy.models.binary import all_states, symmetric


class Field(NamedTuple):
    sparsity: jax.Array  # ν: (1,), or (edge,)
    links: jax.Array  # θ: (pair of groups,)
    lean: jax.Array  # m

    def log_table(self, groups: int) -> jax.Array:
        """The log prior of each pattern of indicators, (1 or edge, 2^S)."""
        return MRFEdgePrior(self.sparsity, symmetric(self.links, groups), validate_args=False).log_table()


# Given the field's log table, and multipliers (2^S, N) for the patterns: each edge's mean multiplier.
Belief = Callable[[jax.Array, jax.Array], jax.Array]


def _weigh(prior: GraphPrior, field: Field, belief: Belief, change: jax.Array, sparsity: jax.Array) -> jax.Array:
    """Log weights (1 or edge, N) of candidates that add `change` (2^S, N) to the energy and have this `sparsity`."""
    table, ratio = field.log_table(len(change).bit_length() - 1), jnp.exp(change)
    evidence = jnp.log(belief(table, ratio)) - jnp.log(jnp.exp(table) @ ratio)
    yes, no = prior.sparsity
    own = yes * jax.nn.log_sigmoid(sparsity) + no * jax.nn.log_sigmoid(-sparsity)
    return own + (evidence if prior.per_edge else evidence.sum(0))


def weigh_sparsity(prior: GraphPrior, field: Field, belief: Belief, groups: int, shifts: Array) -> jax.Array:
    """Log weights (1 or edge, N) of adding each of `shifts` to ν."""
    return _weigh(prior, field, belief, all_states(groups).sum(1)[:, None] * shifts, field.sparsity[:, None] + shifts)


def weigh_link(
    prior: GraphPrior, field: Field, belief: Belief, frequencies: Array, pair: Array, values: Array
) -> tuple[jax.Array, Callable[[Array], Field]]:
    """Log weights of `values` for one link, its own prior aside; and the field with a new value.

    A stronger link alone would mean more edges, so ν falls to keep their number. By how much depends
    only on the `frequencies` of the patterns.
    """
    groups = len(frequencies).bit_length() - 1
    states, (first, second) = all_states(groups), jnp.asarray(np.triu_indices(groups, 1))
    both, size = 2 * states[:, first[pair]] * states[:, second[pair]], states.sum(1)
    spread = size - frequencies @ size
    offset = frequencies @ (spread * both) / (frequencies @ spread**2 + 1e-3)

    def moved(value: Array) -> Field:
        return Field(field.sparsity - offset * (value - field.links[pair]), field.links.at[pair].set(value), field.lean)

    steps = values - field.links[pair]
    change = (both - offset * size)[:, None] * steps
    return _weigh(prior, field, belief, change, field.sparsity[:, None] - offset * steps).sum(0), moved


def lean_given(prior: GraphPrior, signs: Array, present: Array, coupling: Array) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of m, given the (expected) indicators and couplings."""
    variance = prior.lean_variance / (1 + prior.lean_variance * jnp.sum(present) / prior.slab_variance)
    return variance * jnp.sum(signs * coupling) / prior.slab_variance, variance


def sparsity_error(prior: GraphPrior, frequencies: Array, edges: int) -> jax.Array:
    """About the standard deviation of ν given the indicators, to space its candidates."""
    size = all_states(len(frequencies).bit_length() - 1).sum(1)
    variance = frequencies @ (size - frequencies @ size) ** 2
    return jax.lax.rsqrt(0.5 + (0.0 if prior.per_edge else edges * variance))
