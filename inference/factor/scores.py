"""The update of the scores, and the sums over rows that every other update reads."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from ...models.arrays import Array
from .rows import AXIS, Rows
from .state import SHARED, State


class Scores(NamedTuple):
    """Normal beliefs about the scores (f, l) of some rows. Complete rows share one covariance."""

    mean: Array  # (…, rows, Q)
    covariance: Array  # (…, rows or 1, Q, Q)
    log_precision: Array  # (…, rows or 1): the log determinant of its inverse
    pull: Array  # (…, rows, Q): that inverse times the mean

    def draw(self, normals: Array) -> Array:
        return self.mean + _apply(_cholesky(self.covariance), normals)


class Jitter(NamedTuple):
    """What turns beliefs about the scores into a draw."""

    normals: Array  # (rows + height, Q)
    hidden: Array | None  # (S, Q, Q): a root of the squares of such normals, over the rows that condensing removed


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

    def overlap(self, rows: Rows, study: Any, span: slice, weights: Array) -> Array:
        """Σ_ij u_k w_kj u_m w_mj in one study, (K, K), for the `weights` (K, p) of the scores at `span`."""
        gram = self.gram[study, span, span]
        whole = gram * (weights @ weights.T)
        if self.cell_gram is None:
            return whole
        part = weights[:, rows.gapped]
        return whole + ((self.cell_gram[study, span, span] - gram[..., None]) * part * part[:, None]).sum(2)

    def rescaled(self, span: slice, factor: Array) -> "Moments":
        """For scores at `span` that are `factor` (G, K) times as large."""
        each = jnp.ones(self.gram.shape[:2]).at[:, span].set(factor)[..., None]
        pairs = each * each.mT
        cell_gram = None if self.cell_gram is None else self.cell_gram * pairs[..., None]
        return Moments(self.gram * pairs, cell_gram, self.cross * each, self.cost)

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

    `mean` and `variance` (…, M, p) describe the study's weights, and `x` is zero where not `observed`.
    Compiled callers must list the `gapped` variables, among which all the missing cells lie.
    """
    xp, known = x.__array_namespace__(), design.shape[1]
    weighted, doubt = (part[..., known:, :] * precision[..., None, :] for part in (mean, variance))
    products, spread = (weighted @ mean.mT)[..., None, :, :], doubt.sum(-1)[..., None, :]
    if observed is not None:
        gapped = np.flatnonzero(~observed.all(0)) if gapped is None else gapped
        gone = (~observed[:, gapped]).astype(x.dtype)
        pairs = weighted[..., gapped][..., None, :] * mean[..., gapped][..., None, :, :]
        products, spread = products - project(gone, pairs, 2), spread - project(gone, doubt[..., gapped])
    inverse = products[..., known:] + xp.eye(weighted.shape[-2]) * (1 + spread[..., None])
    covariance, log_precision = _invert(inverse)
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


def _cholesky(matrices: Array) -> Array:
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


def expect(rows: Rows, state: State, jitter: Jitter | None = None) -> Moments:
    """Update all scores, a tile at a time, and keep only their sums. With `jitter`, those of one draw."""
    if rows.mesh is not None:

        def summed(tiles: Any, totals: Rows, state: State) -> Moments:
            return jax.lax.psum(expect(totals.with_tiles(tiles), state), AXIS)

        specs = PartitionSpec(AXIS), PartitionSpec(), PartitionSpec()
        over_devices = jax.shard_map(summed, mesh=rows.mesh, in_specs=specs, out_specs=specs[1], check_vma=False)
        return over_devices(rows.tiles, rows.with_tiles((None,) * 4), state)
    studies, variables = rows.squares.shape
    known, width = state.spans[SHARED].start, state.spans[-1].stop

    def add_tile(total: Moments, study: Array, start: Array, weights: tuple[Array, Array, Array]) -> Moments:
        x, design, observed, normals = jax.tree.map(
            lambda part: jax.lax.dynamic_slice_in_dim(part, start, rows.height),
            (rows.x, rows.design, rows.observed, jitter and jitter.normals),
        )
        inside = (start + jnp.arange(rows.height) < rows.bounds[study + 1])[:, None]
        scores = infer_scores(x, design, observed, *weights, rows.gapped)
        u = jnp.concat([design, scores.mean if jitter is None else scores.draw(normals)], axis=1) * inside
        # The squared constant counts rows, also where they were condensed.
        count = u[:, 0] ** 2 if observed is not None else (u[:, 0] ** 2).sum(keepdims=True)
        spread = count[:, None, None] * scores.covariance * (jitter is None)
        if jitter is not None and jitter.hidden is not None:
            root = _cholesky(scores.covariance) @ jitter.hidden[study] * (start == rows.bounds[study])
            spread = root @ root.mT
        spread = jnp.pad(spread, [(0, 0), (known, 0), (known, 0)])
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
