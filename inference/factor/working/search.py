"""The search for the factors of data that aren't Normal. It is the usual one, on working rows that it keeps fresh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from multistudy.inference.factor.backend.rows import Backend, local_backend
from multistudy.inference.factor.backend.sources import Source, split_by_study
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.search.rank_search import ROUGH_TOLERANCE, Candidate, Move, RankSearch
from multistudy.inference.factor.state import State, StudyParameters
from multistudy.inference.factor.working.base import Beliefs, Cells, row_weights
from multistudy.inference.factor.working.settling import infer, joined, working_source
from multistudy.models.arrays import Array
from multistudy.models.structure import Structure

MOST_REFRESHES = 200  # at one set of factors
MOST_SEARCHES = 3
SHORTEST_STEP = 0.2
SLOWEST = 0.05  # the share of the remaining way that a refresh is taken to go, at least
FINEST = 1e-7  # of the tolerances that the refreshing follows
STILL = 100.0  # times the engine's tolerance: the squared way left to go per parameter, in standard errors


class WorkingRows:
    """Rows that aren't Normal, and the working cells that stand in for them now."""

    def __init__(self, source: Source, cells: Cells, room: int) -> None:
        self.source = source
        self.room = room
        self.rows, self.updates = cells
        self.cells = self.updates.start(self.rows)
        self.backend = self._backend(self.cells.weight)
        self.is_fresh = True  # until the first refresh
        self._last_mean = np.zeros(self.rows.x.shape)
        self._last_precision: Array | float = 1.0
        self._last_move = np.inf
        self._step = 1.0  # the share of the way to the best working cells that a refresh goes

    def expect_a_jump(self) -> None:
        """Don't take the next move for a swing: it is that to other factors."""
        self._last_move = np.inf

    def refresh(self, state: State, common: bool) -> tuple[State, float]:
        """Update the likelihood's parameters and the working cells. Also returns how far the fit has yet to go."""
        beliefs = self._beliefs(state)
        information = row_weights(self.rows) * self.cells.weight * beliefs.precision
        move = float((information * (beliefs.mean - self._last_mean) ** 2).sum())
        self._last_mean = beliefs.mean

        self.updates, state, better = self.updates.learn(self.rows, beliefs, self.cells, state, common)
        move += float((self.backend.totals.counts * np.log(state.precision / self._last_precision) ** 2).sum() / 2)
        self._last_precision = state.precision
        # If each move is a steady share of the last, this and those to come add up to a multiple of it.
        remaining = move / max(1 - math.sqrt(move / self._last_move), SLOWEST) ** 2
        # A cell that is safely within its bounds has no weight, so a fit can stray, be pulled back, and stray again.
        self._step = max(self._step / 2, SHORTEST_STEP) if move > self._last_move else min(1.1 * self._step, 1.0)
        self._last_move = max(move, 1e-300)
        self.cells = self.cells.towards(better, self._step)

        worth = self.cells.weight
        if self.updates.constants is None:  # the engine learns the noise, and needs the new cells' worth for that
            worth = self.updates.worth(self._beliefs(state), self.cells)
        self.backend = self._backend(worth)
        self.is_fresh = False
        return state, remaining

    def _backend(self, worth: np.ndarray) -> Backend:
        return local_backend(working_source(self.source, self.rows, self.cells, worth), compress=False, room=self.room)

    def _beliefs(self, state: State) -> Beliefs:
        parts: list[Any] = []
        for study, pieces in split_by_study(self.rows.study, self.rows.x.shape[1]):
            parameters = _in_use(state, study)
            parts += [(own, infer(self.rows.take(own), self.cells.take(own), parameters).beliefs) for own in pieces]
        return Beliefs(*joined(parts))


def _in_use(state: State, study: int) -> StudyParameters:
    """One study's parameters, without the unused columns."""
    mean, variance, precision, score_precision = state.of_study(study)
    used = np.concat([block.active[study % len(block.active)] for block in state.blocks.values()])
    scores = used[state.score_span]
    if score_precision is not None:
        score_precision = score_precision[np.ix_(scores, scores)]
    return StudyParameters(mean[used], variance[used], precision, score_precision)


@dataclass
class WorkingSearch(RankSearch):
    """A `RankSearch` that refreshes the working rows for each fit that it keeps. Rivals are judged on the same rows."""

    working: WorkingRows = field(kw_only=True)
    unsettled: bool = field(default=False, kw_only=True)  # whether the last fit was still moving
    settled_at: Structure | None = field(default=None, kw_only=True)  # the factors that the working rows suit

    def improve(self, start: State, moves: Sequence[Move]) -> Candidate:
        """Search, and if that changed the factors, again on the working rows that suit the new ones."""
        best = super().improve(start, moves)
        for _ in range(MOST_SEARCHES - 1):
            if best.state.structure == self.settled_at:
                break
            best = super().improve(best.state, moves)
        return best

    def fit_at_fixed_ranks(self, state: State, tolerance: float, score_to_beat: float = -np.inf) -> Candidate:
        """Iterate on the present working rows."""
        self.engine.backend = self.working.backend
        self.moves.totals = self.working.backend.totals
        self.moves.sample = self.working.backend.sample
        return super().fit_at_fixed_ranks(state, tolerance, score_to_beat)

    def fit_and_prune(
        self, state: State, rival: Candidate | None = None, tolerance: float = ROUGH_TOLERANCE, least_worth: float = 0.0
    ) -> Candidate:
        """Unless there is a `rival`, alternate that with refreshing the working rows, until the fit stands still."""
        if rival is not None:
            return super().fit_and_prune(state, rival, tolerance, least_worth)
        common = not self.engine.fixed
        if self.working.is_fresh:
            if common:
                state = state._replace(precision=self.working.updates.first_precision(state))
            state, _ = self.working.refresh(self.fit_at_fixed_ranks(state, np.inf).state, common)
        self.working.expect_a_jump()
        self.unsettled = True
        move = 0.0
        for _ in range(MOST_REFRESHES):
            # While the rows still change much, a close fit to them would be wasted.
            fit = super().fit_and_prune(state, None, max(tolerance, min(move / STILL, ROUGH_TOLERANCE)), least_worth)
            if self.budget.spent or not self.unsettled:
                break
            state, move = self.working.refresh(fit.state, common)
            move /= sum(int(block.active.sum()) for block in state.blocks.values()) * self.moves.totals.variables
            self.unsettled = move > STILL * max(tolerance, FINEST)
        self.settled_at = fit.state.structure
        return fit

    def finalize(self, fit: Candidate, variational: bool) -> FactorPosterior:
        """A candidate as a posterior, with the likelihood's constants."""
        posterior = super().finalize(fit, variational)
        stats = replace(posterior.stats, converged=posterior.stats.converged and not self.unsettled)
        return replace(posterior, stats=stats, cells=self.working.updates.constants)


def with_working_rows(search: RankSearch, source: Source, cells: Cells | None, room: int = 0) -> RankSearch:
    """A `search` of the rows of `source` as one of the `cells` that those approximate, if there are any."""
    return search if cells is None else WorkingSearch(**vars(search), working=WorkingRows(source, cells, room))
