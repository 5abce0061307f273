"""The conditionals of the prior's sparsity ν, links Θ, offsets u and slab mean m, for the sampler and for VI.

ν, the links and the offsets have no standard conditional, so they are moved by weighing a set of candidates. The
sampler draws the candidates at random and picks one; VI lays them on a grid and takes their mean.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.models.arrays import Array
from multistudy.models.distributions.pairwise import all_states
from multistudy.models.priors.edges import GraphPrior, block_size, edge_field


class Hyperparameters(NamedTuple):
    """The learned parameters of the prior on the edges."""

    sparsity: jax.Array  # ν: (1,), or (edge,)
    links: jax.Array  # θ: (pair of groups,)
    slab_mean: jax.Array  # m
    # The plain model lacks the rest, and a single group has no offset.
    offsets: jax.Array | None = None  # u: (S,)
    slab_scale: jax.Array | None = None  # τ
    agreement: jax.Array | None = None  # w
    departure_rate: jax.Array | None = None  # π: (S,)

    def log_table(self, groups: int) -> jax.Array:
        """The log prior of each pattern of an edge's indicators, (1 or edge, 2^S)."""
        return edge_field(self.sparsity, self.links, self.offsets, groups).log_table()


# From the prior's log table, and N functions of the pattern (2^S, N), to each edge's expectations of them (edge, N).
Expectation = Callable[[jax.Array, jax.Array], jax.Array]


def pattern_scores(log_prior: Array, log_bayes_factor: Array) -> jax.Array:
    """The unnormalised log posterior (edge, 2^S) of each pattern, from each group's `log_bayes_factor` (S, edge)."""
    return (all_states(len(log_bayes_factor)) @ log_bayes_factor).T + log_prior


def _groups(by_pattern: Array) -> int:
    return len(by_pattern).bit_length() - 1


def _weigh(
    prior: GraphPrior, hyper: Hyperparameters, expect: Expectation, change: jax.Array, sparsity: jax.Array, links: Array
) -> jax.Array:
    """Log weights (1 or edge, N) of candidates that add `change` (2^S, N) to the energy.

    They have this `sparsity` (1 or edge, N) and these `links` (N or none, pair).
    """
    groups = _groups(change)
    table = hyper.log_table(groups)
    ratio = jnp.exp(change)
    log_likelihood = jnp.log(expect(table, ratio)) - jnp.log(jnp.exp(table) @ ratio)
    a, b = prior.sparsity
    k = 1.0 if hyper.offsets is None else block_size(links, groups)
    log_prior = a * jax.nn.log_sigmoid(k * sparsity) + b * jax.nn.log_sigmoid(-k * sparsity) + jnp.log(k)
    return log_prior + (log_likelihood if prior.per_edge else log_likelihood.sum(0))


def weigh_sparsity(
    prior: GraphPrior, hyper: Hyperparameters, expect: Expectation, groups: int, shifts: Array
) -> jax.Array:
    """Log weights (1 or edge, N) of adding each of `shifts` to ν."""
    change = all_states(groups).sum(1)[:, None] * shifts
    return _weigh(prior, hyper, expect, change, hyper.sparsity[:, None] + shifts, hyper.links)


def weigh_link(
    prior: GraphPrior, hyper: Hyperparameters, expect: Expectation, frequencies: Array, pair: Array, values: Array
) -> tuple[jax.Array, jax.Array]:
    """Log weights of `values` for one link, its own prior aside; and the ν that goes with each."""
    groups = _groups(frequencies)
    first, second = all_states(groups).T[jnp.asarray(np.triu_indices(groups, 1))[:, pair]]
    statistic = 2 * first * second if hyper.offsets is None else -abs(first - second)
    links = jnp.where(jnp.arange(len(hyper.links)) == pair, values[:, None], hyper.links)
    return _weigh_steps(prior, hyper, expect, frequencies, statistic, values - hyper.links[pair], links)


def weigh_offset(
    prior: GraphPrior, hyper: Hyperparameters, expect: Expectation, frequencies: Array, group: Array, values: Array
) -> tuple[jax.Array, jax.Array]:
    """Log weights of `values` for one group's offset, its own prior aside; and the ν that goes with each."""
    assert hyper.offsets is not None
    states = all_states(len(hyper.offsets))
    statistic = states[:, group] - states.mean(1)
    return _weigh_steps(prior, hyper, expect, frequencies, statistic, values - hyper.offsets[group], hyper.links)


def _weigh_steps(
    prior: GraphPrior,
    hyper: Hyperparameters,
    expect: Expectation,
    frequencies: Array,
    statistic: Array,
    steps: Array,
    links: Array,
) -> tuple[jax.Array, jax.Array]:
    """Weigh `steps` in a parameter that multiplies `statistic` (2^S,) in the energy.

    A step alone would change the number of edges, so ν moves to keep it. By how much depends only on the
    `frequencies` of the patterns.
    """
    size = all_states(_groups(frequencies)).sum(1)
    centred_size = size - frequencies @ size
    slope = frequencies @ (centred_size * statistic) / (frequencies @ centred_size**2 + 1e-3)
    change = (statistic - slope * size)[:, None] * steps
    sparsity = hyper.sparsity[:, None] - slope * steps
    return _weigh(prior, hyper, expect, change, sparsity, links).sum(0), sparsity


def slab_mean_conditional(
    prior: GraphPrior, signs: Array, present: Array, coupling: Array
) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of m, given the indicators and couplings or their expectations."""
    variance = prior.lean_variance / (1 + prior.lean_variance * jnp.sum(present) / prior.slab_variance)
    return variance * jnp.sum(coupling / signs) / prior.slab_variance, variance


def sparsity_deviation(prior: GraphPrior, frequencies: Array, edges: int) -> jax.Array:
    """About the standard deviation of ν given the indicators, to space its candidates."""
    size = all_states(_groups(frequencies)).sum(1)
    variance = frequencies @ (size - frequencies @ size) ** 2
    return jax.lax.rsqrt(0.5 + (0.0 if prior.per_edge else edges * variance))
