"""Figures of a fit. Each function returns a matplotlib `Figure`, and leaves pyplot and its settings alone.

Colours are safe for colour-blind readers. Where variables or rows are many, a figure shows the strongest or a sample.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from multistudy.base import Fit
from multistudy.data.columns import find
from multistudy.describing import SAMPLERS
from multistudy.diagnostics import networks as graphs
from multistudy.diagnostics import plots as draw
from multistudy.factor.results import FactorFit
from multistudy.inference.factor import SHARED, SPECIFIC
from multistudy.ising.results import GraphFit
from multistudy.models import SpikeSlabPrior
from multistudy.models.priors import SLABS

__all__ = [
    "checks",
    "loadings",
    "networks",
    "objective",
    "priors",
    "relatedness",
    "scores",
    "top_variables",
    "variance_explained",
]
MOST_FACTORS = 15


def _require(fit: Fit, kind: type) -> None:
    if not isinstance(fit, kind):
        raise TypeError(f"This figure needs a {kind.__name__}, not a {type(fit).__name__}.")


def standard_loadings(fit: FactorFit, study: Hashable | None = None) -> pd.DataFrame:
    """The shared loadings, or a study's own, in each variable's standard deviations."""
    _require(fit, FactorFit)
    place = 0 if study is None else fit.data.position(study)
    factors = fit.factors(SHARED if study is None else SPECIFIC)[place]
    return pd.DataFrame(factors.selected.T, fit.data.variables[fit.scaling.modelled], factors.names)


def _chosen(table: pd.DataFrame, factors: Sequence[str] | None, most: int) -> pd.DataFrame:
    if table.columns.empty:
        raise ValueError("There are no such factors to draw.")
    return table.iloc[:, :most] if factors is None else table[find(table.columns, factors, "factor")]


def loadings(fit: FactorFit, study: Hashable | None = None, factors: Sequence[str] | None = None) -> Figure:
    """A heat map of the shared loadings, or of a `study`'s own. By default, of the first 15 factors."""
    table = _chosen(standard_loadings(fit, study), factors, MOST_FACTORS)
    return draw.loadings_map({"" if study is None else str(study): table})


def top_variables(
    fit: FactorFit, study: Hashable | None = None, factors: Sequence[str] | None = None, top: int = 10
) -> Figure:
    """Bars for each factor's `top` largest loadings. By default, for the first 9 factors."""
    return draw.top_bars(_chosen(standard_loadings(fit, study), factors, 9), top)


def scores(fit: FactorFit, factors: Sequence[str] | None = None, colour: Any = None) -> Figure:
    """The rows on two factors, coloured by study and by the first covariate, or else by `colour`.

    That is the name of the study or of a covariate, a Series indexed by row, or values in the rows' order.
    """
    _require(fit, FactorFit)
    table = _chosen(fit.scores(), factors, 2)
    if table.shape[1] == 1:
        table = table.assign(row=np.arange(len(table)))
    colours = [column for _, column in fit.data.labels().iloc[:, :2].items()]
    if colour is not None:
        if np.ndim(colour) == 0:
            colour = (labels := fit.data.labels())[find(labels.columns, colour, "study or covariate")[0]]
        elif isinstance(colour, pd.Series) and colour.index.is_unique and table.index.isin(colour.index).all():
            colour = colour.loc[table.index]
        if len(colour := pd.Series(colour)) != len(table):
            raise ValueError(f"colour has {len(colour):,} values for {len(table):,} rows.")
        colours = [colour if colour.dtype.kind in "fiu" else colour.astype("category")]
    return draw.score_panels({"": table}, colours or [pd.Series("all", table.index, "category", "study")])


def variance_explained(fit: FactorFit) -> Figure:
    """One stacked bar for each study."""
    _require(fit, FactorFit)
    return draw.variance_bars(fit.variance_explained, fit.loadings.columns)


def objective(fit: Fit) -> Figure:
    """A factor engine's objective at each iteration. For other fits, the log-likelihood of each chain's draws."""
    if isinstance(fit, FactorFit) and fit.method not in SAMPLERS:
        return draw.lines(fit.objective.to_frame(), "log density" if fit.solution.point else "ELBO")
    total = fit.idata["sample_stats"]["total_log_likelihood"].to_numpy()
    return draw.lines(pd.DataFrame(total.T).add_prefix("chain ").rename_axis("draw"), "log-likelihood")


def checks(fit: Fit) -> Figure:
    """For each predictive check, the observed figures against the model's."""
    points = fit.checks.points
    return draw.agreement_panels(points.assign(study=pd.Categorical(points["study"], fit.data.studies)))


def networks(fit: GraphFit, fdr: float | None = None) -> Figure:
    """Each group's `selected` edges, on one layout."""
    _require(fit, GraphFit)
    edges = fit.selected(fdr)
    panels = {str(study): edges[edges["study"] == study] for study in fit.data.studies}
    return graphs.networks(panels, graphs.layout(edges, fit.data.variables), "coupling")


def relatedness(fit: GraphFit) -> Figure:
    """The probability of a link between each two groups."""
    _require(fit, GraphFit)
    return graphs.relatedness_map(fit.relatedness)


def priors(chosen: Mapping[str, SpikeSlabPrior] | None = None, variables: int = 100) -> Figure:
    """Each prior's spike and slab, and the chance that a loading of each size is in the slab.

    By default, the four published priors. The default spike's width depends on the number of `variables`.
    """
    chosen = {kind: SpikeSlabPrior.published(kind) for kind in SLABS} if chosen is None else chosen
    grid, curves = np.linspace(-2, 2, 800), {}
    for name, prior in chosen.items():
        both = prior.mixture(np.array(0.5), prior.slab_width, variables)
        densities = {"spike": np.exp(both.spike.log_prob(grid)), "slab": np.exp(both.slab.log_prob(grid))}
        curves[name] = pd.DataFrame(densities | {"P(slab)": np.asarray(both.inclusion(grid))}, grid)
    return draw.prior_panels(curves)
