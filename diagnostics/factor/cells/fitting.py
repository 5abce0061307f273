"""From a table that isn't plain Normal data to what an engine needs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from multistudy.data import DataError, Studies, latent
from multistudy.data.census import Shard
from multistudy.data.scaling import Scaling
from multistudy.data.sequencing import FEWEST_FOR_COUNTS, with_estimated_depths
from multistudy.diagnostics.factor.cells.censored import CensoredResult, censored_source
from multistudy.diagnostics.factor.cells.counts import CountResult
from multistudy.diagnostics.factor.cells.discrete import discrete_source
from multistudy.diagnostics.factor.cells.ordinal import OrdinalResult
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.safeguards import Safeguards, scaling_for
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.working.base import Cells
from multistudy.inference.factor.working.counts import CountUpdates
from multistudy.inference.factor.working.ordinal import OrdinalUpdates
from multistudy.inference.factor.working.resembling import resembling
from multistudy.inference.factor.working.settling import cells_of
from multistudy.models.factor import FactorModel
from multistudy.models.likelihoods import Constants

MOST_WORKING_CELLS = 30_000_000  # which need about 8 GB


class Prepared(NamedTuple):
    """A table, ready for an engine."""

    data: Studies  # with any depths that were estimated
    scaling: Scaling
    safeguards: Safeguards | None
    source: Source  # standardised Normal rows, or rows on a Gaussian scale that resemble the `cells`
    cells: Cells | None = None


def result_class(model: FactorModel, data: Studies) -> type[FactorResult]:
    """The kind of result that a `model` of these `data` has."""
    if model.is_normal:
        return FactorResult if data.schema.limits is None else CensoredResult
    return CountResult if model.likelihood == "counts" else OrdinalResult


def prepare_cells(model: FactorModel, data: Studies, seed: int) -> Prepared:
    """Check and scale counts, ordinal answers or censored amounts."""
    safeguards = None
    constants: Constants = None
    if model.likelihood == "counts":
        latent.require_counts(data)
        data = with_estimated_depths(data, FEWEST_FOR_COUNTS, Shard())
        scaling = latent.count_scaling(data)
        source = discrete_source(CountResult.program_rows(data, scaling), data, scaling)
        constants = CountUpdates.for_rows(source.whole(), scaling.scale[scaling.modelled]).likelihood
    elif model.likelihood == "ordinal":
        scaling = latent.ordinal_scaling(data)
        source = discrete_source(OrdinalResult.program_rows(data, scaling), data, scaling)
        constants = OrdinalUpdates.for_rows(source.whole()).likelihood
    else:
        scaling, safeguards = scaling_for(model, latent.roughly_imputed(data), Shard(), seed)
        source = censored_source(data, scaling, safeguards)
    cells = cells_of(source.whole(), constants)
    return Prepared(data, scaling, safeguards, resembling(source, cells), cells)


def require_supported(model: FactorModel, data: Studies, method: str, devices: Sequence[Any] | None) -> None:
    """Refuse, by name, what is not built for counts, ordinal answers and censored amounts."""
    name = "below_limit" if model.is_normal else f"likelihood={model.likelihood!r}"
    refused = {
        "a table on disk": not data.in_memory,
        "`devices`": bool(devices),
        "both `weights` and 'nuts'": data.weight is not None and method == "nuts",
        "a `transform`": not model.is_normal and data.transform.name is not None,
        "`below_limit`": not model.is_normal and data.schema.limits is not None,
    }
    for what, is_given in refused.items():
        if is_given:
            raise DataError(f"{name} can't go with {what}. See the table in docs/likelihoods.md.")
    cells = math.prod(data.x.shape)
    if cells > MOST_WORKING_CELLS:
        advice = "Keep fewer variables, or fit a sample of the rows and apply the fit to the others."
        raise DataError(f"{name} takes at most {MOST_WORKING_CELLS:,} cells, not {cells:,}. {advice}")
