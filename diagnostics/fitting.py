"""From any model and a table to its result. Comparisons refit through this too."""

import gc
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from multistudy.data import DataError, Studies
from multistudy.diagnostics.factor.fitting import fit_factors
from multistudy.diagnostics.graph.fitting import METHODS, fit_graphs
from multistudy.diagnostics.program import fit_program
from multistudy.diagnostics.result import Result
from multistudy.diagnostics.summary import what_to_raise
from multistudy.inference.factor.engines import methods_for
from multistudy.inference.options import Options, silent
from multistudy.models.base import Model
from multistudy.models.factor import FactorModel
from multistudy.models.graph import MultiIsing


class ConvergenceWarning(UserWarning):
    """An engine stopped before it had converged. The fit's `summary()` says what to try."""


def fit_model(
    model: Model,
    data: Studies,
    method: str | None,
    options: Options,
    start: Result | None = None,
    devices: Sequence[Any] | None = None,
) -> Result:
    """Fit by the engine `method`, or else by the model's default one, and warn if it doesn't converge."""
    is_censored = data.schema.limits is not None
    if is_censored and not isinstance(model, FactorModel):
        raise DataError("Only the factor models take `below_limit`. Leave it out.")
    method = _checked_method(model, method, is_censored)
    if data.weight is not None and not (isinstance(model, MultiIsing) or "weight" in model.keywords()):
        raise DataError("This program takes no survey weights. Give it the keyword `weight`, or leave out `weights`.")
    if data.offset is not None and not data.transform.name and not _takes_depths(model):
        raise DataError("`library_size` needs a factor model with likelihood='counts' or transform='log1p'.")
    result: Result
    if isinstance(model, FactorModel):
        result = fit_factors(model, data, method, options, start, devices)
    elif start or devices or not data.in_memory:
        raise ValueError("`start`, `devices` and tables on disk are for the factor models.")
    elif isinstance(model, MultiIsing):
        result = fit_graphs(model, data, method, options)
    else:
        result = fit_program(model, data, options)
    gc.collect(0)  # JAX keeps the rows that it borrowed from NumPy until the next collection

    if not result.posterior.stats.converged:
        message = f"{method} has not converged. See summary(); more {what_to_raise(method)} may help."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return replace(result, options=replace(options, progress=silent))


def _takes_depths(model: Model) -> bool:
    """Whether `model` has an offset for the depths of counts that are not transformed."""
    if isinstance(model, FactorModel):
        return model.likelihood == "counts"
    return not isinstance(model, MultiIsing) and "offset" in model.keywords()


def _checked_method(model: Model, method: str | None, is_censored: bool) -> str:
    methods: tuple[str, ...] = tuple(METHODS) if isinstance(model, MultiIsing) else ("nuts",)
    reason = "For this model,"
    if isinstance(model, FactorModel):
        methods, reason = methods_for(model, is_censored)
    if method is not None and method not in methods:
        raise ValueError(f"{reason} method must be {' or '.join(map(repr, methods))}, not {method!r}.")
    return method or methods[0]
