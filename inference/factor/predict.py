"""What a fitted factor model says about rows: their scores, their noise-free means and their densities."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from multistudy.inference.factor.backend.linalg import apply, project
from multistudy.inference.factor.backend.sources import pieces
from multistudy.inference.factor.e_step import Rows, Scores, infer_scores
from multistudy.inference.factor.posterior import FactorPosterior, stack_weights
from multistudy.inference.factor.state import EFFECTS, MEANS, SHARED, SPECIFIC, StudyParameters
from multistudy.models.arrays import Array
from multistudy.models.base import Observations
from multistudy.models.structure import Structure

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
    structure = posterior.structure
    own_loadings = posterior.selected(SPECIFIC)[structure.own_factors(study)]
    own_scores = scores[:, structure.shared :][:, : len(own_loadings)]
    regressors = np.c_[np.ones(len(scores)), covariates, scores[:, : structure.shared]]
    weights = np.vstack([posterior.estimate[MEANS][study], posterior.estimate[EFFECTS], posterior.selected(SHARED)])
    return Signal(regressors @ weights, own_scores @ own_loadings)


def marginal_log_density(rows: Rows, weights: Array, precision: Array) -> tuple[Array, Scores]:
    """Each row's log density (…, n) given the `weights` (…, M, p), with its scores integrated out; and those scores.

    By Woodbury's identity, r'Σ⁻¹r = r'Tr − m'Pm and log det Σ = log det P − log det T, where r is
    the residual, T = diag(τ), and the scores have the mean m and the precision P.
    """
    scores = infer_scores(rows, StudyParameters(weights, np.zeros_like(weights), precision))
    precision = precision[..., None, :]
    observed = np.ones((1, rows.x.shape[1])) if rows.observed is None else rows.observed * 1.0
    squares = _weighted_squares(rows, observed, weights[..., : rows.design.shape[1], :], precision)
    log_determinant = scores.log_det_precision - project(observed, np.log(precision / (2 * math.pi)))[..., 0]
    return -(squares - (scores.information * scores.mean).sum(-1) + log_determinant) / 2, scores


def _weighted_squares(rows: Rows, observed: Array, coefficients: Array, precision: Array) -> Array:
    """Each row's r'Tr. With few covariates, it is expanded so that each term is one product for all the draws."""
    if rows.design.shape[1] ** 2 > len(rows.x):
        return ((rows.x - rows.design @ coefficients) ** 2 * precision * observed).sum(-1)
    scaled = coefficients * precision
    products = project(observed, scaled[..., None, :] * coefficients[..., None, :, :], 2)
    of_means = (rows.design * (apply(products, rows.design) - 2 * project(rows.x, scaled))).sum(-1)
    return project(rows.x * rows.x, precision)[..., 0] + of_means


def log_predictive_density(posterior: FactorPosterior, observations: Observations) -> np.ndarray:
    """The log density of each row's observed cells, under the Normal with the predictive mean and covariance."""
    result = np.zeros(len(observations.x))
    for study, positions, rows in pieces(observations):
        parameters = posterior.of_study(study)
        # Under a Gamma factor, E 1/τ = (1 / E τ) / (1 − 1/shape). The weights' variances add to that.
        shape = posterior.variational["precision_shape"][study] if posterior.variational else np.inf
        noise = 1 / parameters.precision / np.maximum(1 - 1 / shape, 0.5 / shape)
        result[positions], _ = marginal_log_density(rows, parameters.mean, 1 / (noise + parameters.variance.sum(0)))
    return result


class RowsUnderDraws(NamedTuple):
    """What a batch of draws says about some rows."""

    draws: slice
    positions: np.ndarray
    log_likelihood: Array  # (draw, row)
    scores: Scores


def rows_under_draws(
    draws: dict[str, np.ndarray], structure: Structure, observations: Observations
) -> Iterator[RowsUnderDraws]:
    """Go through all the `draws` (draw, …) and rows, in batches that bound the memory."""
    for study, positions, rows in pieces(observations):
        known = rows.design.shape[1]
        width = known + structure.shared + structure.specific[study]
        numbers_per_draw = width * max(rows.x.shape) * (known if rows.observed is None else width)
        size = 1 + BATCH // numbers_per_draw
        for start in range(0, len(draws["precision"]), size):
            batch = slice(start, start + size)
            weights = stack_weights({name: values[batch] for name, values in draws.items()}, structure, study)
            yield RowsUnderDraws(
                batch, positions, *marginal_log_density(rows, weights, draws["precision"][batch, study])
            )


def log_mean_likelihood(draws: dict[str, np.ndarray], structure: Structure, observations: Observations) -> np.ndarray:
    """The log of each row's likelihood averaged over the `draws` (draw, …): its posterior predictive density."""
    each = np.empty((len(draws["precision"]), len(observations.x)))
    for part in rows_under_draws(draws, structure, observations):
        each[part.draws, part.positions] = part.log_likelihood
    return np.logaddexp.reduce(each) - np.log(len(each))
