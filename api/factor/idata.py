"""A factor fit as ArviZ's tree."""

import numpy as np

from multistudy.diagnostics.idata import FEATURE, Contents
from multistudy.factor.draws import standard
from multistudy.factor.results import FactorFit
from multistudy.factor.rows import standardised
from multistudy.inference.chains import pooled
from multistudy.inference.factor import SHARED, SPECIFIC

DIMS = {
    "loadings": (FEATURE, "factor"),
    "included": (FEATURE, "factor"),
    "specific_loadings": ("study", FEATURE, "specific_factor"),
    "specific_included": ("study", FEATURE, "specific_factor"),
    "coefficients": (FEATURE, "covariate"),
    "means": (FEATURE, "study"),
    "noise": (FEATURE, "study"),
    "scores": ("row", "factor"),
    "factor_variance": ("factor",),
    "noise_variance": ("study",),
}


def contents(fit: FactorFit) -> Contents:
    """Each draw gets its rows' likelihoods, and a draw of their scores. A lone estimate gets their means."""
    draws, rng = standard(fit), np.random.default_rng(fit.options.seed)
    axes, (rows, rank) = draws.precision.shape[:2], (len(fit.data.x), fit.solution.state.ranks[0])
    likelihood, scores = np.empty((np.prod(axes), rows)), np.empty((np.prod(axes), rows, rank))
    for batch, own, density, belief in pooled(draws).rowwise(standardised(fit.data, fit.scaling)):
        drawn = belief.mean if axes == (1, 1) else belief.draw(rng.standard_normal(belief.mean.shape))
        likelihood[batch, own], scores[batch, own] = density, drawn[..., :rank]
    likelihood -= fit.scaling.jacobian(fit.data)
    posterior = fit.draws | {
        "scores": scores.reshape(*axes, rows, rank),
        "factor_variance": (draws.weights[SHARED][:, :, 0] ** 2).mean(3),
        "noise_variance": (1 / draws.precision).mean(3),
    }
    specific, sampled = max((own.names for own in fit.factors(SPECIFIC)), key=len), fit.solution.sampled
    coords = {"factor": fit.factors(SHARED)[0].names, "specific_factor": specific}
    return Contents(
        "x", fit.data.x, posterior, likelihood.reshape(*axes, rows), sampled and sampled.diverging, DIMS, coords
    )
