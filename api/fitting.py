"""`fit`: from a model and a table to results."""

from collections.abc import Callable, Sequence
from typing import Any, overload

from multistudy.base import Fit
from multistudy.data import DataError, Studies
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.fitting import fit_model
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.result import Result
from multistudy.factor_fit import FactorFit
from multistudy.graph_fit import GraphFit
from multistudy.inference.options import Options, silent
from multistudy.models.base import Model, Program
from multistudy.models.factor import FactorModel
from multistudy.models.graph import MultiIsing
from multistudy.program_fit import ProgramFit


@overload
def fit(model: FactorModel, data: Studies, method: str | None = None, **options: Any) -> FactorFit: ...
@overload
def fit(model: MultiIsing, data: Studies, method: str | None = None, **options: Any) -> GraphFit: ...
@overload
def fit(model: Model | Callable[..., None], data: Studies, method: str | None = None, **options: Any) -> Fit: ...
def fit(  # type: ignore[misc]  # the overloads' **options stand for the keywords here
    model: Model | Callable[..., None],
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
    """Fit a model to a table.

    Parameters
    ----------
    model : Model or function
        `FactorRegression()`, `MultiStudyFactors()` or `MultiIsing()`; or a NumPyro function of your own,
        which takes the data as `x` and, if it names them, `study`, `studies`, `covariates` and `observed`.
    data : Studies
        From `Studies` or `read`.
    method : str, optional
        For the factor models, "vi" (the default), "svi", "em", "gibbs" or "nuts"; the flat prior takes only
        "em". For `MultiIsing`, "gibbs" (the default), "vi" or "nuts". Your own model takes "nuts", and so
        does your own prior until it has updates.
    start : FactorFit, optional
        An earlier factor fit to start from, in place of the search for the numbers of factors.
        Factors can then be dropped, but not added.
    devices : list, optional
        JAX devices to shard a factor model's rows over, such as `jax.devices()`. With several
        processes, each must make the same call, and each reads only its own rows.
    seed : int
        For the starting values and everything else that is random. The number of cores changes no draw.
    max_iterations : int
        The most iterations of "vi", "svi" or "em", the search for the numbers of factors included.
    tolerance : float, optional
        When those stop. For the factor models, the gain in the objective per iteration and
        parameter; for `MultiIsing`, the largest change in a coupling or a probability.
    accelerate : bool
        Whether a factor model's "vi" and "em" use momentum and parameter expansion. Without
        them they are the textbook algorithms, which can take thousands of iterations.
    batch_size : int
        The rows in one minibatch of "svi".
    chains : int
        The number of a sampler's chains.
    draws : int, optional
        The length of each chain. By default "gibbs" goes on until the chains agree. After "vi" and "svi",
        a factor fit's `idata` comes from short Gibbs runs, to which `chains`, `draws` and `warmup` apply too.
    warmup : int, optional
        The steps of each chain to discard first.
    progress : callable, optional
        Called with a line of text as the work goes on, such as `print`.

    Returns
    -------
    FactorFit, GraphFit or ProgramFit
        The results, labelled and in the data's units.

    Raises
    ------
    DataError
        If the model can't take these data.

    Warns
    -----
    ConvergenceWarning
        If the engine stops before it has converged.

    Examples
    --------
    >>> import multistudy as ms
    >>> result = ms.fit(ms.FactorRegression(factors=3), ms.datasets.bladder())
    >>> result.converged
    True
    >>> list(result.loadings.columns[:2])
    ['F1', 'F2']
    """
    if isinstance(model, type) or not (isinstance(model, Model) or callable(model)):
        raise TypeError(f"The first argument must be a model, such as FactorRegression(), not {model!r:.80}.")
    if not isinstance(data, Studies):
        raise DataError(f"Expected data from Studies(frame, study=...) or read(...), not a {type(data).__name__}.")
    if not len(data.index):
        raise DataError("These data have no rows: they come from a fit that was saved without them.")
    if not isinstance(start, Fit | None):
        raise DataError(f"`start` must be a factor fit, not a {type(start).__name__}.")
    if not isinstance(devices, Sequence | None):
        raise TypeError(f"`devices` takes a list of JAX devices, such as jax.devices()[:2], not {devices!r:.80}.")

    model = model if isinstance(model, Model) else Program(model)
    options = Options(
        seed, max_iterations, tolerance, accelerate, batch_size, chains, draws, warmup, progress or silent
    )
    return labelled(fit_model(model, data, method, options, None if start is None else start._result, devices))


def labelled(result: Result) -> Fit:
    """A result as the fit of its family."""
    if isinstance(result, FactorResult):
        return FactorFit(result)
    return GraphFit(result) if isinstance(result, GraphResult) else ProgramFit(result)
