"""What fits of data that aren't Normal have in common: they read rows through Normal working cells."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from multistudy.data import Studies
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.rows import Piece, Prediction
from multistudy.inference.base import Draws, pooled
from multistudy.inference.factor import predict
from multistudy.inference.factor.backend.sources import Source, split_by_study
from multistudy.inference.factor.gibbs import short_runs_of
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.predict import RowsUnderDraws
from multistudy.inference.factor.working import augmentation, settling
from multistudy.inference.factor.working.base import Beliefs, WorkingCells
from multistudy.inference.factor.working.resembling import for_naming, resembling
from multistudy.inference.factor.working.settling import Settled
from multistudy.inference.mcmc import BLOCK, FEWEST_DRAWS, Run
from multistudy.inference.options import Options
from multistudy.models.base import Observations
from multistudy.models.likelihoods import CountLikelihood

DRAWN_CELLS = 10**7  # draws of each chain × cells, by default. Each draw's log-likelihood visits every cell.
MOST_DRAWS = 250


class WorkingPrediction(Prediction):
    """A `Prediction` whose rows are replaced by the working cells that suit the fit."""

    _last: tuple[Piece, Observations, Settled] | None = None  # the piece that was settled last

    def log_density(self, posterior: FactorPosterior, sampled: Draws | None) -> np.ndarray:
        """Each row's log predictive probability. Draws count through their means and variances."""
        density = np.empty(len(self.data.x))
        for piece in self._pieces():
            fit = self._fit_of(piece.study, posterior)
            rows = self._counted_cells(piece)
            parameters = predict.predictive_parameters(*fit, 1 + rows.covariates.shape[1])
            updates = settling.updates_with(fit.posterior.cells)
            settled = settling.settle(updates, rows, parameters)
            density[piece.positions] = settling.log_density(updates, rows, settled, parameters)
        return density + self.log_jacobian()

    def log_jacobian(self) -> np.ndarray | float:
        """What each row's log density gains on the way to the data's units. A probability gains nothing."""
        return 0.0

    def counted_cells(self) -> Observations:
        """All the rows as the program takes them, without any bad cells."""
        rows = self._standardised(self.data)
        x = np.empty(rows.x.shape)
        for piece in self._pieces():
            x[piece.positions] = self._counted_cells(piece).x
        return rows._replace(x=x)

    def _counted_cells(self, piece: Piece) -> Observations:
        return super()._rows_of(piece)

    def _rows_of(self, piece: Piece) -> Observations:
        """The working rows. Only cells that say something of the scores have them."""
        rows, settled = self._settle(piece)
        return settled.cells.as_rows(rows)

    def _settle(self, piece: Piece) -> tuple[Observations, Settled]:
        """The piece's cells as the program takes them, and what the fit says of them."""
        if self._last is None or self._last[0] is not piece:
            posterior, number = self._fit_of(piece.study, self.posterior)
            rows = super()._rows_of(piece)
            rows.x[:, self._unmeasured(piece.study)[self.scaling.modelled]] = np.nan
            settled = settling.settle(settling.updates_with(posterior.cells), rows, posterior.of_study(number))
            self._last = piece, rows, settled
        return self._last[1:]


@dataclass(frozen=True, eq=False, repr=False)
class WorkingResult(FactorResult):
    """A fit whose engine saw working rows."""

    @abstractmethod
    def cell_source(self) -> Source:
        """The training rows, as the program takes them."""

    @abstractmethod
    def predict(self, rows: Studies) -> WorkingPrediction:
        """What the fit says about `rows`, which were read like the training data."""

    @cached_property
    def working(self) -> tuple[Observations, WorkingCells, Beliefs]:
        """The training rows as the program takes them, their working cells, and what the fit believes of those."""
        self.require_rows("tests and draws")
        rows = self.cell_source().whole()
        return rows, *settling.settled_cells(rows, self.posterior)

    def source(self) -> Source:
        """The working rows that stand in for the training rows."""
        rows, cells, beliefs = self.working
        worth = settling.updates_with(self.posterior.cells).worth(beliefs, cells)
        return settling.working_source(self.cell_source(), rows, cells, worth)

    def _on_gaussian_scale(self) -> tuple[FactorPosterior, Source]:
        source = self.cell_source()
        cells = settling.cells_of(source.whole(), self.posterior.cells)
        return for_naming(self.posterior, resembling(source, cells), cells)

    def program_arguments(self) -> dict[str, Any]:
        """The keywords of the program that describe the training rows."""
        return self.cell_source().whole().as_arguments() | {"likelihood": self.posterior.cells}

    @cached_property
    def predictive_posterior(self) -> FactorPosterior:
        """The posterior that `log_density` uses. It has no spare columns."""
        return self.posterior

    def density_of(self, prediction: Prediction) -> np.ndarray:
        """The log predictive probability of each row of a `prediction`."""
        return prediction.log_density(self.posterior, None)

    def _short_runs(self) -> Run:
        """The latent values are drawn too, so that the draws are exact."""
        assert not isinstance(self.posterior.cells, CountLikelihood)
        arguments = augmentation.model_arguments(self.cell_source(), self.working[1], self.posterior.cells)
        kernel = augmentation.LatentGibbs(self.fitted_model)
        return short_runs_of(kernel, arguments, len(self.data.x), self.posterior, self._short_run_options)

    @property
    def _short_run_options(self) -> Options:
        affordable = DRAWN_CELLS // self.data.x.size // BLOCK * BLOCK
        return replace(self.options, draws=self.options.draws or int(np.clip(affordable, FEWEST_DRAWS, MOST_DRAWS)))

    def _rows_under_draws(self, prediction: Prediction) -> Iterator[RowsUnderDraws]:
        """The estimate's working cells serve every draw. A row's density depends on them only to second order."""
        assert isinstance(prediction, WorkingPrediction)
        rows = prediction.counted_cells()
        cells, _ = settling.settled_cells(rows, self.posterior)
        beside = np.broadcast_to(self._beside_the_factors(prediction), len(rows.x))
        every = pooled(self.site_draws)
        for study, pieces in split_by_study(rows.study, rows.x.shape[1]):
            for own in pieces:
                own_rows = rows.take(own)
                own_cells = cells.take(own)
                for number in range(len(every["precision"])):
                    draw = jax.tree.map(itemgetter(number), every)
                    parameters = self.posterior.study_at(draw, study)
                    settled = settling.infer(own_rows, own_cells, parameters)
                    updates = settling.updates_with(self._constants_at(draw))
                    density = settling.log_density(updates, own_rows, settled, parameters) + beside[own]
                    scores = jax.tree.map(itemgetter(None), settled.scores)
                    yield RowsUnderDraws(slice(number, number + 1), own, density[None], scores)

    def _beside_the_factors(self, prediction: WorkingPrediction) -> np.ndarray | float:
        """What each row's log density has beyond that of its counted cells on the model's scale."""
        return prediction.log_jacobian()

    def _constants_at(self, draw: dict[str, np.ndarray]) -> Any:
        """The likelihood's constants in one `draw` of the sites."""
        return self.posterior.cells

    @property
    def loo_obstacle(self) -> str | None:
        """Why LOO can't use the draws, if it can't."""
        return super().loo_obstacle or (None if self.method == "nuts" else "has only short runs of draws")
