"""`fit`: from a model and a table to results."""

import gc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, overload

import jax

from multistudy.base import Fit
from multistudy.data import DataError, Studies
from multistudy.describing import SAMPLERS
from multistudy.factor.fitting import factor_methods, fit_factors
from multistudy.factor.results import FactorFit
from multistudy.inference.options import Options, silent
from multistudy.ising.fitting import ISING_METHODS, fit_graphs
from multistudy.ising.results import GraphFit
from multistudy.models import FactorModel, MultiIsing


class ConvergenceWarning(UserWarning):
    """An engine stopped before it had converged."""


@overload
def fit(model: FactorModel, data: Studies, method: str | None = None, **options: Any) -> FactorFit: ...
@overload
def fit(model: MultiIsing, data: Studies, method: str | None = None, **options: Any) -> GraphFit: ...
def fit(  # type: ignore[misc]  # the overloads' **options stand for the keywords here
    model: FactorModel | MultiIsing,
    data: Studies,
    method: str | None = None,
    *,
    start: FactorFit | None = None,
    devices: Sequence[Any] | None = None,
    seed: int = 0,
    max_iterations: int = 10_000,
    tolerance: float | None = None,
    accelerate: bool = True,
    batch_size: int = 512,
    chains: int = 4,
    draws: int | None = None,
    warmup: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> Fit:
    """Fit a model.

    Args:
        model: `FactorRegression()`, `MultiStudyFactors()` or `MultiIsing()`.
        data: From `Studies` or `read`.
        method: For factor models, "vi" (the default), "svi", "em", "gibbs" or "nuts"; the flat prior
            takes "em" only. For `MultiIsing`, "gibbs" (the default), "vi" or "nuts".
        start: An earlier factor fit to start from, in place of the search for the numbers of factors.
            Factors can then be dropped, but not added.
        devices: JAX devices to shard a factor model's rows over, such as `jax.devices()`. With several
            processes, each must make the same call, and each reads only its own rows.
        seed: For the starting values and everything else that is random.
        max_iterations: The most iterations of "vi", "svi" or "em", the search for the ranks included.
        tolerance: When those stop. For factor models, the gain in the objective per iteration and
            parameter; for `MultiIsing`, the largest change in a coupling or a probability.
        accelerate: Whether a factor model's "vi" and "em" use momentum and parameter expansion. Without
            them they are the textbook algorithms, which can take thousands of iterations.
        batch_size: The rows in one minibatch of "svi".
        chains: The number of a sampler's chains.
        draws: The length of each chain. By default "gibbs" goes on until the chains agree. After "vi" and
            "svi", a factor fit's `idata` comes from short Gibbs runs, to which this and the next apply too.
        warmup: The steps to discard first.
        progress: Called with a line of text as the work goes on, such as `print`.
    """
    if not isinstance(model, FactorModel | MultiIsing):
        raise TypeError(f"The first argument must be a model, such as FactorRegression(), not {model!r:.80}.")
    if not isinstance(data, Studies):
        raise DataError(f"Expected data from Studies(frame, study=...) or read(...), not a {type(data).__name__}.")
    methods = tuple(ISING_METHODS) if isinstance(model, MultiIsing) else factor_methods(model)
    method = methods[0] if method is None else method
    if method not in methods:
        reason = "The flat prior has no proper posterior, so" if len(methods) == 1 else "For this model,"
        raise ValueError(f"{reason} method must be {' or '.join(map(repr, methods))}, not {method!r}.")
    if isinstance(model, MultiIsing) and (start or devices or not data.in_memory):
        raise ValueError("`start`, `devices` and tables on disk are for the factor models.")
    if not isinstance(devices, Sequence | None):
        raise TypeError(f"`devices` takes a list of JAX devices, such as jax.devices()[:2], not {devices!r:.80}.")
    options = Options(
        seed, max_iterations, tolerance, accelerate, batch_size, chains, draws, warmup, progress or silent
    )

    with jax.enable_x64(True):
        result: Fit = (
            fit_graphs(model, data, method, options)
            if isinstance(model, MultiIsing)
            else fit_factors(model, data, method, options, start, devices)
        )
    gc.collect(0)  # JAX keeps the rows that it borrowed from NumPy until the next collection
    if not result.converged:
        mend = "draws" if method in SAMPLERS else "max_iterations"
        warnings.warn(
            f"{method} has not converged. See summary(); more {mend} may help.", ConvergenceWarning, stacklevel=2
        )
    return replace(result, options=replace(options, progress=silent))
