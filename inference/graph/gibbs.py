"""A Gibbs sampler for multiple graphs, as a NumPyro kernel.

A sweep draws the missing answers, the main effects, the edges, the slab, and then the prior's ν and Θ.

An edge's indicators are drawn for all groups at once, in the manner of Carlin and Chib (1995): a
group without the edge draws a spare coupling from a Laplace approximation, and each pattern of
indicators is weighed by the couplings' importance weights. The indicators' draw is never
rejected, and the approximation affects only the speed of mixing. This file has that update for the
plain model, and `shared_edges` extends it to edges with a common value. Strongly associated items get
the further moves of `collinear`.
"""

import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from multistudy.inference.graph import collinear
from multistudy.inference.graph.edge_prior import (
    Hyperparameters,
    pattern_scores,
    slab_mean_conditional,
    sparsity_deviation,
    weigh_link,
    weigh_offset,
    weigh_sparsity,
)
from multistudy.inference.graph.imputation import impute
from multistudy.inference.graph.likelihoods import Likelihood, Line, NormalPrior, Table, follow_edges, likelihood_of
from multistudy.inference.graph.proposals import CANDIDATES, Noise, draw_noise, independence_step, pick
from multistudy.inference.graph.responses import Responses
from multistudy.inference.graph.schedule import Schedule
from multistudy.inference.graph.shared_edges import EDGE_UNIFORMS, draw_shared_edges
from multistudy.inference.graph.slab import draw_departure_rates, draw_slab
from multistudy.inference.graph.state import GraphChain, Parameters
from multistudy.inference.graph.vi import MeanField
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
from multistudy.models.distributions.pairwise import all_states
from multistudy.models.graph import MultiIsing


@dataclass(frozen=True)
class GraphGibbs(MCMCKernel):
    """The kernel.

    Its model arguments are the `Responses`, a `MeanField` that anchors proposals, a `Schedule`, and the
    `Twins` among the items or None.
    """

    graphs: MultiIsing

    sample_field = "parameters"
    default_fields = ("parameters",)
    model = None

    def init(
        self, rng_key: jax.Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> GraphChain:
        """Start from the `Parameters` in `init_params`."""
        return GraphChain(
            parameters=init_params,
            z=model_args[0].z,
            sweeps=jnp.zeros((), int),
            key=rng_key,
            warmup=jnp.array(num_warmup),
            step_size=jnp.array(collinear.FIRST_STEP_SIZE, float),
        )

    def sample(self, state: GraphChain, model_args: Any, model_kwargs: Any) -> GraphChain:
        """One sweep."""
        data, q, schedule, twins = model_args
        model = self.graphs
        key = state.key
        if data.missing is not None:
            key, missing_key = jax.random.split(key)
            data = impute(missing_key, data._replace(z=state.z), state.parameters.main, state.parameters.coupling)

        def sweep(pool: RandomPool, data: Responses = data) -> GraphChain:
            now = state.parameters
            if twins is not None:
                data = collinear.reflect_missing(pool, data, now, twins)
            likelihood = likelihood_of(model, data)
            rounds = schedule._replace(every=schedule.for_sweep(state.sweeps))
            edge_noise = draw_noise(pool, rounds.every, len(now.main))

            table = likelihood.table(now.main, now.coupling)
            table, now = draw_main_effects(pool, model, likelihood, table, now, q)
            table, now = draw_edges(pool, model, likelihood, table, now, q, rounds, edge_noise)
            step_size = state.step_size
            if twins is not None:
                now = collinear.swap_edges(pool, model, likelihood, table, now, twins)
                now, acceptance = collinear.move_together(pool, model, likelihood, now, q, step_size)
                step_size = collinear.adapt(step_size, acceptance, state.sweeps, state.warmup)
            if model.plain:
                now = draw_plain_slab(pool, model, now, data.signs)
            else:
                now = draw_slab(pool, model.prior, likelihood, now, q)
                now = draw_departure_rates(pool, model.prior, now)
            now = now._replace(hyper=draw_sparsity_and_links(pool, model, now.hyper, now.coupling != 0))
            return GraphChain(now, data.z, state.sweeps + 1, pool.key, state.warmup, step_size)

        return RandomPool.supply(key, sweep)


def draw_main_effects(
    pool: RandomPool,
    model: MultiIsing,
    likelihood: Likelihood,
    table: Table,
    now: Parameters,
    q: MeanField,
) -> tuple[Table, Parameters]:
    """An independence Metropolis step for each main effect. Returns the likelihood's new table too."""
    variances = jnp.asarray(likelihood.data.main_variances(model))

    def update(carry: tuple[Table, jax.Array], turn: tuple[Array, Noise]) -> tuple[Any, None]:
        table, main = carry
        which, noise = turn
        line = likelihood.main_line(table, which)
        current = main[:, which]
        value, _ = independence_step(line, current, q.main.mean[:, which], NormalPrior(0.0, variances[which]), noise)
        return (line.table(value - current), main.at[:, which].set(value)), None

    turns = likelihood.main_rounds, draw_noise(pool, likelihood.main_rounds, len(now.main))
    (table, main), _ = jax.lax.scan(update, (table, now.main), turns)
    return table, now._replace(main=main)


def draw_edges(
    pool: RandomPool,
    model: MultiIsing,
    likelihood: Likelihood,
    table: Table,
    now: Parameters,
    q: MeanField,
    schedule: Schedule,
    noise: Noise,
) -> tuple[Table, Parameters]:
    """Draw each edge's indicators and couplings in all groups, a round of edges at a time."""
    data = likelihood.data
    groups, items = data.centre.shape
    ends = jnp.asarray(np.triu_indices(items, 1))
    hyper = now.hyper
    log_prior = hyper.log_table(groups)
    uniforms = pool.uniform(len(schedule.every), 0 if model.plain else EDGE_UNIFORMS, schedule.every.shape[1])

    def update(turn: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        table, main, coupling, departs = carry
        which = schedule.every[turn]
        line, moved_main = follow_edges(model, likelihood, table, main, *ends[:, which])
        current = coupling[:, which]
        anchor = q.slab.mean[:, which]
        signs = jnp.asarray(data.signs)[which]
        own_noise = jax.tree.map(itemgetter(turn), noise)
        if model.plain:
            slab = NormalPrior(hyper.slab_mean * signs, model.prior.slab_variance * signs**2)
            own_prior = log_prior[which] if model.prior.per_edge else log_prior
            value = draw_plain_edges(line, current, anchor, abs(signs), slab, own_prior, own_noise)
        else:
            value, departing = draw_shared_edges(
                line, current, departs[:, which], anchor, signs, hyper, log_prior, own_noise, uniforms[turn]
            )
            departs = departs.at[:, which].set(departing)
        return line.table(value - current), moved_main(value - current), coupling.at[:, which].set(value), departs

    start = table, now.main, now.coupling, now.departs
    table, main, coupling, departs = jax.lax.fori_loop(0, schedule.rounds, update, start)
    return table, Parameters(main, coupling, hyper, departs)


def draw_plain_edges(
    line: Line, current: jax.Array, anchor: Array, unit: Array, slab: NormalPrior, log_prior: Array, noise: Noise
) -> jax.Array:
    """New couplings (S, K) for the K edges of one `line`, each group with a value of its own."""
    value, log_weight = independence_step(line, current, anchor, slab, noise, unit)
    log_bayes_factor = log_weight - line.log_likelihood(-current)
    pattern = pick(pattern_scores(log_prior, log_bayes_factor), noise.uniform[0])
    return value * all_states(len(current))[pattern].T


def draw_plain_slab(pool: RandomPool, model: MultiIsing, now: Parameters, signs: Array) -> Parameters:
    """Draw the mean m of the plain model's slab from its Normal conditional."""
    mean, variance = slab_mean_conditional(model.prior, signs, now.coupling != 0, now.coupling)
    return now._replace(hyper=now.hyper._replace(slab_mean=mean + jnp.sqrt(variance) * pool.normal()))


def draw_sparsity_and_links(
    pool: RandomPool, model: MultiIsing, hyper: Hyperparameters, included: jax.Array
) -> Hyperparameters:
    """Each update picks among fresh candidates and the current value, which leaves its conditional invariant."""
    prior = model.prior
    groups, edges = included.shape
    patterns = 2 ** jnp.arange(groups)[::-1] @ included
    frequencies = jnp.bincount(patterns, length=2**groups) / edges

    def expect(_: jax.Array, functions: jax.Array) -> jax.Array:
        return functions[patterns]

    # Candidates scatter about a hidden centre, from which the current value is one more draw.
    scatter = 2 * sparsity_deviation(prior, frequencies, edges) * pool.normal(CANDIDATES)
    shifts = scatter - scatter[0]
    chosen = pick(weigh_sparsity(prior, hyper, expect, groups, shifts), pool.uniform(len(hyper.sparsity)))
    hyper = hyper._replace(sparsity=hyper.sparsity + shifts[chosen])
    if not (model.linked and groups > 1):
        return hyper

    # A quarter of the candidates are no link. The others reach far, even where strong links are rare in the prior.
    prior_rate = 1 / prior.link_strength(groups, model.plain)
    rate = prior_rate / 2.5 if model.plain else min(prior_rate, 0.3)
    uniforms = 1e-4 + (1 - 1e-4) * pool.uniform(len(hyper.links), CANDIDATES)
    fresh = (-jnp.log(uniforms[:, 1:] / 0.75) / rate).clip(0)

    def update_link(pair: Array, hyper: Hyperparameters) -> Hyperparameters:
        values = jnp.append(fresh[pair], hyper.links[pair])
        log_weights, sparsity = weigh_link(prior, hyper, expect, frequencies, pair, values)
        # The prior's density over that of the candidates.
        if_linked = math.log(prior.link_probability * prior_rate / (0.75 * rate)) - (prior_rate - rate) * values
        log_weights += jnp.where(values > 0, if_linked, math.log((1 - prior.link_probability) / 0.25))
        chosen = pick(log_weights, uniforms[pair, 0])
        return hyper._replace(sparsity=sparsity[:, chosen], links=hyper.links.at[pair].set(values[chosen]))

    hyper = jax.lax.fori_loop(0, len(hyper.links), update_link, hyper)
    if hyper.offsets is None:
        return hyper

    # The offsets' candidates come from their prior.
    normals = pool.normal(groups, CANDIDATES - 1)
    picks = pool.uniform(groups)

    def update_offset(s: Array, hyper: Any) -> Hyperparameters:
        values = jnp.append(normals[s], hyper.offsets[s])
        log_weights, sparsity = weigh_offset(prior, hyper, expect, frequencies, s, values)
        chosen = pick(log_weights, picks[s])
        return hyper._replace(sparsity=sparsity[:, chosen], offsets=hyper.offsets.at[s].set(values[chosen]))

    return jax.lax.fori_loop(0, groups, update_offset, hyper)
