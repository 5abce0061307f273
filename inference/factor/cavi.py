"""Coordinate ascent variational inference (CAVI): the engine "vi".

The posterior is approximated by independent factors: one for each row's scores, one for each weight with its
indicator, and one for each hyperparameter and each noise precision. An iteration sets each in turn to its
optimum given the others, so the evidence lower bound never falls:

    ELBO = E log p(x | scores, weights, τ) − KL(scores) − KL(weights, hyperparameters) − KL(τ)
"""

from multistudy.inference.compiling import compiled
from multistudy.inference.factor.backend.rows import backend_for
from multistudy.inference.factor.engine import BlockFit, Engine, Step
from multistudy.inference.factor.m_step import residual_squares, update_weights
from multistudy.inference.factor.parameter_expansion import expand
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.search.rank_search import RankSearch
from multistudy.inference.factor.state import State
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.inference.factor.updates import Column, NaturalParameters, noise
from multistudy.inference.factor.updates.base import Conditional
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
    squares = residual_squares(totals, statistics, state)
    precision = noise.update_precision(model.cell_likelihood, totals.counts, squares)
    state = state._replace(precision=precision.mean)

    elbo = (
        noise.expected_log_likelihood(precision, totals.counts, squares)
        - noise.precision_divergence(model.cell_likelihood, precision)
        - statistics.kl_divergence
        - sum(sweep.kl_divergence.sum() for sweep in sweeps.values())
    )
    accelerated = expand(model, totals, statistics, before, state, sweeps, step_size)
    return Step(elbo, state, accelerated, BlockFit.of(sweeps), precision)


def fit(problem: Problem) -> FactorPosterior:
    """Search for the numbers of factors by the ELBO, and then iterate to convergence."""
    engine = CAVI(problem.model, backend_for(problem.source, problem.options.seed, problem.devices))
    search = RankSearch.begin(engine, problem.options)
    state = search.find_ranks(problem.start)
    best = search.fit_and_prune(state, tolerance=problem.options.tolerance or TOLERANCE)
    return search.finalize(best, variational=True)
