"""A blocked Gibbs sampler: the engine "gibbs".

Its full conditionals have the form of VI's optimal factors, with drawn values in place of expectations.
It keeps the numbers of factors that VI found.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.infer.mcmc import MCMCKernel

from multistudy.inference.base import TRUSTED, Convergence, FitStats
from multistudy.inference.conjugate import Gamma
from multistudy.inference.factor import batch_updates, cavi, expansion_moves, sampling
from multistudy.inference.factor.alignment import align, invariants
from multistudy.inference.factor.average_study import rescale_sites
from multistudy.inference.factor.backend.padding import fitted_width, in_use, to_state
from multistudy.inference.factor.backend.passes import draw_scores
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.backend.tiles import Tiles, arrange_for_sampling
from multistudy.inference.factor.m_step import residual_squares, sweep_columns
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.state import LOADINGS, SHARED, State, block_updates
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.inference.factor.updates import Column, NaturalParameters, PriorUpdates, noise
from multistudy.inference.factor.updates.base import Conditional, at_means, reordered
from multistudy.inference.factor.updates.deviations import metropolis_step
from multistudy.inference.mcmc import BLOCK, Run, StoppingRule, draws_to_keep, run_chains, size_of
from multistudy.inference.options import Options
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
from multistudy.models.batch_effects import BatchEffects
from multistudy.models.factor import FactorModel

STOPPING_RULE = StoppingRule(warmup=200, fewest=500, most=10_000, target=Convergence(r_hat=1.006, effective_size=1000))
SHORT_RUN = StoppingRule(warmup=BLOCK, fewest=250, most=250)

Included = dict[str, Array]  # by block, 1 for each weight in the slab


def sweep(pool: RandomPool, model: FactorModel, rows: Tiles, state: State) -> tuple[State, Included]:
    """One iteration of the sampler."""
    totals = rows.totals
    updates = {name: block_updates(model, name) for name, block in state.blocks.items() if block.width}

    # 1. Each row's shared and specific scores, as one block
    statistics = draw_scores(pool, rows, state)

    # 2. Each column of weights with its indicators, and then the block's hyperparameters
    included = {}
    for name in updates:
        block = state.blocks[name]
        columns = _draw_weights(pool, updates[name], totals, statistics, state, name)
        hyper = updates[name].gibbs_update(pool, block.hyper, columns, block.active)
        state = state.with_block(name, block._replace(mean=columns.mean, hyper=hyper))
        included[name] = columns.inclusion

    # 3. The noise precisions, with any batch effects
    if state.batch is not None:
        state = state.with_batch(_draw_batch_effects(pool, model, totals, statistics, state))
    elif model.is_normal:
        squares = residual_squares(totals, statistics, state)
        conditional = noise.update_precision(model.cell_likelihood, totals.counts, squares)
        state = state._replace(precision=conditional.draw(pool, Gamma(state.precision, jnp.ones(()))).mean)

    # 4. Moves along the directions in which those three steps crawl
    loadings = [name for name in updates if name in LOADINGS]
    for name in loadings:
        state, statistics = expansion_moves.rescale(
            pool, updates[name], totals, statistics, state, name, included[name]
        )
    gram: Array = statistics.gram
    for name in updates:
        state, gram = expansion_moves.shear(pool, updates[name], gram, state, name, included[name])
    for name in loadings:
        block, rotation = expansion_moves.rotate(pool, updates[name], state.blocks[name], included[name])
        block, order = expansion_moves.swap(pool, updates[name], block)
        included[name] = reordered(included[name], order)
        state = state.with_block(name, block)
        if name == SHARED and state.batch is not None:
            rotation = reordered(rotation, order)
            factor_precision = rotation @ state.batch.factor_precision @ rotation.mT
            state = state._replace(batch=state.batch._replace(factor_precision=factor_precision))
    return state, included


def _draw_batch_effects(
    pool: RandomPool, model: FactorModel, totals: Totals, statistics: SufficientStats, state: State
) -> BatchEffects:
    batch = state.batch
    prior = state.batch_prior
    assert batch is not None and prior is not None
    draw = partial(metropolis_step, pool)
    if state.loadings.width:
        batch, wishart = batch_updates.update_factor_levels(draw, totals, statistics, state)
        batch = batch._replace(factor_precision=wishart.draw(pool))
    sums = batch_updates.signal_sums(totals, statistics, state)
    batch, squares = batch_updates.update_gains(draw, totals, sums, batch, prior)
    batch = batch_updates.update_noise_ratios(draw, totals, squares, batch, prior)
    conditional = noise.update_precision(model.cell_likelihood, *batch_updates.pooled_sums(totals, squares, batch))
    current = Gamma(batch.variable_precision, jnp.ones(()))
    return batch._replace(variable_precision=conditional.draw(pool, current).mean)


def _draw_weights(
    pool: RandomPool, updates: PriorUpdates, totals: Totals, statistics: SufficientStats, state: State, name: str
) -> Column:
    block = state.blocks[name]
    groups, width, variables = block.mean.shape
    conditional = updates.conditional(at_means(block.hyper), block.active)
    normals = pool.normal(width, conditional.normals_needed, groups, variables)

    def draw(prior: Conditional, likelihood: NaturalParameters, _current: Array, k: Array) -> Column:
        return prior.gibbs_update(likelihood, normals[k])

    _, columns = sweep_columns(totals, statistics, state, name, conditional, draw)
    return columns


class Chain(NamedTuple):
    """The kernel's state."""

    state: State  # with no variances
    draw: dict[str, Any]  # what is recorded: `precision`, `batch`, and under each block's name its sites (G, K, …)
    key: jax.Array


@dataclass(frozen=True)
class FactorGibbs(MCMCKernel):
    """`sweep` as a NumPyro kernel. Its one model argument is the rows' `Tiles`, and its `init_params` are a `State`."""

    factor_model: FactorModel

    model = None
    sample_field = "draw"
    default_fields = ("draw",)

    def init(self, rng_key: jax.Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any) -> Chain:
        """Start at the means of the `State` in `init_params`."""
        state: State = init_params
        for name, block in state.blocks.items():
            state = state.with_block(name, block._replace(variance=jnp.zeros_like(block.mean)))
        return self._chain(state, {}, rng_key)

    def sample(self, state: Chain, model_args: Any, model_kwargs: Any) -> Chain:
        """Take one sweep."""

        def run(pool: RandomPool) -> Chain:
            return self._chain(*sweep(pool, self.factor_model, model_args[0], state.state), pool.key)

        return RandomPool.supply(state.key, run)

    def _chain(self, state: State, included: Included, key: jax.Array) -> Chain:
        """Hyperparameters that are as large as the loadings are not recorded."""
        draw: dict[str, Any] = {"precision": state.precision, "batch": state.batch}
        for name, block in state.blocks.items():
            updates = block_updates(self.factor_model, name)
            factors = updates.sites(name, block.hyper) if block.width else {}
            draw[name] = {site: factor.mean for site, factor in factors.items() if factor.mean.ndim == 2}
            draw[name][name] = block.mean
            if updates.prior.sparse:
                draw[name][f"{name}_included"] = included.get(name, block.mean) != 0
        return Chain(state, draw, key)


def fit(problem: Problem) -> FactorPosterior:
    """Run chains from starts that are spread more widely than the variational fit, until they agree."""
    guide = cavi.fit(problem)
    rows = arrange_for_sampling(problem.source)
    starts = sampling.dispersed_starts(guide, problem)
    run = _run(
        FactorGibbs(problem.model), (rows,), len(problem.source.study), guide, starts, problem.options, STOPPING_RULE
    )
    stats = FitStats(run.convergence.meets(TRUSTED), run.sweeps, convergence=run.convergence)
    return sampling.summarise(problem, rows, guide, run.draws, stats)


def short_runs(model: FactorModel, source: Source, guide: FactorPosterior, options: Options) -> Run:
    """Aligned draws from short runs that start at a variational fit, whose own intervals are too narrow."""
    return short_runs_of(FactorGibbs(model), (arrange_for_sampling(source),), len(source.study), guide, options)


def short_runs_of(kernel: FactorGibbs, arguments: Any, length: int, guide: FactorPosterior, options: Options) -> Run:
    """The `short_runs` of any `kernel`, whose model `arguments` hold so many rows."""
    start = to_state(guide)
    weights = [block.mean for block in start.blocks.values()], start.batch
    bytes_per_draw = options.chains * (size_of(weights) + sampling.row_bytes(guide, length))
    affordable = draws_to_keep(8 * bytes_per_draw) // BLOCK * BLOCK
    options = replace(options, draws=options.draws or min(affordable, SHORT_RUN.most))
    run = _run(kernel, arguments, length, guide, [start] * options.chains, options, SHORT_RUN)
    align(run.draws, guide, kernel.factor_model.loading_prior.sparse)
    return run


def _run(
    kernel: FactorGibbs,
    arguments: Any,
    length: int,
    guide: FactorPosterior,
    starts: Sequence[State],
    options: Options,
    rule: StoppingRule,
) -> Run:
    structure = guide.structure
    # The search leaves room to grow, which would only slow the sweeps.
    starts = [state.narrowed(fitted_width(structure.shared), fitted_width(max(structure.specific))) for state in starts]

    def sites(draws: dict[str, Any], axis: int) -> dict[str, Any]:
        result: dict[str, Any] = {name: draws[name] for name in ("precision", "thresholds") if name in draws}
        for name, block in starts[0].blocks.items():
            result |= in_use(draws[name], block.active, axis)
        if guide.batch_prior is not None:
            used = slice(structure.shared)
            result |= draws["batch"]._asdict()
            result["factor_precision"] = result["factor_precision"][..., used, used]
            rescale_sites(result, guide.batch_prior.shares, kernel.factor_model.loading_prior.sparse)
        return result

    run = run_chains(
        kernel,
        arguments,
        options,
        rule,
        monitor=lambda draws: invariants(sites(draws, axis=1), structure),
        starts=starts,
        extra_bytes=sampling.row_bytes(guide, length),
    )
    return run._replace(draws=sites(run.draws, axis=2))
