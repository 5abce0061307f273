"""Changes to the factors of a fit, for the search to try: columns added, dropped, turned or moved."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from multistudy.inference.factor import proposals
from multistudy.inference.factor.rotation import simplified
from multistudy.inference.factor.rows import Rows
from multistudy.inference.factor.state import SHARED, SPECIFIC, State, empty_state, with_loadings
from multistudy.inference.factor.steps import Step
from multistudy.inference.factor.updates import pool
from multistudy.models import FactorModel
from multistudy.models.factor import MAX_FACTORS


class Limits(NamedTuple):
    """The numbers of columns allowed in a block of loadings."""

    least: int
    most: np.ndarray  # (G,)


class Start(NamedTuple):
    """Values to start from, in place of the search."""

    shared: np.ndarray  # (K, p)
    specific: list[np.ndarray]  # the same for each study
    noise: np.ndarray  # (S, p)


def limits_of(model: FactorModel, sizes: np.ndarray, variables: int, terms: int) -> dict[int, Limits]:
    """What the model asks for, within what studies of these `sizes` can show. One study has no factors of its own."""
    freedom = {SHARED: np.array([sizes.sum() - len(sizes) - terms - 1]), SPECIFIC: (sizes - 2) * (len(sizes) > 1)}
    return {
        index: Limits(
            (count or 0) * model.flat, room.clip(0, min(variables - 1, MAX_FACTORS if count is None else count))
        )
        for (index, room), count in zip(freedom.items(), model.counts, strict=True)
    }


class Moves:
    """Makes states for one model on one data set. Each move yields its proposals, if it has any."""

    def __init__(self, model: FactorModel, rows: Rows, sample: Rows, rng: np.random.Generator) -> None:
        """`rows` need hold only the totals. Guesses come from `sample`, which is all of them if they are at hand."""
        self.model, self.rows, self.sample, self.rng = model, rows.totals, sample, rng
        self.limits = limits_of(model, np.asarray(rows.sizes, int), rows.squares.shape[1], rows.terms)

    def room(self, state: State, index: int) -> np.ndarray:
        """How many more columns each copy of a block may take."""
        return self.limits[index].most - state.blocks[index].active.sum(1)

    def place(self, state: State, index: int, loadings: list[np.ndarray]) -> State:
        space = 0
        if not state.blocks[index].mean.size:
            # Space for one more column from the outset spares a compile when the search tries to add it.
            space = min(max(map(len, loadings)) + 1, self.limits[index].most.max())
        return with_loadings(self.model, self.rows, state, index, loadings, space)

    def keep(self, state: State, kept: dict[int, np.ndarray]) -> State:
        """`state` with only the columns marked in `kept`."""
        for index, marks in kept.items():
            block = state.blocks[index]
            if (block.active & ~marks).any():
                state = self.place(state, index, block._replace(active=block.active & marks).columns())
        return state

    def grow(self, state: State, index: int, least: int) -> State:
        """Add to each copy of a block the columns that stand out from its residual, and at least `least`."""
        if not self.room(state, index).any():
            return state
        loadings, (left, spread) = state.blocks[index].columns(), proposals.residuals(self.sample, state)
        residuals = [left] if index == SHARED else [left[own] for own in self.sample.studies()]
        shared = state.blocks[SHARED].columns()[0] if index == SPECIFIC else None
        sizes = pool(self.sample.sizes, len(loadings))
        weights = pool(self.sample.counts / spread, len(loadings)) / sizes[:, None]
        capacity = state.blocks[index].mean.shape[1]
        for copy, room in enumerate(self.room(state, index)):
            if room:
                # Many candidates will be dropped again, so fill the arrays before asking for larger ones.
                most = min(room, max(least, capacity - len(loadings[copy]) or room))
                new = proposals.next_columns(residuals[copy], float(sizes[copy]), least, most, self.rng)
                loadings[copy] = np.vstack([loadings[copy], simplified(new / weights[copy].clip(1e-3), shared)])
        return self.place(state, index, loadings)

    def start(self) -> State:
        """Shared loadings from the spectrum of all the studies together, then each one's own from what is left."""
        (least, (most,)), split = self.limits[SHARED], self.limits[SPECIFIC].most.any()
        loadings, noise = proposals.principal_axes(self.sample, least, MAX_FACTORS if split else most, self.rng)
        if split and len(loadings):
            loadings = proposals.shared_part(self.sample, loadings, noise, least, most)
        state = self.place(empty_state(self.rows, noise), SHARED, [simplified(loadings)])
        state = self.grow(state, SPECIFIC, self.limits[SPECIFIC].least)
        # Many of the studies' own factors will turn out to be shared. Space for them spares a compile.
        space = min(len(loadings) + max(state.ranks[1]), most)
        return with_loadings(self.model, self.rows, state, SHARED, state.blocks[SHARED].columns(), space)

    def resume(self, start: Start) -> State:
        """The strongest of the given columns that the model allows."""
        state = empty_state(self.rows, start.noise.mean(0))._replace(precision=1 / start.noise)
        for index, copies in (SHARED, [start.shared]), (SPECIFIC, start.specific):
            least, most = self.limits[index]
            state = with_loadings(
                self.model, self.rows, state, index, [own[:k] for own, k in zip(copies, most, strict=True)]
            )
            if lacking := max(least - min(map(len, copies)), 0):
                state = self.grow(state, index, lacking)
        return state

    def add_shared(self, fit: Step) -> Iterator[State]:
        if self.room(fit.safe, SHARED).any():
            yield self.grow(fit.safe, SHARED, 1)

    def add_specific(self, fit: Step) -> Iterator[State]:
        if self.room(fit.safe, SPECIFIC).any():
            yield self.grow(fit.safe, SPECIFIC, 1)

    def promote(self, fit: Step) -> Iterator[State]:
        """Report once, as shared, a factor that the studies each have."""
        (shared,), specific = (block.columns() for block in fit.safe.blocks[SHARED:])
        if self.room(fit.safe, SHARED).any() and any(map(len, specific)) and not self.limits[SPECIFIC].least:
            column, rest, agreement = proposals.common_direction(specific, (1 / fit.safe.precision).mean(0))
            if agreement > 0.4:
                state = self.place(fit.safe, SHARED, [simplified(np.vstack([shared, column]))])
                yield self.place(state, SPECIFIC, rest)

    def demote(self, fit: Step) -> Iterator[State]:
        """Hand a shared factor that some study lacks to the studies that have it."""
        (shared,), specific = (block.columns() for block in fit.safe.blocks[SHARED:])
        room = self.room(fit.safe, SPECIFIC)
        if not (len(shared) and room.any()) or self.limits[SHARED].least:
            return
        span = slice(fit.safe.spans[SHARED].start, fit.safe.spans[SHARED].start + len(shared))
        covariances = fit.moments.gram[:, span, span] / self.rows.sizes[:, None, None]
        # Twice the log-likelihood that each study would gain from its own variance in each direction.
        values, directions = np.linalg.eigh(covariances)
        gain = self.rows.sizes[:, None] * (values - 1 - np.log(values))
        study, axis = divmod(int(gain.argmax()), len(shared))
        if gain[study, axis] > 10 + len(shared) ** 2:  # beyond chance
            mix = np.asarray(directions[study, :, axis])
            column, rest = proposals.split_off(shared, mix)
            for s in np.flatnonzero(room):
                specific[s] = np.vstack([specific[s], np.sqrt(mix @ covariances[s] @ mix) * column])
            yield self.place(self.place(fit.safe, SHARED, [rest]), SPECIFIC, specific)

    def turn(self, fit: Step) -> Iterator[State]:
        """Rotate afresh, in case columns that were added late have left the others mixed."""
        state = fit.safe
        for index in () if self.model.flat else self.limits:
            loadings = state.blocks[index].columns()
            shared = state.blocks[SHARED].columns()[0] if index == SPECIFIC else None
            turned = [simplified(columns, shared) for columns in loadings]
            if any(map(_differ, loadings, turned)):
                state = self.place(state, index, turned)
        if state is not fit.safe:
            yield state


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether some column of `first` is more than about ten degrees from every column of `second`."""
    lengths = np.outer(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    return bool((abs(first @ second.T) < 0.985 * lengths).all(1).any())
