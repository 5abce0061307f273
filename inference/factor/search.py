"""Learning the numbers of factors: propose other loadings, refit, and keep them if the objective rises."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from multistudy.inference.factor.moves import Moves
from multistudy.inference.factor.state import SHARED, SPECIFIC, State
from multistudy.inference.factor.steps import Step
from multistudy.inference.factor.worth import column_worth
from multistudy.inference.loop import Budget, Stride, Trace, ascend
from multistudy.models import FlatPrior

ROUGH = 3e-4  # gain per step and parameter below which a candidate has shown what it is worth
PATIENCE = 20  # a candidate that would need more steps than this to catch up, at its pace, is given up

Move = Callable[[Step], Iterator[State]]


class Candidate(NamedTuple):
    """A fit with fixed numbers of factors, in NumPy arrays."""

    step: Step
    trace: Trace
    score: float  # the objective, less the price of the parameters under maximum likelihood

    @property
    def state(self) -> State:
        return self.step.safe


@dataclass
class Search:
    """Compares candidates by their ELBO or, under `flat`, by AIC or BIC."""

    moves: Moves
    step: Callable[[State, State, Stride], Step]
    budget: Budget
    accelerate: bool = True
    window: int = 4  # one small gain may be a restart of the momentum; several in a row mean a summit

    @property
    def price(self) -> float:
        prior = self.moves.model.loading_prior
        return prior.price(int(self.moves.rows.sizes.sum())) if isinstance(prior, FlatPrior) else 0.0

    def parameters(self, state: State) -> int:
        """The number of free parameters: means, noise, effects, and loadings up to their rotation."""
        rows, (shared, specific) = self.moves.rows, state.ranks
        measured = np.broadcast_to(rows.counts > 0, rows.squares.shape).sum(1)
        ranks, heights = np.array([shared, *specific]), np.r_[rows.squares.shape[1], measured]
        loadings = (ranks * heights - ranks * (ranks - 1) // 2).sum()
        return int(2 * measured.sum() + rows.terms * heights[0] + loadings)

    def run(self) -> Candidate:
        """Start from the spectrum, and take improvements until no move has one."""
        moves = self.moves
        drops = [partial(self.drop, SPECIFIC), partial(self.drop, SHARED)]
        every: list[Move] = [moves.add_shared, moves.promote, moves.add_specific, moves.demote, *drops, moves.turn]
        return self.improve(moves.start(), every)

    def improve(self, start: State, every: Sequence[Move]) -> Candidate:
        best, current, failures = self.settle(start), 0, 0
        while failures < len(every) and not self.budget.spent:
            tried = (self.settle(state, best) for state in every[current % len(every)](best.step))
            if better := next((fit for fit in tried if _beats(fit, best)), None):
                best, failures = better, 0
            else:
                current, failures = current + 1, failures + 1
        return best

    def climb(self, state: State, tolerance: float, rival: float = -np.inf) -> Candidate:
        """Iterate with the ranks fixed, until the gain is small or the score `rival` is out of reach."""
        trace, parameters, (shared, specific) = Trace(self.window), self.parameters(state), state.ranks
        ranks = f"{shared} shared and {sum(specific)} specific" if any(specific) else shared
        for outcome in ascend(self.step, state, trace, self.budget, self.accelerate):  # noqa: B007
            score = trace.values[-1] - self.price * parameters
            self.budget.report(f"iteration {self.budget.used}, {ranks} factors, objective {score:,.1f}")
            if trace.is_level(tolerance * parameters) or score + PATIENCE * trace.gain(2) < rival:
                break
        return Candidate(jax.tree.map(np.asarray, outcome), trace, score)

    def settle(
        self, state: State, rival: Candidate | None = None, tolerance: float = ROUGH, bar: float = 0.0
    ) -> Candidate:
        """Fit, dropping the columns that turn out to be worth no more than `bar`."""
        while True:
            fit = self.climb(state, tolerance, rival.score if rival else -np.inf)
            state = self.moves.keep(fit.state, {index: worth > bar for index, worth in self.worth(fit.step).items()})
            if state.ranks == fit.state.ranks:
                return fit
            if rival and state.ranks == rival.state.ranks and fit.score < rival.score:
                return rival

    def worth(self, fit: Step) -> dict[int, np.ndarray]:
        """What each column adds to the score; infinite for those that must stay or aren't in use."""
        result = {}
        for index, limits in self.moves.limits.items():
            if index in fit.sweeps and not limits.least:
                _, _, variables = fit.safe.blocks[index].mean.shape
                active = fit.safe.blocks[index].active
                price = self.price * (variables + 1 - active.sum(1, keepdims=True))
                result[index] = np.where(active, column_worth(self.moves.rows, fit, index) - price, np.inf)
        return result

    def drop(self, index: int, fit: Step) -> Iterator[State]:
        """Do without a block's weakest column, whose work the others might take over."""
        if (worth := self.worth(fit).get(index)) is not None and worth.min() < np.inf:
            yield self.moves.keep(fit.safe, {index: worth > worth.min()})


def _beats(fit: Candidate, best: Candidate) -> bool:
    """A small gain may only mean that `fit` has converged further, above all if the ranks are the same."""
    steps = PATIENCE if fit.state.ranks == best.state.ranks else 1
    return fit.score > best.score + steps * max(best.trace.gain(best.trace.window), 0.01)
