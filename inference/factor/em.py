"""Expectation-maximisation: the engine "em".

The E-step takes the exact posterior of the scores. The M-step maximises the expected log density over one
column of weights at a time, then over their hyperparameters, and then over the noise. The objective is the
log density of the marginal program, in unconstrained coordinates, and it never falls. So the result is the
posterior mode or, under the flat prior, the maximum likelihood estimate.

Batch effects stay at their variational estimates: at the joint mode, the factors' variances would grow at the
expense of the loadings. The objective is then the log density given them.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from multistudy.inference.compiling import compiled
from multistudy.inference.conjugate import GammaPoint
from multistudy.inference.factor import batch_updates
from multistudy.inference.factor.backend.rows import backend_for
from multistudy.inference.factor.cavi import CAVI
from multistudy.inference.factor.engine import BlockFit, Engine, Step
from multistudy.inference.factor.m_step import residual_squares, update_weights
from multistudy.inference.factor.parameter_expansion import expand
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.search.rank_search import RankSearch
from multistudy.inference.factor.state import State
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.inference.factor.updates import Column, NaturalParameters, noise
from multistudy.inference.factor.updates.base import Conditional, at_means
from multistudy.inference.factor.working.search import with_working_rows
from multistudy.models.arrays import Array
from multistudy.models.factor import FactorModel

TOLERANCE = 1e-8  # the gain per iteration and parameter at which it stops


class EM(Engine):
    """EM on the program's log density."""

    def update(self, statistics: SufficientStats, state: State, step_size: float) -> Step:
        """The M-step."""
        return m_step(self.model, self.fixed, self.backend.device_totals, statistics, state, step_size)


def _mode(prior: Conditional, likelihood: NaturalParameters, current: Array, _k: Array) -> Column:
    return prior.map_update(likelihood, current)


@compiled("model", "fixed")
def m_step(
    model: FactorModel,
    fixed: tuple[str, ...],
    totals: Totals,
    statistics: SufficientStats,
    before: State,
    step_size: float,
) -> Step:
    """New weights, hyperparameters and noise precisions; and the log density at the values `before`."""
    state, sweeps = update_weights(model, totals, statistics, before, fixed, _mode, read_hyper=at_means)
    likelihood = model.cell_likelihood
    squares = residual_squares(totals, statistics, state)
    precision_before = GammaPoint(before.precision, jnp.ones(()))
    log_prior: Array | float = 0.0
    if not model.is_normal:
        precision = noise.held(state.precision)
    elif state.batch is None:
        precision = noise.update_precision(likelihood, totals.counts, squares)
        state = state._replace(precision=precision.mean)
        log_prior = -noise.precision_divergence(likelihood, precision_before)
    else:
        pooled = noise.update_precision(likelihood, *batch_updates.pooled_sums(totals, squares, state.batch))
        precision = batch_updates.in_each_study(pooled, state.batch)
        log_prior = batch_updates.log_score_ratio(totals, statistics, before)
        log_prior -= noise.precision_divergence(likelihood, GammaPoint(state.batch.variable_precision, jnp.ones(())))
        state = state.with_batch(state.batch._replace(variable_precision=pooled.mean))

    # Straight after the E-step, EM's lower bound equals the log density.
    log_density = (
        noise.expected_log_likelihood(precision_before, totals.counts, residual_squares(totals, statistics, before))
        + log_prior
        - statistics.kl_divergence
        - sum(sweep.kl_divergence.sum() for sweep in sweeps.values())
    )
    accelerated = expand(model, totals, statistics, before, state, sweeps, step_size)
    return Step(log_density, state, accelerated, BlockFit.of(sweeps), precision)


def fit(problem: Problem) -> FactorPosterior:
    """Find the numbers of factors, and then iterate to convergence.

    Maximum likelihood weighs one number of factors against another by AIC or BIC. A posterior
    mode can't do that, so it takes the numbers, and its start, from the variational fit.
    """
    engine = EM(problem.model, backend_for(problem.source, problem.options.seed, problem.devices))
    search = with_working_rows(RankSearch.begin(engine, problem.options), problem.source, problem.cells)
    variational_search = replace(search, engine=CAVI(engine.model, engine.backend))
    if problem.batch_prior is not None or problem.has_background or problem.most_specific is not None:
        state = _point_estimate(variational_search.fit_and_prune(variational_search.find_ranks(problem)).step)
    elif problem.model.flat or problem.start:
        state = search.find_ranks(problem)
    else:
        state = _point_estimate(variational_search.run(search.moves.spectral_start(None)).step)
    least_worth = 0.0 if problem.model.flat else -np.inf
    best = search.fit_and_prune(state, tolerance=problem.options.tolerance or TOLERANCE, least_worth=least_worth)
    return search.finalize(best, variational=False)


def _point_estimate(variational: Step) -> State:
    """EM can't carry a loading between the spike and the slab, so each starts where VI put it."""
    state = variational.state
    for name, fitted in variational.blocks.items():
        mean = np.where(fitted.inclusion > 0.5, state.blocks[name].mean, 0.0)
        state = state.with_block(name, state.blocks[name]._replace(mean=mean, variance=np.zeros_like(mean)))
    return state
