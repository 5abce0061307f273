"""How far the fast engines lie from the sampler on one model, and at what cost."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from multistudy.base import Fit
from multistudy.data import Studies
from multistudy.factor.intervals import covariance_draws
from multistudy.factor.results import FactorFit
from multistudy.fitting import fit as run
from multistudy.ising.results import GraphFit
from multistudy.models import FactorModel, MultiIsing

MOST_VARIABLES, MOST_STUDIES = 30, 6


def compare_engines(
    model: FactorModel | MultiIsing, data: Studies, methods: Sequence[str] | None = None, **options: Any
) -> pd.DataFrame:
    """Fit `model` by "gibbs" and by each of `methods`, by default "em" and "vi", with the `options` of `fit`.

    They are compared on what no rotation changes: the studies' covariances among up to 30 variables and
    the covariates' effects on those, or the Ising couplings that "gibbs" selects. The columns are:

    - `seconds`, for the fit, and `idata_seconds`, for its draws. Both include any compiling.
    - `distance` and `worst`: the root mean square and the largest gap between the engine's estimates
      and the sampler's means, in the sampler's standard deviations.
    - `spread`: the median standard deviation of the engine's draws, over the sampler's.
    - `log_density`, the mean over the training rows, and `converged`.
    """
    methods = (("vi",) if isinstance(model, MultiIsing) else ("em", "vi")) if methods is None else methods
    rows: dict[str, dict[str, Any]] = {}
    for method in dict.fromkeys(["gibbs", *methods]):
        start = time.perf_counter()
        fit = run(model, data, method, **options)
        middle, _, end = time.perf_counter(), fit.idata, time.perf_counter()
        estimate, draws = _quantities(fit)
        if method == "gibbs":
            used = (draws != 0).mean(0) > 0.5
            mean, deviation = draws[:, used].mean(0), draws[:, used].std(0)
        gaps = pd.Series(abs(estimate[used] - mean) / deviation)
        rows[method] = {"seconds": middle - start, "idata_seconds": end - middle}
        rows[method] |= {"distance": gaps.pow(2).mean() ** 0.5, "worst": gaps.max()}
        rows[method] |= {"spread": pd.Series(draws[:, used].std(0) / deviation).median()}
        rows[method] |= {"log_density": fit.log_density().mean(), "converged": fit.converged}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def _quantities(fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """The engine's own estimates, and its draws (draw, quantity) of them."""
    if isinstance(fit, GraphFit):
        return fit.edges["coupling"].to_numpy(), fit.draws["coupling"].reshape(-1, len(fit.edges))
    assert isinstance(fit, FactorFit)
    usable = np.flatnonzero(fit.scaling.identified)
    some = np.flatnonzero(fit.scaling.modelled)[usable[:: 1 + (len(usable) - 1) // MOST_VARIABLES]]
    effects = fit.draws["coefficients"][:, :, some]
    estimates, draws = (
        [fit.coefficients.to_numpy()[some].ravel()],
        [effects.reshape(*effects.shape[:2], effects[0, 0].size)],
    )
    for s, own in enumerate(list(fit.specific_loadings.values())[:MOST_STUDIES]):
        loadings = np.c_[fit.loadings, own][some]
        estimates.append((loadings @ loadings.T + np.diag(fit.noise.iloc[some, s]))[np.triu_indices(len(some))])
        draws += [covariance_draws(fit, s, first, some[i:]) for i, first in enumerate(some)]
    pooled = np.concat(draws, axis=2).reshape(-1, sum(map(len, estimates)))
    return pooled.mean(0) if fit.solution.sampled else np.concat(estimates), pooled
