"""The search for the numbers of factors: propose other loadings, refit, and keep them if the objective rises."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np

from multistudy.inference.base import FitStats
from multistudy.inference.factor.average_study import for_average_study
from multistudy.inference.factor.backend.padding import in_use, unpadded_gram
from multistudy.inference.factor.batch_prior import learn_prior
from multistudy.inference.factor.engine import Engine, Step
from multistudy.inference.factor.posterior import FactorPosterior, free_parameters, variational_arrays
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.search.moves import Moves
from multistudy.inference.factor.search.pruning import loss_on_dropping
from multistudy.inference.factor.state import LOADINGS, SHARED, SPECIFIC, State, block_updates
from multistudy.inference.optimize import Budget, Trace, ascend
from multistudy.inference.options import Options
from multistudy.models.priors.normal import FlatPrior

ROUGH_TOLERANCE = 3e-4  # the gain per step and parameter below which a candidate has shown how good it is
BACKGROUND_TOLERANCE = 2e-5  # the least gain per step and cell that counts, where there is a background
PATIENCE = 20  # a candidate that would need more steps than this to catch up, at its pace, is given up

Move = Callable[[Step], Iterator[State]]


class Candidate(NamedTuple):
    """A fit with fixed numbers of factors, in NumPy arrays."""

    step: Step
    trace: Trace
    score: float  # the objective, less the parameters' penalty under maximum likelihood

    @property
    def state(self) -> State:
        """The state after its last step."""
        return self.step.state

    def beats(self, best: "Candidate") -> bool:
        """Whether it is clearly better. A small gain may only mean further convergence, above all at the same ranks."""
        steps = PATIENCE if self.state.structure == best.state.structure else 1
        return self.score > best.score + steps * max(best.trace.gain(best.trace.window), 0.01)


@dataclass
class RankSearch:
    """Runs an engine on candidates, and compares them by their ELBO or, under the flat prior, by AIC or BIC."""

    engine: Engine
    moves: Moves
    budget: Budget
    accelerate: bool
    has_background: bool = False  # if so, neither the exact number of shared factors nor their rotation matters

    @classmethod
    def begin(cls, engine: Engine, options: Options, rng: np.random.Generator | None = None) -> Self:
        """A search with the seed, the budget and the acceleration of `options`."""
        moves = Moves(engine.model, engine.backend, rng or np.random.default_rng(options.seed))
        return cls(engine, moves, Budget(options.max_iterations, options.progress), options.accelerate)

    def find_ranks(self, problem: Problem) -> State:
        """The state that the search ends in or, if the problem has a `start`, that one with no search."""
        prior = problem.batch_prior
        self.moves.restrict_specific(problem.most_specific)
        self.has_background = problem.has_background
        state = self.moves.warm_start(problem.start, prior) if problem.start else self.moves.spectral_start(prior)
        if prior is None:
            return state if problem.start else self.run(state).state
        # While specific factors are sought, a shared one must not pass for them by having no variance elsewhere.
        shapes = not self.moves.limits[SPECIFIC].most.any() or problem.model.composition == "differs"
        state = self.with_learned_prior(self.fit_at_fixed_ranks(state, np.inf), shapes)
        best = self.fit_and_prune(state) if problem.start else self.run(state)
        return self.with_learned_prior(best, shapes=True)

    def with_learned_prior(self, fit: Candidate, shapes: bool) -> State:
        """A candidate's state, with the widths of the batch effects' prior that it suggests."""
        assert fit.step.own_estimates is not None
        return learn_prior(self.moves.totals, fit.step.statistics, fit.step.own_estimates, fit.state, shapes)

    def run(self, start: State) -> Candidate:
        """Take improvements on `start` until no move has one."""
        moves = self.moves
        every: list[Move] = [
            moves.add_shared,
            moves.merge_into_shared,
            moves.add_specific,
            moves.split_into_specific,
            partial(self.drop_weakest, SPECIFIC),
        ]
        if not self.has_background:
            every += [partial(self.drop_weakest, SHARED), moves.rotate, moves.rotate_obliquely]
        return self.improve(start, every)

    def improve(self, start: State, moves: Sequence[Move]) -> Candidate:
        """Repeat each of the `moves` while it helps, until all of them have failed in turn."""
        best = self.fit_and_prune(start)
        current = 0
        failures = 0
        while failures < len(moves) and not self.budget.spent:
            tried = (self.fit_and_prune(state, best) for state in moves[current % len(moves)](best.step))
            better = next((candidate for candidate in tried if candidate.beats(best)), None)
            if better is None:
                current += 1
                failures += 1
            else:
                best = better
                failures = 0
        return best

    def fit_at_fixed_ranks(self, state: State, tolerance: float, score_to_beat: float = -np.inf) -> Candidate:
        """Iterate until the gain per parameter is below the `tolerance`, or the `score_to_beat` is out of reach."""
        totals = self.moves.totals
        structure = state.structure
        measured = np.broadcast_to(totals.counts > 0, totals.squares.shape).sum(1)
        parameters = free_parameters(structure, totals.terms, measured)
        specific = sum(structure.specific)
        ranks = f"{structure.shared} shared and {specific} specific" if specific else structure.shared

        least_gain = tolerance * parameters
        if self.has_background and tolerance >= ROUGH_TOLERANCE:
            least_gain = max(least_gain, BACKGROUND_TOLERANCE * float(totals.sizes.sum()) * totals.variables)

        trace = Trace(self.engine.window)
        for step in ascend(self.engine.step, state, trace, self.budget, self.accelerate):  # noqa: B007
            score = trace.values[-1] - self._penalty * parameters
            self.budget.report(f"iteration {self.budget.used}, {ranks} factors, objective {score:,.1f}")
            if trace.is_level(least_gain) or score + PATIENCE * trace.gain(2) < score_to_beat:
                break
        return Candidate(jax.tree.map(np.asarray, step), trace, score)

    def fit_and_prune(
        self, state: State, rival: Candidate | None = None, tolerance: float = ROUGH_TOLERANCE, least_worth: float = 0.0
    ) -> Candidate:
        """Fit, drop the columns that add no more than `least_worth` to the score, and repeat until none goes."""
        while True:
            fit = self.fit_at_fixed_ranks(state, tolerance, rival.score if rival else -np.inf)
            kept = {name: loss > least_worth for name, loss in self._losses(fit.step).items()}
            state = self.moves.keep(fit.state, kept)
            if state.structure == fit.state.structure:
                return fit
            if rival and state.structure == rival.state.structure and fit.score < rival.score:
                return rival

    def drop_weakest(self, name: str, fit: Step) -> Iterator[State]:
        """The move that does without a block's weakest column, whose work the others might take over."""
        loss = self._losses(fit).get(name)
        if loss is not None and loss.min() < np.inf:
            yield self.moves.keep(fit.state, {name: loss > loss.min()})

    @property
    def _penalty(self) -> float:
        """What AIC or BIC takes from the log-likelihood for each parameter. The ELBO has its own penalty."""
        prior = self.engine.model.loading_prior
        if not isinstance(prior, FlatPrior):
            return 0.0
        return 1.0 if prior.criterion == "aic" else math.log(self.moves.totals.sizes.sum()) / 2

    def _losses(self, fit: Step) -> dict[str, np.ndarray]:
        """What the score would lose with each column; infinite for those that must stay or aren't in use."""
        totals = self.moves.totals
        losses = {}
        for name, limits in self.moves.limits.items():
            if name in fit.blocks and not limits.least:
                active = fit.state.blocks[name].active
                parameters = totals.variables + 1 - active.sum(1, keepdims=True)
                loss = loss_on_dropping(totals, fit, name) - self._penalty * parameters
                losses[name] = np.where(active, loss, np.inf)
        return losses

    def finalize(self, fit: Candidate, variational: bool) -> FactorPosterior:
        """A candidate as a posterior: with its `variational` factors, or else as a point estimate."""
        step = fit.step
        state = step.state if variational else step.origin  # the one whose objective ends the trace
        estimate = {"precision": np.asarray(state.precision)}
        if state.batch is not None:
            used = slice(state.structure.shared)
            estimate |= state.batch._replace(factor_precision=state.batch.factor_precision[:, used, used])._asdict()
        variance, inclusion = {}, {}
        factors = variational_arrays("precision", step.precision)
        for name, block in state.blocks.items():
            block = in_use(block, block.active)
            estimate[name] = block.mean
            variance[name] = block.variance
            if name in LOADINGS:
                inclusion[name] = np.ones_like(block.mean)
            if name not in step.blocks:
                continue
            active = state.blocks[name].active
            if name in LOADINGS:
                inclusion[name] = in_use(step.blocks[name].inclusion, active)
            factors |= variational_arrays(f"{name}_likelihood", in_use(step.blocks[name].likelihood, active))
            for key, factor in block.hyper.items():
                factors |= variational_arrays(f"{name}_{key}", factor)
            hyper_sites = block_updates(self.engine.model, name).sites(name, block.hyper)
            estimate |= {site: factor.mean for site, factor in hyper_sites.items()}

        at_bound = tuple(
            name
            for name, (least, most) in self.moves.bounds.items()
            if not least and ((state.blocks[name].active.sum(1) == most) & (most > 0)).any()
        )
        converged = not self.budget.spent and bool(np.isfinite(fit.score))
        posterior = FactorPosterior(
            estimate,
            FitStats(converged, self.budget.used, np.array(fit.trace.values)),
            factors if variational else None,
            structure=state.structure,
            variance=variance,
            inclusion=inclusion,
            gram=unpadded_gram(step.statistics.gram, state),
            capacity=(state.loadings.width, state.specific_loadings.width),
            at_bound=at_bound,
            batch_prior=state.batch_prior,
        )
        return posterior if SHARED in self.engine.fixed else for_average_study(self.engine.model, posterior)
