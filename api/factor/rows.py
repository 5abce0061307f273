"""What a factor fit says about rows: the training rows, new ones, and those of studies that it never saw."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
import pandas as pd

from multistudy.data import DataError, Studies
from multistudy.data.census import Share
from multistudy.data.errors import listing
from multistudy.data.scaling import Scaling
from multistudy.data.shapes import MOST_CELLS
from multistudy.factor.factors import Factors, oriented
from multistudy.inference.chains import pooled
from multistudy.inference.factor import EFFECTS, MEANS, SHARED, SPECIFIC, Solution, Source, Table, solve_study
from multistudy.inference.factor.sources import runs

if TYPE_CHECKING:
    from multistudy.factor.results import FactorFit


def standardised(data: Studies, scaling: Scaling) -> Table:
    return Table(scaling.standardise(data), data.study, scaling.covariates(data))


def source_of(data: Studies, scaling: Scaling, share: Share | None = None) -> Source:
    """The same, a chunk at a time, so that no standardised copy of the whole is made."""

    def read(part: range) -> Iterator[tuple[int, Table]]:
        for start, x in data.chunks(part):
            yield start, standardised(data.subset(slice(start, start + len(x)), x), scaling)

    (part, total), census = share or Share(), scaling.census
    study, counts = np.where(census.informative, data.study, -1), census.counts[:, scaling.modelled]
    sizes, part = np.bincount(study + 1, minlength=len(counts) + 1)[1:], range(len(study)) if part is None else part
    return Source(read, study, counts, sizes, data.design.shape[1], part, total, streams=not data.in_memory)


class Piece(NamedTuple):
    """Some rows of one study, with a solution that has that study."""

    rows: np.ndarray
    data: Studies
    table: Table  # its study is numbered as in `solution`
    solution: Solution
    own: Factors
    noise: np.ndarray  # (p,) standardised variances
    varies: np.ndarray  # (all variables,): whether the study has more than one value of each
    unknown: np.ndarray  # (p,): the variables whose level in the study is unknown, and which so say nothing of scores

    def weights(self, index: int) -> np.ndarray:
        mean = self.solution.state.blocks[index].mean
        return np.asarray(mean[self.table.study[0] % len(mean)])

    def scores(self, shared: Factors) -> tuple[np.ndarray, np.ndarray]:
        """On the shared factors, and on the study's own."""
        x = np.where(self.unknown, np.nan, self.table.x) if self.unknown.any() else self.table.x
        first, second = np.hsplit(self.solution.scores(self.table._replace(x=x)), [len(self.weights(SHARED))])
        return first @ shared.turn.T, second @ self.own.turn.T

    def signal(self, shared: Factors) -> tuple[np.ndarray, np.ndarray]:
        """Each standardised cell's noise-free mean, and the specific factors' part of it."""
        common, specific = self.scores(shared)
        own = specific @ self.own.selected
        known = self.weights(MEANS) + self.table.covariates @ self.weights(EFFECTS)
        return known + common @ shared.selected + own, own


@dataclass(frozen=True)
class Applied:
    """A fit applied to `data`, a piece at a time, so that nothing but the result is as large as the data."""

    fit: "FactorFit"
    data: Studies
    scaling: Scaling  # with a centre for each of the data's studies
    _unseen: dict[tuple[int, int], Solution] = field(default_factory=dict)

    def _pieces(self, solution: Solution) -> Iterator[Piece]:
        # Rows on disk come in the file's order. They are the training rows, so their studies are known.
        for start, x in [(0, self.data.x)] if self.data.in_memory else self.data.chunks():
            for piece in self._pieces_of(self.data.subset(slice(start, start + len(x)), x), solution):
                yield piece._replace(rows=start + piece.rows)

    def _pieces_of(self, whole: Studies, solution: Solution) -> Iterator[Piece]:
        fit, known = self.fit, len(self.fit.data.studies)
        for s, parts in runs(whole.study, len(whole.variables)):
            if s < known:
                found, own, noise = solution, fit.factors(SPECIFIC)[s], fit.standard_noise[0][s]
                varies = ~self.scaling.census.constant[s]
            else:
                table = self._table(batch := whole.subset(whole.study == s), 0)
                varies = np.fmax.reduce(batch.x) > np.fmin.reduce(batch.x)
                found, measured = self._solved(solution, s, table), ~np.isnan(table.x).all(0)
                (own,) = oriented(found, SPECIFIC)
                noise = np.where(measured, 1 / found.state.precision[0], fit.standard_noise[1])
            unknown = self._unmeasured(s)[self.scaling.modelled]
            for rows in parts:
                data = whole.subset(rows)
                yield Piece(rows, data, self._table(data, s if s < known else 0), found, own, noise, varies, unknown)

    def _solved(self, known: Solution, study: int, table: Table) -> Solution:
        """An unseen study is fitted once, for all the tables that are asked of it."""
        if (key := (id(known), study)) not in self._unseen:
            with jax.enable_x64(True):
                self._unseen[key] = solve_study(known, table, self.fit.options.seed)
        return self._unseen[key]

    def _unmeasured(self, study: int) -> np.ndarray:
        """The variables whose level in a study the fit can't know."""
        counts = self.scaling.census.counts
        return (counts[study] if study < len(counts) else counts.sum(0)) == 0

    def _table(self, data: Studies, study: int) -> Table:
        return standardised(data, self.scaling)._replace(study=np.full(len(data.x), study))

    @property
    def _shared(self) -> Factors:
        return self.fit.factors(SHARED)[0]

    def scores(self) -> pd.DataFrame:
        result = np.empty((len(self.data.x), len(self._shared.names)))
        for piece in self._pieces(self.fit.solution):
            result[piece.rows] = piece.scores(self._shared)[0]
        return pd.DataFrame(result, self.data.index, self._shared.names)

    def specific_scores(self) -> dict[Hashable, pd.DataFrame]:
        parts: dict[Hashable, list[pd.DataFrame]] = {}
        for piece in self._pieces(self.fit.solution):
            table = pd.DataFrame(piece.scores(self._shared)[1], piece.data.index, piece.own.names)
            parts.setdefault(self.data.studies[piece.data.study[0]], []).append(table)
        return {study: pd.concat(tables) for study, tables in parts.items()}

    def _empty_cells(self) -> np.ndarray:
        if math.prod(self.data.x.shape) > MOST_CELLS:
            raise DataError("The result would be too large for memory. Pass the rows as `new`, a part at a time.")
        return np.empty(self.data.x.shape)

    def _cells(self, values: np.ndarray) -> pd.DataFrame:
        if self.data.transform:
            np.expm1(values.clip(0, out=values), out=values)
        return pd.DataFrame(values, self.data.index, self.data.variables, copy=False)

    def fitted(self) -> pd.DataFrame:
        result = self._empty_cells()
        for piece in self._pieces(self.fit.solution):
            result[piece.rows] = self.scaling.baseline(piece.data) + self.scaling.restore(piece.signal(self._shared)[0])
        return self._cells(result)

    def corrected(self) -> pd.DataFrame:
        fit, scaling, result = self.fit, self.scaling, self._empty_cells()
        reference, means, (noises, noise) = fit.data.reference, fit.means.to_numpy().T, fit.standard_noise
        level = np.average(means, 0, fit.data.sizes)
        if reference is not None:
            level, noise = means[reference], noises[reference]
        coefficients = scaling.coefficients(np.asarray(fit.solution.state.blocks[EFFECTS].mean[0]))
        offset, unwanted = scaling.offset(coefficients, fit.data), fit.data.removed
        # The terms to remove are set to their average, or to the reference's.
        usual = fit.data.design.to_numpy().mean(0)
        typical = usual if reference is None else scaling.covariate_centre[reference]
        for piece in self._pieces(fit.solution):
            s, cells = piece.data.study[0], piece.data.x
            if (unknown := self._unmeasured(s) & ~np.isnan(cells).all(0)).any():
                raise DataError(
                    f"The fit had no values of {listing(fit.data.variables[unknown])} for study "
                    f"{str(self.data.studies[s])!r}, so it can't correct them. Empty them, or fit again with them."
                )
            cells -= (piece.data.design.to_numpy() - typical)[:, unwanted] @ coefficients[unwanted] * piece.varies
            if s != reference:
                mean, own = piece.signal(self._shared)
                removed = own + (piece.table.x - mean) * (1 - np.sqrt(noise / piece.noise))
                # A variable that is constant in a study only moves. Rescaling would give it the factors' values.
                cells -= (
                    offset[s] - level + scaling.restore(piece.weights(MEANS) + removed * piece.varies[scaling.modelled])
                )
            result[piece.rows] = cells
        return self._cells(result)

    def log_density(self) -> pd.Series:
        from multistudy.factor.draws import standard

        fit, result = self.fit, np.empty(len(self.data.x))
        draws = pooled(standard(fit)) if fit.solution.sampled else None
        for piece in self._pieces(fit.predictive_solution):
            if draws is not None and piece.solution is fit.solution:
                each = draws.log_likelihood(piece.table)
                density = np.logaddexp.reduce(each) - np.log(len(each))
            else:
                density = piece.solution.log_density(piece.table)
            result[piece.rows] = density - self.scaling.jacobian(piece.data)
        return pd.Series(result, self.data.index, name="log_density")
