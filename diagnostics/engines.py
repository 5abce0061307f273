"""How far the fast engines lie from the sampler on one model, and at what cost."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from multistudy.diagnostics.arviz import to_idata
from multistudy.diagnostics.factor.intervals import covariance_draws
from multistudy.diagnostics.factor.named_draws import joined
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.rows import study_noise
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.result import Result
from multistudy.inference.base import Draws, pooled
from multistudy.inference.compiling import float64
from multistudy.inference.factor.guide import Guide
from multistudy.inference.factor.state import SHARED, SPECIFIC

MOST_VARIABLES, MOST_STUDIES = 30, 6
GUIDE_DRAWS = 500


class Quantities(NamedTuple):
    """What an engine says about quantities that no rotation changes."""

    estimate: np.ndarray  # (quantity,)
    own_draws: np.ndarray  # (draw, quantity): from the engine's own approximation
    reported_draws: np.ndarray  # (draw, quantity): those in `idata`


def engine_table(fit: Callable[[str], Result], methods: Sequence[str]) -> pd.DataFrame:
    """Call `fit` with "gibbs" and with each of the `methods`. `multistudy.compare_engines` describes the table."""
    rows: dict[str, dict[str, Any]] = {}
    for method in dict.fromkeys(["gibbs", *methods]):
        started = time.perf_counter()
        result = fit(method)
        fitted = time.perf_counter()
        to_idata(result)
        finished = time.perf_counter()

        found = _quantities(result)
        if method == "gibbs":
            used = (found.own_draws != 0).mean(0) > 0.5
            exact_mean = found.own_draws[:, used].mean(0)
            exact_deviation = found.own_draws[:, used].std(0)
        gaps = pd.Series(abs(found.estimate[used] - exact_mean) / exact_deviation)
        rows[method] = {
            "seconds": fitted - started,
            "idata_seconds": finished - fitted,
            "distance": gaps.pow(2).mean() ** 0.5,
            "worst": gaps.max(),
            "spread": pd.Series(found.own_draws[:, used].std(0) / exact_deviation).median(),
            "idata_spread": pd.Series(found.reported_draws[:, used].std(0) / exact_deviation).median(),
            "log_density": result.log_density(result.data).mean(),
            "converged": result.posterior.stats.converged,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def _quantities(result: Result) -> Quantities:
    if isinstance(result, GraphResult):
        couplings = result.couplings.reshape(len(result.couplings), -1)
        return Quantities(couplings.mean(0), couplings, couplings)
    assert isinstance(result, FactorResult)
    identified = np.flatnonzero(result.modelled)[result.scaling.identified]
    variables = identified[:: 1 + (len(identified) - 1) // MOST_VARIABLES]
    reported = _effects_and_covariances(joined(result.parameter_draws, result.shared), variables)
    if result.posterior.variational is None and not result.posterior.is_point_estimate:
        return Quantities(reported.mean(0), reported, reported)

    (estimate,) = _effects_and_covariances(_estimate(result), variables)
    if result.posterior.is_point_estimate:
        return Quantities(estimate, reported, reported)
    with float64():
        guide_draws = Guide(result.fitted_model, result.posterior).draws(GUIDE_DRAWS, result.options.seed)
    guide_sample = result.sample_of("guide", guide_draws)
    mean_field = _effects_and_covariances(joined(guide_sample.parameters, result.shared), variables)
    return Quantities(estimate, mean_field, reported)


def _estimate(result: FactorResult) -> Draws:
    """The estimate that a fit predicts with, which has only the loadings that the engine selected, as one draw."""
    scaling = result.scaling
    posterior = result.posterior
    tables = {
        "coefficients": result.coefficients,
        "loadings": scaling.to_units(posterior.selected(SHARED)),
        "specific_loadings": scaling.to_units(posterior.structure.by_study(posterior.selected(SPECIFIC))),
        "noise": study_noise(posterior, scaling),
    }
    return {name: values.mT[None, None] for name, values in tables.items()}


def _effects_and_covariances(draws: Draws, variables: np.ndarray) -> np.ndarray:
    """The covariates' effects on some `variables`, and the first studies' covariances among them, (draw, quantity)."""
    effects = draws["coefficients"][:, :, variables]
    parts = [effects.reshape(*effects.shape[:2], effects[0, 0].size)]
    for study in range(min(draws["noise"].shape[-1], MOST_STUDIES)):
        parts += [covariance_draws(draws, study, first, variables[i:]) for i, first in enumerate(variables)]
    return pooled(np.concat(parts, axis=2))
