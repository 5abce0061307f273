"""`fit`: from a model and a table to results."""

import warnings
from collections.abc import Callable

import jax
import numpy as np

from .data import DataError, Studies
from .data.errors import listing
from .data.scaling import Scaling, learn_scaling
from .inference.factor import SHARED, SPECIFIC, TOLERANCE, limits_of, solve
from .inference.loop import Budget
from .models import FactorModel
from .results import FactorFit, standardised


class ConvergenceWarning(UserWarning):
    """An engine stopped before it had converged."""


def fit(
    model: FactorModel,
    data: Studies,
    method: str | None = None,
    *,
    seed: int = 0,
    max_iterations: int = 10_000,
    tolerance: float | None = None,
    batch_size: int = 512,
    progress: Callable[[str], None] | None = None,
) -> FactorFit:
    """Fit a model.

    Args:
        model: Such as `FactorRegression()` or `MultiStudyFactors()`.
        data: From `Studies` or `read`.
        method: "vi" (the default), "svi" or "em". The flat prior takes "em" only, and defaults to it.
        seed: For the starting values, the minibatches and the draws in `idata`.
        max_iterations: The most iterations in all, the search for the numbers of factors included.
        tolerance: The gain in the objective, per iteration and parameter, below which to stop.
        batch_size: The rows in one minibatch of "svi".
        progress: Called with a line of text after each iteration, such as `print`.
    """
    if not isinstance(model, FactorModel):
        raise TypeError(f"The first argument must be a model, such as FactorRegression(), not {model!r:.80}.")
    if not isinstance(data, Studies):
        raise DataError(f"Expected data from Studies(frame, study=...) or read(...), not a {type(data).__name__}.")
    methods = ["em"] if model.flat else list(TOLERANCE)
    method = methods[0] if method is None else method
    if method not in methods:
        reason = "The flat prior has no proper posterior, so " if model.flat else "For this model, "
        raise ValueError(f"{reason}method must be {' or '.join(map(repr, methods))}, not {method!r}.")
    if min(max_iterations, batch_size) < 1 or not (tolerance is None or tolerance > 0) or seed < 0:
        raise ValueError("max_iterations, batch_size and tolerance must be positive, and seed not negative.")

    scaling = learn_scaling(data)
    if model.flat:
        _require_room(model, data, scaling)
    budget = Budget(max_iterations, progress) if progress else Budget(max_iterations)
    with jax.enable_x64(True):
        solution = solve(model, standardised(data, scaling), method, budget, seed, tolerance, batch_size)
    if not solution.converged:
        message = f"{method} had not converged after {solution.iterations:,} iterations. Raise max_iterations."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return FactorFit(model, data, method, seed, scaling, solution)


def _require_room(model: FactorModel, data: Studies, scaling: Scaling) -> None:
    """Refuse exact numbers of factors that the data are too small to hold."""
    sizes = np.bincount(data.study[~np.isnan(data.x).all(1)])
    limits = limits_of(model, sizes, int(scaling.modelled.sum()), data.design.shape[1])
    for index, kind in (SHARED, "factors"), (SPECIFIC, "specific factors"):
        least, most = limits[index]
        if (most < least).any():
            where = f"Studies {listing(data.studies[most < least])}" if index == SPECIFIC else "These data"
            raise DataError(f"{where} can hold at most {most.min()} {kind}, not {least}. Ask for fewer.")
