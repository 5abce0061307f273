"""Variational EM for multiple graphs, under the plain prior.

The E-step updates a Normal factor for each main effect, and one factor for each edge, over its
indicators and couplings in all groups. No expectation of this likelihood has a closed form, so each
factor takes Laplace's approximation along its own line, with the other parameters at their means.
The M-step moves ν, Θ and m, which are points.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from multistudy.inference.compiling import compiled
from multistudy.inference.graph.edge_prior import (
    Hyperparameters,
    pattern_scores,
    slab_mean_conditional,
    sparsity_deviation,
    weigh_link,
    weigh_sparsity,
)
from multistudy.inference.graph.likelihoods import Line, NormalPrior, Table, laplace, likelihood_of
from multistudy.inference.graph.responses import Responses
from multistudy.inference.graph.schedule import round_robin
from multistudy.models.arrays import Array
from multistudy.models.distributions.pairwise import all_states
from multistudy.models.graph import MultiIsing


class Normals(NamedTuple):
    """Normal variational factors, (S, parameter)."""

    mean: jax.Array
    precision: jax.Array


class MeanField(NamedTuple):
    """The variational approximation."""

    main: Normals
    slab: Normals  # each coupling, if its edge is present
    hyper: Hyperparameters
    log_bayes_factor: jax.Array  # (S, edge): of each edge, from its own group's data
    probability: jax.Array  # (S, edge)
    link_probability: jax.Array  # (pair of groups,)
    elbo_remainder: jax.Array  # the ELBO given the hyperparameters, less the log-likelihood at the means

    @property
    def coupling(self) -> jax.Array:
        """The couplings' means, (S, edge)."""
        return self.probability * self.slab.mean


def init(model: MultiIsing, data: Responses) -> MeanField:
    """Independent items, unrelated groups, and a prior of about one edge for each item."""
    groups, items = data.centre.shape
    weights = np.asarray(data.counts)[..., None] * (1 if data.missing is None else ~np.asarray(data.missing))
    counts = np.stack([(weights * (data.z == level)).sum(0) + 0.5 for level in range(data.steps + 1)], axis=1)
    main = np.zeros((groups, len(data.main_variances(model))))
    main[:, : data.steps * items] = np.diff(np.log(counts), axis=1).reshape(groups, -1)
    by_edge = np.zeros((groups, len(data.signs)))
    by_pair = np.zeros(groups * (groups - 1) // 2)
    sparsity = np.full(len(data.signs) if model.prior.per_edge else 1, -np.log(items))
    put = jax.device_put
    return MeanField(
        main=Normals(put(main), put(np.ones_like(main))),
        slab=Normals(put(by_edge), put(by_edge + 1)),
        hyper=Hyperparameters(put(sparsity), put(by_pair), put(np.zeros(()))),
        log_bayes_factor=put(by_edge),
        probability=put(by_edge),
        link_probability=put(by_pair),
        elbo_remainder=put(np.zeros(())),
    )


@compiled("model")
def step(model: MultiIsing, data: Responses, q: MeanField) -> MeanField:
    """One sweep over every factor, and then over the hyperparameters."""
    return m_step(model, data, e_step(model, data, q))


def e_step(model: MultiIsing, data: Responses, q: MeanField) -> MeanField:
    """Update the main effects' factors, and then the edges', a round at a time."""
    prior = model.prior
    groups, items = data.centre.shape
    likelihood = likelihood_of(model, data)
    main_variances = jnp.asarray(data.main_variances(model))
    ends = jnp.asarray(np.triu_indices(items, 1))
    log_prior = q.hyper.log_table(groups)

    def update_main(carry: tuple[Table, MeanField], which: Array) -> tuple[Any, None]:
        table, q = carry
        line = likelihood.main_line(table, which)
        current = q.main.mean[:, which]
        factor, log_evidence = _laplace_factor(line, current, current, NormalPrior(0.0, main_variances[which]), 1.0)
        remainder = (log_evidence - line.log_likelihood(factor.mean - current)).sum()
        q = q._replace(main=_store(q.main, which, factor), elbo_remainder=q.elbo_remainder + remainder)
        return (line.table(factor.mean - current), q), None

    def update_edges(carry: tuple[Table, MeanField], which: Array) -> tuple[Any, None]:
        table, q = carry
        line = likelihood.edge_line(table, *ends[:, which])
        current = q.probability[:, which] * q.slab.mean[:, which]
        signs = data.signs[which]
        slab = NormalPrior(q.hyper.slab_mean * signs, prior.slab_variance * signs**2)

        # Each group's evidence for the edge, and then the indicators' joint factor.
        factor, if_present = _laplace_factor(line, current, q.slab.mean[:, which], slab, abs(signs))
        if_absent = line.log_likelihood(-current)
        scores = pattern_scores(log_prior[which] if prior.per_edge else log_prior, if_present - if_absent)
        probability = (jax.nn.softmax(scores) @ all_states(groups)).T

        change = probability * factor.mean - current
        remainder = logsumexp(scores, 1).sum() + (if_absent - line.log_likelihood(change)).sum()
        q = q._replace(
            slab=_store(q.slab, which, factor),
            log_bayes_factor=q.log_bayes_factor.at[:, which].set(if_present - if_absent),
            probability=q.probability.at[:, which].set(probability),
            elbo_remainder=q.elbo_remainder + remainder,
        )
        return (line.table(change), q), None

    carry = likelihood.table(q.main.mean, q.coupling), q._replace(elbo_remainder=jnp.zeros(()))
    carry, _ = jax.lax.scan(update_main, carry, likelihood.main_rounds)
    (_, q), _ = jax.lax.scan(update_edges, carry, round_robin(items, data.is_exact(model)))
    return q


def _laplace_factor(
    line: Line, current: Array, anchor: Array, prior: NormalPrior, unit: Array | float
) -> tuple[Normals, jax.Array]:
    """A parameter's Normal factor, and the log of its likelihood averaged over its prior."""
    mean, precision = laplace(line, current, anchor, prior, unit)
    log_evidence = line.log_likelihood(mean - current) + prior.log_prob(mean) + jnp.log(2 * jnp.pi / precision) / 2
    return Normals(mean, precision), log_evidence


def _store(whole: Normals, where: Array, part: Normals) -> Normals:
    return jax.tree.map(lambda a, b: a.at[:, where].set(b), whole, part)


def m_step(model: MultiIsing, data: Responses, q: MeanField) -> MeanField:
    """Move m, ν and each link to its conditional mean, with the indicators summed out."""
    prior = model.prior
    groups, edges = q.probability.shape
    slab_mean, _ = slab_mean_conditional(prior, data.signs, q.probability, q.coupling)
    hyper = q.hyper._replace(slab_mean=slab_mean)

    def expect(log_prior: jax.Array, functions: jax.Array) -> jax.Array:
        return jax.nn.softmax(pattern_scores(log_prior, q.log_bayes_factor)) @ functions

    frequencies = jax.nn.softmax(pattern_scores(hyper.log_table(groups), q.log_bayes_factor)).mean(0)
    shifts = np.linspace(-8, 8, 33) * sparsity_deviation(prior, frequencies, edges)
    shift = jax.nn.softmax(weigh_sparsity(prior, hyper, expect, groups, shifts)) @ shifts
    hyper = hyper._replace(sparsity=hyper.sparsity + shift)
    if not (model.linked and groups > 1):
        return q._replace(hyper=hyper)

    # No link, and then bins of the Exponential that are finest near zero.
    bounds = np.linspace(0, 1, 48) ** 2 * 14 / prior.link_rate
    values = np.r_[0, (bounds[1:] + bounds[:-1]) / 2]
    mass = np.r_[1 - prior.link_probability, -prior.link_probability * np.diff(np.exp(-prior.link_rate * bounds))]

    def update_link(hyper: Hyperparameters, pair: Array) -> tuple[Hyperparameters, jax.Array]:
        log_weights, sparsity = weigh_link(prior, hyper, expect, frequencies, pair, values)
        weights = jax.nn.softmax(log_weights + np.log(mass))
        moved = hyper._replace(sparsity=sparsity @ weights, links=hyper.links.at[pair].set(weights @ values))
        return moved, 1 - weights[0]

    hyper, link_probability = jax.lax.scan(update_link, hyper, jnp.arange(len(hyper.links)))
    return q._replace(hyper=hyper, link_probability=link_probability)
