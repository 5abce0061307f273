"""Tables of posterior intervals, from a factor fit's draws."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from multistudy.base import interval
from multistudy.data import DataError
from multistudy.data.columns import Names, find
from multistudy.factor.results import FactorFit
from multistudy.inference.chains import pooled
from multistudy.inference.factor import SHARED, SPECIFIC

MOST_VARIABLES = 2000  # in one table of covariances


def _pooled(fit: FactorFit, name: str) -> np.ndarray:
    if fit.solution.point:
        raise ValueError("'em' gives a point estimate. For intervals, fit with 'vi' or 'gibbs' and a proper prior.")
    return pooled(fit.draws[name] if name in fit.draws else fit.idata["posterior"][name].to_numpy())


def intervals(fit: FactorFit, name: str, probability: float) -> pd.DataFrame:
    variables, studies, (shared,) = fit.data.variables.rename("variable"), fit.data.studies, fit.factors(SHARED)
    axes = {
        "loadings": (variables, shared.names),
        "coefficients": (variables, fit.data.design.columns.rename("covariate")),
        "scores": (fit.data.index.to_flat_index().rename("row"), shared.names),
        "means": (variables, studies.rename("study")),
        "noise": (variables, studies.rename("study")),
    }

    def table(draws: np.ndarray, labels: tuple[pd.Index, ...]) -> pd.DataFrame:
        return pd.DataFrame(interval(draws, "mean", probability), pd.MultiIndex.from_product(labels))

    if name == "specific_loadings":
        draws, copies = _pooled(fit, name), fit.factors(SPECIFIC)
        parts = [table(draws[:, s, :, : len(own.names)], (variables, own.names)) for s, own in enumerate(copies)]
        return pd.concat(parts, keys=studies, names=["study"])
    if name not in axes:
        raise ValueError(f"name must be {', '.join(map(repr, axes))} or 'specific_loadings', not {name!r}.")
    result = table(_pooled(fit, name if len(axes[name][1]) else "coefficients")[..., : len(axes[name][1])], axes[name])
    if name == "coefficients":
        result.loc[~fit.scaling.estimable.T.ravel()] = np.nan
    elif name in ("means", "noise"):
        result.loc[fit.scaling.census.counts.T.ravel() == 0] = np.nan
    return result


def covariance_draws(fit: FactorFit, study: int | None, first: int | np.integer, others: np.ndarray) -> np.ndarray:
    """(chain, draw, others): the covariances of one variable, from the shared factors or in all of one study."""
    blocks = [fit.draws["loadings"], *([] if study is None else [fit.draws["specific_loadings"][:, :, study]])]
    total = np.sum([(block[:, :, others] @ block[:, :, first, :, None])[..., 0] for block in blocks], 0)
    return total if study is None else total + (others == first) * fit.draws["noise"][:, :, first, study, None]


def covariance(fit: FactorFit, study: Hashable | None, variables: Names, probability: float) -> pd.DataFrame:
    every, size = fit.data.variables, len(_pooled(fit, "noise"))
    chosen = (
        np.arange(len(every)) if variables is None else every.get_indexer(pd.Index(find(every, variables, "variable")))
    )
    if not 0 < len(chosen) <= MOST_VARIABLES:
        raise DataError(f"A table of covariances takes 1 to {MOST_VARIABLES:,} variables. Name some with `variables`.")
    place = None if study is None else fit.data.position(study)
    # One variable at a time, so that no draw becomes a variable × variable array.
    lines = (covariance_draws(fit, place, first, chosen[i:]).reshape(size, -1) for i, first in enumerate(chosen))
    table = pd.concat(pd.DataFrame(interval(line, "mean", probability)) for line in lines)
    ends = [every[chosen[end]] for end in np.triu_indices(len(chosen))]
    return table.set_axis(pd.MultiIndex.from_arrays(ends, names=["a", "b"]))
