"""Reporting the shared loadings on the scale of an average study.

Only the prior on Ω stops the factors' variances from growing in every study while the loadings shrink, and it may be
weak. So results are rescaled to make the scores' variances average one. No study's covariance changes by that.
"""

from dataclasses import replace

import numpy as np

from multistudy.inference.base import Draws
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import BLOCKS, MEANS, SHARED
from multistudy.models.arrays import Array
from multistudy.models.batch_effects import DEVIATIONS, BatchEffects, balanced
from multistudy.models.factor import FactorModel

PARAMETERS = (*BLOCKS, "precision", *BatchEffects._fields)  # the sites that the rows depend on


def matrix_power(matrices: np.ndarray, power: float) -> np.ndarray:
    """A power of symmetric positive definite `matrices`."""
    values, vectors = np.linalg.eigh(matrices)
    return vectors * values[..., None, :].clip(1e-300) ** power @ vectors.mT


def rescale_sites(sites: dict[str, np.ndarray], shares: Array, sparse: bool) -> np.ndarray:
    """Rescale the loadings and Ω among `sites`, which may have leading axes, and return what the loadings took.

    Dense loadings also take up the scores' average correlations. Sparse ones would lose their zeros by that.
    """
    average = (np.linalg.inv(sites["factor_precision"]) * shares[..., None]).sum(-3)
    scale = np.sqrt(average * np.eye(average.shape[-1])) if sparse else matrix_power(average, 0.5)
    sites[SHARED] = scale @ sites[SHARED]
    sites["factor_precision"] = scale[..., None, :, :] @ sites["factor_precision"] @ scale[..., None, :, :]
    return scale


def completed(model: FactorModel, posterior: FactorPosterior, draws: Draws) -> Draws:
    """A program's or a guide's `draws` as the Gibbs sampler gives them: rescaled, and with arrays for empty sites."""
    structure = posterior.structure
    leading = draws[MEANS].shape[:-2]
    draws = {name: np.zeros((*leading, 0, structure.variables)) for name in BLOCKS} | draws
    if posterior.batch_prior is not None:
        draws.setdefault("factor_precision", np.zeros((*leading, structure.studies, 0, 0)))
        draws |= {name: np.asarray(balanced(draws[name], posterior.batch_prior.shares)) for name in DEVIATIONS}
        draws["precision"] = np.asarray(BatchEffects(*map(draws.__getitem__, BatchEffects._fields)).precision)
        rescale_sites(draws, posterior.batch_prior.shares, model.loading_prior.sparse)
    return draws


def for_average_study(model: FactorModel, posterior: FactorPosterior) -> FactorPosterior:
    """An optimiser's `posterior`, rescaled. The values that its variational factors belong to are kept with those."""
    if posterior.batch_prior is None:
        return posterior
    estimate = dict(posterior.estimate)
    scale = rescale_sites(estimate, posterior.batch_prior.shares, model.loading_prior.sparse)

    # A study's mean takes one row's worth of its scores. An optimiser ignores that, which matters in small studies.
    rows = posterior.gram[:, 0, 0].sum()
    bessel = np.sqrt(rows / (rows - posterior.structure.studies))
    estimate[SHARED] = bessel * estimate[SHARED]
    scale = bessel * scale

    first = 1 + len(posterior.batch_prior.slope)
    shared = slice(first, first + len(scale))
    to_scores = np.eye(posterior.gram.shape[1])
    to_scores[shared, shared] = np.linalg.inv(scale)
    variational = posterior.variational and posterior.variational | {
        "fitted_loadings": posterior.estimate[SHARED],
        "fitted_loadings_variance": posterior.variance[SHARED],
        "fitted_factor_precision": posterior.estimate["factor_precision"],
    }
    return replace(
        posterior,
        estimate=estimate,
        variance=posterior.variance | {SHARED: scale**2 @ posterior.variance[SHARED]},
        variational=variational,
        gram=to_scores @ posterior.gram @ to_scores,
    )


def as_fitted(posterior: FactorPosterior) -> FactorPosterior:
    """A variational `posterior` with the means and variances of its factors, as they were before the rescaling."""
    fitted = posterior.variational or {}
    if "fitted_loadings" not in fitted:
        return posterior
    estimate = {SHARED: fitted["fitted_loadings"], "factor_precision": fitted["fitted_factor_precision"]}
    variance = {SHARED: fitted["fitted_loadings_variance"]}
    return replace(posterior, estimate=posterior.estimate | estimate, variance=posterior.variance | variance)
