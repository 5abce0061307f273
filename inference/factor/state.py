"""What the factor engines carry from step to step.

Each row is a regression on u = (1, v, f, l): a constant, the covariates, and the shared and specific
scores. The weights on those four parts are four blocks that differ only in their priors and in
whether the studies share them. M is the length of u.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.factor.rows import Rows
from multistudy.models import FactorModel, Prior
from multistudy.models.arrays import Array
from multistudy.models.factor import MAX_FACTORS

MEANS, EFFECTS, SHARED, SPECIFIC = range(4)
SITES = ("means", "effects", "loadings", "specific_loadings")
CAPACITIES = (0, 4, 8, 16, 32, 48, 64, 96, MAX_FACTORS)


class Block(NamedTuple):
    """Columns of weights. Unused columns are zero, come last, and add nothing to the objective."""

    mean: Array  # (G, K, p)
    variance: Array  # (G, K, p)
    active: Array  # (G, K)
    hyper: Any  # the prior's own

    def columns(self) -> list[np.ndarray]:
        """The means of the columns in use, for each of the G copies."""
        return [mean[active] for mean, active in zip(np.asarray(self.mean), np.asarray(self.active), strict=True)]


class State(NamedTuple):
    blocks: tuple[Block, ...]
    precision: Array  # (S, p): E τ

    @property
    def ranks(self) -> tuple[int, tuple[int, ...]]:
        """The number of shared factors, and of each study's own."""
        shared, specific = (np.asarray(block.active).sum(1).tolist() for block in self.blocks[SHARED:])
        return shared[0], tuple(specific)

    @property
    def spans(self) -> list[slice]:
        """Where each block lies in u."""
        ends = np.cumsum([0, *(block.mean.shape[1] for block in self.blocks)]).tolist()
        return [slice(ends[i], ends[i + 1]) for i in range(len(self.blocks))]

    def sources(self, index: int) -> list[int]:
        """The blocks of loadings that a block's weights can trade with. A shared one must stay alike in all studies."""
        allowed = [SHARED] if index in (EFFECTS, SHARED) else [SHARED, SPECIFIC]
        return [source for source in allowed if self.blocks[source].mean.size]

    def with_block(self, index: int, block: Block) -> "State":
        return self._replace(blocks=(*self.blocks[:index], block, *self.blocks[index + 1 :]))

    def narrowed(self, shared: int, specific: int) -> "State":
        """With room for at most so many columns of loadings."""
        blocks = zip(self.blocks, (None, None, shared, specific), strict=True)
        return self._replace(blocks=tuple(jax.tree.map(itemgetter(np.s_[:, :k]), block) for block, k in blocks))

    def of_study(self, study: Any) -> tuple[Array, Array, Array]:
        """One study's weight means and variances (M, p), and its noise precisions (p,)."""
        xp = self.precision.__array_namespace__()
        copies = [(block, 0 if len(block.mean) == 1 else study) for block in self.blocks]
        mean = xp.concat([block.mean[copy] for block, copy in copies])
        return mean, xp.concat([block.variance[copy] for block, copy in copies]), self.precision[study]


def priors_of(model: FactorModel) -> tuple[Prior, ...]:
    """The prior of each block."""
    return (model.coefficient_prior,) * 2 + (model.loading_prior,) * 2


def capacity(count: int) -> int:
    """Room for `count` columns. Few sizes occur, so adding or dropping one seldom compiles anything."""
    return next(size for size in CAPACITIES if size >= count)


def snug(count: int) -> int:
    """Closer room, for work that is costly enough to repay more compiles."""
    step = max(capacity(count) // 4, 2)
    return -(-count // step) * step


def empty_state(rows: Rows, noise: np.ndarray) -> State:
    """No factors, and the same `noise` variances in every study."""
    studies, variables = rows.squares.shape
    blocks = []
    for shape in [(studies, 1), (1, rows.terms), (1, 0), (studies, 0)]:
        zeros = np.zeros((*shape, variables))
        blocks.append(Block(zeros, zeros, np.ones(shape, bool), ()))
    return State(tuple(blocks), np.tile(1 / noise, (studies, 1)))


def with_loadings(
    model: FactorModel, rows: Rows, state: State, index: int, loadings: Sequence[np.ndarray], room: int = 0
) -> State:
    """`state` with new columns in one block of loadings, strongest first, and a fresh start for their prior."""
    width = max(capacity(max(room, *map(len, loadings))), state.blocks[index].mean.shape[1])
    if width == 0:
        return state
    mean = np.zeros((len(loadings), width, state.precision.shape[1]))
    for target, columns in zip(mean, loadings, strict=True):
        target[: len(columns)] = columns[np.argsort(-(columns**2).sum(1), kind="stable")]
    active = np.arange(width) < np.array([len(columns) for columns in loadings])[:, None]
    information = rows.counts * np.asarray(state.precision)
    error = 1 / (1 + (information.sum(0, keepdims=True) if len(loadings) == 1 else information))
    block = Block(mean, np.zeros_like(mean), active, model.loading_prior.start(mean, error[:, None]))
    return state.with_block(index, block)


def extrapolate(state: State, anchor: State, momentum: Array | float) -> State:
    """Go on past `state`, away from `anchor`: in a line for weights, and in ratio for positive values."""

    def in_ratio(now: Array, before: Array) -> Array:
        change = momentum * jnp.clip((now - before) / (now + before), -1 / 3, 1 / 3)
        return now * (1 + change) / (1 - change)  # nearly (now / before) ** momentum, and far quicker

    blocks = tuple(
        now._replace(
            mean=now.mean + momentum * (now.mean - before.mean), hyper=jax.tree.map(in_ratio, now.hyper, before.hyper)
        )
        for now, before in zip(state.blocks, anchor.blocks, strict=True)
    )
    return State(blocks, in_ratio(state.precision, anchor.precision))
