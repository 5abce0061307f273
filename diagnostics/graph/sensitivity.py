"""How the verdicts on the edges depend on the prior."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from multistudy.diagnostics.graph.edges import by_edge, verdicts
from multistudy.diagnostics.graph.fitting import fit_graphs
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.models.graph import MultiIsing
from multistudy.models.priors.edges import GraphPrior

OWN_COLUMNS = ("study", "a", "b", "fitted", "stable")


def alternatives(model: MultiIsing) -> dict[str, MultiIsing]:
    """Models whose priors lie well to either side of that of `model`."""
    prior = model.prior
    a, b = prior.sparsity
    priors = {
        "narrow slab": replace(prior, slab_variance=prior.slab_variance / 9),
        "wide slab": replace(prior, slab_variance=prior.slab_variance * 9),
        "few edges": replace(prior, sparsity=(a, 5 * b)),
        "many edges": replace(prior, sparsity=(5 * a, b)),
    }
    models = {name: replace(model, prior=other) for name, other in priors.items()}
    return models if model.plain else models | {"plain": replace(model, plain=True)}


def sensitivity_table(result: GraphResult, priors: Mapping[str, GraphPrior] | None) -> pd.DataFrame:
    """Each edge's verdict under the fitted prior and under others, for which the model is fitted again."""
    result.require_rows("other priors")
    if priors is None:
        models = alternatives(result.model)
    elif priors and all(isinstance(prior, GraphPrior) and name not in OWN_COLUMNS for name, prior in priors.items()):
        models = {name: replace(result.model, prior=prior) for name, prior in priors.items()}
    else:
        raise ValueError(f"`priors` takes GraphPriors by name, and no name can be among {OWN_COLUMNS}.")

    fits = {name: fit_graphs(model, result.data, result.method, result.options) for name, model in models.items()}
    columns = {name: verdicts(fit) for name, fit in ({"fitted": result} | fits).items()}
    stable = (np.stack(list(columns.values())) == columns["fitted"]).all(0)
    table = by_edge(result.data.variables, {"study": result.data.studies}, columns | {"stable": stable})
    table.attrs["unconverged"] = [name for name, fit in fits.items() if not fit.posterior.stats.converged]
    return table
