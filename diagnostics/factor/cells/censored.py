"""A factor fit of amounts, some of which lie below a detection limit."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from multistudy.data import Studies
from multistudy.data.latent import at_limits
from multistudy.data.scaling import Scaling
from multistudy.diagnostics.checks import CONTINUOUS, share_at_the_lowest
from multistudy.diagnostics.factor.cells.result import WorkingPrediction, WorkingResult
from multistudy.diagnostics.factor.correction import ScreenedPrediction
from multistudy.diagnostics.factor.observations import weighted_source
from multistudy.diagnostics.factor.rows import Piece
from multistudy.diagnostics.factor.safeguards import Safeguards
from multistudy.diagnostics.result import CheckPlan
from multistudy.inference.base import Draws
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.transport import Calibration
from multistudy.models.base import Observations


def censored_source(data: Studies, scaling: Scaling, safeguards: Safeguards | None) -> Source:
    """The training rows, standardised, with its limit in each censored cell."""
    return (weighted_source if safeguards is None else safeguards.source)(at_limits(data), scaling)


class CensoredPrediction(WorkingPrediction):
    """What a plain fit says about rows whose censored cells hold their limits."""

    def corrected(self) -> np.ndarray:
        """The measured cells as they would be in an average study, or in the reference. The others stay empty."""
        return self.for_pictures(super().corrected())

    def for_pictures(self, values: np.ndarray) -> np.ndarray:
        """Cells of these rows, without the censored ones."""
        assert self.data.censored is not None
        return np.where(self.data.censored, np.nan, values)

    def log_jacobian(self) -> np.ndarray:
        """What each row's measured cells gain on the way to the data's units."""
        return self.scaling.log_jacobian(self.data.subset(slice(None), self.for_pictures(self.data.x)))


class _Screened(ScreenedPrediction, WorkingPrediction):
    """The screening judges the working rows."""

    def _counted_cells(self, piece: Piece) -> Observations:
        rows = super()._counted_cells(piece)
        rows.x[self._examine(piece)[1].bad_cells] = np.nan
        return rows

    def _as_asked(self, calibration: Calibration) -> Calibration:
        """The variance of cells that are partly censored says nothing of what is left of a study's scale."""
        return calibration._replace(log_stretch=np.zeros_like(calibration.log_stretch))


class ScreenedCensoredPrediction(CensoredPrediction, _Screened):
    """What a fit that isn't plain says about rows whose censored cells hold their limits."""


@dataclass(frozen=True, eq=False, repr=False)
class CensoredResult(WorkingResult):
    """A fit of data with `below_limit`."""

    def cell_source(self) -> Source:
        """The training rows, standardised, with its limit in each censored cell."""
        return censored_source(self.data, self.scaling, self.safeguards)

    @cached_property
    def observed(self) -> np.ndarray:
        """The training cells, with its limit in each censored one."""
        return at_limits(self.data).x if self.has_rows else self.data.x

    def predict(self, rows: Studies) -> CensoredPrediction:
        """What the fit says about `rows`, which were read like the training data."""
        if self.safeguards is None:
            return CensoredPrediction(self, self.scaling, self.shared, at_limits(rows))
        return self.screened(rows)

    def screened(self, rows: Studies) -> ScreenedCensoredPrediction:
        """The `predict` of a fit that isn't plain."""
        assert self.safeguards is not None
        arguments = self, self.scaling, self.shared, at_limits(rows), self.safeguards
        return ScreenedCensoredPrediction(*arguments, lambda: self.calibration)

    def _beside_the_factors(self, prediction: WorkingPrediction) -> np.ndarray | float:
        of_bad_cells = prediction.screened()[1] if isinstance(prediction, ScreenedPrediction) else 0.0
        return super()._beside_the_factors(prediction) + of_bad_cells

    def simulate(self, parameters: Draws, rows: np.ndarray, columns: np.ndarray, seed: int) -> Iterator[np.ndarray]:
        """A table like `observed[rows][:, columns]` for each draw of the `parameters`, censored at the same limits."""
        assert self.data.schema.limits is not None
        limits = self.data.schema.limits[np.ix_(self.data.study[rows], columns)]
        return (np.fmax(table, limits) for table in super().simulate(parameters, rows, columns, seed))

    def check_plan(self, rng: np.random.Generator) -> CheckPlan:
        """The usual checks, and the share of each variable that is censored."""
        return super().check_plan(rng)._replace(statistics=CONTINUOUS | {"censored shares": share_at_the_lowest})

    @property
    def density_kind(self) -> str:
        """The kind of `log_density`, in words."""
        is_censored = self.data.censored is not None and self.data.censored.any()
        return "a density with censored cells" if is_censored else super().density_kind
