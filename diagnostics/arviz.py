"""Any result as ArviZ's tree of labelled draws, with predictive draws on request."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xarray import DataArray, Dataset, DataTree

from multistudy.diagnostics.result import FEATURE, Result, spaced
from multistudy.inference.base import Draws

USUAL_CELLS = 2**25  # simulated by default, or 270 MB
MOST_CELLS = 2**28  # simulated on request, or 2 GB
FEWEST_TABLES = 100  # simulated by default
CELLS = ("row", FEATURE)


def to_group(
    arrays: Mapping[str, np.ndarray], dims: Mapping[str, Sequence[str]], coords: Mapping[str, Any], drawn: bool = True
) -> Dataset:
    """Labelled arrays. Empty ones are left out, and labels other than numbers become text, as netCDF needs.

    Arrays that were `drawn` start with the axes chain and draw.
    """
    leading = ("chain", "draw") if drawn else ()
    group = Dataset({name: ((*leading, *dims.get(name, ())), array) for name, array in arrays.items() if array.size})
    labels = {dim: np.asarray(coords.get(str(dim), range(size))) for dim, size in group.sizes.items()}
    as_text = {dim: np.array(list(map(str, own)), str) for dim, own in labels.items() if own.dtype.kind not in "iuf"}
    return group.assign_coords(labels | as_text)


def _tree(result: Result, groups: dict[str, Dataset]) -> DataTree:
    tree = DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})
    tree.attrs = {"model": repr(result.model), "method": result.method, **result.draws_attributes}
    tree["posterior"].attrs = result.draws_attributes
    return tree


def parameters_tree(result: Result) -> DataTree:
    """The part of the tree that says nothing about any one row."""
    groups = {
        "posterior": to_group(result.parameter_draws, result.dims, result.coords),
        "log_prior": to_group(result.log_prior, {}, {}),
    }
    return _tree(result, groups)


def to_idata(result: Result) -> DataTree:
    """The posterior, the log-likelihood of each row, the log prior, the sampler's statistics and the data."""
    data = result.data
    coords = result.coords
    log_likelihood, latent = result.row_draws
    statistics = {"total_log_likelihood": log_likelihood.sum(2)}
    if result.posterior.stats.diverging is not None:
        statistics["diverging"] = result.posterior.stats.diverging
    constants = {"study_index": data.study, "covariates": data.design.to_numpy()}
    constant_dims = {"study_index": ("row",), "covariates": ("row", "covariate")}
    groups = {
        "posterior": to_group(result.parameter_draws | latent, result.dims, coords),
        "log_likelihood": to_group({result.site: log_likelihood}, {result.site: ("row",)}, coords),
        "log_prior": to_group(result.log_prior, {}, coords),
        "sample_stats": to_group(statistics, {}, coords),
        "observed_data": to_group({result.site: result.observed}, {result.site: CELLS}, coords, drawn=False),
        "constant_data": to_group(constants, constant_dims, coords, drawn=False),
    }
    return _tree(result, groups)


def with_predictions(result: Result, size: int | None, prior: bool, by_cell: bool) -> DataTree:
    """The tree with `size` simulated tables. Its draws are thinned to those that the tables came from.

    ArviZ pairs predictions with log-likelihoods by chain and draw, so the groups must have the same ones.
    """
    result.require_rows("predictive draws")
    cells = result.observed.size * (1 + prior + by_cell)
    most = MOST_CELLS // cells
    if not most:
        raise ValueError(f"Simulated tables can have {MOST_CELLS:,} cells in all. `check` needs far fewer.")
    if size is not None and not 0 < size <= most:
        raise ValueError(f"draws must be 1 to {most:,} for these data, which is 2 GB. `check` needs far less.")

    tree = to_idata(result)
    draws = result.parameter_draws
    chains, length = result.row_draws.log_likelihood.shape[:2]
    if size is None:
        usual = FEWEST_TABLES if length == 1 else min(chains * length, max(USUAL_CELLS // cells, FEWEST_TABLES))
        size = min(usual, most)
    each = math.ceil(size / chains)
    if length > 1:  # a lone estimate serves for every table
        chosen = np.linspace(0, length - 1, each).astype(int)
        draws = {name: values[:, chosen] for name, values in draws.items()}
        for name, group in list(tree.children.items()):
            if "draw" in group.dims:
                tree[name] = DataTree(group.to_dataset().isel(draw=chosen).assign_coords(draw=np.arange(each)))
    tree["posterior_predictive"] = _predictions(result, draws, chains, each)

    if prior:
        draws = result.prior_draws(size)
        tree["prior"] = DataTree(to_group(draws, result.dims, result.coords))
        tree["prior_predictive"] = _predictions(result, draws, 1, size)
    return _by_cell(tree, ~np.isnan(result.observed)) if by_cell else tree


def _by_cell(tree: DataTree, observed: np.ndarray) -> DataTree:
    """The tree with the `observed` cells along one axis. Each has its row's log-likelihood, so LOO omits the row."""
    places = {
        dim: DataArray(positions, dims="cell") for dim, positions in zip(CELLS, np.nonzero(observed), strict=True)
    }
    for name in {"observed_data", "posterior_predictive", "prior_predictive", "log_likelihood"} & set(tree.children):
        group = tree[name].to_dataset().isel(places, missing_dims="ignore")
        tree[name] = DataTree(group.assign_coords(cell=np.arange(observed.sum())))
    return tree


def _predictions(result: Result, draws: Draws, chains: int, each: int) -> DataTree:
    observed = result.observed
    rows, columns = map(np.arange, observed.shape)
    tables = np.empty((chains * each, *observed.shape))
    simulated = result.simulate(spaced(draws, len(tables)), rows, columns, result.options.seed)
    for target, table in zip(tables, simulated, strict=True):
        target[:] = np.where(np.isnan(observed), np.nan, table)
    tables = tables.reshape(chains, each, *observed.shape)
    return DataTree(to_group({result.site: tables}, {result.site: CELLS}, result.coords))
