"""The E-step: the distribution of each row's scores given the parameters, and the sufficient statistics.

Let W hold a study's loadings (Φ, Λ_s), and T = diag(τ_s). Over a row's observed cells, z = (f, l) is Normal with

    precision    P = I + E[W'TW]
    mean         P⁻¹ E[W]'T (x − μ_s − Θv)

EM has point values of W, so that is the exact posterior. In VI it is the optimal factor, and the loadings'
variances add to the diagonal of P. Batch effects scale W, and put a study's own precision in place of I.
The Gibbs sampler draws from that distribution. `backend/passes.py` runs this over all the rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from multistudy.inference.factor.backend.linalg import apply, cholesky, gather, invert, packed_places, project
from multistudy.inference.factor.state import StudyParameters
from multistudy.inference.factor.statistics import SufficientStats
from multistudy.models.arrays import Array


class Rows(NamedTuple):
    """Some rows of one study. A row with a weight is multiplied by its square root, and so is its constant."""

    x: Array  # (n, p), zero in missing cells
    design: Array  # (n, 1 + C): the constant, then the covariates
    observed: Array | None  # (n, p), or None if the rows are complete. In working rows, each cell's weight.

    @property
    def weighted_x(self) -> Array:
        """Each cell times its weight."""
        return self.x if self.observed is None or self.observed.dtype == bool else self.x * self.observed


class Scores(NamedTuple):
    """The Normal distributions of some rows' scores z. Complete rows share one covariance."""

    mean: Array  # (…, n, score)
    covariance: Array  # (…, n or 1, score, score)
    log_det_precision: Array  # (…, n or 1)
    information: Array  # (…, n, score): the precision times the mean

    def draw(self, normals: Array) -> Array:
        """A draw of each row's scores, made from standard `normals`."""
        return self.mean + apply(cholesky(self.covariance), normals)


def infer_scores(rows: Rows, parameters: StudyParameters, incomplete: Array | None = None) -> Scores:
    """The distribution of the shared and the specific scores, as one block. It runs on NumPy or JAX arrays.

    Compiled callers must list the `incomplete` variables, among which all the missing cells lie.
    """
    mean, variance, precision, score_precision = parameters
    known = rows.design.shape[1]
    weighted_loadings = mean[..., known:, :] * precision[..., None, :]

    # E[W'T (μ, Θ, W)] plus the prior's precision. Its last columns are P.
    diagonal = np.eye(mean.shape[-2])[known:]
    prior = diagonal if score_precision is None else score_precision @ diagonal
    doubt = variance[..., known:, :] @ precision[..., None]
    products = (weighted_loadings @ mean.mT + diagonal * doubt + prior)[..., None, :, :]
    if rows.observed is not None:
        products = products - _products_of_missing_cells(rows.observed, parameters, known, incomplete)

    covariance, log_det_precision = invert(products[..., known:])
    information = project(rows.weighted_x, weighted_loadings) - apply(products[..., :known], rows.design)
    return Scores(apply(covariance, information), covariance, log_det_precision, information)


def _products_of_missing_cells(
    observed: Array, parameters: StudyParameters, known: int, incomplete: Array | None
) -> Array:
    """What each row's missing cells would have added to E[W'T (μ, Θ, W)]. That is symmetric, so half will do."""
    incomplete = np.flatnonzero((observed != 1).any(0)) if incomplete is None else incomplete
    mean = gather(parameters.mean, incomplete)
    variance = gather(parameters.variance, incomplete)
    precision = gather(parameters.precision, incomplete)
    missing = 1 - gather(observed, incomplete).astype(mean.dtype)

    width = mean.shape[-2]
    first_needed = known * (known + 1) // 2
    k, m = (index[first_needed:] for index in np.tril_indices(width))
    pairs = (mean[..., k, :] * mean[..., m, :] + (k == m)[:, None] * variance[..., k, :]) * precision[..., None, :]
    return project(missing, pairs)[..., packed_places(width)[known:] - first_needed]


def expected_statistics(rows: Rows, parameters: StudyParameters, incomplete: Array, used: Array) -> SufficientStats:
    """The E-step for those of the `rows` of one study that are `used` (n, 1)."""
    scores = infer_scores(rows, parameters, incomplete)
    weight = (rows.design[:, 0] * used[:, 0]) ** 2
    if rows.observed is None:
        weight = weight.sum(keepdims=True)
    statistics = sum_over_rows(rows, scores.mean, weight[:, None, None] * scores.covariance, incomplete, used)

    # KL(N(m, P⁻¹) ‖ N(0, I)) = (tr E[zz'] + log det P − the number of scores) / 2
    squares = statistics.gram.diagonal()[rows.design.shape[1] :]
    of_each_row = scores.log_det_precision - len(squares)
    return statistics._replace(kl_divergence=(squares.sum() + weight @ of_each_row) / 2)


def sum_over_rows(rows: Rows, scores: Array, covariance: Array, incomplete: Array, used: Array) -> SufficientStats:
    """Σ E uu' and Σ E u x', for `scores` with this `covariance`: each row's, or one that is their sum."""
    known = rows.design.shape[1]
    u = jnp.concat([rows.design, scores], axis=1) * used
    covariance = jnp.pad(covariance.T, [(known, 0), (known, 0), (0, 0)])
    variable_gram = None
    if rows.observed is not None:
        k, m = np.tril_indices(u.shape[1])
        products = u.T[k] * u.T[m] + covariance[k, m]
        variable_gram = products @ gather(rows.observed, incomplete).astype(u.dtype)
    return SufficientStats(u.T @ u + covariance.sum(2), variable_gram, u.T @ rows.weighted_x, jnp.zeros(()))
