"""The updates of the weights and the noise, given the scores' moments. With `point`, they are EM's."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from multistudy.inference.factor.moments import Moments
from multistudy.inference.factor.rows import Rows
from multistudy.inference.factor.state import EFFECTS, SHARED, State, priors_of
from multistudy.models import FactorModel, Prior
from multistudy.models.arrays import Array
from multistudy.models.beliefs import Gamma
from multistudy.models.priors import Column
from multistudy.models.variates import Variates

NOISE_FLOOR = 1e-4  # of a standardised variable, under maximum likelihood


class Sweep(NamedTuple):
    """One block's update. Each weight met the likelihood exp(bφ − aφ²/2)."""

    a: Array  # (G, K, p)
    b: Array  # (G, K, p)
    columns: Column
    cost: Array  # (G, K): what each column and its hyperparameters take from the objective


def pool(values: Array, copies: int) -> Array:
    """Sum over the studies (the first axis), if they share a block."""
    return values.sum(0, keepdims=True) if copies == 1 else values


def sweep_block(
    prior: Prior, rows: Rows, moments: Moments, state: State, index: int, point: bool, variates: Variates | None = None
) -> Sweep:
    """Update a block's columns in turn, each for all variables and all its copies at once. `variates` draw them."""
    block, spans = state.blocks[index], state.spans
    copies, conditional = len(block.mean), prior.conditional(block.hyper, block.active, point)
    a = pool(state.precision[:, None] * moments.energy(rows)[:, spans[index]], copies)
    normals = variates.normal(a.shape[1], conditional.normals, copies, a.shape[2]) if variates else None

    def update(k: Array, mean: Array) -> tuple[Array, Column]:
        left = moments.cross[:, spans[index].start + k]
        for other, span in enumerate(spans):
            if span.stop > span.start:
                weights = mean if other == index else state.blocks[other].mean
                left -= moments.explained(rows, spans[index].start + k, span, weights)
        b = pool(state.precision * left, copies) + a[:, k] * mean[:, k]
        given = jax.tree.map(lambda leaf: leaf[:, k], conditional)
        if normals is not None:
            column = given.draw(a[:, k], b, normals[k])
        else:
            column = given.mode(a[:, k], b, mean[:, k]) if point else given.posterior(a[:, k], b)
        return b, jax.tree.map(lambda part: jnp.where(block.active[:, k], part.T, 0.0).T, column)

    def store(k: Array, done: tuple[Array, Column]) -> tuple[Array, Column]:
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_index_in_dim(whole, part, k, 1), done, update(k, done[1].mean)
        )

    zeros = jnp.zeros_like(a)
    blank = Column(block.mean, zeros, zeros, zeros, zeros, jnp.zeros(block.active.shape))
    b, columns = jax.lax.fori_loop(0, block.active.sum(1).max(), store, (zeros, blank))
    cost = columns.cost + jnp.where(block.active, prior.cost(block.hyper, block.active, point), 0.0)
    return Sweep(a, b, columns, cost)


def update_weights(
    model: FactorModel, rows: Rows, moments: Moments, state: State, point: bool, frozen: bool
) -> tuple[State, dict[int, Sweep]]:
    """Sweep each block that has columns, and update its prior. With `frozen`, only the studies' own blocks."""
    sweeps = {}
    for index, prior in enumerate(priors_of(model)):
        block = state.blocks[index]
        if block.mean.size and not (frozen and index in (EFFECTS, SHARED)):
            sweeps[index] = sweep = sweep_block(prior, rows, moments, state, index, point)
            hyper = prior.learn(block.hyper, sweep.columns, block.active)
            block = block._replace(mean=sweep.columns.mean, variance=sweep.columns.variance, hyper=hyper)
            state = state.with_block(index, block)
    return state, sweeps


def residual_squares(rows: Rows, moments: Moments, state: State) -> Array:
    """E Σ_i (x_ij − u_i'w_j)² for each study and variable."""
    energy = moments.energy(rows)

    def change(study: Array) -> Array:
        mean, variance, _ = state.of_study(study)
        explained = mean * (moments.cross[study] + moments.unexplained(rows, study, mean))
        return (energy[study] * variance - explained).sum(0)

    return (rows.squares + jax.lax.map(change, jnp.arange(len(energy)))).clip(0)


def update_noise(model: FactorModel, rows: Rows, squares: Array) -> Gamma:
    """The belief about each precision, given the `residual_squares`."""
    if model.flat:
        counts = rows.counts + 1e-12  # a variable that a study never measured stays at the floor
        return Gamma(counts / 2, squares.clip(NOISE_FLOOR * counts) / 2)
    shape, rate = model.noise_prior
    return Gamma(shape + rows.counts / 2, rate + squares / 2)


def noise_objective(model: FactorModel, rows: Rows, squares: Array, noise: Gamma, point: bool) -> Array:
    """The expected log-likelihood of the cells, less the cost of the noise."""
    log = noise.expected_log(point)
    fit = (rows.counts * (log - math.log(2 * math.pi)) - noise.mean * squares) / 2
    return (fit if model.flat else fit - noise.cost(*model.noise_prior, point)).sum()
