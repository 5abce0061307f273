"""From a table to a fitted factor model."""

from typing import Any

import numpy as np

from ..data import DataError, Studies
from ..data.errors import listing
from ..data.scaling import Scaling, learn_scaling
from ..diagnostics.align import agreement, aligned
from ..inference.factor import SHARED, SPECIFIC, TOLERANCE, Start, limits_of, sample, solve, summarised
from ..inference.options import Options
from ..models import FactorModel
from .draws import in_units
from .results import FactorFit
from .rows import standardised

MOST_PAIRS, MOST_GAPPED = 5_000_000, 500_000  # studies × variables; each needs about 8 GB
MOST_FOR_NUTS = 2_000_000  # cells


def factor_methods(model: FactorModel) -> tuple[str, ...]:
    return ("em",) if model.flat else (*TOLERANCE, "gibbs", "nuts")


def fit_factors(model: FactorModel, data: Studies, method: str, options: Options, start: Any) -> FactorFit:
    _require_size(data)
    if method == "nuts" and data.x.size > MOST_FOR_NUTS:
        raise DataError(f"'nuts' takes at most {MOST_FOR_NUTS:,} cells, not {data.x.size:,}. Use 'gibbs'.")
    scaling = learn_scaling(data)
    if model.flat:
        _require_room(model, data, scaling)
    first = None if start is None else _start(start, data, scaling)
    solution = solve(model, standardised(data, scaling), method if method in TOLERANCE else "vi", options, first)
    if method in TOLERANCE:
        return FactorFit(data, method, options, model, scaling, solution)

    table = standardised(data, scaling)
    run, sampled = sample(solution, table, method, options)
    run = run._replace(draws=aligned(run.draws, solution.state))
    # Alignment can hide chains that disagree, and invariants can't see sparse factors that are turned differently.
    mixing = sampled.mixing._replace(r_hat=max(sampled.mixing.r_hat, agreement(run.draws, solution.state).r_hat))
    solution = summarised(solution, table, run, sampled._replace(mixing=mixing))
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


def _require_size(data: Studies) -> None:
    """Memory grows with each study's own parameters, and with their cross-products where cells are missing."""
    missing = np.isnan(data.x)
    incomplete = int(missing[~missing.all(1)].any(0).sum())
    for kind, number, most in (
        ("variables", len(data.variables), MOST_PAIRS),
        ("incomplete variables", incomplete, MOST_GAPPED),
    ):
        if len(data.studies) * number > most:
            raise DataError(
                f"{len(data.studies):,} studies × {number:,} {kind} would need about "
                f"{8 * len(data.studies) * number / most:,.0f} GB. Keep at most {most // len(data.studies):,} {kind}, "
                "or merge studies."
            )


def _require_room(model: FactorModel, data: Studies, scaling: Scaling) -> None:
    """Refuse exact numbers of factors that the data are too small to hold."""
    sizes = np.bincount(data.study[~np.isnan(data.x).all(1)])
    limits = limits_of(model, sizes, int(scaling.modelled.sum()), data.design.shape[1])
    for index, kind in (SHARED, "factors"), (SPECIFIC, "specific factors"):
        least, most = limits[index]
        if (most < least).any():
            where = f"Studies {listing(data.studies[most < least])}" if index == SPECIFIC else "These data"
            raise DataError(f"{where} can hold at most {most.min()} {kind}, not {least}. Ask for fewer.")
