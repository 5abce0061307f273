"""The draws of a multiple Ising model as ArviZ's tree."""

from itertools import combinations

import pandas as pd
from xarray import DataTree

from ..diagnostics.idata import FEATURE, Labelled, to_tree
from .results import GraphFit


def _pairs(labels: pd.Index) -> pd.Index:
    return pd.Index([f"{a} – {b}" for a, b in combinations(labels, 2)])


def to_idata(fit: GraphFit) -> DataTree:
    data, draws = fit.data, fit.posterior.draws
    present = draws.coupling != 0
    posterior = {
        "coupling": Labelled(draws.coupling, ("study", "edge")),
        "included": Labelled(present.view("int8"), ("study", "edge")),
        "edge_count": Labelled(present.sum(3), ("study",)),
        "main": Labelled(draws.main, ("study", FEATURE)),
        "sparsity": Labelled(draws.field.sparsity, ("edge",))
        if fit.model.prior.per_edge
        else Labelled(draws.field.sparsity[..., 0], ()),
    }
    if fit.model.prior.lean_variance:
        posterior["lean"] = Labelled(draws.field.lean, ())
    if fit.model.linked:
        posterior["link"] = Labelled(draws.field.links, ("pair",))
    groups = {
        "posterior": posterior,
        "observed_data": {"z": Labelled(fit.answers, ("row", FEATURE))},
        "constant_data": {"study_index": Labelled(data.study, ("row",))},
    }
    if fit.posterior.diverging is not None:
        groups["sample_stats"] = {"diverging": Labelled(fit.posterior.diverging, ())}
    coords = {"row": data.index, FEATURE: data.variables, "study": data.studies}
    coords |= {"edge": _pairs(data.variables), "pair": _pairs(data.studies)}
    return to_tree(groups, coords, {"model": repr(fit.model), "method": fit.method, "likelihood": fit.likelihood})
