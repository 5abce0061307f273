"""Room for more columns than are in use, so that adding or dropping one seldom compiles anything."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import (
    EFFECTS,
    MEANS,
    SHARED,
    SPECIFIC,
    Block,
    State,
    beside_identity,
    block_updates,
    pool_studies,
)
from multistudy.inference.factor.statistics import Totals
from multistudy.models.arrays import Array
from multistudy.models.batch_effects import BatchEffects
from multistudy.models.factor import MAX_FACTORS, FactorModel

CAPACITIES = (0, 4, 8, 16, 32, 48, 64, 96, MAX_FACTORS)


def capacity(columns: int) -> int:
    """The usual room for so many `columns`."""
    return next(size for size in CAPACITIES if size >= columns)


def fitted_width(columns: int) -> int:
    """Less room for so many `columns` than `capacity` gives, for work that is costly enough to repay more compiles."""
    step = max(capacity(columns) // 4, 2)
    return math.ceil(columns / step) * step


def empty_state(totals: Totals, noise: np.ndarray) -> State:
    """No factors, no means or effects, and the same `noise` variances in every study."""
    studies, variables = totals.squares.shape

    def zeros(groups: int, width: int) -> Block:
        weights = np.zeros((groups, width, variables))
        return Block(weights, weights, np.ones((groups, width), bool), {})

    precision = np.tile(1 / noise, (studies, 1))
    return State(zeros(studies, 1), zeros(1, totals.terms), zeros(1, 0), zeros(studies, 0), precision)


def with_loadings(
    model: FactorModel, totals: Totals, state: State, name: str, loadings: Sequence[np.ndarray], room: int = 0
) -> State:
    """`state` with new `loadings` for each of a block's G, strongest first, and a fresh start for their prior."""
    ranks = np.array([len(columns) for columns in loadings])
    width = max(capacity(max(room, int(ranks.max()))), state.blocks[name].width)
    if width == 0:
        return state
    mean = np.zeros((len(loadings), width, totals.variables))
    for target, columns in zip(mean, loadings, strict=True):
        target[: len(columns)] = columns[np.argsort(-(columns**2).sum(1), kind="stable")]
    information = totals.counts * np.asarray(state.precision * state.gain(name) ** 2)
    if name == SHARED and state.batch is not None:
        information = information * np.exp(state.batch.factor_level)
        identities = np.tile(np.eye(width), (len(state.precision), 1, 1))
        state = state._replace(batch=state.batch._replace(factor_precision=identities))
    sampling_variance = 1 / (1 + pool_studies(information, len(loadings)))
    hyper = block_updates(model, name).init(mean, np.asarray(sampling_variance[:, None]))
    return state.with_block(name, Block(mean, np.zeros_like(mean), np.arange(width) < ranks[:, None], hyper))


def in_use(arrays: Any, active: Array, axis: int = 0) -> Any:
    """A pytree of arrays with the axes (G, K) from `axis` on, with just the `active` columns along one axis."""
    used = np.flatnonzero(active)

    def unpadded(leaf: Array) -> Array:
        return leaf.reshape(*leaf.shape[:axis], active.size, *leaf.shape[axis + 2 :]).take(used, axis)

    return jax.tree.map(unpadded, arrays)


def unpadded_gram(gram: Array, state: State) -> np.ndarray:
    """`gram` (S, M, M) without the scores that no study uses."""
    used = np.flatnonzero(np.concat([np.asarray(block.active).any(0) for block in state.blocks.values()]))
    return np.asarray(gram).take(used, 1).take(used, 2)


def to_state(posterior: FactorPosterior) -> State:
    """An engine's state at a posterior's means, variances and variational factors."""
    structure = posterior.structure
    shared_width, specific_width = posterior.capacity
    actives = {
        MEANS: np.ones((structure.studies, 1), bool),
        EFFECTS: np.ones((1, len(posterior.estimate[EFFECTS])), bool),
        SHARED: np.arange(shared_width)[None] < structure.shared,
        SPECIFIC: np.arange(specific_width) < np.array(structure.specific)[:, None],
    }

    def block(name: str, active: np.ndarray) -> Block:
        def padded(values: np.ndarray, fill: float) -> np.ndarray:
            whole = np.full(active.shape + values.shape[1:], fill)
            whole[active] = values
            return whole

        hyper = jax.tree.map(lambda values: padded(values, 1.0), posterior.hyperparameters(name))
        return Block(padded(posterior.estimate[name], 0.0), padded(posterior.variance[name], 0.0), active, hyper)

    blocks = {name: block(name, active) for name, active in actives.items()}
    batch = BatchEffects.of(posterior.estimate)
    if batch is not None:
        batch = batch._replace(factor_precision=beside_identity(batch.factor_precision, shared_width))
    return State(**blocks, precision=posterior.estimate["precision"], batch=batch, batch_prior=posterior.batch_prior)
