"""The conditionals of the prior's sparsity ν, links Θ and slab mean m, for the sampler and for VI.

ν and each link have no standard conditional, so they are moved by weighing a set of candidates. The
sampler draws the candidates at random and picks one; VI lays them on a grid and takes their mean.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.models.arrays import Array
from multistudy.models.distributions.ising import all_states, symmetric
from multistudy.models.distributions.mrf import MRFEdgePrior
from multistudy.models.priors.edges import GraphPrior


class Hyperparameters(NamedTuple):
    """The learned parameters of the prior on the edges."""

    sparsity: jax.Array  # ν: (1,), or (edge,)
    links: jax.Array  # θ: (pair of groups,)
    slab_mean: jax.Array  # m

    def log_table(self, groups: int) -> jax.Array:
        """The log prior of each pattern of an edge's indicators, (1 or edge, 2^S)."""
        return MRFEdgePrior(self.sparsity, symmetric(self.links, groups), validate_args=False).log_table()


# From the prior's log table, and N functions of the pattern (2^S, N), to each edge's expectations of them (edge, N).
Expectation = Callable[[jax.Array, jax.Array], jax.Array]


def pattern_scores(log_prior: Array, log_bayes_factor: Array) -> jax.Array:
    """The unnormalised log posterior (edge, 2^S) of each pattern, from each group's `log_bayes_factor` (S, edge)."""
    return (all_states(len(log_bayes_factor)) @ log_bayes_factor).T + log_prior


def _groups(by_pattern: Array) -> int:
    return len(by_pattern).bit_length() - 1


def _weigh(
    prior: GraphPrior, hyper: Hyperparameters, expect: Expectation, change: jax.Array, sparsity: jax.Array
) -> jax.Array:
    """Log weights (1 or edge, N) of candidates that add `change` (2^S, N) to the energy and have this `sparsity`."""
    table = hyper.log_table(_groups(change))
    ratio = jnp.exp(change)
    log_likelihood = jnp.log(expect(table, ratio)) - jnp.log(jnp.exp(table) @ ratio)
    a, b = prior.sparsity
    log_prior = a * jax.nn.log_sigmoid(sparsity) + b * jax.nn.log_sigmoid(-sparsity)
    return log_prior + (log_likelihood if prior.per_edge else log_likelihood.sum(0))


def weigh_sparsity(
    prior: GraphPrior, hyper: Hyperparameters, expect: Expectation, groups: int, shifts: Array
) -> jax.Array:
    """Log weights (1 or edge, N) of adding each of `shifts` to ν."""
    change = all_states(groups).sum(1)[:, None] * shifts
    return _weigh(prior, hyper, expect, change, hyper.sparsity[:, None] + shifts)


def weigh_link(
    prior: GraphPrior, hyper: Hyperparameters, expect: Expectation, frequencies: Array, pair: Array, values: Array
) -> tuple[jax.Array, Callable[[Array], Hyperparameters]]:
    """Log weights of `values` for one link, its own prior aside; and the hyperparameters with a new value.

    A stronger link alone would mean more edges, so ν falls to keep their number. By how much depends
    only on the `frequencies` of the patterns.
    """
    groups = _groups(frequencies)
    states = all_states(groups)
    first, second = jnp.asarray(np.triu_indices(groups, 1))
    statistic = 2 * states[:, first[pair]] * states[:, second[pair]]
    size = states.sum(1)
    centred_size = size - frequencies @ size
    slope = frequencies @ (centred_size * statistic) / (frequencies @ centred_size**2 + 1e-3)

    def moved(value: Array) -> Hyperparameters:
        sparsity = hyper.sparsity - slope * (value - hyper.links[pair])
        return hyper._replace(sparsity=sparsity, links=hyper.links.at[pair].set(value))

    steps = values - hyper.links[pair]
    change = (statistic - slope * size)[:, None] * steps
    return _weigh(prior, hyper, expect, change, hyper.sparsity[:, None] - slope * steps).sum(0), moved


def slab_mean_conditional(
    prior: GraphPrior, signs: Array, present: Array, coupling: Array
) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of m, given the indicators and couplings or their expectations."""
    variance = prior.lean_variance / (1 + prior.lean_variance * jnp.sum(present) / prior.slab_variance)
    return variance * jnp.sum(signs * coupling) / prior.slab_variance, variance


def sparsity_deviation(prior: GraphPrior, frequencies: Array, edges: int) -> jax.Array:
    """About the standard deviation of ν given the indicators, to space its candidates."""
    size = all_states(_groups(frequencies)).sum(1)
    variance = frequencies @ (size - frequencies @ size) ** 2
    return jax.lax.rsqrt(0.5 + (0.0 if prior.per_edge else edges * variance))
