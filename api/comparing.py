"""Which of several fits predicts new rows best, by ArviZ's cross-validation."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, replace
from inspect import signature
from typing import Any

import arviz_stats
import numpy as np
import pandas as pd
from xarray import DataArray, DataTree

from multistudy.base import Fit
from multistudy.data import DataError, Studies
from multistudy.data.errors import listing
from multistudy.fitting import fit as run
from multistudy.inference.options import silent


def compare(
    fits: Mapping[Any, Fit],
    method: str = "auto",
    folds: int = 5,
    seed: int = 0,
    progress: Callable[[str], None] = silent,
) -> pd.DataFrame:
    """Rank fits of the same rows by their expected log predictive density for a new row, in the data's units.

    Args:
        fits: Each fit under its name. They may differ in model, prior, engine, covariates and transform.
        method: "loo" for PSIS-LOO, "kfold" to refit in folds, or "auto": LOO if it is reliable for every fit.
        folds: How many. They are stratified by study, and each is scaled and searched for its ranks anew.
        seed: For the folds.
        progress: Called with a line of text before each step.

    Returns:
        ArviZ's table, best first, with stacking weights. Its column `method` says what was done,
        and `attrs["reason"]` says why.
    """
    if not isinstance(fits, Mapping) or len(fits) < 2 or not all(isinstance(fit, Fit) for fit in fits.values()):
        raise ValueError("compare takes two or more fits, each under a name of its own.")
    if method not in ("auto", "loo", "kfold"):
        raise ValueError(f"method must be 'auto', 'loo' or 'kfold', not {method!r}.")
    if absent := [name for name, fit in fits.items() if not fit.data.in_memory]:
        raise DataError(f"Comparing needs the rows in memory, and those of {listing(absent)} are not. Fit a sample.")
    orders = _matching_rows(fits)
    results, reason = ({}, "Folds were asked for.") if method == "kfold" else _loo(fits, method == "loo", progress)
    if not (used_loo := bool(results)):
        finest = max(fits, key=lambda name: (len(fits[name].data.studies), fits[name].data.design.shape[1]))
        fold = _folds(fits[finest].data, folds, seed)[orders[finest]]
        for name, fit in fits.items():
            results[name] = _kfold(name, fit, fold[np.argsort(orders[name])], progress)

    # ArviZ pairs rows by position. Its stacking exponentiates them as they are, and they would all underflow.
    pointwise = {name: result.elpd_i[orders[name]] for name, result in results.items()}
    best = np.max([values.to_numpy() for values in pointwise.values()], 0)
    shifted = {
        name: DataArray((values.to_numpy() - best).clip(max=0), dims="row") for name, values in pointwise.items()
    }
    unrounded = {"round_to": "none"} if "round_to" in signature(arviz_stats.compare).parameters else {}
    table = arviz_stats.compare({name: replace(results[name], elpd_i=shifted[name]) for name in fits}, **unrounded)
    table["elpd_diff"] = table["elpd"] - table["elpd"].max()  # ArviZ's versions differ in its sign
    table["method"], table.attrs["reason"] = "loo" if used_loo else f"{folds}-fold", reason
    return table


def _matching_rows(fits: Mapping[Any, Fit]) -> dict[Any, np.ndarray]:
    """Where each of the first fit's rows is in each fit, if all describe the same cells in the same way."""
    (first_name, first), orders = next(iter(fits.items())), {}

    def cells(fit: Fit) -> tuple[pd.Index, pd.Index, np.ndarray]:
        values = fit.observed[:, fit.modelled]
        labels = fit.data.index.map(str), fit.data.variables[fit.modelled].map(str)
        return *labels, np.expm1(values) if fit.data.transform else values

    *labels, values = cells(first)
    for name, fit in fits.items():
        pair, (*own_labels, own), places = f"{first_name!r} and {name!r}", cells(fit), []
        if fit.density != first.density:
            raise DataError(f"{pair} can't be compared: one uses {first.density}, and the other {fit.density}.")
        for what, wanted, found in zip(("rows", "variables"), labels, own_labels, strict=True):
            same = found.equals(wanted)
            if not same and (
                len(odd := wanted.symmetric_difference(found)) or not (found.is_unique and wanted.is_unique)
            ):
                raise DataError(
                    f"{pair} model different {what}: {listing(odd) or 'some repeat'}. Fit both to the same."
                )
            places.append(np.arange(len(found)) if same else found.get_indexer(wanted))
        if not np.allclose(own[np.ix_(*places)], values, rtol=1e-9, atol=0, equal_nan=True):
            raise DataError(
                f"{pair} have different values in the same rows. Fit both to one table, and leave any scaling to "
                "the fit or to `transform`, so that their densities are in the same units."
            )
        orders[name] = places[0]
    return orders


def _loo(fits: Mapping[Any, Fit], insist: bool, progress: Callable[[str], None]) -> tuple[dict[Any, Any], str]:
    """Every fit's PSIS-LOO, or none and the reason."""
    for name, fit in fits.items():
        if fit.against_loo:
            reason = f"{name!r} {fit.against_loo}."
            if insist:
                raise ValueError(f"LOO doesn't apply: {reason} Use method='kfold'.")
            return {}, reason
        if not insist and fit.data.x.shape[1] > len(fit.data.x):
            return {}, "With more variables than rows, each row moves the posterior too far for LOO."
    results = {}
    for name, fit in fits.items():
        progress(f"LOO of {name}")
        with warnings.catch_warnings(action="default" if insist else "ignore"):
            likelihood = fit.idata["log_likelihood"].to_dataset().drop_vars("row")
            (values,) = likelihood.data_vars.values()
            # A row with no data has no Pareto shape to estimate. Noise far below rounding gives it a harmless one.
            jitter = 1e-9 * np.random.default_rng(0).random((*values.shape[:2], 1)) * np.isnan(fit.observed).all(1)
            efficiency = float(arviz_stats.ess(values.sum("row").to_numpy(), method="mean")) / values[..., 0].size
            tree = DataTree.from_dict({"log_likelihood": likelihood + jitter})
            results[name] = result = arviz_stats.loo(tree, pointwise=True, reff=min(efficiency, 1.0))
        if not insist and (bad := int((~(result.pareto_k <= result.good_k)).sum())):
            return {}, f"In {name!r}, Pareto k is above {result.good_k:.2f} for {bad:,} of {len(fit.data.x):,} rows."
    return results, "LOO was asked for." if insist else "All Pareto k values are low enough for LOO."


def _folds(data: Studies, folds: int, seed: int) -> np.ndarray:
    """Deal out the rows in turn, by study and then by category, so that every fold has its share of each."""
    if not 2 <= folds <= len(data.x):
        raise ValueError(f"folds must be 2 to {len(data.x):,}, not {folds}.")
    categories = [data.covariates[name] for name, known in data.terms.levels.items() if known is not None]
    order = np.lexsort([np.random.default_rng(seed).random(len(data.x)), *categories, data.study])
    return np.argsort(order) % folds


def _kfold(name: Hashable, fit: Any, fold: np.ndarray, progress: Callable[[str], None]) -> Any:
    keywords = asdict(fit.options)

    def densities(fit: Fit, data: Studies) -> DataArray:
        return DataArray([[fit.log_density(data)]], {"row": np.arange(len(data.x))}, ("chain", "draw", "row"))

    class Refit(arviz_stats.SamplingWrapper):
        def sel_observations(self, idx: np.ndarray) -> tuple[Studies, Studies]:
            progress(f"Refitting {name} without fold {fold[idx[0]] + 1} of {fold.max() + 1}")
            return fit.data.subset(fold != fold[idx[0]]), fit.data.subset(idx)

        def sample(self, modified_observed_data: Studies) -> Fit:
            try:
                return run(fit.model, modified_observed_data, fit.method, **keywords)
            except DataError as error:
                raise DataError(f"{name!r} can't be refitted without one of the folds. {error}") from error

        def get_inference_data(self, fitted_model: Fit) -> Fit:
            return fitted_model

        def log_likelihood__i(self, excluded_obs: Studies, idata__i: Fit) -> DataArray:
            return densities(idata__i, excluded_obs)

    tree = DataTree.from_dict({"log_likelihood": densities(fit, fit.data).to_dataset(name="x")})
    return arviz_stats.loo_kfold(tree, Refit(fit.model), pointwise=True, folds=fold + 1)
