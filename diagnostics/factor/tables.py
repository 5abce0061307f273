"""The statistics of a factor fit that its tables, its summary and its report share."""

import math
from collections.abc import Hashable

import numpy as np
import pandas as pd

from multistudy.data import Studies
from multistudy.data.weights import survey_weights
from multistudy.diagnostics.factor.orientation import Factors
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.rows import study_noise
from multistudy.inference.factor.outliers import Outliers
from multistudy.inference.factor.posterior import free_parameters
from multistudy.inference.factor.state import EFFECTS, SPECIFIC
from multistudy.models.arrays import Array


def standardised_loadings(result: FactorResult, study: Hashable | None = None) -> pd.DataFrame:
    """Modelled variable × factor: the shared loadings, or a `study`'s own, in the variables' standard deviations."""
    factors = result.shared if study is None else result.specific[result.data.position(study)]
    return pd.DataFrame(factors.selected.T, result.data.variables[result.modelled], factors.names)


def variance_explained(result: FactorResult) -> pd.DataFrame:
    """Study × source: shares of the variance within each study, with all the standardised variables weighted alike."""
    scaling = result.scaling
    posterior = result.posterior
    counts = scaling.counts if result.safeguards is None else result.safeguards.counts
    counts = (counts * ~scaling.flat_in(np.arange(len(counts))))[:, scaling.modelled]
    observed_share = counts / posterior.gram[:, :1, 0]
    covariates = slice(1, 1 + len(scaling.slope))
    shared = slice(covariates.stop, covariates.stop + posterior.structure.shared)
    specific = slice(shared.stop, None)

    batch = posterior.batch

    def sum_of_squares(span: slice, weights: np.ndarray, gain: Array | float = 1.0) -> np.ndarray:
        return (posterior.gram[:, span, span] @ weights * weights * (observed_share * gain**2)[:, None]).sum((1, 2))

    sources = {}
    if len(scaling.slope):
        effects = scaling.to_standard(scaling.slope) + posterior.estimate[EFFECTS]
        sources["covariates"] = sum_of_squares(covariates, effects, 1.0 if batch is None else batch.effect_gain)
    weights = observed_share * (1.0 if batch is None else batch.gain**2)
    sources |= _squares_by_factor(result.shared, posterior.gram[:, shared, shared], weights)
    if result.model.ranks[1] != 0:
        sources["specific"] = sum_of_squares(specific, posterior.structure.by_study(posterior.estimate[SPECIFIC]))
    noise = scaling.to_standard(study_noise(posterior, scaling)) / scaling.scale[scaling.modelled]
    sources["noise"] = (counts * noise).sum(1)

    table = pd.DataFrame(sources, result.data.studies.rename("study")).rename_axis(columns="source")
    return table.div(table.sum(axis=1), axis=0)


def _squares_by_factor(factors: Factors, gram: np.ndarray, weights: Array) -> dict[str, np.ndarray]:
    """Each study's sum of squares from each named factor and from the background, with these `weights` (S, p).

    Two correlated factors each get half of what they explain together.
    """
    count = len(factors.names)
    gram = factors.rotation @ gram @ factors.rotation.T
    squares = gram.diagonal(0, 1, 2) * (weights @ (factors.uncorrelated**2).T)
    named = squares[:, :count]
    if factors.are_correlated:
        score_products = factors.named_scores(factors.named_scores(gram).mT)
        named = np.stack([(factors.mean * own) @ factors.mean.T for own in weights]) * score_products
        named = named.sum(2)
    sources = dict(zip(factors.names, named.T, strict=True))
    return sources | ({"background": squares[:, count:].sum(1)} if len(factors.background) else {})


def overall_variance_explained(result: FactorResult) -> pd.Series:
    """Each source's share of the variance, averaged over the studies by their sizes."""
    return variance_explained(result).mul(result.population / result.population.sum(), axis=0).sum()


def outlier_table(data: Studies, outliers: Outliers) -> pd.DataFrame:
    """The `id`, `variable` and `score` of each outlier in `data`: whole rows first, and the worst first."""
    order = np.lexsort([-abs(outliers.scores), outliers.columns >= 0])
    rows, columns, scores = (part[order] for part in outliers)
    variables = pd.Series(data.variables.to_flat_index()[columns], dtype=object).where(columns >= 0)
    return pd.DataFrame({"id": data.index.to_flat_index()[rows], "variable": variables, "score": scores})


def information_criteria(result: FactorResult) -> pd.Series:
    """The maximum log-likelihood, the number of free parameters, AIC and BIC."""
    scaling = result.scaling
    data = result.read(None)
    worth = survey_weights(data, scaling.informative)
    log_likelihood = worth @ result.log_density(data)
    measured = (scaling.counts[:, scaling.modelled] > 0).sum(1)
    parameters = free_parameters(result.posterior.structure, len(scaling.slope), measured)
    if result.posterior.cells is not None:  # the likelihood has parameters of its own in place of the noise variances
        parameters += result.posterior.cells.free_parameters - int(measured.sum())
    aic = 2 * parameters - 2 * log_likelihood
    bic = math.log(worth @ scaling.informative) * parameters - 2 * log_likelihood
    return pd.Series({"log_likelihood": log_likelihood, "parameters": parameters, "aic": aic, "bic": bic})
