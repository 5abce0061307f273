"""Figures of a factor fit. `multistudy.plots` describes their arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from multistudy.data import Studies
from multistudy.data.columns import find
from multistudy.diagnostics.factor import tables
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.plots import panels
from multistudy.models.priors.spike_slab import SpikeSlabPrior

MOST_FACTORS = 15


def _chosen(table: pd.DataFrame, factors: Sequence[str] | None, most: int) -> pd.DataFrame:
    if table.columns.empty:
        raise ValueError("There are no such factors to draw.")
    return table.iloc[:, :most] if factors is None else table[find(table.columns, factors, "factor")]


def loadings(
    result: FactorResult,
    study: Hashable | None = None,
    factors: Sequence[str] | None = None,
    names: Mapping[str, str] | None = None,
    labels: Mapping[Any, str] | None = None,
    values: bool = False,
) -> Figure:
    """A heat map of the shared loadings, or of a `study`'s own, under other factor `names` and variable `labels`."""
    table = _chosen(tables.standardised_loadings(result, study), factors, MOST_FACTORS)
    table = table.rename(index={} if labels is None else dict(labels), columns={} if names is None else dict(names))
    return panels.loadings_map({"" if study is None else str(study): table}, values=values)


def top_variables(result: FactorResult, study: Hashable | None, factors: Sequence[str] | None, top: int) -> Figure:
    """Bars for each factor's `top` largest loadings."""
    return panels.top_bars(_chosen(tables.standardised_loadings(result, study), factors, 9), top)


def usual_colours(data: Studies) -> list[pd.Series]:
    """What rows are coloured by unless the user says: their study and their first covariate."""
    return [column for _, column in data.labels().iloc[:, :2].items()]


def scores(result: FactorResult, factors: Sequence[str] | None, colour: Any) -> Figure:
    """The training rows on two factors."""
    data = result.read(None)
    table = _chosen(pd.DataFrame(result.predict(data).scores(), data.index, result.shared.names), factors, 2)
    if table.shape[1] == 1:
        table = table.assign(row=np.arange(len(table)))
    colours = usual_colours(data) if colour is None else [_as_colouring(colour, data)]
    return panels.score_panels({"": table}, colours or [pd.Series("all", table.index, "category", "study")])


def _as_colouring(colour: Any, data: Studies) -> pd.Series:
    if np.ndim(colour) == 0:
        labels = data.labels()
        colour = labels[find(labels.columns, colour, "study or covariate")[0]]
    elif isinstance(colour, pd.Series) and colour.index.is_unique and data.index.isin(colour.index).all():
        colour = colour.loc[data.index]
    values = pd.Series(colour)
    if len(values) != len(data.index):
        raise ValueError(f"colour has {len(values):,} values for {len(data.index):,} rows.")
    return values if values.dtype.kind in "fiu" else values.astype("category")


def variance_explained(result: FactorResult) -> Figure:
    """One stacked bar for each study."""
    return panels.variance_bars(tables.variance_explained(result), result.shared.names)


def priors(chosen: Mapping[str, SpikeSlabPrior], variables: int) -> Figure:
    """Each prior's spike and slab, and the chance that a loading of each size is in the slab."""
    grid = np.linspace(-2, 2, 800)
    curves = {}
    for name, prior in chosen.items():
        mixture = prior.mixture(np.array(0.5), prior.slab_dispersion, variables)
        columns = {
            "spike": np.exp(mixture.spike.log_prob(grid)),
            "slab": np.exp(mixture.slab.log_prob(grid)),
            "P(slab)": np.asarray(mixture.inclusion(grid)),
        }
        curves[name] = pd.DataFrame(columns, grid)
    return panels.prior_panels(curves)
