"""What a family of models must provide to be saved, and what it is given back on loading."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from xarray import Dataset

from multistudy.data import Studies
from multistudy.diagnostics.result import Result, RowDraws
from multistudy.inference.base import Draws, FitStats
from multistudy.inference.options import Options


class Saved(NamedTuple):
    """The parts of a file that are alike for every family."""

    model: Any
    method: str
    options: Options
    data: Studies
    sizes: np.ndarray
    groups: dict[str, Dataset]  # all of the file's, ArviZ's among them

    def arrays(self, group: str) -> Draws:
        """A group's variables by name, or none if the file lacks the group."""
        variables = self.groups[group].data_vars if group in self.groups else {}
        return {str(name): variable.to_numpy() for name, variable in variables.items()}


class Family(Protocol):
    """A module that saves one family's results.

    The model, the options, the data, the `FitStats` and ArviZ's groups are saved for it. The group
    `posterior` has the `parameter_draws`, apart from empty arrays, so they need not be written twice.
    """

    def to_groups(self, result: Any, rows: bool) -> dict[str, Dataset]:
        """The further groups that describe a result. Without `rows`, they say nothing about any one row."""

    def from_groups(self, saved: Saved, stats: FitStats) -> Any:
        """The result that `to_groups` described."""


def with_saved_row_draws(result: Result, saved: Saved) -> Result:
    """`result`, which need not compute again what its draws say about the rows, if the file has that."""
    log_likelihood = saved.arrays("log_likelihood").get(result.site)
    if log_likelihood is not None:
        posterior = saved.groups["posterior"]
        latent = {str(name): values.to_numpy() for name, values in posterior.items() if "row" in values.dims}
        vars(result)["row_draws"] = RowDraws(log_likelihood, latent)
    if "log_prior" in saved.groups:
        vars(result)["log_prior"] = saved.arrays("log_prior")
    return result
