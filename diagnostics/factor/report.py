"""What the report of a factor fit shows, and how it explains it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from multistudy.diagnostics.batches import batch_share, principal_scores, separation, uneven_share, z_scores
from multistudy.diagnostics.factor import figures, tables
from multistudy.diagnostics.factor.effects import effects_table
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.plots import panels
from multistudy.diagnostics.report.page import Section
from multistudy.diagnostics.summary import short_list
from multistudy.models.factor import MultiStudyFactors

MOST_STUDIES, MOST_SPECIFIC = 8, 5  # in the heat maps
MOST_EFFECTS = 15  # in their table
MOST_CELLS = 2_000_000  # behind the principal components


def sections(result: FactorResult) -> list[Section]:
    """The figures and tables, in the order of the page."""
    if isinstance(result.model, MultiStudyFactors):  # its users ask first what the studies share
        return [*_shared(result), *_specific(result), _variance(result), *_effects(result), *_correction(result)]
    return [*_correction(result), _variance(result), *_shared(result), *_specific(result), *_effects(result)]


def _correction(result: FactorResult) -> Iterator[Section]:
    modelled = result.modelled
    if len(result.sizes) < 2 or modelled.sum() < 2:
        return
    with_data = np.flatnonzero(~np.isnan(result.sound).all(1))
    shown = np.random.default_rng(0).permutation(with_data)[: max(MOST_CELLS // len(modelled), 300)]
    # One typo would take over the principal components, so outliers are left out.
    data = result.data.subset(shown, result.sound[shown])
    prediction = result.predict(data)
    corrected = data.transform.forward(prediction.in_units(prediction.corrected()))
    cells = {
        "Before correction": prediction.for_pictures(data.x),
        "After correction": prediction.for_pictures(corrected),
    }
    standardised = {name: z_scores(x[:, modelled & ~np.isnan(x).all(0)]) for name, x in cells.items()}
    kept = data.design.to_numpy()[:, ~data.removed]
    measures = {
        "Variance that lies between the studies' means": [
            batch_share(z, data.study, kept) for z in standardised.values()
        ]
    }
    if len(set(data.study)) > 1:
        measures |= {
            "Variables whose variance differs twofold in the two largest studies": [
                uneven_share(x[:, modelled], data.study) for x in cells.values()
            ],
            "Shortfall of neighbours from other studies": [
                max(separation(z, data.study), 0) for z in standardised.values()
            ],
        }
    table = pd.DataFrame(measures, ["Before", "After"]).T.map("{:.1%}".format).rename_axis("Measure").reset_index()

    text = "Each point is a sample, placed by its scores on the first two principal components. "
    if data.terms.keep:
        text += "The covariates' effects are kept in the corrected data. "
    if result.model.composition == "differs":
        text += "So are the studies' means and variances along the factors, and so they need not mix."
    elif not data.terms.keep:
        text += "No covariate was given, so any real difference between the studies' samples is removed as well."
    views = {name: principal_scores(z) for name, z in standardised.items()}
    yield Section("Samples before and after correction", text, panels.score_panels(views, figures.usual_colours(data)))

    text = (
        "Lower is better in each. The first sets the covariates' effects aside. The last looks at each sample's ten "
        "nearest, and is 0% if the studies mix as by chance. Small studies differ in variance by chance alone."
    )
    yield Section("What is left of the batches", text, table=table)


def _variance(result: FactorResult) -> Section:
    text = "What accounts for the differences among the samples of each study, with every variable weighted alike."
    if len(result.shared.background):
        text += " The background is shared structure too, but these rows can't resolve it into factors that replicate."
    if len(result.sizes) > panels.MOST_BARS:
        text += f" These are the first {panels.MOST_BARS} studies."
    return Section("Variance explained", text, figures.variance_explained(result))


def _shared(result: FactorResult) -> Iterator[Section]:
    loadings = tables.standardised_loadings(result)
    if loadings.empty:
        return
    sparse = result.model.loading_prior.sparse
    text = (
        "A factor is a set of variables that rise and fall together in every study. Red variables rise with it, "
        "and blue ones fall; reversing all of a factor's signs would mean the same. "
    )
    if sparse:
        text += "Blank cells were not selected. "
    text += "Where variables are many, the map has each factor's strongest."
    if loadings.shape[1] > figures.MOST_FACTORS:
        text += f" It shows the first {figures.MOST_FACTORS} of {loadings.shape[1]} factors."
    yield Section("Loadings", text, figures.loadings(result))

    shares = tables.overall_variance_explained(result)[loadings.columns]
    table = pd.DataFrame({"Factor": loadings.columns, "Variance": [f"{share:.1%}" for share in shares]})
    table["Reliability"] = [f"{value:.2f}" for value in result.reliability]
    if sparse:
        table["Selected"] = [f"{number:,}" for number in (loadings != 0).sum()]
    for heading, sign in ("Rise with it", 1), ("Fall with it", -1):
        strongest = [(sign * column / column.abs().max()).nlargest(6) for _, column in loadings.items()]
        table[heading] = [", ".join(map(str, top.index[top > 0.3])) for top in strongest]
    text = (
        "The variables with the largest loadings on each factor, strongest first. Reliability is how alike, from 0 to "
        "1, the loadings should be in a fit to another such sample."
    )
    yield Section("Factors", text, table=table)

    if result.shared.are_correlated:
        shown = slice(figures.MOST_FACTORS)
        names = result.shared.names[shown]
        table = pd.DataFrame(result.factor_correlations[shown, shown], names.rename("Factor"), list(names))
        text = "The factors' scores go together so far. A loading is a factor's effect with the others held fixed."
        yield Section("Factor correlations", text, table=table.map("{:.2f}".format).reset_index())


def _specific(result: FactorResult) -> Iterator[Section]:
    ranks = np.array(result.posterior.structure.specific)
    if not ranks.any():
        return
    maps = {
        str(study): tables.standardised_loadings(result, study).iloc[:, :MOST_SPECIFIC]
        for study in result.data.studies[ranks > 0][:MOST_STUDIES]
    }
    text = (
        "Patterns that a study has beyond the shared ones: its own biology or habits, or an artefact. Correction "
        "removes them. Factors with the same name in different studies are unrelated."
    )
    if sum(table.shape[1] for table in maps.values()) < ranks.sum():
        text += f" The maps show up to {MOST_SPECIFIC} factors, of up to {MOST_STUDIES} studies."
    yield Section("Study-specific loadings", text, panels.loadings_map(maps))


def _effects(result: FactorResult) -> Iterator[Section]:
    if result.data.removed.all():
        return
    tests = effects_table(result, None, 0.9).dropna()
    found = (tests["q_value"] < 0.05).groupby(tests["term"], sort=False).sum()
    strongest = tests.loc[(tests["estimate"] / tests["sd"]).abs().nlargest(MOST_EFFECTS).index]
    table = pd.DataFrame(
        {
            "Variable": strongest["variable"],
            "Covariate": strongest["term"],
            "Effect": strongest["estimate"].map("{:.3g}".format),
            "90% interval": ["{:.3g} to {:.3g}".format(*pair) for pair in strongest[["lower", "upper"]].to_numpy()],
            "q-value": strongest["q_value"].map("{:.2g}".format),
        }
    )
    counts = short_list(f"{number:,} for {term}" for term, number in found.items())
    text = (
        f"Effects found at a false discovery rate of 5%: {counts}. These are the clearest; `effects()` and effects.csv "
        "have them all. An effect is that of one unit, or of a level against the first. The tests allow for the "
        "studies and the factors, as tests on the corrected data would not."
    )
    yield Section("Covariate effects", text, table=table.reset_index(drop=True))
