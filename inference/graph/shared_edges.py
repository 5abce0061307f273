"""The sampler's update of edges whose groups share a common value.

In each group an edge is absent, has the common value, or departs from it. As in the plain sampler, a
value that is not in use is drawn from a proposal, and stands in the weights of the choice among those
three. That goes for the common value too, when no group has it.

Where just one group has an edge, the common value and its own have the same prior, so that choice is
summed out here, and the value is treated as its own. `slab.draw_departure_rates` draws the choice again.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit, logsumexp

from multistudy.inference.graph.edge_prior import Hyperparameters, pattern_scores
from multistudy.inference.graph.likelihoods import LONGEST_STEP, Line
from multistudy.inference.graph.proposals import Logistic, Noise, pick
from multistudy.inference.graph.slab import StudentSlab
from multistudy.inference.graph.state import common_value, is_lone
from multistudy.models.arrays import Array
from multistudy.models.distributions.pairwise import all_states

EDGE_UNIFORMS = 5  # that an edge's update needs, beside its groups' own noise


class SpareCommon(NamedTuple):
    """The proposal for a common value that no group has: as if all had it, or just one, or all but that one."""

    components: Logistic  # (2 + S, K)
    log_weights: jax.Array

    @classmethod
    def of(cls, slab: StudentSlab, precision: jax.Array, information: jax.Array) -> "SpareCommon":
        """From each group's likelihood as a Normal, (S, K). The one is likeliest to be the clearest group."""
        clarity = jax.nn.log_softmax(information**2 / (precision + slab.scale**-2) / 2, axis=0)
        others = 1 - jnp.exp(clarity)

        def pooled(values: jax.Array) -> jax.Array:
            return jnp.vstack([values.sum(0), (others * values).sum(0), values])

        shares = np.log([[0.4], [0.35]]) * jnp.ones(precision.shape[1])
        return cls(
            slab.proposal(pooled(precision), pooled(information)), jnp.vstack([shares, math.log(0.25) + clarity])
        )

    def draw(self, logistic: Array, uniform: Array) -> jax.Array:
        """The draw that standard `logistic` noise gives, from the component that `uniform` picks."""
        chosen = jnp.arange(len(self.log_weights))[:, None] == pick(self.log_weights.T, uniform)
        return jnp.where(chosen, self.components.draw(logistic), 0.0).sum(0)

    def log_prob(self, value: Array) -> jax.Array:
        """The log density at `value`."""
        return logsumexp(self.log_weights + self.components.log_prob(value), axis=0)


def draw_shared_edges(
    line: Line,
    current: jax.Array,
    departs: jax.Array,
    anchor: Array,
    signs: Array,
    hyper: Hyperparameters,
    log_prior: Array,
    noise: Noise,
    uniforms: Array,
) -> tuple[jax.Array, jax.Array]:
    """New couplings and departures, (S, K), for the K edges of one `line`.

    Proposals are built at a fixed `anchor`, so they don't depend on the `current` couplings.
    """
    assert hyper.departure_rate is not None
    slab = StudentSlab.of(hyper, signs)
    departs |= is_lone(current)
    is_common = (current != 0) & ~departs
    in_use = is_common.any(0)

    # Each group's likelihood as a Normal, and the proposals that follow from it.
    gradient, precision = line.derivatives(anchor - current)
    reach = 2 * LONGEST_STEP * jnp.abs(signs) * precision
    information = precision * anchor + gradient.clip(-reach, reach)
    for_own = slab.proposal(precision, information)
    for_common = slab.proposal((precision * is_common).sum(0), (information * is_common).sum(0))
    for_spare = SpareCommon.of(slab, precision, information)

    # Values in use take an independence Metropolis step, and the others are drawn afresh.
    old_common = common_value(current, is_common)
    logistic = logit(uniforms[0])
    new_common = jnp.where(in_use, for_common.draw(logistic), for_spare.draw(logistic, uniforms[1]))
    new_own = for_own.draw(noise.logistic)
    gain = line.log_likelihood(jnp.where(is_common, new_common, new_own) - current)

    def excess(proposal: Logistic | SpareCommon, value: Array) -> jax.Array:
        return slab.log_prob(value) - proposal.log_prob(value)

    log_ratio = jnp.where(is_common, gain, 0).sum(0) + excess(for_common, new_common) - excess(for_common, old_common)
    takes_common = ~in_use | (jnp.log(uniforms[2]) < log_ratio)
    takes_own = ~departs | (noise.log_uniform < gain + excess(for_own, new_own) - excess(for_own, current))
    common = jnp.where(takes_common, new_common, old_common)
    own = jnp.where(takes_own, new_own, current)

    # Each group's weights for the common value and for its own, against no edge.
    gain = jnp.where(jnp.where(is_common, takes_common, takes_own), gain, 0.0)
    other_gain = line.log_likelihood(jnp.where(is_common, own, common) - current)
    if_absent = line.log_likelihood(-current)
    rate = hyper.departure_rate[:, None]
    if_common = jnp.log1p(-rate) + jnp.where(is_common, gain, other_gain) - if_absent
    if_lone = jnp.where(is_common, other_gain, gain) - if_absent + excess(for_own, own)
    if_own = jnp.log(rate) + if_lone

    included, departs = _draw_choices(
        log_prior, if_common, if_own, if_lone, excess(for_spare, common), noise, uniforms[3:]
    )
    return included * jnp.where(departs, own, common), departs


def _draw_choices(
    log_prior: Array, if_common: Array, if_own: Array, if_lone: Array, if_in_use: Array, noise: Noise, uniforms: Array
) -> tuple[jax.Array, jax.Array]:
    """Which groups have each edge, and which of those depart, (S, K).

    The log weight `if_in_use` counts once if any group has the common value. So the draw is first of
    the indicators and of whether any does; then of the first group that does; and then of the later ones.
    """
    groups = len(if_common)
    states = all_states(groups)
    log_departs = jax.nn.log_sigmoid(if_own - if_common)
    all_depart = (states @ log_departs).T
    present = pattern_scores(log_prior, jnp.logaddexp(if_common, if_own))
    lone = states.sum(1) == 1
    scores = [
        jnp.where(lone, pattern_scores(log_prior, if_lone), present + all_depart),
        jnp.where(lone, -jnp.inf, present + jnp.log(-jnp.expm1(all_depart)) + if_in_use[:, None]),
    ]
    in_use, pattern = jnp.divmod(pick(jnp.hstack(scores), uniforms[0]), 2**groups)
    included = states[pattern].T > 0

    earlier_depart = np.tri(groups, k=-1) @ jnp.where(included, log_departs, 0.0)
    is_first = jnp.where(included, earlier_depart + jax.nn.log_sigmoid(if_common - if_own), -jnp.inf)
    first = jnp.where(in_use, pick(is_first.T, uniforms[1]), groups)
    place = jnp.arange(groups)[:, None]
    return included, included & ((place < first) | ((place > first) & (jnp.log(noise.uniform) < log_departs)))
