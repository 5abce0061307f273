"""What a fitted factor model says about rows: their scores, their noise-free means and their densities."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from multistudy.inference.factor.backend.linalg import apply, project
from multistudy.inference.factor.backend.sources import pieces
from multistudy.inference.factor.e_step import Rows, Scores, infer_scores
from multistudy.inference.factor.outliers import Verdict, examine
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import LOADINGS, StudyParameters
from multistudy.models.arrays import Array
from multistudy.models.base import Observations

BATCH = 2**20  # numbers in the largest array of one batch of draws


def score_means(posterior: FactorPosterior, observations: Observations) -> np.ndarray:
    """The posterior mean of each row's scores (f, l), with zeros in the places that its study doesn't use."""
    result = np.zeros((len(observations.x), posterior.structure.scores))
    for study, positions, rows in pieces(observations):
        mean = infer_scores(rows, posterior.of_study(study)).mean
        result[positions, : mean.shape[1]] = mean
    return result


class Signal(NamedTuple):
    """The noise-free mean of some cells, (n, p), in two parts."""

    common: np.ndarray  # from the study's mean, the covariates and the shared factors
    specific: np.ndarray  # from the study's own factors


def signal(posterior: FactorPosterior, study: int, covariates: np.ndarray, scores: np.ndarray) -> Signal:
    """The noise-free mean of rows of one `study` with these `scores`, through the loadings that were selected."""
    selected = {name: posterior.selected(name) for name in LOADINGS}
    weights = posterior.study_at(posterior.estimate | selected, study).mean
    regressors = np.c_[np.ones(len(scores)), covariates, scores][:, : len(weights)]
    first_own = 1 + covariates.shape[1] + posterior.structure.shared
    return Signal(regressors[:, :first_own] @ weights[:first_own], regressors[:, first_own:] @ weights[first_own:])


def known_part(posterior: FactorPosterior, study: int, covariates: np.ndarray) -> np.ndarray:
    """What one `study`'s means and the covariates give for some rows."""
    weights = posterior.of_study(study).mean
    return np.c_[np.ones(len(covariates)), covariates] @ weights[: 1 + covariates.shape[1]]


def examine_rows(posterior: FactorPosterior, study: int, rows: Observations, fences: np.ndarray) -> Verdict:
    """The bad cells among `rows` of one `study`, and how noisy each row is."""
    weights, _, precision, score_precision = posterior.of_study(study)
    loadings = weights[1 + rows.covariates.shape[1] :]
    if score_precision is not None:
        loadings = np.linalg.solve(np.linalg.cholesky(score_precision), loadings)
    centred = rows.x - known_part(posterior, study, rows.covariates)
    return examine(centred, np.asarray(loadings), np.asarray(precision), fences)


def marginal_log_density(rows: Rows, parameters: StudyParameters, tail: float = np.inf) -> tuple[Array, Scores]:
    """Each row's log density (…, n) given `parameters` with no variances, with its scores integrated out; and those.

    By Woodbury's identity, r'Σ⁻¹r = r'Tr − m'Pm and log det Σ = log det P − log det T − log det Ω, where r is the
    residual, T = diag(τ), and the scores have the mean m, the precision P and the prior precision Ω. With a finite
    `tail`, the density is the multivariate Student-t with so many degrees of freedom.
    """
    scores = infer_scores(rows, parameters)
    precision = parameters.precision[..., None, :]
    observed = np.ones((1, rows.x.shape[1])) if rows.observed is None else rows.observed * 1.0
    squares = _weighted_squares(rows, observed, parameters.mean[..., : rows.design.shape[1], :], precision)
    distance = squares - (scores.information * scores.mean).sum(-1)
    log_determinant = scores.log_det_precision - project(observed, np.log(precision / (2 * math.pi)))[..., 0]
    if parameters.score_precision is not None:
        of_prior = np.asarray(np.linalg.slogdet(parameters.score_precision).logabsdet)
        log_determinant = log_determinant - of_prior[..., None]
    if np.isinf(tail):
        return -(distance + log_determinant) / 2, scores
    cells = observed.sum(1)
    normaliser = gammaln((tail + cells) / 2) - gammaln(tail / 2) - cells / 2 * math.log(tail / 2)
    return normaliser - ((tail + cells) * np.log1p(distance.clip(0) / tail) + log_determinant) / 2, scores


def _weighted_squares(rows: Rows, observed: Array, coefficients: Array, precision: Array) -> Array:
    """Each row's r'Tr. With few covariates, it is expanded so that each term is one product for all the draws."""
    if rows.design.shape[1] ** 2 > len(rows.x):
        return ((rows.x - rows.design @ coefficients) ** 2 * precision * observed).sum(-1)
    scaled = coefficients * precision
    products = project(observed, scaled[..., None, :] * coefficients[..., None, :, :], 2)
    of_means = (rows.design * (apply(products, rows.design) - 2 * project(rows.x, scaled))).sum(-1)
    return project(rows.x * rows.x, precision)[..., 0] + of_means


def predictive_parameters(posterior: FactorPosterior, study: int, known: int) -> StudyParameters:
    """A `study`'s parameters with their variances moved into the noise. The first `known` regressors are no scores."""
    parameters = posterior.of_study(study)
    # Under a Gamma factor, E 1/τ = (1 / E τ) / (1 − 1/shape). The weights' variances add to that.
    shape = posterior.variational["precision_shape"][study] if posterior.variational else np.inf
    if posterior.batch_prior is not None:
        # A study's own noise ratio is in doubt too, as far as its prior and its rows leave it open.
        own_shape = posterior.gram[study, 0, 0] / 2 + posterior.batch_prior.log_noise**-2
        shape = (
            1 / (1 / shape + (1 - posterior.batch_prior.shares[study]) / own_shape) if posterior.variational else shape
        )
    noise = 1 / parameters.precision / np.maximum(1 - 1 / shape, 0.5 / shape)
    second_moments = np.ones(len(parameters.mean))
    if parameters.score_precision is not None:
        second_moments[known:] = np.linalg.inv(parameters.score_precision).diagonal()
    precision = 1 / (noise + second_moments @ parameters.variance)
    return parameters._replace(variance=np.zeros_like(parameters.mean), precision=precision)


def log_predictive_density(posterior: FactorPosterior, observations: Observations, tail: float = np.inf) -> np.ndarray:
    """The log density of each row's observed cells, at the predictive mean and covariance."""
    result = np.zeros(len(observations.x))
    for study, positions, rows in pieces(observations):
        predictive = predictive_parameters(posterior, study, rows.design.shape[1])
        result[positions], _ = marginal_log_density(rows, predictive, tail)
    return result


class RowsUnderDraws(NamedTuple):
    """What a batch of draws says about some rows."""

    draws: slice
    positions: np.ndarray
    log_likelihood: Array  # (draw, row)
    scores: Scores


def rows_under_draws(
    draws: dict[str, np.ndarray], posterior: FactorPosterior, observations: Observations, tail: float = np.inf
) -> Iterator[RowsUnderDraws]:
    """Go through all the `draws` (draw, …) and rows, in batches that bound the memory."""
    structure = posterior.structure
    for study, positions, rows in pieces(observations):
        known = rows.design.shape[1]
        width = known + structure.shared + structure.specific[study]
        numbers_per_draw = width * max(rows.x.shape) * (known if rows.observed is None else width)
        size = 1 + BATCH // numbers_per_draw
        for start in range(0, len(draws["precision"]), size):
            batch = slice(start, start + size)
            parameters = posterior.study_at({name: values[batch] for name, values in draws.items()}, study)
            yield RowsUnderDraws(batch, positions, *marginal_log_density(rows, parameters, tail))


def log_mean_likelihood(
    draws: dict[str, np.ndarray], posterior: FactorPosterior, observations: Observations, tail: float = np.inf
) -> np.ndarray:
    """The log of each row's likelihood averaged over the `draws` (draw, …): its posterior predictive density."""
    each = np.empty((len(draws["precision"]), len(observations.x)))
    for part in rows_under_draws(draws, posterior, observations, tail):
        each[part.draws, part.positions] = part.log_likelihood
    return np.logaddexp.reduce(each) - np.log(len(each))
