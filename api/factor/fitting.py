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


def factor_methods(model: FactorModel) -> tuple[str, ...]:
    return ("em",) if model.flat else tuple(TOLERANCE)


def fit_factors(model: FactorModel, data: Studies, method: str, options: Options) -> FactorFit:
    scaling = learn_scaling(data)
    if model.flat:
        _require_room(model, data, scaling)
    budget = Budget(options.max_iterations, options.progress)
    solution = solve(
        model, standardised(data, scaling), method, budget, options.seed, options.tolerance, options.batch_size
    )
    return FactorFit(data, method, options.seed, model, scaling, solution)


def _require_room(model: FactorModel, data: Studies, scaling: Scaling) -> None:
    """Refuse exact numbers of factors that the data are too small to hold."""
    sizes = np.bincount(data.study[~np.isnan(data.x).all(1)])
    limits = limits_of(model, sizes, int(scaling.modelled.sum()), data.design.shape[1])
    for index, kind in (SHARED, "factors"), (SPECIFIC, "specific factors"):
        least, most = limits[index]
        if (most < least).any():
            where = f"Studies {listing(data.studies[most < least])}" if index == SPECIFIC else "These data"
            raise DataError(f"{where} can hold at most {most.min()} {kind}, not {least}. Ask for fewer.")
