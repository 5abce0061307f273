"""What the report of a factor fit shows, and how it explains it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..diagnostics import plots
from ..diagnostics.batches import batch_share, centred, principal_scores
from ..diagnostics.page import Section
from ..inference.factor import SHARED, SPECIFIC
from .factors import Factors
from .results import FactorFit

MOST_FACTORS, MOST_STUDIES, MOST_SPECIFIC = 15, 8, 5  # in the heat maps


def sections(fit: FactorFit) -> list[Section]:
    return [*_correction(fit), _variance(fit), *_shared(fit), *_specific(fit)]


def _colourings(fit: FactorFit) -> list[pd.Series]:
    """The study, and the first covariate."""
    return [column for _, column in fit.data.labels().iloc[:, :2].items()]


def _correction(fit: FactorFit) -> Iterator[Section]:
    data, modelled = fit.data, fit.scaling.modelled
    if len(data.studies) < 2 or modelled.sum() < 2:
        return
    corrected, rows = fit.corrected().to_numpy(), ~np.isnan(data.x).all(1)
    after = np.log1p(corrected) if data.transform else corrected
    tables = {"Before correction": data.x, "After correction": after}
    tables = {name: centred(x[rows][:, modelled]) for name, x in tables.items()}
    shares = [batch_share(x, data.study[rows], data.design.to_numpy()[rows]) for x in tables.values()]
    text = (
        "Each point is a sample, placed by its scores on the first two principal components. Differences between "
        f"the studies' means make up {shares[0]:.1%} of the variance before correction, and {shares[1]:.1%} after. "
    )
    if data.terms.levels:
        text += "The covariates' effects are set aside in those figures, and kept in the corrected data."
    else:
        text += "No covariate was given, so any real difference between the studies' samples is removed as well."
    views = {name: principal_scores(x) for name, x in tables.items()}
    figure = plots.score_panels(views, [groups[rows] for groups in _colourings(fit)])
    yield Section("Samples before and after correction", text, figure)


def _variance(fit: FactorFit) -> Section:
    text = "What accounts for the differences among the samples of each study, with every variable weighted alike."
    if len(fit.data.studies) > plots.MOST_BARS:
        text += f" These are the first {plots.MOST_BARS} studies."
    return Section("Variance explained", text, plots.variance_bars(fit.variance_explained, fit.loadings.columns))


def _standardised(fit: FactorFit, factors: Factors) -> pd.DataFrame:
    return pd.DataFrame(factors.selected.T, fit.data.variables[fit.scaling.modelled], factors.names)


def _shared(fit: FactorFit) -> Iterator[Section]:
    loadings = _standardised(fit, fit.factors(SHARED)[0])
    if loadings.empty:
        return
    text = (
        "A factor is a set of variables that rise and fall together in every study. Red variables rise with it, "
        "and blue ones fall; reversing all of a factor's signs would mean the same. "
    )
    if fit.model.loading_prior.sparse:
        text += "Blank cells were not selected. "
    text += "Where variables are many, the map has each factor's strongest."
    if loadings.shape[1] > MOST_FACTORS:
        text += f" It shows the first {MOST_FACTORS} of {loadings.shape[1]} factors."
    yield Section("Loadings", text, plots.loadings_map({"": loadings.iloc[:, :MOST_FACTORS]}))

    shares = fit.variance_explained[loadings.columns].mul(fit.data.sizes / len(fit.data.x), axis=0).sum()
    table = pd.DataFrame({"Factor": loadings.columns, "Variance": [f"{share:.1%}" for share in shares]})
    if fit.model.loading_prior.sparse:
        table["Selected"] = [f"{number:,}" for number in (loadings != 0).sum()]
    for heading, sign in ("Rise with it", 1), ("Fall with it", -1):
        strongest = [(sign * column / column.abs().max()).nlargest(6) for _, column in loadings.items()]
        table[heading] = [", ".join(map(str, top.index[top > 0.3])) for top in strongest]
    yield Section("Factors", "The variables with the largest loadings on each factor, strongest first.", table=table)


def _specific(fit: FactorFit) -> Iterator[Section]:
    owners = [
        (study, own) for study, own in zip(fit.data.studies, fit.factors(SPECIFIC), strict=True) if len(own.names)
    ]
    if not owners:
        return
    panels = {str(study): _standardised(fit, own).iloc[:, :MOST_SPECIFIC] for study, own in owners[:MOST_STUDIES]}
    text = (
        "Patterns that a study has beyond the shared ones: its own biology or habits, or an artefact. Correction "
        "removes them. Factors with the same name in different studies are unrelated."
    )
    if sum(panel.shape[1] for panel in panels.values()) < sum(len(own.names) for _, own in owners):
        text += f" The maps show up to {MOST_SPECIFIC} factors, of up to {MOST_STUDIES} studies."
    yield Section("Study-specific loadings", text, plots.loadings_map(panels))
