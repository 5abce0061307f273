"""Changes to the factors of a fit, for the search to try: columns added, dropped, rotated or moved."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from multistudy.inference.factor.backend.padding import empty_state, with_loadings
from multistudy.inference.factor.backend.rows import Backend
from multistudy.inference.factor.batch_prior import overall_levels, with_batch_effects
from multistudy.inference.factor.engine import Step
from multistudy.inference.factor.problem import Start
from multistudy.inference.factor.rotation import sparse_rotation, sparser_if_oblique
from multistudy.inference.factor.search import proposals
from multistudy.inference.factor.state import SHARED, SPECIFIC, State, pool_studies
from multistudy.models.batch_effects import BatchPrior
from multistudy.models.factor import MAX_FACTORS, FactorModel


class Limits(NamedTuple):
    """The numbers of columns allowed in a block of loadings."""

    least: int
    most: np.ndarray  # (G,)


def limits_of(model: FactorModel, sizes: np.ndarray, variables: int, terms: int) -> dict[str, Limits]:
    """What the model asks for, within what studies of these `sizes` can show. One study has no factors of its own."""
    degrees_of_freedom = {
        SHARED: np.array([sizes.sum() - len(sizes) - terms - 1]),
        SPECIFIC: (sizes - 2) * (len(sizes) > 1),
    }
    limits = {}
    for (name, degrees), asked in zip(degrees_of_freedom.items(), model.fitted_ranks, strict=True):
        bound = min(variables - 1, MAX_FACTORS if asked is None else asked)
        limits[name] = Limits((asked or 0) if model.flat else 0, degrees.clip(0, bound))
    return limits


class Moves:
    """Makes states for one model on one data set. Each move yields its proposal, if it has one."""

    def __init__(self, model: FactorModel, backend: Backend, rng: np.random.Generator) -> None:
        self.model = model
        self.totals = backend.totals
        self.sample = backend.sample
        self.rng = rng
        self.bounds = limits_of(model, np.asarray(self.totals.sizes, int), self.totals.variables, self.totals.terms)
        self.limits = self.bounds  # or tighter ones, which there is no cause to report

    def restrict_specific(self, most: np.ndarray | None) -> None:
        """Let each study have at `most` so many factors of its own."""
        if most is not None:
            bound = self.bounds[SPECIFIC]
            self.limits = self.bounds | {SPECIFIC: bound._replace(most=np.minimum(bound.most, most))}

    # Starting values

    def spectral_start(self, batch_prior: BatchPrior | None) -> State:
        """Shared loadings from the spectrum of all the studies together, then each one's own from what is left."""
        least, (most,) = self.limits[SHARED]
        has_specific = self.limits[SPECIFIC].most.any()
        sample = self.sample
        if batch_prior is not None:
            sample = proposals.at_one_scale(sample, overall_levels(self.totals, batch_prior))
        loadings, noise = proposals.pooled_axes(sample, least, MAX_FACTORS if has_specific else most, self.rng)
        if has_specific and len(loadings):
            loadings = proposals.shared_part(sample, loadings, noise, least, most)
        state = empty_state(self.totals, noise)
        if batch_prior is not None:
            state = with_batch_effects(state, self.totals, batch_prior, 1 / noise)
        state = self._place(state, SHARED, [sparse_rotation(loadings)])
        state = self.grow(state, SPECIFIC, self.limits[SPECIFIC].least)
        # Many of the studies' own factors will turn out to be shared. Room for them spares a compile.
        room = min(len(loadings) + max(state.structure.specific), most)
        return with_loadings(self.model, self.totals, state, SHARED, state.loadings.columns(), room)

    def warm_start(self, start: Start, batch_prior: BatchPrior | None) -> State:
        """The strongest of the given columns that the model allows."""
        state = empty_state(self.totals, start.noise.mean(0))._replace(precision=1 / start.noise)
        if batch_prior is not None:
            average_noise = np.exp((batch_prior.shares * np.log(start.noise)).sum(0))
            state = with_batch_effects(state, self.totals, batch_prior, 1 / average_noise)
        for name, loadings in (SHARED, [start.shared]), (SPECIFIC, start.specific):
            least, most = self.limits[name]
            allowed = [own[:count] for own, count in zip(loadings, most, strict=True)]
            state = with_loadings(self.model, self.totals, state, name, allowed)
            lacking = least - min(map(len, loadings))
            if lacking > 0:
                state = self.grow(state, name, lacking)
        return state

    # The moves

    def add_shared(self, fit: Step) -> Iterator[State]:
        """Add at least one shared factor."""
        if self.allowed_to_add(fit.state, SHARED).any():
            yield self.grow(fit.state, SHARED, 1)

    def add_specific(self, fit: Step) -> Iterator[State]:
        """Add at least one factor to each study that may have more."""
        if self.allowed_to_add(fit.state, SPECIFIC).any():
            yield self.grow(fit.state, SPECIFIC, 1)

    def merge_into_shared(self, fit: Step) -> Iterator[State]:
        """Report once, as shared, a factor that the studies each have."""
        state = fit.state
        (shared,) = state.loadings.columns()
        specific = state.specific_loadings.columns()
        if self.limits[SPECIFIC].least or not (self.allowed_to_add(state, SHARED).any() and any(map(len, specific))):
            return
        scales = _factor_scales(state)
        alike = [own / scale for own, scale in zip(specific, scales, strict=True)]
        column, rest, agreement = proposals.common_direction(alike, (1 / (state.precision * scales**2)).mean(0))
        rest = [own * scale for own, scale in zip(rest, scales, strict=True)]
        if agreement > 0.4:
            state = self._place(state, SHARED, [sparse_rotation(np.vstack([shared, column]))])
            yield self._place(state, SPECIFIC, rest)

    def split_into_specific(self, fit: Step) -> Iterator[State]:
        """Hand a shared factor that some study lacks to the studies that have it."""
        state = fit.state
        (shared,) = state.loadings.columns()
        specific = state.specific_loadings.columns()
        allowed = self.allowed_to_add(state, SPECIFIC)
        if self.limits[SHARED].least or not (len(shared) and allowed.any()):
            return
        span = slice(state.score_span.start, state.score_span.start + len(shared))
        covariances = fit.statistics.gram[:, span, span] / self.totals.sizes[:, None, None]
        if state.batch is not None:
            covariances = covariances * np.exp(-state.batch.factor_level)[..., None]
        # Twice the log-likelihood that each study would gain from its own variance in each direction
        variances, directions = np.linalg.eigh(covariances)
        gain = self.totals.sizes[:, None] * (variances - 1 - np.log(variances))
        study, axis = divmod(int(gain.argmax()), len(shared))
        if gain[study, axis] <= 10 + len(shared) ** 2:  # within chance
            return
        combination = np.asarray(directions[study, :, axis])
        column, rest = proposals.split_off(shared, combination)
        scales = _factor_scales(state)
        for s in np.flatnonzero(allowed):
            size = np.sqrt(combination @ covariances[s] @ combination) * scales[s]
            specific[s] = np.vstack([specific[s], size * column])
        yield self._place(self._place(state, SHARED, [rest]), SPECIFIC, specific)

    def rotate(self, fit: Step) -> Iterator[State]:
        """Rotate afresh, in case columns that were added late have left the others mixed."""
        if self.model.flat:  # the likelihood is indifferent
            return
        state = fit.state
        for name in self.limits:
            loadings = state.blocks[name].columns()
            rotated = [sparse_rotation(columns, _shared_beside(state, name)) for columns in loadings]
            if any(map(_differ, loadings, rotated)):
                state = self._place(state, name, rotated)
        if state is not fit.state:
            yield state

    def rotate_obliquely(self, fit: Step) -> Iterator[State]:
        """Let the scores correlate. They do by chance, and where noise is slight that would show as false loadings."""
        if self.model.is_plain or not self.model.loading_prior.sparse or SHARED not in fit.blocks:
            return
        (shared,) = fit.state.loadings.columns()
        information = np.asarray(fit.blocks[SHARED].likelihood.precision)[0, : len(shared)]
        rotation = sparser_if_oblique(shared, information)
        if rotation is not None:
            yield self._place(fit.state, SHARED, [rotation @ shared])

    # What the moves are made of

    def allowed_to_add(self, state: State, name: str) -> np.ndarray:
        """How many more columns a block may take, (G,)."""
        return self.limits[name].most - state.blocks[name].active.sum(1)

    def keep(self, state: State, kept: dict[str, np.ndarray]) -> State:
        """`state` with only the columns that are marked in `kept`."""
        for name, marks in kept.items():
            block = state.blocks[name]
            if (block.active & ~marks).any():
                state = self._place(state, name, block._replace(active=block.active & marks).columns())
        return state

    def grow(self, state: State, name: str, least: int) -> State:
        """Add to each of a block's G the columns that stand out from its residual, and at least `least`."""
        allowed = self.allowed_to_add(state, name)
        if not allowed.any():
            return state
        loadings = state.blocks[name].columns()
        residual, deviation = proposals.residuals(self.sample, state)
        if name == SHARED:
            deviation = deviation / _factor_scales(state)
        residuals = [residual] if name == SHARED else [residual[own] for own in self.sample.studies()]
        sizes = pool_studies(self.sample.totals.sizes, len(loadings))
        # What the standardising of the residual, and the zeros in its missing cells, did to a loading
        shrinkage = pool_studies(self.sample.totals.counts / deviation, len(loadings)) / sizes[:, None]
        for g in np.flatnonzero(allowed):
            # Many candidates will be dropped again, so fill the arrays before asking for larger ones.
            unused = state.blocks[name].width - len(loadings[g])
            most = min(allowed[g], max(least, unused or allowed[g]))
            new = proposals.next_columns(residuals[g], float(sizes[g]), least, most, self.rng)
            new = sparse_rotation(new / shrinkage[g].clip(1e-3), _shared_beside(state, name))
            loadings[g] = np.vstack([loadings[g], new])
        return self._place(state, name, loadings)

    def _place(self, state: State, name: str, loadings: list[np.ndarray]) -> State:
        room = 0
        if not state.blocks[name].width:
            # Room for one more column from the outset spares a compile when the search tries to add it.
            room = min(max(map(len, loadings)) + 1, self.limits[name].most.max())
        return with_loadings(self.model, self.totals, state, name, loadings, room)


def _factor_scales(state: State) -> np.ndarray:
    """What each study's gains and level multiply the shared loadings by, (S, p or 1)."""
    if state.batch is None:
        return np.ones((len(state.precision), 1))
    return np.exp(state.batch.log_gain + state.batch.factor_level / 2)


def _shared_beside(state: State, name: str) -> np.ndarray | None:
    """The shared loadings, if the block `name` is that of the studies' own."""
    return state.loadings.columns()[0] if name == SPECIFIC else None


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether some column of `first` is more than about ten degrees from every column of `second`."""
    lengths = np.outer(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    return bool((abs(first @ second.T) < 0.985 * lengths).all(1).any())
