"""Tables of posterior intervals, from a factor fit's draws."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from multistudy.data import DataError
from multistudy.data.columns import Names, find
from multistudy.diagnostics.factor.named_draws import joined
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.result import interval
from multistudy.inference.base import Draws, pooled

MOST_VARIABLES = 2000  # in one table of covariances


def _require_draws(result: FactorResult) -> None:
    if result.posterior.is_point_estimate:
        raise ValueError("'em' gives a point estimate. For intervals, fit with 'vi' or 'gibbs' and a proper prior.")


def _table(draws: np.ndarray, labels: tuple[pd.Index, ...], probability: float) -> pd.DataFrame:
    return pd.DataFrame(interval(draws, "mean", probability), pd.MultiIndex.from_product(labels))


def intervals(result: FactorResult, name: str, probability: float) -> pd.DataFrame:
    """The mean and the equal-tailed interval of each entry of the table `name`."""
    data = result.data
    variables = data.variables.rename("variable")
    axes = {
        "loadings": (variables, result.shared.names),
        "coefficients": (variables, data.design.columns.rename("covariate")),
        "scores": (data.index.to_flat_index().rename("row"), result.shared.names),
        "means": (variables, data.studies.rename("study")),
        "noise": (variables, data.studies.rename("study")),
    }
    if result.model.composition == "differs":
        axes["factor_means"] = (data.studies.rename("study"), result.shared.names)
    if name not in [*axes, "specific_loadings"]:
        raise ValueError(f"name must be {', '.join(map(repr, axes))} or 'specific_loadings', not {name!r}.")
    _require_draws(result)
    # With no shared factor the scores are as empty as the loadings, and a file has neither.
    by_row = name == "scores" and len(result.shared.names) > 0
    draws = pooled(
        result.row_draws.latent[name] if by_row else result.parameter_draws[name.replace("scores", "loadings")]
    )

    if name == "specific_loadings":
        tables = [
            _table(draws[:, s, :, : len(own.names)], (variables, own.names), probability)
            for s, own in enumerate(result.specific)
        ]
        return pd.concat(tables, keys=data.studies, names=["study"])

    table = _table(draws, axes[name], probability)
    # Where no data inform a value, its draws only show the prior.
    if name == "coefficients":
        table.loc[~result.scaling.estimable.T.ravel()] = np.nan
    elif name in ("means", "noise"):
        table.loc[result.scaling.counts.T.ravel() == 0] = np.nan
    return table


def covariance_draws(draws: Draws, study: int | None, variable: int | np.integer, others: np.ndarray) -> np.ndarray:
    """The covariances (chain, draw, others) of one variable: in one `study`, or else from the shared factors alone.

    The `draws` have all the shared factors in `loadings`, uncorrelated.
    """

    def products(loadings: np.ndarray) -> np.ndarray:
        return (loadings[:, :, others] @ loadings[:, :, variable, :, None])[..., 0]

    if study is None:
        return products(draws["loadings"])
    shared = products(draws["loadings"])
    if "gains" in draws:
        scaled = draws["factor_covariance"][:, :, study] @ draws["loadings"][:, :, variable, :, None]
        gains = draws["gains"][..., study]
        shared = (draws["loadings"][:, :, others] @ scaled)[..., 0] * gains[:, :, others] * gains[:, :, variable, None]
    noise = (others == variable) * draws["noise"][:, :, variable, study, None]
    return shared + products(draws["specific_loadings"][:, :, study]) + noise


def covariance(result: FactorResult, study: Hashable | None, variables: Names, probability: float) -> pd.DataFrame:
    """The mean and the equal-tailed interval of the covariance of each pair of `variables`."""
    _require_draws(result)
    every = result.data.variables
    names = every if variables is None else pd.Index(find(every, variables, "variable"))
    if not 0 < len(names) <= MOST_VARIABLES:
        raise DataError(f"A table of covariances takes 1 to {MOST_VARIABLES:,} variables. Name some with `variables`.")
    chosen = every.get_indexer(names)
    position = None if study is None else result.data.position(study)

    # One variable at a time, so that no draw becomes a variable × variable array
    draws = joined(result.parameter_draws, result.shared)
    lines = (covariance_draws(draws, position, first, chosen[i:]) for i, first in enumerate(chosen))
    table = pd.concat(pd.DataFrame(interval(pooled(line), "mean", probability)) for line in lines)
    pairs = [every[chosen[end]] for end in np.triu_indices(len(chosen))]
    return table.set_axis(pd.MultiIndex.from_arrays(pairs, names=["a", "b"]))
