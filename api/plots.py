"""Figures of a fit. Each function returns a matplotlib `Figure`, and leaves pyplot and its settings alone.

Colours are safe for colour-blind readers. Where variables or rows are many, a figure shows the strongest or a sample.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from multistudy.base import Fit
from multistudy.diagnostics import figures
from multistudy.diagnostics.factor import figures as factor_figures
from multistudy.diagnostics.factor.tables import standardised_loadings
from multistudy.diagnostics.graph import figures as graph_figures
from multistudy.factor_fit import FactorFit
from multistudy.graph_fit import GraphFit
from multistudy.models.priors.spike_slab import SLABS, SpikeSlabPrior

__all__ = [
    "checks",
    "loadings",
    "networks",
    "objective",
    "priors",
    "relatedness",
    "scores",
    "standard_loadings",
    "top_variables",
    "variance_explained",
]


def _result_of(fit: Fit, kind: type) -> Any:
    if not isinstance(fit, kind):
        raise TypeError(f"This figure needs a {kind.__name__}, not a {type(fit).__name__}.")
    return fit._result


def standard_loadings(fit: FactorFit, study: Hashable | None = None) -> pd.DataFrame:
    """The loadings as the figures draw them: in each variable's standard deviations within the studies.

    Parameters
    ----------
    fit : FactorFit
        The fit.
    study : label, optional
        A study, for its own factors. By default, the shared ones.

    Returns
    -------
    DataFrame
        Variable × factor, for the variables that are modelled.
    """
    return standardised_loadings(_result_of(fit, FactorFit), study)


def loadings(
    fit: FactorFit,
    study: Hashable | None = None,
    factors: Sequence[str] | None = None,
    *,
    names: Mapping[str, str] | None = None,
    labels: Mapping[Any, str] | None = None,
    values: bool = False,
) -> Figure:
    """Draw a heat map of the standardised loadings.

    Parameters
    ----------
    fit : FactorFit
        The fit.
    study : label, optional
        A study, for its own factors. By default, the shared ones.
    factors : list of str, optional
        Their names. By default, the first 15.
    names : dict, optional
        What to call some factors in the figure, as in {"F1": "Dairy"}.
    labels : dict or Series, optional
        What to call some variables.
    values : bool, default False
        Whether to write each loading in its cell.

    Returns
    -------
    Figure
        Variable × factor, with up to 70 variables: each factor's strongest.

    Examples
    --------
    >>> import multistudy as ms
    >>> fit = ms.fit(ms.FactorRegression(factors=3), ms.datasets.bladder())
    >>> figure = ms.plots.loadings(fit, factors=["F2", "F1"])
    >>> [label.get_text() for label in figure.axes[0].get_xticklabels()[:2]]
    ['F2', 'F1']
    """
    return factor_figures.loadings(_result_of(fit, FactorFit), study, factors, names, labels, values)


def top_variables(
    fit: FactorFit, study: Hashable | None = None, factors: Sequence[str] | None = None, top: int = 10
) -> Figure:
    """Draw bars for each factor's largest standardised loadings.

    Parameters
    ----------
    fit : FactorFit
        The fit.
    study : label, optional
        A study, for its own factors. By default, the shared ones.
    factors : list of str, optional
        Their names. By default, the first 9.
    top : int
        How many variables to show for each.

    Returns
    -------
    Figure
        A panel for each factor.
    """
    return factor_figures.top_variables(_result_of(fit, FactorFit), study, factors, top)


def scores(fit: FactorFit, factors: Sequence[str] | None = None, colour: Any = None) -> Figure:
    """Draw the training rows on two shared factors.

    Parameters
    ----------
    fit : FactorFit
        The fit.
    factors : list of str, optional
        Their names. By default, the first two.
    colour : label, Series or array, optional
        The name of the study column or of a covariate, a Series indexed by row, or values in the rows' order.
        By default, one panel is coloured by study and one by the first covariate.

    Returns
    -------
    Figure
        A scatter plot of up to 3,000 rows.
    """
    return factor_figures.scores(_result_of(fit, FactorFit), factors, colour)


def variance_explained(fit: FactorFit) -> Figure:
    """Draw what accounts for the variance within each study.

    Parameters
    ----------
    fit : FactorFit
        The fit.

    Returns
    -------
    Figure
        One stacked bar for each of the first 30 studies.
    """
    return factor_figures.variance_explained(_result_of(fit, FactorFit))


def objective(fit: Fit) -> Figure:
    """Draw the engine's progress.

    Parameters
    ----------
    fit : FactorFit, GraphFit or ProgramFit
        The fit.

    Returns
    -------
    Figure
        A factor optimiser's objective at each iteration. For other fits, the log-likelihood of each chain's draws.
    """
    return figures.objective(_result_of(fit, Fit))


def checks(fit: Fit) -> Figure:
    """Draw the posterior predictive checks.

    Parameters
    ----------
    fit : FactorFit, GraphFit or ProgramFit
        The fit.

    Returns
    -------
    Figure
        For each check, the observed statistics against those that the model predicts.
    """
    studies = _result_of(fit, Fit).data.studies
    return figures.agreement(fit._checks, studies)


def networks(fit: GraphFit, fdr: float | None = None) -> Figure:
    """Draw each group's network.

    Parameters
    ----------
    fit : GraphFit
        The fit.
    fdr : float, optional
        The Bayesian false discovery rate of the edges. By default, those with probability above a half are drawn.

    Returns
    -------
    Figure
        A panel for each group, all on one layout and one scale.
    """
    return graph_figures.networks(_result_of(fit, GraphFit), fdr)


def relatedness(fit: GraphFit) -> Figure:
    """Draw the probability that each two groups tend to have the same edges.

    Parameters
    ----------
    fit : GraphFit
        The fit.

    Returns
    -------
    Figure
        A heat map of group × group.
    """
    return graph_figures.relatedness(_result_of(fit, GraphFit))


def priors(chosen: Mapping[str, SpikeSlabPrior] | None = None, variables: int = 100) -> Figure:
    """Draw spike-and-slab priors.

    Parameters
    ----------
    chosen : dict of SpikeSlabPrior, optional
        Each prior under its title. By default, the four published ones.
    variables : int
        The number of variables, on which the default spike's width depends.

    Returns
    -------
    Figure
        For each prior, its spike and slab, and the chance that a loading of each size is in the slab.
    """
    if chosen is None:
        chosen = {kind: SpikeSlabPrior.published(kind) for kind in SLABS}
    return factor_figures.priors(chosen, variables)
