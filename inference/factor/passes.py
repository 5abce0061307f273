"""A pass over the rows: the update of all their scores, of which only the `Moments` are kept."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...models.arrays import Array
from .moments import Moments
from .rows import Rows, among
from .scores import cholesky, infer_scores
from .state import SHARED, State, snug

COSTLY = 2**26  # multiplications in a pass, from which leaving out unused columns repays a compile


class Jitter(NamedTuple):
    """What turns beliefs about the scores into a draw."""

    normals: Array  # (rows + height, Q)
    hidden: Array | None  # (S, Q, Q): a root of the squares of such normals, over the rows that condensing removed


def expect(rows: Rows, state: State, jitter: Jitter | None = None) -> Moments:
    """The moments of the updated scores, found a tile at a time. With `jitter`, those of one draw."""
    known, width = state.spans[SHARED].start, state.spans[-1].stop
    lower = np.tril_indices(width)

    def of_tile(study: Array, start: Array, weights: tuple[Array, Array, Array]) -> Moments:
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
            root = cholesky(scores.covariance) @ jitter.hidden[study] * (start == rows.bounds[study])
            spread = root @ root.mT
        spread = jnp.pad(spread.T, [(known, 0), (known, 0), (0, 0)])
        gram, cell_gram = u.T @ u + spread.sum(2), None
        if observed is not None:
            squares = u.T[lower[0]] * u.T[lower[1]] + spread[lower]
            cell_gram = squares @ among(observed, rows.gapped).astype(x.dtype)
        cost = (gram.diagonal()[known:].sum() + count @ (scores.log_precision - width + known)) / 2
        return Moments(gram, cell_gram, u.T @ x, cost)

    def of_study(study: Array) -> Moments:
        first, weights = rows.bounds[study], state.of_study(study)

        def add_tile(tile: Array, total: Moments) -> Moments:
            return jax.tree.map(jnp.add, total, of_tile(study, first + tile * rows.height, weights))

        cell_gram = None if rows.observed is None else jnp.zeros((len(lower[0]), len(rows.gapped)))
        zero = Moments(jnp.zeros((width, width)), cell_gram, jnp.zeros_like(weights[0]), jnp.zeros(()))
        return jax.lax.fori_loop(0, -((first - rows.bounds[study + 1]) // rows.height), add_tile, zero)

    moments = jax.lax.map(of_study, jnp.arange(len(rows.sizes)))
    return moments._replace(cost=moments.cost.sum())


def widths_for(rows: Rows, state: State) -> tuple[int, ...]:
    """How many shared and specific columns a pass works on: all if it is cheap, and else few beyond those in use."""
    (shared, specific), width = state.ranks, state.spans[-1].stop
    each = rows.x.shape[1] + (0 if rows.observed is None else width * (len(rows.gapped) + width) // 2)
    if len(rows.x) * each * width < COSTLY:
        return tuple(block.mean.shape[1] for block in state.blocks[SHARED:])
    return snug(shared), snug(max(specific))


@partial(jax.jit, static_argnames="widths")
def expect_within(rows: Rows, state: State, widths: tuple[int, ...]) -> Moments:
    """`expect`, without the work on columns beyond `widths`, which must be unused."""
    narrow = state.narrowed(*widths)
    blocks = zip(state.blocks, narrow.blocks, strict=True)
    present = np.concat([np.arange(block.mean.shape[1]) < part.mean.shape[1] for block, part in blocks])
    moments = expect(rows, narrow)
    return moments if present.all() else moments.widened(present)


def pass_over(rows: Rows, state: State) -> Moments:
    return expect_within(rows, state, widths_for(rows, state))
