"""How central each item is in its network, and what the covariates do to it."""

import numpy as np
import pandas as pd

from multistudy.diagnostics.graph.result import PREDICTIVE_DRAWS, GraphResult
from multistudy.diagnostics.result import interval, spaced
from multistudy.inference.base import pooled
from multistudy.inference.compiling import float64
from multistudy.inference.graph.predict import predictability


def centrality_table(result: GraphResult, probability: float) -> pd.DataFrame:
    """Each measure of each item in each group, with its interval. Predictability needs the training rows."""
    items = len(result.data.variables)
    # An edge that the questionnaire forces says nothing about an item's place in the network.
    couplings = result.couplings * ~result.support.ruled_out
    first, second = np.triu_indices(items, 1)
    touches = [(first == item) | (second == item) for item in range(items)]
    measures = {
        "strength": np.stack([abs(couplings[..., own]).sum(-1) for own in touches], axis=-1),
        "expected_influence": np.stack([couplings[..., own].sum(-1) for own in touches], axis=-1),
    }
    if result.has_rows:
        with float64():
            draws = spaced(result.draws, 2 * PREDICTIVE_DRAWS)
            measures["predictability"] = predictability(result.responses, draws, result.observations)

    index = pd.MultiIndex.from_product([result.data.studies, result.data.variables], names=["study", "item"])
    labels = index.to_frame(index=False)
    tables = [
        labels.assign(measure=name, **interval(draws, "estimate", probability)) for name, draws in measures.items()
    ]
    return pd.concat(tables, ignore_index=True)


def coefficient_table(result: GraphResult) -> pd.DataFrame:
    """Each covariate's effect on each item in each group, with its 90% interval."""
    data = result.data
    index = pd.MultiIndex.from_product(
        [data.studies, data.variables, data.design.columns], names=["study", "item", "term"]
    )
    if not len(index):
        return index.to_frame(index=False).assign(estimate=0.0, lower=0.0, upper=0.0)
    return index.to_frame(index=False).assign(**interval(pooled(result.parameter_draws["coefficients"]), "estimate"))
