"""Which of several fits predicts new rows best, by ArviZ's cross-validation."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from inspect import signature
from typing import Any

import arviz_stats
import numpy as np
import pandas as pd
from xarray import DataArray, Dataset, DataTree

from multistudy.data import DataError, Studies
from multistudy.data.errors import listing
from multistudy.diagnostics.fitting import fit_model
from multistudy.diagnostics.result import Result

Results = Mapping[Any, Result]
Progress = Callable[[str], None]
POINTWISE = ("chain", "draw", "row")


def rank(results: Results, method: str, folds: int, seed: int, progress: Progress) -> pd.DataFrame:
    """ArviZ's table of the `results`, best first. `multistudy.compare` describes the arguments."""
    if method not in ("auto", "loo", "kfold"):
        raise ValueError(f"method must be 'auto', 'loo' or 'kfold', not {method!r}.")
    without_rows = [name for name, result in results.items() if not result.has_rows]
    if without_rows:
        raise DataError(
            f"Comparing needs the rows in memory, and those of {listing(without_rows)} are on disk or were not saved."
        )
    orders = _matching_rows(results)

    scores: dict[Any, Any] = {}
    reason = "Folds were asked for."
    if method != "kfold":
        scores, reason = _loo(results, method == "loo", progress)
    used = "loo" if scores else f"{folds}-fold"
    if not scores:
        finest = max(results, key=lambda name: (len(results[name].sizes), results[name].data.design.shape[1]))
        fold = assign_folds(results[finest].data, folds, seed)[orders[finest]]
        for name, result in results.items():
            scores[name] = _kfold(name, result, fold[np.argsort(orders[name])], progress)

    table = _arviz_table(scores, orders)
    table["method"] = used
    table.attrs["reason"] = reason
    return table


def _arviz_table(scores: dict[Any, Any], orders: dict[Any, np.ndarray]) -> pd.DataFrame:
    # ArviZ pairs rows by position. Its stacking exponentiates them as they are, and they would all underflow.
    pointwise = {name: score.elpd_i.to_numpy()[orders[name]] for name, score in scores.items()}
    best = np.max(list(pointwise.values()), 0)
    shifted = {name: replace(scores[name], elpd_i=DataArray(own - best, dims="row")) for name, own in pointwise.items()}
    # ArviZ's versions differ in their rounding, and in the sign of the difference.
    unrounded = {"round_to": "none"} if "round_to" in signature(arviz_stats.compare).parameters else {}
    table = arviz_stats.compare(shifted, **unrounded)
    table["elpd_diff"] = table["elpd"] - table["elpd"].max()
    return table


def _cells(result: Result) -> pd.DataFrame:
    """The values that a fit describes, before any transform, with labels as text."""
    data = result.data
    values = data.at_own_depths(data.transform.inverse(result.observed))[:, result.modelled]
    return pd.DataFrame(values, data.index.map(str), data.variables[result.modelled].map(str), copy=False)


def _matching_rows(results: Results) -> dict[Any, np.ndarray]:
    """Where each of the first fit's rows is in each fit, if all describe the same cells in the same way."""
    first_name, first = next(iter(results.items()))
    wanted = _cells(first)
    orders = {}
    for name, result in results.items():
        pair = f"{first_name!r} and {name!r}"
        if result.density_kind != first.density_kind:
            raise DataError(
                f"{pair} can't be compared: one uses {first.density_kind}, and the other {result.density_kind}."
            )
        found = _cells(result)
        rows = _positions(wanted.index, found.index, f"{pair} model different rows")
        columns = _positions(wanted.columns, found.columns, f"{pair} model different variables")
        if not np.allclose(found.to_numpy()[np.ix_(rows, columns)], wanted, rtol=1e-9, atol=0, equal_nan=True):
            raise DataError(
                f"{pair} have different values in the same rows. Fit both to one table, and leave any scaling to "
                "the fit or to `transform`, so that their densities are in the same units."
            )
        orders[name] = rows
    return orders


def _positions(wanted: pd.Index, found: pd.Index, fault: str) -> np.ndarray:
    if found.equals(wanted):
        return np.arange(len(found))
    unpaired = wanted.symmetric_difference(found)
    if len(unpaired) or not (found.is_unique and wanted.is_unique):
        raise DataError(f"{fault}: {listing(unpaired) or 'some repeat'}. Fit both to the same.")
    return found.get_indexer(wanted)


def _loo(results: Results, insist: bool, progress: Progress) -> tuple[dict[Any, Any], str]:
    """Every fit's PSIS-LOO, or none; and the reason."""
    for name, result in results.items():
        if result.loo_obstacle:
            reason = f"{name!r} {result.loo_obstacle}."
            if insist:
                raise ValueError(f"LOO doesn't apply: {reason} Use method='kfold'.")
            return {}, reason
        rows, variables = result.data.x.shape
        if not insist and variables > rows:
            return {}, "With more variables than rows, each row moves the posterior too far for LOO."

    scores = {}
    for name, result in results.items():
        progress(f"LOO of {name}")
        with warnings.catch_warnings(action="default" if insist else "ignore"):
            score = scores[name] = _psis_loo(result)
        unreliable = int((~(score.pareto_k <= score.good_k)).sum())
        if unreliable and not insist:
            rows = len(result.data.x)
            return {}, f"In {name!r}, Pareto k is above {score.good_k:.2f} for {unreliable:,} of {rows:,} rows."
    return scores, "LOO was asked for." if insist else "All Pareto k values are low enough for LOO."


def _psis_loo(result: Result) -> Any:
    log_likelihood = result.row_draws.log_likelihood
    total = log_likelihood.sum(2)
    relative_efficiency = min(float(arviz_stats.ess(total, method="mean")) / total.size, 1.0)
    # A row with no data has no Pareto shape to estimate. Noise far below rounding gives it a harmless one.
    noise = 1e-9 * np.random.default_rng(0).random((*total.shape, 1)) * np.isnan(result.observed).all(1)
    tree = DataTree.from_dict({"log_likelihood": Dataset({"x": (POINTWISE, log_likelihood + noise)})})
    return arviz_stats.loo(tree, pointwise=True, reff=relative_efficiency)


def assign_folds(data: Studies, folds: int, seed: int) -> np.ndarray:
    """Deal out the rows in turn, by study and then by category, so that every fold has its share of each."""
    if not 2 <= folds <= len(data.x):
        raise ValueError(f"folds must be 2 to {len(data.x):,}, not {folds}.")
    categories = [name for name, known in data.terms.levels.items() if known is not None]
    levels = data.covariates[categories].fillna(-1).to_numpy().T
    order = np.lexsort([np.random.default_rng(seed).random(len(data.x)), *levels, data.study])
    return np.argsort(order) % folds


def _kfold(name: Hashable, result: Result, fold: np.ndarray, progress: Progress) -> Any:
    def densities(fitted: Result, rows: Studies) -> DataArray:
        # With survey weights, the density is that to expect for a row of the population.
        weight = 1 if rows.weight is None else rows.weight / np.mean(result.data.weight)  # type: ignore[arg-type]
        return DataArray([[weight * fitted.log_density(rows)]], {"row": np.arange(len(rows.x))}, POINTWISE)

    class Refit(arviz_stats.SamplingWrapper):
        """The four steps of a fold, under ArviZ's names."""

        def sel_observations(self, idx: np.ndarray) -> tuple[Studies, Studies]:
            progress(f"Refitting {name} without fold {fold[idx[0]] + 1} of {fold.max() + 1}")
            return result.data.subset(fold != fold[idx[0]]), result.data.subset(idx)

        def sample(self, modified_observed_data: Studies) -> Result:
            try:
                return fit_model(result.model, modified_observed_data, result.method, result.options)
            except DataError as error:
                raise DataError(f"{name!r} can't be refitted without one of the folds. {error}") from error

        def get_inference_data(self, fitted_model: Result) -> Result:
            return fitted_model

        def log_likelihood__i(self, excluded_obs: Studies, idata__i: Result) -> DataArray:
            return densities(idata__i, excluded_obs)

    tree = DataTree.from_dict({"log_likelihood": densities(result, result.data).to_dataset(name="x")})
    return arviz_stats.loo_kfold(tree, Refit(result.model), pointwise=True, folds=fold + 1)
