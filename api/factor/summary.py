"""A factor fit in words: what was fitted, whether to trust it, and what to try next."""

import numpy as np

from multistudy.data.errors import count, listing
from multistudy.data.notes import data_notes
from multistudy.describing import ENGINES, Description, by_study, convergence, engine_notes
from multistudy.factor.results import FactorFit
from multistudy.inference.factor import SHARED, SPECIFIC
from multistudy.models import MultiStudyFactors


def describe(fit: FactorFit) -> Description:
    title = "Multi-study factor analysis" if isinstance(fit.model, MultiStudyFactors) else "Factor regression"
    return Description(title, _facts(fit), _notes(fit))


def _facts(fit: FactorFit) -> dict[str, str]:
    data, (shared, specific) = fit.data, fit.solution.state.ranks
    sampled, iterations = fit.solution.sampled, fit.solution.iterations
    lines = {
        "Data": f"{count(len(data.x), 'row')} × {count(len(data.variables), 'variable')}"
        + (f", as {data.transform}" if data.transform else ""),
        "Studies": by_study(data, data.sizes.tolist(), "row"),
        "Covariates": ", ".join(data.design.columns[~data.removed]) or "none",
        "Prior": str(fit.model.prior),
        "Method": f"{ENGINES[fit.method]}, seed {fit.options.seed}",
        "Converged": convergence(fit, iterations, sampled and sampled.mixing),
        "Factors": f"{shared} shared" if isinstance(fit.model, MultiStudyFactors) else str(shared),
    }
    if data.terms.remove:
        lines["Removed"] = ", ".join(":".join(map(str, term)) for term in data.terms.remove)
    if data.reference is not None:
        lines["Reference"] = str(data.studies[data.reference])
    if shared and fit.model.loading_prior.sparse:
        selected = fit.factors(SHARED)[0].selected
        lines["Factors"] += f", with {np.count_nonzero(selected):,} of {selected.size:,} loadings selected"
    if isinstance(fit.model, MultiStudyFactors):
        lines["Specific"] = by_study(data, list(specific), "factor")
    shares = fit.variance_explained.mul(data.sizes / len(data.x), axis=0).sum()
    shares = shares.groupby(lambda name: "factors" if name[0] == "F" else name, sort=False).sum()
    lines["Variance"] = ", ".join(f"{name} {share:.0%}" for name, share in shares.items()) + " (within studies)"
    if fit.model.flat:
        lines["Criteria"] = "log-likelihood {:,.1f}, {:,.0f} parameters, AIC {:,.1f}, BIC {:,.1f}".format(*fit.criteria)
    return lines


def _notes(fit: FactorFit) -> list[str]:
    solution = fit.solution
    result = engine_notes(fit, solution.sampled and solution.sampled.diverging)
    if solution.sampled and solution.sampled.stuck:
        result.append(
            "NUTS seldom crossed between the spike and the slab, so it kept the selection that it started from, "
            "and more draws won't help. Use 'gibbs'."
        )
    for index, kind, bound in zip((SHARED, SPECIFIC), ("factors", "specific factors"), fit.model.counts, strict=True):
        if index in solution.full:
            reason = "the data or the library allow" if bound is None else f"the bound of {bound} allows"
            result.append(f"Found as many {kind} as {reason}; there may be more.")
    if not any(np.r_[solution.state.ranks]) and fit.model.counts[0] != 0:
        result.append("No factor stands out from the noise.")
    if solution.point and solution.state.ranks[0] and (spread := fit.scores().std(ddof=0).max()) > 1.25:
        result.append(
            f"The posterior mode shrinks loadings when variables are many: scores spread {spread:.1f} times "
            "as widely as they should. Use 'vi' if the loadings' size matters."
        )
    if len(lopsided := _lopsided(fit)):
        result.append(
            f"Some study almost lacks the factors {listing(lopsided)}. Correction keeps them, as if they were "
            "shared. The multi-study factor model can set them apart and remove them."
        )
    if len(small := fit.data.studies[fit.data.sizes < 5]):
        result.append(f"Studies with under five rows are corrected only roughly: {listing(small)}.")
    return result + data_notes(fit.data, fit.scaling)


def _lopsided(fit: FactorFit) -> list[str]:
    """Sizeable factors of a factor regression that have next to no variance in a study large enough to tell."""
    if isinstance(fit.model, MultiStudyFactors):
        return []
    shares = fit.variance_explained.loc[fit.data.sizes >= 30, fit.loadings.columns]
    return list(shares.columns[(shares.max() > 0.03) & (shares.min() < shares.max() / 10)])
