"""From a table to a fitted factor model."""

import math
from collections.abc import Sequence
from typing import Any

from multistudy.data import DataError, Studies
from multistudy.data.census import Share
from multistudy.data.errors import listing
from multistudy.data.scaling import Scaling, learn_scaling
from multistudy.data.shapes import MOST_CELLS
from multistudy.diagnostics.align import agreement, aligned
from multistudy.factor.draws import in_units
from multistudy.factor.results import FactorFit
from multistudy.factor.rows import source_of
from multistudy.inference.factor import SHARED, SPECIFIC, TOLERANCE, Source, Start, limits_of, sample, solve, summarised
from multistudy.inference.factor.spread import device_rows, total
from multistudy.inference.options import Options
from multistudy.models import FactorModel

MOST_PAIRS, MOST_GAPPED = 5_000_000, 500_000  # studies × variables; each needs about 8 GB
MOST_FOR_NUTS = 2_000_000  # cells


def factor_methods(model: FactorModel) -> tuple[str, ...]:
    return ("em",) if model.flat else (*TOLERANCE, "gibbs", "nuts")


def fit_factors(
    model: FactorModel, data: Studies, method: str, options: Options, start: Any, devices: Sequence[Any] | None
) -> FactorFit:
    _require_size(len(data.studies), len(data.variables), "variables", MOST_PAIRS)
    if method not in TOLERANCE and (devices or not data.in_memory):
        raise DataError(f"{method!r} needs all the rows in memory, on one device. Use 'vi' or 'svi'.")
    if method == "nuts" and data.x.size > MOST_FOR_NUTS:
        raise DataError(f"'nuts' takes at most {MOST_FOR_NUTS:,} cells, not {data.x.size:,}. Use 'gibbs'.")
    if method != "svi" and (cells := math.prod(data.x.shape) // len(devices or [0])) > MOST_CELLS:
        raise DataError(f"{method!r} would hold {8e-9 * cells:,.0f} GB on one device. Use 'svi', or more `devices`.")
    share = Share()
    if devices:
        parts = list(device_rows(len(data.x), devices).values())
        share = Share(range(parts[0].start, parts[-1].stop), total)
    scaling = learn_scaling(data, share)
    source = source_of(data, scaling, share)
    gapped = int((source.counts < source.sizes[:, None]).any(0).sum())
    _require_size(len(data.studies), gapped, "incomplete variables", MOST_GAPPED)
    if model.flat:
        _require_room(model, data, source)
    first = None if start is None else _start(start, data, scaling)
    solution = solve(model, source, method if method in TOLERANCE else "vi", options, first, devices or None)
    if method in TOLERANCE:
        return FactorFit(data, method, options, model, scaling, solution)

    run, sampled = sample(solution, source, method, options)
    run = run._replace(draws=aligned(run.draws, solution.state))
    # Alignment can hide chains that disagree, and invariants can't see sparse factors that are turned differently.
    mixing = sampled.mixing._replace(r_hat=max(sampled.mixing.r_hat, agreement(run.draws, solution.state).r_hat))
    solution = summarised(solution, source, run, sampled._replace(mixing=mixing), ~scaling.identified)
    return FactorFit(data, method, options, model, scaling, solution, in_units(run.draws, solution, scaling, data))


def _start(fit: Any, data: Studies, scaling: Scaling) -> Start:
    """An earlier fit's posterior means, on this fit's scale."""
    same = (
        isinstance(fit, FactorFit)
        and fit.data.variables.equals(data.variables)
        and fit.data.studies.equals(data.studies)
    )
    if not same or (fit.scaling.modelled != scaling.modelled).any():
        raise DataError("`start` must be a factor fit of the same variables and studies, in the same order.")
    unit = scaling.shrink(fit.scaling.spread)
    (shared,), specific = ([own.mean * unit for own in fit.factors(index)] for index in (SHARED, SPECIFIC))
    return Start(shared, specific, fit.standard_noise[0] * unit**2)


def _require_size(studies: int, number: int, kind: str, most: int) -> None:
    """Memory grows with each study's own parameters, and with their cross-products where cells are missing."""
    if studies * number > most:
        raise DataError(
            f"{studies:,} studies × {number:,} {kind} would need about {8 * studies * number / most:,.0f} GB. "
            f"Keep at most {most // studies:,} {kind}, or merge studies."
        )


def _require_room(model: FactorModel, data: Studies, source: Source) -> None:
    """Refuse exact numbers of factors that the data are too small to hold."""
    limits = limits_of(model, source.sizes, source.counts.shape[1], source.terms)
    for index, kind in (SHARED, "factors"), (SPECIFIC, "specific factors"):
        least, most = limits[index]
        if (most < least).any():
            where = f"Studies {listing(data.studies[most < least])}" if index == SPECIFIC else "These data"
            raise DataError(f"{where} can hold at most {most.min()} {kind}, not {least}. Ask for fewer.")
