"""A factor fit in words: what was fitted, whether to trust it, and what to try next."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from multistudy.data import DataError
from multistudy.data.errors import count, listing
from multistudy.data.formulas import term_name
from multistudy.data.notes import scaling_notes
from multistudy.diagnostics.factor import tables
from multistudy.diagnostics.factor.batch_summary import batch_facts, batch_notes
from multistudy.diagnostics.factor.likelihood_summary import likelihood_facts, likelihood_notes
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.summary import Description, by_study, data_facts, engine_facts, engine_notes, short_list
from multistudy.inference.factor.state import SHARED, SPECIFIC
from multistudy.inference.factor.updates import has_updates
from multistudy.models.factor import MultiStudyFactors


def describe(result: FactorResult) -> Description:
    """The content of the summary."""
    title = "Multi-study factor analysis" if isinstance(result.model, MultiStudyFactors) else "Factor regression"
    notes = [
        *engine_notes(result),
        *_factor_notes(result),
        *batch_notes(result),
        *likelihood_notes(result),
        *result.data.notes,
        *scaling_notes(result.data, result.scaling, int(result.sizes.sum())),
    ]
    return Description(title, _facts(result), notes)


def _facts(result: FactorResult) -> dict[str, str]:
    data = result.data
    structure = result.posterior.structure
    has_specific = isinstance(result.model, MultiStudyFactors)
    facts = data_facts(result) | likelihood_facts(result) | {"Prior": str(result.model.prior)} | engine_facts(result)
    named = len(result.shared.names)
    facts["Factors"] = f"{named} shared" if has_specific else str(named)
    if named and result.model.loading_prior.sparse:
        selected = result.shared.selected
        facts["Factors"] += f", with {np.count_nonzero(selected):,} of {selected.size:,} loadings selected"
    facts |= _naming_facts(result)
    if data.terms.remove:
        facts["Removed"] = short_list(map(term_name, data.terms.remove))
    if data.reference is not None:
        facts["Reference"] = str(data.studies[data.reference])
    if has_specific:
        facts["Specific"] = by_study(data.studies, structure.specific, "factor")

    facts |= batch_facts(result)

    shares = tables.overall_variance_explained(result)
    shares = shares.groupby(lambda name: "factors" if name in result.shared.names else name, sort=False).sum()
    facts["Variance"] = ", ".join(f"{name} {share:.0%}" for name, share in shares.items()) + " (within studies)"
    if result.model.flat:
        with suppress(DataError):  # they need the rows, which a loaded fit may lack
            criteria = tables.information_criteria(result)
            facts["Criteria"] = "log-likelihood {:,.1f}, {:,.0f} parameters, AIC {:,.1f}, BIC {:,.1f}".format(*criteria)
    return facts


def _naming_facts(result: FactorResult) -> dict[str, str]:
    naming = result.posterior.naming
    facts = {}
    if result.posterior.selects_afterwards:
        facts["Prior"] = f"{result.model.prior}, to select among loadings that were fitted under mgp and rotated"
    if naming is not None and naming.reliability is not None and naming.named and not result.shared.are_as_fitted:
        pairs = zip(result.shared.names, naming.reliability, strict=True)
        facts["Reliability"] = short_list(f"{name} {value:.2f}" for name, value in pairs)
    if result.shared.are_correlated:
        correlations = np.triu(result.factor_correlations, 1)
        first, second = divmod(int(abs(correlations).argmax()), len(correlations))
        names = result.shared.names
        facts["Correlated"] = f"most of all {names[first]} and {names[second]}, at {correlations[first, second]:.2f}"
    if len(result.shared.background):
        facts["Background"] = f"{count(len(result.shared.background), 'further direction')}, modelled but not named"
    return facts


def _factor_notes(result: FactorResult) -> Iterator[str]:
    posterior = result.posterior
    model = result.model
    if posterior.stuck:
        yield (
            "NUTS seldom crossed between the spike and the slab, so it kept the selection that it started from, "
            "and more draws won't help. Use 'gibbs'."
        )
    if result.method == "nuts" and not has_updates(model.loading_prior):
        yield "NUTS can't choose the numbers of factors, so they come from a variational fit under a built-in prior."
    for name, kind, bound in zip((SHARED, SPECIFIC), ("factors", "specific factors"), model.fitted_ranks, strict=True):
        if name in posterior.at_bound:
            reason = "the data or the library allow" if bound is None else f"the bound of {bound} allows"
            yield f"Found as many {kind} as {reason}; there may be more."
    if not posterior.structure.scores and model.ranks[0] != 0:
        yield "No factor stands out from the noise."
    elif posterior.structure.shared and result.shared.names.empty and model.ranks[0] != 0:
        yield "The variables are correlated, but these rows pin down no single factor. More rows might."

    inflation = _score_inflation(result)
    if inflation > 1.25:
        yield (
            f"The posterior mode shrinks loadings when variables are many: scores spread {inflation:.1f} times "
            "as widely as they should. Use 'vi' if the loadings' size matters."
        )
    lopsided = _lopsided_factors(result)
    if lopsided:
        yield (
            f"Some study almost lacks the factors {listing(lopsided)}. Correction treats them as if they were "
            "shared. The multi-study factor model can set them apart and remove them."
        )
    small = result.data.studies[result.sizes < 5]
    if len(small):
        yield f"Studies with under five rows are corrected only roughly: {listing(small)}."


def _score_inflation(result: FactorResult) -> float:
    """After EM, the largest root mean square of a shared factor's scores, which should be about one."""
    posterior = result.posterior
    if not posterior.is_point_estimate or not posterior.structure.shared:
        return 1.0
    rotation = result.shared.rotation
    return float(np.sqrt((rotation @ posterior.score_covariance * rotation).sum(1).max()))


def _lopsided_factors(result: FactorResult) -> list[str]:
    """Sizeable factors of a factor regression that have next to no variance in a study large enough to tell."""
    if isinstance(result.model, MultiStudyFactors):
        return []
    shares = tables.variance_explained(result).loc[result.sizes >= 30, result.shared.names]
    return list(shares.columns[(shares.max() > 0.03) & (shares.min() < shares.max() / 10)])
