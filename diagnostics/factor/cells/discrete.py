"""What fits of counts and of ordinal answers have in common."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from multistudy.data import Studies
from multistudy.data.scaling import Scaling
from multistudy.data.weights import survey_weights
from multistudy.diagnostics.factor.cells.result import WorkingResult
from multistudy.inference import sites
from multistudy.inference.base import Draws
from multistudy.inference.factor.backend.sources import Source
from multistudy.models.base import Observations


def discrete_source(rows: Observations, data: Studies, scaling: Scaling) -> Source:
    """The training `rows`, as the program takes them, with any survey weights of their `data`."""
    if data.weight is not None:
        rows = rows._replace(weight=survey_weights(data, scaling.informative))
    return Source.of(rows)._replace(identified=scaling.identified)


@dataclass(frozen=True, eq=False, repr=False)
class DiscreteResult(WorkingResult):
    """A fit whose likelihood gives probabilities of whole numbers."""

    @staticmethod
    @abstractmethod
    def program_rows(data: Studies, scaling: Scaling) -> Observations:
        """The modelled variables of `data`, as the program takes them."""

    @abstractmethod
    def _as_data(self, table: np.ndarray, scaling: Scaling) -> np.ndarray:
        """A `table` that the program simulated for the modelled ones among some variables, as the data have them."""

    def cell_source(self) -> Source:
        """The training rows, as the program takes them."""
        return discrete_source(self.program_rows(self.data, self.scaling), self.data, self.scaling)

    def _program_without_rows(self) -> sites.BoundProgram:
        program = super()._program_without_rows()
        return replace(program, arrays=program.arrays | {"likelihood": self.posterior.cells})

    def simulate(self, parameters: Draws, rows: np.ndarray, columns: np.ndarray, seed: int) -> Iterator[np.ndarray]:
        """A table like `observed[rows][:, columns]`, with new scores, for each draw of the `parameters`."""
        assert self.posterior.cells is not None
        scaling = self.scaling.of_variables(columns)
        data = self.data.subset(rows, self.data.x[np.ix_(rows, columns)])
        places = (self.modelled.cumsum() - 1)[columns[scaling.modelled]]
        arrays = {
            "offset": self.program_rows(data, scaling).offset,
            "likelihood": self.posterior.cells.of_variables(places),
        }
        for table, _ in self._simulated(parameters, data, columns, seed, arrays):
            yield self._as_data(table, scaling)

    @property
    def density_kind(self) -> str:
        """The kind of `log_density`, in words."""
        return "probabilities of counts or answers"
