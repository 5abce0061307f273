"""A user's own model in a saved file. Its draws are all there is."""

from xarray import Dataset

from multistudy.diagnostics.arviz import to_group
from multistudy.diagnostics.program import ProgramResult
from multistudy.inference.base import FitStats, Posterior
from multistudy.storage.groups import Saved


def to_groups(result: ProgramResult, rows: bool) -> dict[str, Dataset]:
    """The posterior means of the sites that don't belong to a row."""
    return {"estimate": to_group(result.posterior.estimate, result.dims, result.coords, drawn=False)}


def from_groups(saved: Saved, stats: FitStats) -> ProgramResult:
    """The result that `to_groups` described."""
    posterior = Posterior(saved.arrays("estimate"), stats, draws=saved.arrays("posterior"))
    return ProgramResult(saved.model, saved.method, saved.options, saved.data, saved.sizes, posterior)
