"""Comparing fits with one another, and engines with the sampler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from multistudy.base import Fit
from multistudy.data import Studies
from multistudy.diagnostics.compare import rank
from multistudy.diagnostics.engines import engine_table
from multistudy.fitting import fit
from multistudy.inference.options import silent
from multistudy.models.factor import FactorModel
from multistudy.models.graph import MultiIsing


def compare(
    fits: Mapping[Any, Fit],
    method: str = "auto",
    folds: int = 5,
    seed: int = 0,
    progress: Callable[[str], None] = silent,
) -> pd.DataFrame:
    """Rank fits of the same rows by their expected log predictive density for a new row, in the data's units.

    Parameters
    ----------
    fits : dict
        Each fit under its name. They may differ in model, prior, engine, covariates and transform.
    method : {"auto", "loo", "kfold"}
        PSIS-LOO, or refits in folds. "auto" takes LOO if it is reliable for every fit.
    folds : int
        How many. They are stratified by study, and each is scaled and searched for its factors anew.
    seed : int
        For the folds.
    progress : callable
        Called with a line of text before each step.

    Returns
    -------
    DataFrame
        ArviZ's table, best first, with stacking weights. Its column `method` says what was done,
        and `attrs["reason"]` says why.

    Examples
    --------
    >>> import multistudy as ms
    >>> data = ms.datasets.bladder()
    >>> fits = {rank: ms.fit(ms.FactorRegression(factors=rank), data) for rank in (0, 3)}
    >>> list(ms.compare(fits, folds=3).index)
    [3, 0]
    """
    if not isinstance(fits, Mapping) or len(fits) < 2 or not all(isinstance(each, Fit) for each in fits.values()):
        raise ValueError("compare takes two or more fits, each under a name of its own.")
    return rank({name: each._result for name, each in fits.items()}, method, folds, seed, progress)


def compare_engines(
    model: FactorModel | MultiIsing, data: Studies, methods: Sequence[str] | None = None, **options: Any
) -> pd.DataFrame:
    """Set the fast engines beside the Gibbs sampler, on one model and table.

    They are compared on what no rotation changes: the studies' covariances among up to 30 variables and
    the covariates' effects on those, or the Ising couplings that "gibbs" selects.

    Parameters
    ----------
    model : FactorRegression, MultiStudyFactors or MultiIsing
        The model to fit. Beside "vi", every engine fits `MultiIsing` as the plain model, which is all that "vi" fits.
    data : Studies
        The table.
    methods : list of str, optional
        The engines besides "gibbs". By default "em" and "vi" or, for `MultiIsing`, "vi".
    **options
        Further keywords of `fit`.

    Returns
    -------
    DataFrame
        A row for each engine, with these columns:

        - `seconds`, for the fit, and `idata_seconds`, for its draws. Both include any compiling.
        - `distance` and `worst`: the root mean square and the largest gap between the engine's estimates
          and the sampler's means, in the sampler's standard deviations.
        - `spread`: the median width of the engine's own intervals over the sampler's. For "vi" they are
          the mean-field ones, which are too narrow.
        - `idata_spread`: that ratio for the draws in `idata`. After a factor model's "vi", those come
          from short Gibbs runs.
        - `log_density`, the mean over the training rows, and `converged`.
    """
    if methods is None:
        methods = ["vi"] if isinstance(model, MultiIsing) else ["em", "vi"]
    if isinstance(model, MultiIsing) and "vi" in methods:
        model = replace(model, plain=True)
    return engine_table(lambda method: fit(model, data, method, **options)._result, methods)
