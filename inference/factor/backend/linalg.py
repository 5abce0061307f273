"""Linear algebra for many small matrices at once, on NumPy or JAX arrays."""

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.models.arrays import Array


def packed_places(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix lies, if only those of `numpy.tril_indices` are kept."""
    index = np.arange(size)
    later = np.maximum.outer(index, index)
    return later * (later + 1) // 2 + np.minimum.outer(index, index)


def gather(values: Array, variables: Array) -> Array:
    """The part of `values` (…, p) that belongs to some `variables`, which are in rising order."""
    return values if len(variables) == values.shape[-1] else values[..., variables]


def project(x: Array, values: Array, axes: int = 1) -> Array:
    """Σ_j x_ij values_…j as one product. The rows' axis comes before the last `axes` of the others."""
    xp = x.__array_namespace__()
    return xp.moveaxis(xp.tensordot(x, values, (1, values.ndim - 1)), 0, -1 - axes)


def apply(matrices: Array, vectors: Array) -> Array:
    """Each row's matrix, or the one that they share, times its vector."""
    if matrices.shape[-3] == 1:
        return vectors @ matrices[..., 0, :, :].mT
    return (matrices * vectors[..., None, :]).sum(-1)


def invert(matrices: Array) -> tuple[Array, Array]:
    """The inverses and the log determinants of positive definite matrices."""
    if isinstance(matrices, np.ndarray):
        return np.linalg.inv(matrices), np.linalg.slogdet(matrices).logabsdet
    size = matrices.shape[1]

    # XLA would call LAPACK once for each row. Gauss-Jordan sweeps over all rows at once are far quicker.
    def sweep(k: Array, done: tuple[Array, Array]) -> tuple[Array, Array]:
        a, log_determinant = done
        at_k = (jnp.arange(size) == k)[:, None]
        pivot = a[k, k]
        line = jnp.where(at_k, -1.0, a[k])
        swept = jnp.where(at_k | at_k[:, None], 0.0, a) - (line / pivot)[:, None] * line
        return swept, log_determinant + jnp.log(pivot)

    start = matrices.transpose(1, 2, 0), jnp.zeros(len(matrices))
    swept, log_determinant = jax.lax.fori_loop(0, size, sweep, start) if size else start
    return -swept.transpose(2, 0, 1), log_determinant


def cholesky(matrices: Array) -> Array:
    """The lower triangular roots of positive definite matrices. In JAX, all rows are eliminated at once."""
    if isinstance(matrices, np.ndarray):
        return np.linalg.cholesky(matrices)
    if not matrices.size:
        return matrices

    def eliminate(a: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
        column = jnp.where(jnp.arange(len(a))[:, None] < k, 0.0, a[k] * jax.lax.rsqrt(a[k, k]))
        return a - column[:, None] * column, column

    _, columns = jax.lax.scan(eliminate, matrices.transpose(1, 2, 0), jnp.arange(matrices.shape[1]))
    return columns.transpose(2, 1, 0)
