"""The update of the scores, and the sums over rows that every other update reads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...models.arrays import Array
from .rows import Rows
from .state import SHARED, State


class Scores(NamedTuple):
    """Normal beliefs about the scores (f, l) of some rows. Complete rows share one covariance."""

    mean: Array  # (rows, Q)
    covariance: Array  # (rows or 1, Q, Q)
    log_precision: Array  # (rows or 1,): the log determinant of its inverse


class Moments(NamedTuple):
    """Expected sufficient statistics of each study."""

    gram: jax.Array  # (S, M, M): Σ_i E uu'
    cell_gram: jax.Array | None  # (S, M, M, J): the same over the observed rows of each variable in `Rows.gapped`
    cross: jax.Array  # (S, M, p): Σ_i E u x'
    cost: Array  # KL of all the scores from their prior

    def energy(self, rows: Rows) -> Array:
        """Σ_i E u_k², (S, M, p or 1)."""
        whole = self.gram.diagonal(0, 1, 2)[..., None]
        return whole if self.cell_gram is None else rows.patch(whole, self.cell_gram.diagonal(0, 1, 2).mT)

    def unexplained(self, rows: Rows, study: Any, weights: Array) -> Array:
        """Σ_i E u (x − u'w) in one study, for its `weights` (M, p)."""
        whole: Array = self.gram[study] @ weights
        if self.cell_gram is not None:
            whole = rows.patch(whole, (self.cell_gram[study] * weights[:, rows.gapped]).sum(1))
        return self.cross[study] - whole

    def explained(self, rows: Rows, column: Array, span: slice, weights: Array) -> Array:
        """Σ_i E u_column u'w in every study (S, p), for one block's `weights` (G, K, p) at `span`."""
        gram = self.gram[:, column, span]
        whole = gram @ weights[0] if len(weights) == 1 else (gram[..., None] * weights).sum(1)
        if self.cell_gram is None:
            return whole
        return rows.patch(whole, (self.cell_gram[:, column, span] * weights[..., rows.gapped]).sum(1))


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

    `mean` and `variance` (M, p) describe the study's weights, and `x` is zero where not `observed`.
    Compiled callers must list the `gapped` variables, among which all the missing cells lie.
    """
    xp, known = x.__array_namespace__(), design.shape[1]
    weighted, doubt = mean[known:] * precision, variance[known:] * precision
    products, spread = (weighted @ mean.T)[None], doubt.sum(1)[None]
    if observed is not None:
        gapped = np.flatnonzero(~observed.all(0)) if gapped is None else gapped
        gone, pairs = (~observed[:, gapped]).astype(x.dtype), weighted[:, None, gapped] * mean[:, gapped]
        lost = gone @ pairs.reshape(len(weighted) * len(mean), len(gapped)).T
        products, spread = products - lost.reshape(len(x), *pairs.shape[:2]), spread - gone @ doubt[:, gapped].T
    inverse = products[..., known:] + xp.eye(len(weighted)) * (1 + spread[:, None])
    covariance, log_precision = _invert(inverse)
    pull = x @ weighted.T - _apply(products[..., :known], design)
    return Scores(_apply(covariance, pull), covariance, log_precision)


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


def _apply(matrices: Array, vectors: Array) -> Array:
    """Each row's matrix, or the one they share, times its vector."""
    return vectors @ matrices[0].T if len(matrices) == 1 else (matrices * vectors[:, None]).sum(2)


def expect(rows: Rows, state: State) -> Moments:
    """Update all scores, a tile at a time, and keep only their sums."""
    studies, variables = rows.squares.shape
    known, width = state.spans[SHARED].start, state.spans[-1].stop

    def add_tile(total: Moments, study: Array, start: Array, weights: tuple[Array, Array, Array]) -> Moments:
        x, design, observed = jax.tree.map(
            lambda part: jax.lax.dynamic_slice_in_dim(part, start, rows.height), (rows.x, rows.design, rows.observed)
        )
        inside = (start + jnp.arange(rows.height) < rows.bounds[study + 1])[:, None]
        scores = infer_scores(x, design, observed, *weights, rows.gapped)
        u = jnp.concat([design, scores.mean], axis=1) * inside
        # The squared constant counts rows, also where they were condensed.
        count = u[:, 0] ** 2 if observed is not None else (u[:, 0] ** 2).sum(keepdims=True)
        spread = jnp.pad(count[:, None, None] * scores.covariance, [(0, 0), (known, 0), (known, 0)])
        gram, cell_gram = u.T @ u + spread.sum(0), total.cell_gram
        if cell_gram is not None:
            squares = (u[:, :, None] * u[:, None] + spread).reshape(rows.height, -1)
            seen = observed[:, rows.gapped].astype(x.dtype)
            cell_gram = cell_gram.at[study].add((squares.T @ seen).reshape(width, width, -1))
        cost = (gram.diagonal()[known:].sum() + count @ (scores.log_precision - width + known)) / 2
        return Moments(total.gram.at[study].add(gram), cell_gram, total.cross.at[study].add(u.T @ x), total.cost + cost)

    def add_study(study: Array, total: Moments) -> Moments:
        first, weights = rows.bounds[study], state.of_study(study)
        tiles = -((first - rows.bounds[study + 1]) // rows.height)
        return jax.lax.fori_loop(0, tiles, lambda i, t: add_tile(t, study, first + i * rows.height, weights), total)

    cell_gram = None if rows.observed is None else jnp.zeros((studies, width, width, len(rows.gapped)))
    zero = Moments(jnp.zeros((studies, width, width)), cell_gram, jnp.zeros((studies, width, variables)), jnp.zeros(()))
    return jax.lax.fori_loop(0, studies, add_study, zero)
