"""What the summary says about a factor fit's batch effects, its outliers and its design."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from multistudy.data.errors import count, listing
from multistudy.diagnostics.factor.composition import mean_differences, share_along_factors
from multistudy.diagnostics.factor.effects import false_alarm_rate, overstatement
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.tables import outlier_table
from multistudy.inference.factor.state import SHARED
from multistudy.inference.factor.transport import MOST_STRETCH, Scale, Transport
from multistudy.inference.options import SAMPLERS

LARGE_CHANGE = 2.0  # of a standard deviation
MUCH_ALONG_FACTORS = 0.15  # of the squared differences between the studies' means
UNBALANCED = 1.05  # the overstatement of a t statistic


def batch_facts(result: FactorResult) -> dict[str, str]:
    """Whether the model is plain or, if not, how the studies differ in scale and what was left out."""
    guards = result.safeguards
    if guards is None:
        return {"Extensions": "none (plain)"} if result.model.is_normal else {}
    facts = {}
    prior = result.posterior.batch_prior
    if prior is not None:
        facts["Batches"] = f"gains vary by {prior.log_gain:.0%} and noise variances by a further {prior.log_noise:.0%}"
        if result.model.composition == "differs":
            facts["Batches"] += "; their means and variances along the factors are kept"
    rows, cells = guards.bad
    facts["Outliers"] = f"{count(rows, 'row')} and {count(cells, 'cell')}" if rows or cells else "none"
    if np.isfinite(guards.rules.tail):
        facts["Outliers"] += "; noisier rows count for less"
    return facts


def batch_notes(result: FactorResult) -> Iterator[str]:
    """Sentences on the outliers, on large changes, on what correction removed, and on the design."""
    if result.safeguards is not None:
        yield from _outlier_notes(result)
    if result.posterior.batch_prior is not None:
        yield from _scale_notes(result)
        yield from _composition_notes(result)
        if result.method == "em":
            yield "EM keeps the gains, the noise ratios and the factors' variances at their variational estimates."
    yield from _design_notes(result)


def _outlier_notes(result: FactorResult) -> Iterator[str]:
    guards = result.safeguards
    assert guards is not None
    if any(guards.bad) and guards.rows is not None:
        table = outlier_table(result.data, guards.rows.outliers)
        is_row = table["variable"].isna()
        ending = "Such values are left out of the fit, stay in the corrected data, and are listed in `outliers`."
        if is_row.any():
            rows = listing(table["id"][is_row], 10)
            yield f"{count(is_row.sum(), 'row')} far noisier than the others: {rows}. {ending}"
        if not is_row.all():
            cells = listing(f"{name} in row {row}" for row, name, _ in table[~is_row].itertuples(index=False))
            yield f"{count((~is_row).sum(), 'cell')} far from what the other variables predict: {cells}. {ending}"
    if result.method in SAMPLERS and (any(guards.bad) or np.isfinite(guards.rules.tail)):
        yield "The sampler takes the outliers and the rows' weights as given: they are found before it starts."


def _scale_notes(result: FactorResult) -> Iterator[str]:
    posterior = result.posterior
    target = Scale.of(posterior, result.data.reference)
    keeps_variances = result.model.composition == "differs"
    transports = [
        Transport.between(Scale.of(posterior, s), target, posterior, keeps_variances) for s in range(len(result.sizes))
    ]
    levels = pd.Series([transport.level for transport in transports], result.data.studies)
    if levels.max() > LARGE_CHANGE * levels.min():
        extremes = f"{levels.min():.3g} in {str(levels.idxmin())!r} to {levels.max():.3g} in {str(levels.idxmax())!r}"
        yield f"The studies differ in scale. Correction multiplies their spread by factors from {extremes}."

    changes = abs(np.log([transport.change / transport.level for transport in transports])).max(0)
    large = pd.Series(changes, result.data.variables[result.modelled]).loc[changes > np.log(LARGE_CHANGE)]
    if len(large):
        bounded = (large > np.log(MOST_STRETCH)).sum()
        yield (
            f"Beyond a study's overall scale, correction more than doubles or halves the spread of "
            f"{count(len(large), 'variable')}: {listing(large.sort_values(ascending=False).index)}."
        ) + (f" For {bounded:,} it stops at a factor of {MOST_STRETCH:g}." if bounded else "")


def _composition_notes(result: FactorResult) -> Iterator[str]:
    if result.safeguards is not None and result.safeguards.types is not None:
        yield (
            f"The samples fall into {len(result.safeguards.types.centres)} distinct types. Correction keeps each "
            "study's mix of them, and makes the studies' samples of one type agree."
        )
    if result.model.composition == "differs":
        return
    differences = mean_differences(result.posterior, result.scaling, result.sizes)
    share = share_along_factors(differences, result.posterior.selected(SHARED), result.sizes)
    if share > MUCH_ALONG_FACTORS:
        yield (
            f"About {share:.0%} of the differences between the studies' means lies along the factors, and correction "
            "removes it. If the studies hold different mixes of samples, keep it with composition='differs'."
        )


def _design_notes(result: FactorResult) -> Iterator[str]:
    kept = ~result.data.removed
    if not kept.any() or len(result.sizes) < 2:
        return
    scaling = result.scaling
    to_covariates = np.linalg.inv(scaling.whitening)
    every = overstatement(to_covariates.T @ to_covariates, scaling.covariate_centre, result.sizes)
    factors = pd.Series(every, result.data.design.columns)[kept]
    if factors.max() > UNBALANCED:
        yield (
            f"{str(factors.idxmax())!r} is unbalanced over the studies. A plain test on the corrected data would "
            f"overstate its t statistics {factors.max():.2f} times, and at the 5% level reject "
            f"{false_alarm_rate(factors.max()):.0%} of true nulls. Test with `effects()` (effects.csv) instead."
        )
