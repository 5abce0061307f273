"""A pass over the rows: the update of all their scores, of which only the `Moments` are kept."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.factor.moments import Moments
from multistudy.inference.factor.rows import Rows, among
from multistudy.inference.factor.scores import cholesky, infer_scores
from multistudy.inference.factor.state import SHARED, State, snug
from multistudy.models.arrays import Array

COSTLY = 2**26  # multiplications in a pass on a CPU, from which leaving out unused columns repays a compile


class Jitter(NamedTuple):
    """What turns beliefs about the scores into a draw."""

    normals: Array  # (rows + height, Q)
    hidden: Array | None  # (S, Q, Q): a root of the squares of such normals, over the rows that condensing removed


def expect(rows: Rows, state: State, jitter: Jitter | None = None) -> Moments:
    """The moments of the updated scores, found a tile at a time. With `jitter`, those of one draw."""
    known, width = state.spans[SHARED].start, state.spans[-1].stop
    lower = np.tril_indices(width)

    def of_tile(study: Array, start: Array, stop: Array, weights: tuple[Array, Array, Array], gaps: bool) -> Moments:
        x, design, observed, normals = jax.tree.map(
            lambda part: jax.lax.dynamic_slice_in_dim(part, start, rows.height),
            (rows.x, rows.design, rows.observed if gaps else None, jitter and jitter.normals),
        )
        inside = (start + jnp.arange(rows.height) < stop)[:, None]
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
        weights, split = state.of_study(study), rows.splits[study]

        def add(total: Moments, first: Array, stop: Array) -> Moments:
            def add_tile(tile: Array, total: Moments) -> Moments:
                part = of_tile(study, first + tile * rows.height, stop, weights, gaps=total.cell_gram is not None)
                return jax.tree.map(jnp.add, total, part)

            return jax.lax.fori_loop(0, -((first - stop) // rows.height), add_tile, total)

        zero = Moments(jnp.zeros((width, width)), None, jnp.zeros_like(weights[0]), jnp.zeros(()))
        total = add(zero, rows.bounds[study], split)
        if rows.observed is None:
            return total
        cell_gram = total.gram[lower][:, None].repeat(len(rows.gapped), 1)
        return add(total._replace(cell_gram=cell_gram), split, rows.bounds[study + 1])

    moments = jax.lax.map(of_study, jnp.arange(len(rows.sizes)))
    return moments._replace(cost=moments.cost.sum())


def widths_for(rows: Rows, state: State) -> tuple[int, ...]:
    """How many shared and specific columns a pass works on: all if it is cheap, and else few beyond those in use."""
    width = state.spans[-1].stop
    # An incomplete row also needs the products of pairs of columns, and an inversion, whose steps are slower.
    each = rows.x.shape[1] + rows.incomplete * width * (len(rows.gapped) + 8 * width)
    if len(rows.x) * each * width < COSTLY * (1 if jax.default_backend() == "cpu" else 2**10):
        return tuple(block.mean.shape[1] for block in state.blocks[SHARED:])
    shared, specific = state.ranks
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
