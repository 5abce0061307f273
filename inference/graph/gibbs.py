"""A Gibbs sampler for multiple Ising graphs, as a NumPyro kernel.

A sweep draws the missing answers, the main effects, the edges, and then the prior's m, ν and Θ.

An edge's indicators are drawn for all groups at once, in the manner of Carlin and Chib (1995): a
group without the edge draws a spare coupling from a Laplace approximation, and each pattern of
indicators is weighed by the couplings' importance weights. The indicators' draw is never
rejected, and the approximation affects only the speed of mixing.
"""

import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from multistudy.inference.graph.edge_prior import (
    Hyperparameters,
    pattern_scores,
    slab_mean_conditional,
    sparsity_deviation,
    weigh_link,
    weigh_sparsity,
)
from multistudy.inference.graph.imputation import impute
from multistudy.inference.graph.likelihoods import Likelihood, NormalPrior, likelihood_of
from multistudy.inference.graph.proposals import CANDIDATES, Noise, draw_noise, independence_step, pick
from multistudy.inference.graph.responses import Responses
from multistudy.inference.graph.schedule import Schedule
from multistudy.inference.graph.vi import MeanField
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
from multistudy.models.distributions.ising import all_states
from multistudy.models.graph import MultiIsing
from multistudy.models.priors.edges import GraphPrior


class Parameters(NamedTuple):
    """One value of the model's parameters."""

    main: jax.Array  # (S, p)
    coupling: jax.Array  # (S, edge): exactly zero where the edge is absent
    hyper: Hyperparameters


class GraphChain(NamedTuple):
    """The state of one chain."""

    parameters: Parameters
    z: Array  # the answers, with this chain's imputations
    sweeps: Array
    key: jax.Array


@dataclass(frozen=True)
class GraphGibbs(MCMCKernel):
    """The kernel. Its model arguments are the `Responses`, a `MeanField` that anchors proposals, and a `Schedule`."""

    graphs: MultiIsing

    sample_field = "parameters"
    default_fields = ("parameters",)
    model = None

    def init(
        self, rng_key: jax.Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> GraphChain:
        """Start from the `Parameters` in `init_params`, or else from the approximation's means."""
        data, q, _ = model_args
        parameters = init_params or Parameters(q.main.mean, q.coupling, q.hyper)
        return GraphChain(parameters, data.z, jnp.zeros((), int), rng_key)

    def sample(self, state: GraphChain, model_args: Any, model_kwargs: Any) -> GraphChain:
        """One sweep."""
        data, q, schedule = model_args
        prior = self.graphs.prior
        key = state.key
        if data.missing is not None:
            key, missing_key = jax.random.split(key)
            data = impute(missing_key, data._replace(z=state.z), state.parameters.main, state.parameters.coupling)

        def sweep(pool: RandomPool) -> GraphChain:
            now = state.parameters
            groups, items = data.centre.shape
            likelihood = likelihood_of(self.graphs.is_exact(items), data)
            rounds = schedule.for_sweep(state.sweeps)
            edge_noise = draw_noise(pool, rounds, groups)
            main_noise = draw_noise(pool, likelihood.main_rounds, groups)

            table = likelihood.table(now.main, now.coupling)
            table, main = draw_main_effects(prior, likelihood, table, now.main, q, main_noise)
            coupling = draw_edges(prior, likelihood, table, now, data, q, schedule._replace(every=rounds), edge_noise)
            hyper = draw_slab_mean(pool, prior, now.hyper, coupling, data.signs)
            hyper = draw_sparsity_and_links(pool, self.graphs, hyper, coupling != 0)
            return GraphChain(Parameters(main, coupling, hyper), data.z, state.sweeps + 1, pool.key)

        return RandomPool.supply(key, sweep)


def draw_main_effects(
    prior: GraphPrior, likelihood: Likelihood, table: jax.Array, main: jax.Array, q: MeanField, noise: Noise
) -> tuple[jax.Array, jax.Array]:
    """An independence Metropolis step for each main effect. Returns the likelihood's new table too."""

    def update(carry: tuple[jax.Array, jax.Array], turn: tuple[Array, Noise]) -> tuple[Any, None]:
        table, main = carry
        which, noise = turn
        line = likelihood.main_line(table, which)
        current = main[:, which]
        value, _ = independence_step(line, current, q.main.mean[:, which], NormalPrior(0.0, prior.main_variance), noise)
        return (line.table(value - current), main.at[:, which].set(value)), None

    return jax.lax.scan(update, (table, main), (likelihood.main_rounds, noise))[0]


def draw_edges(
    prior: GraphPrior,
    likelihood: Likelihood,
    table: jax.Array,
    now: Parameters,
    data: Responses,
    q: MeanField,
    schedule: Schedule,
    noise: Noise,
) -> jax.Array:
    """Draw each edge's indicators and couplings in all groups, a round of edges at a time."""
    groups, items = data.centre.shape
    ends = jnp.asarray(np.triu_indices(items, 1))
    log_prior = now.hyper.log_table(groups)

    def update(turn: Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        table, coupling = carry
        which = schedule.every[turn]
        own_noise = jax.tree.map(itemgetter(turn), noise)
        line = likelihood.edge_line(table, *ends[:, which])
        current = coupling[:, which]
        slab = NormalPrior(now.hyper.slab_mean * jnp.asarray(data.signs)[which], prior.slab_variance)

        value, log_weight = independence_step(line, current, q.slab.mean[:, which], slab, own_noise)
        log_bayes_factor = log_weight - line.log_likelihood(-current)
        scores = pattern_scores(log_prior[which] if prior.per_edge else log_prior, log_bayes_factor)
        value *= all_states(groups)[pick(scores, own_noise.uniform[0])].T
        return line.table(value - current), coupling.at[:, which].set(value)

    return jax.lax.fori_loop(0, schedule.rounds, update, (table, now.coupling))[1]


def draw_slab_mean(
    pool: RandomPool, prior: GraphPrior, hyper: Hyperparameters, coupling: jax.Array, signs: Array
) -> Hyperparameters:
    """Draw m from its Normal conditional."""
    mean, variance = slab_mean_conditional(prior, signs, coupling != 0, coupling)
    return hyper._replace(slab_mean=mean + jnp.sqrt(variance) * pool.normal())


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

    # A quarter of the candidates are no link. The others are wider than the prior, as strong links are rare in it.
    rate = prior.link_rate / 2.5
    uniforms = 1e-4 + (1 - 1e-4) * pool.uniform(len(hyper.links), CANDIDATES)
    fresh = (-jnp.log(uniforms[:, 1:] / 0.75) / rate).clip(0)

    def update_link(pair: Array, hyper: Hyperparameters) -> Hyperparameters:
        values = jnp.append(fresh[pair], hyper.links[pair])
        log_weights, moved = weigh_link(prior, hyper, expect, frequencies, pair, values)
        # The prior's density over that of the candidates.
        if_linked = (
            math.log(prior.link_probability * prior.link_rate / (0.75 * rate)) - (prior.link_rate - rate) * values
        )
        log_weights += jnp.where(values > 0, if_linked, math.log((1 - prior.link_probability) / 0.25))
        return moved(values[pick(log_weights, uniforms[pair, 0])])

    return jax.lax.fori_loop(0, len(hyper.links), update_link, hyper)


def dispersed_start(q: MeanField, rng: np.random.Generator) -> Parameters:
    """A start from the approximation, with twice its spread and with many more of the doubtful edges flipped."""
    q = jax.tree.map(np.asarray, q)
    main: Any = rng.normal(q.main.mean, 2 * (q.main.precision**-0.5).clip(max=1))
    slab: Any = rng.normal(q.slab.mean, 2 * (q.slab.precision**-0.5).clip(max=1))
    yes = np.clip(q.probability, 0, 1) ** (1 / 1.3)
    no = np.clip(1 - q.probability, 0, 1) ** (1 / 1.3)
    included = rng.random(slab.shape) * (yes + no) < yes
    return Parameters(main, included * slab, q.hyper._replace(links=0 * q.hyper.links))
