"""A blocked Gibbs sampler: the engine "gibbs".

Its full conditionals have the form of VI's optimal factors, with drawn values in place of expectations.
It keeps the numbers of factors that VI found.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.infer.mcmc import MCMCKernel

from multistudy.inference.base import TRUSTED, Convergence, FitStats
from multistudy.inference.conjugate import Gamma
from multistudy.inference.factor import cavi, expansion_moves, sampling
from multistudy.inference.factor.alignment import align, invariants
from multistudy.inference.factor.backend.padding import fitted_width, in_use, to_state
from multistudy.inference.factor.backend.passes import draw_scores
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.backend.tiles import Tiles, arrange
from multistudy.inference.factor.m_step import residual_squares, sweep_columns
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.state import LOADINGS, State, block_updates
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.inference.factor.updates import Column, NaturalParameters, PriorUpdates, noise
from multistudy.inference.factor.updates.base import Conditional, at_means
from multistudy.inference.mcmc import BLOCK, Run, StoppingRule, draws_to_keep, run_chains, size_of
from multistudy.inference.options import Options
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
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

    # 3. The noise precisions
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
        block = expansion_moves.rotate(pool, updates[name], state.blocks[name], included[name])
        block, included[name] = expansion_moves.swap(pool, updates[name], block, included[name])
        state = state.with_block(name, block)
    return state, included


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
    draw: dict[str, Any]  # what is recorded: `precision`, and under each block's name its sites (G, K, …)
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
        draw: dict[str, Any] = {"precision": state.precision}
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
    rows = arrange(problem.source)
    starts = sampling.dispersed_starts(guide, problem)
    run = _run(problem.model, rows, len(problem.source.study), guide, starts, problem.options, STOPPING_RULE)
    stats = FitStats(run.convergence.meets(TRUSTED), run.sweeps, convergence=run.convergence)
    return sampling.summarise(problem, rows, guide, run.draws, stats)


def short_runs(model: FactorModel, source: Source, guide: FactorPosterior, options: Options) -> Run:
    """Aligned draws from short runs that start at a variational fit, whose own intervals are too narrow."""
    start = to_state(guide)
    weights = [block.mean for block in start.blocks.values()]
    bytes_per_draw = options.chains * (size_of(weights) + sampling.row_bytes(guide, len(source.study)))
    affordable = draws_to_keep(8 * bytes_per_draw) // BLOCK * BLOCK
    options = replace(options, draws=options.draws or min(affordable, SHORT_RUN.most))
    run = _run(model, arrange(source), len(source.study), guide, [start] * options.chains, options, SHORT_RUN)
    align(run.draws, guide, model.loading_prior.sparse)
    return run


def _run(
    model: FactorModel,
    rows: Tiles,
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
        result = {"precision": draws["precision"]}
        for name, block in starts[0].blocks.items():
            result |= in_use(draws[name], block.active, axis)
        return result

    run = run_chains(
        FactorGibbs(model),
        (rows,),
        options,
        rule,
        monitor=lambda draws: invariants(sites(draws, axis=1), structure),
        starts=starts,
        extra_bytes=sampling.row_bytes(guide, length),
    )
    return run._replace(draws=sites(run.draws, axis=2))
