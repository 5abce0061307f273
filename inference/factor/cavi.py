"""Coordinate ascent variational inference (CAVI): the engine "vi".

The posterior is approximated by independent factors: one for each row's scores, one for each weight with its
indicator, and one for each hyperparameter and each noise precision. An iteration sets each in turn to its
optimum given the others, so the evidence lower bound never falls:

    ELBO = E log p(x | scores, weights, τ) − KL(scores) − KL(weights, hyperparameters) − KL(τ)
"""

from typing import NamedTuple

from multistudy.inference.compiling import compiled
from multistudy.inference.conjugate import Gamma
from multistudy.inference.factor import batch_updates
from multistudy.inference.factor.backend.rows import backend_for
from multistudy.inference.factor.batch_prior import OwnEstimates
from multistudy.inference.factor.engine import BlockFit, Engine, Step
from multistudy.inference.factor.m_step import residual_squares, update_weights
from multistudy.inference.factor.parameter_expansion import expand
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.search.rank_search import ROUGH_TOLERANCE, RankSearch
from multistudy.inference.factor.state import State
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.inference.factor.updates import Column, NaturalParameters, noise
from multistudy.inference.factor.updates.base import Conditional
from multistudy.inference.factor.updates.deviations import newton_step
from multistudy.inference.factor.working.search import with_working_rows
from multistudy.models.arrays import Array
from multistudy.models.factor import FactorModel

TOLERANCE = 3e-6  # the gain per iteration and parameter at which it stops


class CAVI(Engine):
    """Coordinate ascent on the ELBO."""

    def update(self, statistics: SufficientStats, state: State, step_size: float) -> Step:
        """Update the factors of the weights and of the noise, given those of the scores."""
        return update_factors(self.model, self.fixed, self.backend.device_totals, statistics, state, step_size)


def _optimal_factor(prior: Conditional, likelihood: NaturalParameters, _current: Array, _k: Array) -> Column:
    return prior.cavi_update(likelihood)


@compiled("model", "fixed")
def update_factors(
    model: FactorModel,
    fixed: tuple[str, ...],
    totals: Totals,
    statistics: SufficientStats,
    before: State,
    step_size: float,
) -> Step:
    """The factors of the weights, the hyperparameters and the noise; and the ELBO after their update."""
    state, sweeps = update_weights(model, totals, statistics, before, fixed, _optimal_factor)
    if not model.is_normal:
        scales = _Scales(state, noise.held(state.precision), residual_squares(totals, statistics, state), 0.0)
    elif state.batch is None:
        squares = residual_squares(totals, statistics, state)
        precision = noise.update_precision(model.cell_likelihood, totals.counts, squares)
        divergence = noise.precision_divergence(model.cell_likelihood, precision)
        scales = _Scales(state._replace(precision=precision.mean), precision, squares, divergence)
    else:
        scales = _update_batch_effects(model, fixed, totals, statistics, state)

    elbo = (
        noise.expected_log_likelihood(scales.precision, totals.counts, scales.residual_squares)
        - scales.kl_divergence
        - statistics.kl_divergence
        - sum(sweep.kl_divergence.sum() for sweep in sweeps.values())
    )
    accelerated = expand(model, totals, statistics, before, scales.state, sweeps, step_size)
    return Step(elbo, scales.state, accelerated, BlockFit.of(sweeps), scales.precision, scales.own_estimates)


class _Scales(NamedTuple):
    """The outcome of the update of the noise, and of any batch effects."""

    state: State
    precision: Gamma  # (S, p)
    residual_squares: Array
    kl_divergence: Array | float
    own_estimates: OwnEstimates | None = None


def _update_batch_effects(
    model: FactorModel, fixed: tuple[str, ...], totals: Totals, statistics: SufficientStats, state: State
) -> _Scales:
    """The gains, noise ratios and levels are point estimates. Ω has a Wishart factor, and τ a Gamma one."""
    prior = state.batch_prior
    assert state.batch is not None and prior is not None
    sums = batch_updates.signal_sums(totals, statistics, state)
    own_estimates = OwnEstimates.of(totals, sums, state.batch)

    batch = state.batch
    divergence: Array | float = 0.0
    if state.loadings.width:
        batch, wishart = batch_updates.update_factor_levels(newton_step, totals, statistics, state)
        batch = batch._replace(factor_precision=wishart.mean)
        divergence -= wishart.log_evidence
    batch, squares = batch_updates.update_gains(newton_step, totals, sums, batch, prior)
    batch = batch_updates.update_noise_ratios(newton_step, totals, squares, batch, prior)
    divergence -= batch_updates.log_prior_of_deviations(batch, prior)

    precision = noise.held(batch.variable_precision)
    if not fixed:  # τ is common to the studies
        precision = noise.update_precision(model.cell_likelihood, *batch_updates.pooled_sums(totals, squares, batch))
        divergence += noise.precision_divergence(model.cell_likelihood, precision)
    batch = batch._replace(variable_precision=precision.mean)
    in_each_study = batch_updates.in_each_study(precision, batch)
    return _Scales(state.with_batch(batch), in_each_study, squares, divergence, own_estimates)


def final_tolerance(problem: Problem) -> float:
    """The gain at which to stop. With a background, further steps would mostly turn factors that have no name."""
    return problem.options.tolerance or (ROUGH_TOLERANCE if problem.has_background else TOLERANCE)


def fit(problem: Problem) -> FactorPosterior:
    """Search for the numbers of factors by the ELBO, and then iterate to convergence."""
    engine = CAVI(problem.model, backend_for(problem.source, problem.options.seed, problem.devices))
    search = with_working_rows(RankSearch.begin(engine, problem.options), problem.source, problem.cells)
    state = search.find_ranks(problem)
    best = search.fit_and_prune(state, tolerance=final_tolerance(problem))
    return search.finalize(best, variational=True)
