"""The draws of a multiple Ising model, as ArviZ takes them."""

from itertools import combinations
from typing import Any

import jax
import numpy as np
import pandas as pd

from multistudy.diagnostics.idata import FEATURE, Contents
from multistudy.ising.results import GraphFit
from multistudy.models import MultiIsing

DIMS = {
    "coupling": ("study", "edge"),
    "included": ("study", "edge"),
    "edge_count": ("study",),
    "main": ("study", FEATURE),
    "link": ("pair",),
}


def _pairs(labels: pd.Index) -> pd.Index:
    return pd.Index([f"{a} – {b}" for a, b in combinations(labels, 2)])


def named(model: MultiIsing, draws: Any) -> dict[str, np.ndarray]:
    result = {"coupling": draws.coupling, "main": draws.main}
    result["sparsity"] = draws.field.sparsity if model.prior.per_edge else draws.field.sparsity[..., 0]
    if model.prior.lean_variance:
        result["lean"] = draws.field.lean
    if model.linked:
        result["link"] = draws.field.links
    return result


def contents(fit: GraphFit) -> Contents:
    data, present = fit.data, fit.posterior.draws.coupling != 0
    posterior = fit.draws | {"included": present.view("int8"), "edge_count": present.sum(3)}
    with jax.enable_x64(True):
        likelihood = fit.posterior.log_likelihood(fit.observed, data.study)
    dims = DIMS | ({"sparsity": ("edge",)} if fit.model.prior.per_edge else {})
    coords = {"edge": _pairs(data.variables), "pair": _pairs(data.studies)}
    return Contents("z", fit.observed, posterior, likelihood, fit.posterior.diverging, dims, coords)
