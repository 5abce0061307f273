"""From a table to a fitted factor model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from multistudy.data import DataError, Studies
from multistudy.data.census import Shard
from multistudy.data.errors import listing
from multistudy.data.scaling import Scaling
from multistudy.data.sequencing import FEWEST_FOR_LOG1P, with_estimated_depths
from multistudy.data.shapes import MOST_CELLS
from multistudy.diagnostics.factor.cells.fitting import Prepared, prepare_cells, require_supported, result_class
from multistudy.diagnostics.factor.observations import weighted_source
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.rows import study_noise
from multistudy.diagnostics.factor.safeguards import scaling_for
from multistudy.diagnostics.result import Result
from multistudy.inference.compiling import float64
from multistudy.inference.factor.backend.sharding import device_rows, over_processes
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.naming.pipeline import fit_and_name
from multistudy.inference.factor.naming.rows import SampledRows
from multistudy.inference.factor.problem import Problem, Start
from multistudy.inference.factor.search.moves import limits_of
from multistudy.inference.factor.state import SHARED, SPECIFIC
from multistudy.inference.options import SAMPLERS, Options
from multistudy.models.factor import FactorModel

MOST_PAIRS, MOST_INCOMPLETE_PAIRS = 5_000_000, 500_000  # studies × variables; each needs about 8 GB
MOST_FOR_NUTS = 2_000_000  # cells


def fit_factors(
    model: FactorModel,
    data: Studies,
    method: str,
    options: Options,
    start: Result | None = None,
    devices: Sequence[Any] | None = None,
) -> FactorResult:
    """Standardise the `data` and run an engine, or raise a `DataError` if the model can't take them."""
    _require_memory(len(data.studies), len(data.variables), "variables", MOST_PAIRS)
    kind = result_class(model, data)
    if kind is not FactorResult:
        require_supported(model, data, method, devices)
        _require_memory(len(data.studies), len(data.variables), "variables that aren't Normal", MOST_INCOMPLETE_PAIRS)
    _require_engine_can_hold(data, method, devices)
    shard = Shard()
    if devices:
        parts = list(device_rows(len(data.x), devices).values())
        shard = Shard(range(parts[0].start, parts[-1].stop), over_processes)

    with float64():
        data, scaling, safeguards, source, cells = (
            _prepare(model, data, shard, options.seed)
            if kind is FactorResult
            else prepare_cells(model, data, options.seed)
        )
        incomplete = int((source.counts < source.sizes[:, None]).any(0).sum())
        _require_memory(len(data.studies), incomplete, "incomplete variables", MOST_INCOMPLETE_PAIRS)
        if model.flat:
            _require_rows_for_ranks(model, data, source)
        first = None if start is None else _start_from(start, data, scaling)
        posterior = fit_and_name(Problem(model, source, options, first, devices or None, cells=cells), method)

    sizes = data.sizes.to_numpy()
    result = kind(model, method, options, data, sizes, replace(posterior, draws=None), scaling, safeguards=safeguards)
    if safeguards is not None and model.composition == "differs" and len(sizes) > 1:
        with float64():
            types = result.screened(data).find_types(SampledRows.of(source).observations)
        result = replace(result, safeguards=replace(safeguards, types=types))
    if safeguards is not None and (devices or not data.in_memory):  # such rows may not all be at hand later
        with float64():
            result = replace(result, given_calibration=result.screened(data).calibrate(shard))
    if posterior.draws is None or posterior.stats.convergence is None:
        return result
    return replace(result, given_sample=result.sample_of(method, posterior.draws, posterior.stats.convergence.r_hat))


def _prepare(model: FactorModel, data: Studies, shard: Shard, seed: int) -> Prepared:
    """Standardise Normal data."""
    if data.transform.name == "log1p" and not model.is_plain:
        data = with_estimated_depths(data, FEWEST_FOR_LOG1P, shard)
    scaling, safeguards = scaling_for(model, data, shard, seed)
    source = (weighted_source if safeguards is None else safeguards.source)(data, scaling, shard)
    return Prepared(data, scaling, safeguards, source)


def _start_from(earlier: Result, data: Studies, scaling: Scaling) -> Start:
    """An earlier fit's posterior means, on this fit's scale."""
    if not (
        isinstance(earlier, FactorResult)
        and earlier.data.variables.equals(data.variables)
        and earlier.data.studies.equals(data.studies)
        and (earlier.modelled == scaling.modelled).all()
    ):
        raise DataError("`start` must be a factor fit of the same variables and studies, in the same order.")
    ratio = scaling.to_standard(earlier.scaling.scale)
    noise = scaling.to_standard(study_noise(earlier.posterior, earlier.scaling)) / scaling.scale[scaling.modelled]
    return Start(earlier.shared.uncorrelated * ratio, [own.mean * ratio for own in earlier.specific], noise)


def _require_memory(studies: int, number: int, kind: str, most: int) -> None:
    """Memory grows with each study's own parameters, and with their cross-products where cells are missing."""
    if studies * number > most:
        raise DataError(
            f"{studies:,} studies × {number:,} {kind} would need about {8 * studies * number / most:,.0f} GB. "
            f"Keep at most {most // studies:,} {kind}, or merge studies."
        )


def _require_engine_can_hold(data: Studies, method: str, devices: Sequence[Any] | None) -> None:
    cells = math.prod(data.x.shape)
    if method in SAMPLERS and (devices or not data.in_memory):
        raise DataError(f"{method!r} needs all the rows in memory, on one device. Use 'vi' or 'svi'.")
    if method == "nuts" and cells > MOST_FOR_NUTS:
        raise DataError(f"'nuts' takes at most {MOST_FOR_NUTS:,} cells, not {cells:,}. Use 'gibbs'.")
    on_each_device = cells // len(devices or [None])
    if method != "svi" and on_each_device > MOST_CELLS:
        raise DataError(
            f"{method!r} holds at most {MOST_CELLS:,} cells on one device, not {on_each_device:,}. "
            "Use 'svi', or more `devices`."
        )


def _require_rows_for_ranks(model: FactorModel, data: Studies, source: Source) -> None:
    """Refuse exact numbers of factors that the data are too small to hold."""
    limits = limits_of(model, source.sizes, source.counts.shape[1], source.terms)
    for name, kind in (SHARED, "factors"), (SPECIFIC, "specific factors"):
        least, most = limits[name]
        if (most < least).any():
            where = f"Studies {listing(data.studies[most < least])}" if name == SPECIFIC else "These data"
            raise DataError(f"{where} can hold at most {most.min()} {kind}, not {least}. Ask for fewer.")
