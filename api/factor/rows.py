"""What a factor fit says about rows: the training rows, new ones, and those of studies that it never saw."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
import pandas as pd

from ..data import Studies
from ..data.scaling import Scaling
from ..inference.factor import EFFECTS, MEANS, SHARED, SPECIFIC, Solution, Table, solve_study
from ..inference.factor.rows import runs
from .factors import Factors, oriented

if TYPE_CHECKING:
    from .results import FactorFit


def standardised(data: Studies, scaling: Scaling) -> Table:
    return Table(scaling.standardise(data), data.study, scaling.covariates(data))


class Piece(NamedTuple):
    """Some rows of one study, with a solution that has that study."""

    rows: np.ndarray
    data: Studies
    table: Table  # its study is numbered as in `solution`
    solution: Solution
    own: Factors
    noise: np.ndarray  # (p,) standardised variances

    def weights(self, index: int) -> np.ndarray:
        mean = self.solution.state.blocks[index].mean
        return np.asarray(mean[self.table.study[0] % len(mean)])

    def scores(self, shared: Factors) -> tuple[np.ndarray, np.ndarray]:
        """On the shared factors, and on the study's own."""
        first, second = np.hsplit(self.solution.scores(self.table), [len(self.weights(SHARED))])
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

    def _pieces(self, solution: Solution) -> Iterator[Piece]:
        fit, known = self.fit, len(self.fit.data.studies)
        for s, parts in runs(self.data.study, len(self.data.variables)):
            if s < known:
                found, own, noise = solution, fit.factors(SPECIFIC)[s], fit.standard_noise[0][s]
            else:
                table = self._table(self.data.subset(self.data.study == s), 0)
                with jax.enable_x64(True):
                    found = solve_study(solution, table, fit.options.seed)
                measured = ~np.isnan(table.x).all(0)
                (own,) = oriented(found, SPECIFIC)
                noise = np.where(measured, 1 / found.state.precision[0], fit.standard_noise[1])
            for rows in parts:
                data = self.data.subset(rows)
                yield Piece(rows, data, self._table(data, s if s < known else 0), found, own, noise)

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

    def _cells(self, values: np.ndarray) -> pd.DataFrame:
        if self.data.transform:
            np.expm1(values.clip(0, out=values), out=values)
        return pd.DataFrame(values, self.data.index, self.data.variables, copy=False)

    def fitted(self) -> pd.DataFrame:
        result = np.empty(self.data.x.shape)
        for piece in self._pieces(self.fit.solution):
            result[piece.rows] = self.scaling.baseline(piece.data) + self.scaling.restore(piece.signal(self._shared)[0])
        return self._cells(result)

    def corrected(self) -> pd.DataFrame:
        fit, scaling, result = self.fit, self.scaling, np.empty(self.data.x.shape)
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
            cells -= (piece.data.design.to_numpy() - typical)[:, unwanted] @ coefficients[unwanted]
            if s != reference:
                mean, own = piece.signal(self._shared)
                removed = piece.weights(MEANS) + own + (piece.table.x - mean) * (1 - np.sqrt(noise / piece.noise))
                cells -= offset[s] - level + scaling.restore(removed)
            result[piece.rows] = cells
        return self._cells(result)

    def jacobian(self) -> np.ndarray:
        """What a row's density loses on the way from the standardised scale to the data's."""
        modelled = self.scaling.modelled
        seen = ~np.isnan(self.data.x) & modelled
        stretch = np.einsum("ij,j->i", seen, np.log(np.where(modelled, self.scaling.spread, 1.0)))
        return stretch + (self.data.x.sum(1, where=seen) if self.data.transform else 0.0)

    def log_density(self) -> pd.Series:
        from .draws import standard

        fit, result = self.fit, np.empty(len(self.data.x))
        draws = standard(fit).pooled() if fit.solution.sampled else None
        for piece in self._pieces(fit.predictive_solution):
            if draws is not None and piece.solution is fit.solution:
                each = draws.log_likelihood(piece.table)
                result[piece.rows] = np.logaddexp.reduce(each) - np.log(len(each))
            else:
                result[piece.rows] = piece.solution.log_density(piece.table)
        return pd.Series(result - self.jacobian(), self.data.index, name="log_density")
