"""What the weights and the noise say about the scores of some rows, and about their density."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.factor.moments import slots
from multistudy.inference.factor.rows import among
from multistudy.models.arrays import Array


class Scores(NamedTuple):
    """Normal beliefs about the scores (f, l) of some rows. Complete rows share one covariance."""

    mean: Array  # (…, rows, Q)
    covariance: Array  # (…, rows or 1, Q, Q)
    log_precision: Array  # (…, rows or 1): the log determinant of its inverse
    pull: Array  # (…, rows, Q): that inverse times the mean

    def draw(self, normals: Array) -> Array:
        return self.mean + _apply(cholesky(self.covariance), normals)


def infer_scores(
    x: Array,
    design: Array,
    observed: Array | None,
    mean: Array,
    variance: Array,
    precision: Array,
    gapped: Array | None = None,
) -> Scores:
    """Shared and specific scores as one block, for rows of one study. It runs on NumPy or JAX arrays.

    `mean` and `variance` (…, M, p) describe the study's weights, and `x` is zero where not `observed`.
    Compiled callers must list the `gapped` variables, among which all the missing cells lie.
    """
    known = design.shape[1]
    weighted, doubt = mean[..., known:, :] * precision[..., None, :], variance[..., known:, :]
    identity = np.eye(mean.shape[-2])[known:]
    products = (weighted @ mean.mT + identity * (1 + doubt @ precision[..., None]))[..., None, :, :]
    if observed is not None:
        # What each row's missing cells would have added. The products are symmetric, so half of them will do.
        gapped = np.flatnonzero(~observed.all(0)) if gapped is None else gapped
        mean, variance, precision, seen = (among(part, gapped) for part in (mean, variance, precision, observed))
        first = known * (known + 1) // 2
        k, m = (index[first:] for index in np.tril_indices(mean.shape[-2]))
        pairs = (mean[..., k, :] * mean[..., m, :] + (k == m)[:, None] * variance[..., k, :]) * precision[..., None, :]
        products = products - project((~seen).astype(x.dtype), pairs)[..., slots(mean.shape[-2])[known:] - first]
    covariance, log_precision = _invert(products[..., known:])
    pull = project(x, weighted) - _apply(products[..., :known], design)
    return Scores(_apply(covariance, pull), covariance, log_precision, pull)


def log_density(
    x: Array, design: Array, observed: Array | None, weights: Array, precision: Array
) -> tuple[Array, Scores]:
    """Each row's density (…, rows) given the weights (…, M, p), with its scores integrated out; and those scores."""
    scores = infer_scores(x, design, observed, weights, np.zeros_like(weights), precision)
    fixed, precision = weights[..., : design.shape[1], :], precision[..., None, :]
    seen, scaled = np.ones((1, x.shape[1])) if observed is None else observed * 1.0, fixed * precision
    # Σ_j τ_j (x_j − mean_j)², expanded so that each term is one product for all the draws.
    products = project(seen, scaled[..., None, :] * fixed[..., None, :, :], 2)
    squares = project(x * x, precision)[..., 0] + (design * (_apply(products, design) - 2 * project(x, scaled))).sum(-1)
    log_determinant = scores.log_precision - project(seen, np.log(precision / (2 * math.pi)))[..., 0]
    return -(squares - (scores.pull * scores.mean).sum(-1) + log_determinant) / 2, scores


def project(x: Array, values: Array, axes: int = 1) -> Array:
    """Σ_j x_ij values_…j as one product. The rows' axis comes before the last `axes` of the others."""
    xp = x.__array_namespace__()
    return xp.moveaxis(xp.tensordot(x, values, (1, values.ndim - 1)), 0, -1 - axes)


def _invert(matrices: Array) -> tuple[Array, Array]:
    """The inverses and log determinants of positive definite matrices."""
    if isinstance(matrices, np.ndarray):
        return np.linalg.inv(matrices), np.linalg.slogdet(matrices).logabsdet
    size = matrices.shape[1]

    # XLA would call LAPACK once for each row. Gauss-Jordan sweeps over all rows at once are far quicker.
    def sweep(k: Array, done: tuple[Array, Array]) -> tuple[Array, Array]:
        a, at_k = done[0], (jnp.arange(size) == k)[:, None]
        pivot, line = a[k, k], jnp.where(at_k, -1.0, a[k])
        return jnp.where(at_k | at_k[:, None], 0.0, a) - (line / pivot)[:, None] * line, done[1] + jnp.log(pivot)

    start = matrices.transpose(1, 2, 0), jnp.zeros(len(matrices))
    swept, log_determinant = jax.lax.fori_loop(0, size, sweep, start) if size else start
    return -swept.transpose(2, 0, 1), log_determinant


def cholesky(matrices: Array) -> Array:
    """Lower triangular roots, found in the same way."""
    if isinstance(matrices, np.ndarray):
        return np.linalg.cholesky(matrices)
    if not matrices.size:
        return matrices

    def eliminate(a: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        column = jnp.where(jnp.arange(len(a))[:, None] < k, 0.0, a[k] * jax.lax.rsqrt(a[k, k]))
        return a - column[:, None] * column, column

    return jax.lax.scan(eliminate, matrices.transpose(1, 2, 0), jnp.arange(matrices.shape[1]))[1].transpose(2, 1, 0)


def _apply(matrices: Array, vectors: Array) -> Array:
    """Each row's matrix, or the one they share, times its vector."""
    return (
        vectors @ matrices[..., 0, :, :].mT if matrices.shape[-3] == 1 else (matrices * vectors[..., None, :]).sum(-1)
    )
