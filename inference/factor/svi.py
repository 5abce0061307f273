"""Stochastic variational inference: the engine "svi", with natural-gradient steps on minibatches of rows.

Every global factor's natural parameters are linear in the sufficient statistics. So a natural-gradient
step averages those statistics with a minibatch's estimate of them, and then runs CAVI's updates.

Plain estimates are too noisy to select loadings from. Each is therefore taken as a change from the last
full pass, measured on the same minibatch, so that its noise vanishes as the fit converges. The full
passes also give the exact ELBO, by which the loop guards its steps and stops.
"""

import math
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from multistudy.inference.compiling import compiled
from multistudy.inference.factor.backend.minibatches import Minibatches
from multistudy.inference.factor.backend.passes import e_step
from multistudy.inference.factor.backend.rows import streaming_backend_for
from multistudy.inference.factor.cavi import CAVI, final_tolerance
from multistudy.inference.factor.engine import Step
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.search.rank_search import RankSearch
from multistudy.inference.factor.state import State
from multistudy.inference.factor.statistics import SufficientStats
from multistudy.inference.optimize import Acceleration
from multistudy.models.arrays import Array

LEARNING_RATE = 0.5  # of a natural-gradient step
MOST_STEPS = 12  # between two full passes


@dataclass
class SVI(CAVI):
    """CAVI, whose accelerated state is carried further by minibatch steps."""

    minibatches: Minibatches = field(kw_only=True)

    window = 2

    def step(self, state: State, previous: State, acceleration: Acceleration) -> Step:
        """One full pass, and then about one epoch of minibatch steps."""
        full = super().step(state, previous, acceleration)
        statistics = full.statistics
        state = full.accelerated
        for _ in range(min(math.ceil(self.backend.totals.sizes.sum() / self.minibatches.size), MOST_STEPS)):
            batch = self.minibatches.draw()
            now = e_step(batch, state)
            then = e_step(batch, full.origin)
            statistics = _natural_gradient_step(statistics, full.statistics, now, then, self.minibatches.weights)
            state = self.update(statistics, state, 1.0).state
        return full._replace(accelerated=state)


@compiled()
def _natural_gradient_step(
    running: SufficientStats, full: SufficientStats, now: SufficientStats, then: SufficientStats, weights: Array
) -> SufficientStats:
    """Move the `running` statistics towards the `full` pass's, plus a minibatch's change from `then` to `now`."""

    def average(running: Array, full: Array, now: Array, then: Array) -> Array:
        change = ((now - then).T * weights).T if now.ndim else 0.0  # the divergence, a scalar, moves nothing
        return (1 - LEARNING_RATE) * running + LEARNING_RATE * (full + change)

    return jax.tree.map(average, running, full, now, then)


def fit(problem: Problem) -> FactorPosterior:
    """Search for the numbers of factors by the ELBO, and then iterate to convergence."""
    options = replace(problem.options, accelerate=True)  # the minibatch steps are the acceleration
    backend = streaming_backend_for(problem.source, options.seed, problem.devices)
    rng = np.random.default_rng(options.seed)
    engine = CAVI(problem.model, backend)
    if backend.resident is not None and not backend.resident.compressed:  # compressed rows are too few to sample
        engine = SVI(problem.model, backend, minibatches=Minibatches(backend.resident, options.batch_size, rng))
    search = RankSearch.begin(engine, options, rng)
    state = search.find_ranks(problem)
    best = search.fit_and_prune(state, tolerance=final_tolerance(problem))
    return search.finalize(best, variational=True)
