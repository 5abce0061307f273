"""What the report of a factor fit shows, and how it explains it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from multistudy import plots
from multistudy.diagnostics import plots as draw
from multistudy.diagnostics.batches import batch_share, centred, principal_scores
from multistudy.diagnostics.page import Section
from multistudy.factor.results import FactorFit

MOST_STUDIES, MOST_SPECIFIC = 8, 5  # in the heat maps
MOST_EFFECTS, MOST_CELLS = 15, 2_000_000  # in the table, and behind the principal components


def sections(fit: FactorFit) -> list[Section]:
    return [*_correction(fit), _variance(fit), *_shared(fit), *_specific(fit), *_effects(fit)]


def _correction(fit: FactorFit) -> Iterator[Section]:
    data, modelled = fit.data, fit.scaling.modelled
    if len(data.studies) < 2 or modelled.sum() < 2:
        return
    rows = np.flatnonzero(~np.isnan(data.x).all(1))
    data = data.subset(np.random.default_rng(0).permutation(rows)[: max(MOST_CELLS // len(modelled), 300)])
    corrected, kept = fit.corrected(data).to_numpy(), data.design.to_numpy()[:, ~data.removed]
    after = np.log1p(corrected) if data.transform else corrected
    tables = {"Before correction": data.x, "After correction": after}
    tables = {name: centred(x[:, modelled & ~np.isnan(x).all(0)]) for name, x in tables.items()}
    shares = [batch_share(x, data.study, kept) for x in tables.values()]
    text = (
        "Each point is a sample, placed by its scores on the first two principal components. Differences between "
        f"the studies' means make up {shares[0]:.1%} of the variance before correction, and {shares[1]:.1%} after. "
    )
    if data.terms.keep:
        text += "The covariates' effects are set aside in those figures, and kept in the corrected data."
    else:
        text += "No covariate was given, so any real difference between the studies' samples is removed as well."
    views = {name: principal_scores(x) for name, x in tables.items()}
    figure = draw.score_panels(views, [column for _, column in data.labels().iloc[:, :2].items()])
    yield Section("Samples before and after correction", text, figure)


def _variance(fit: FactorFit) -> Section:
    text = "What accounts for the differences among the samples of each study, with every variable weighted alike."
    if len(fit.data.studies) > draw.MOST_BARS:
        text += f" These are the first {draw.MOST_BARS} studies."
    return Section("Variance explained", text, plots.variance_explained(fit))


def _shared(fit: FactorFit) -> Iterator[Section]:
    loadings = plots.standard_loadings(fit)
    if loadings.empty:
        return
    text = (
        "A factor is a set of variables that rise and fall together in every study. Red variables rise with it, "
        "and blue ones fall; reversing all of a factor's signs would mean the same. "
    )
    if fit.model.loading_prior.sparse:
        text += "Blank cells were not selected. "
    text += "Where variables are many, the map has each factor's strongest."
    if loadings.shape[1] > plots.MOST_FACTORS:
        text += f" It shows the first {plots.MOST_FACTORS} of {loadings.shape[1]} factors."
    yield Section("Loadings", text, plots.loadings(fit))

    shares = fit.variance_explained[loadings.columns].mul(fit.data.sizes / len(fit.data.x), axis=0).sum()
    table = pd.DataFrame({"Factor": loadings.columns, "Variance": [f"{share:.1%}" for share in shares]})
    if fit.model.loading_prior.sparse:
        table["Selected"] = [f"{number:,}" for number in (loadings != 0).sum()]
    for heading, sign in ("Rise with it", 1), ("Fall with it", -1):
        strongest = [(sign * column / column.abs().max()).nlargest(6) for _, column in loadings.items()]
        table[heading] = [", ".join(map(str, top.index[top > 0.3])) for top in strongest]
    yield Section("Factors", "The variables with the largest loadings on each factor, strongest first.", table=table)


def _specific(fit: FactorFit) -> Iterator[Section]:
    owners = [(study, own) for study, own in fit.specific_loadings.items() if own.shape[1]]
    if not owners:
        return
    panels = {
        str(study): plots.standard_loadings(fit, study).iloc[:, :MOST_SPECIFIC] for study, _ in owners[:MOST_STUDIES]
    }
    text = (
        "Patterns that a study has beyond the shared ones: its own biology or habits, or an artefact. Correction "
        "removes them. Factors with the same name in different studies are unrelated."
    )
    if sum(panel.shape[1] for panel in panels.values()) < sum(own.shape[1] for _, own in owners):
        text += f" The maps show up to {MOST_SPECIFIC} factors, of up to {MOST_STUDIES} studies."
    yield Section("Study-specific loadings", text, draw.loadings_map(panels))


def _effects(fit: FactorFit) -> Iterator[Section]:
    kept = fit.data.design.columns[~fit.data.removed]
    if kept.empty:
        return
    # An effect's size is how far it moves its variable, in standard deviations of both.
    effects, spread = fit.coefficients[kept].rename_axis(index="Variable", columns="Covariate"), fit.scaling.spread
    sizes = (effects * fit.data.design[kept].std()).abs().div(np.where(spread > 0, spread, np.inf), axis=0)
    entries = pd.MultiIndex.from_product(effects.axes)
    largest = pd.Series(sizes.to_numpy().ravel(), entries).dropna().nlargest(MOST_EFFECTS).index
    table = pd.Series(effects.to_numpy().ravel(), entries)[largest].map("{:.3g}".format).to_frame("Effect")
    text = "The largest for their variables' spread. An effect is that of one unit, or of a level against the first. "
    if fit.at_hand is fit and not fit.solution.point:
        bounds = fit.intervals("coefficients").loc[largest, ["lower", "upper"]].to_numpy()
        table["90% interval"] = ["{:.3g} to {:.3g}".format(*pair) for pair in bounds]
        text += "The largest of many effects can leave out zero by chance."
    else:
        text += "For intervals, fit by 'gibbs', or by 'vi' with a number of `draws`."
    yield Section("Covariate effects", text, table=table.reset_index())
