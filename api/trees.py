"""Any fit as ArviZ's tree, with predictive draws on request."""

import numpy as np
from xarray import DataTree

from multistudy.base import Fit, spaced
from multistudy.diagnostics.idata import FEATURE, to_group

MOST_PREDICTED = 2**28  # cells in all, or 2 GB
CELLS = ("row", FEATURE)


def to_idata(fit: Fit) -> DataTree:
    data, (name, observed, posterior, likelihood, diverging, dims, coords) = fit.data, fit.contents()
    coords = {"row": data.index, FEATURE: data.variables, "study": data.studies, **coords}
    coords["covariate"] = data.design.columns
    statistics = {"total_log_likelihood": likelihood.sum(2)} | ({} if diverging is None else {"diverging": diverging})
    constants = {"study_index": data.study, "covariates": data.design.to_numpy()}
    places = {"study_index": ("row",), "covariates": ("row", "covariate")}
    groups = {
        "posterior": to_group(posterior, dims, coords),
        "log_likelihood": to_group({name: likelihood}, {name: ("row",)}, coords),
        "sample_stats": to_group(statistics, {}, coords),
        "observed_data": to_group({name: observed}, {name: CELLS}, coords, drawn=False),
        "constant_data": to_group(constants, places, coords, drawn=False),
    }
    tree = DataTree.from_dict(groups)
    tree.attrs = {"model": repr(fit.model), "method": fit.method}
    return tree


def with_predictions(fit: Fit, size: int, prior: bool) -> DataTree:
    most = MOST_PREDICTED // (np.size(np.asarray(fit.data.x)) * (1 + prior))
    if not 0 < size <= most:
        raise ValueError(f"draws must be 1 to {most:,} for these data, which is 2 GB. `check` needs far less.")
    tree, rng = fit.idata.copy(), np.random.default_rng(fit.options.seed)
    (name,), (rows, columns) = map(str, tree["observed_data"].data_vars), map(np.arange, fit.data.x.shape)
    coords = {dim: labels for group in tree.leaves for dim, labels in group.indexes.items() if dim != "draw"}
    coords.pop("chain")

    def predictions(draws: dict[str, np.ndarray]) -> DataTree:
        cells = np.stack([fit.simulate(draw, rows, columns, rng) for draw in spaced(draws, size)])
        cells[:, np.isnan(fit.observed)] = np.nan
        return DataTree(to_group({name: cells[None]}, {name: CELLS}, coords))

    tree["posterior_predictive"] = predictions(fit.draws)
    if prior:
        draws = fit.prior_draws(size)
        dims = {str(site): list(map(str, values.dims[2:])) for site, values in tree["posterior"].data_vars.items()}
        tree["prior"], tree["prior_predictive"] = DataTree(to_group(draws, dims, coords)), predictions(draws)
    return tree
