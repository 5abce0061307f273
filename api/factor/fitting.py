"""From a table to a fitted factor model."""

import numpy as np

from ..base import Options
from ..data import DataError, Studies
from ..data.errors import listing
from ..data.scaling import Scaling, learn_scaling
from ..inference.factor import SHARED, SPECIFIC, TOLERANCE, limits_of, solve
from ..inference.loop import Budget
from ..models import FactorModel
from .results import FactorFit, standardised

MOST_PAIRS, MOST_GAPPED = 5_000_000, 500_000  # studies × variables; each needs about 8 GB


def factor_methods(model: FactorModel) -> tuple[str, ...]:
    return ("em",) if model.flat else tuple(TOLERANCE)


def fit_factors(model: FactorModel, data: Studies, method: str, options: Options) -> FactorFit:
    _require_size(data)
    scaling = learn_scaling(data)
    if model.flat:
        _require_room(model, data, scaling)
    budget = Budget(options.max_iterations, options.progress)
    solution = solve(
        model, standardised(data, scaling), method, budget, options.seed, options.tolerance, options.batch_size
    )
    return FactorFit(data, method, options.seed, model, scaling, solution)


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
