"""The M-step: the update of the weights, given the scores' sufficient statistics.

The weights are the coefficients of u = (1, v, f, l): the means, the covariates' effects, and the shared and the
specific loadings. Each of the four is a block, of shape (G, K, p): see `state.py`. The noise is in `updates/noise.py`.

With all else held fixed, weight w_kj has the likelihood exp(b w − a w²/2), where

    a = Σ_s τ_sj Σ_i E u_k²
    b = Σ_s τ_sj Σ_i E u_k (x_ij − Σ_{m≠k} u_m w_mj)

summed over the studies that share it. Where a study has gains, they multiply its u.
Each engine combines that with the weight's prior in its own way:
EM takes the mode, VI the optimal factor, and the Gibbs sampler a draw. Those formulas are in `updates/`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from multistudy.inference.factor.state import EFFECTS, State, block_updates, pool_studies
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.inference.factor.updates import Column, Hyperparameters, NaturalParameters
from multistudy.inference.factor.updates.base import Conditional
from multistudy.models.arrays import Array
from multistudy.models.factor import FactorModel

# From a column's prior, its likelihood, its current values and its number, to its new values.
ColumnUpdate = Callable[[Conditional, NaturalParameters, Array, Array], Column]


class Sweep(NamedTuple):
    """The outcome of one block's update."""

    likelihood: NaturalParameters  # (G, K, p)
    columns: Column
    kl_divergence: Array  # (G, K): of each column with its hyperparameters


def sweep_columns(
    totals: Totals, statistics: SufficientStats, state: State, name: str, prior: Conditional, update: ColumnUpdate
) -> tuple[NaturalParameters, Column]:
    """Update the columns of the block `name` in turn, each for all the variables and studies at once.

    Returns the likelihood that each weight met, and the new columns.
    """
    block = state.blocks[name]
    spans = state.spans
    groups = len(block.mean)
    gains = {other: state.gain(other) for other in spans}
    a = pool_studies(
        (state.precision * gains[name] ** 2)[:, None] * statistics.second_moments(totals)[:, spans[name]], groups
    )

    def update_column(k: Array, mean: Array) -> tuple[Array, Column]:
        place = spans[name].start + k
        residual = statistics.cross[:, place]
        for other, weights in state.with_block(name, block._replace(mean=mean)).blocks.items():
            if weights.width:
                residual -= gains[other] * statistics.fitted_cross(totals, place, spans[other], weights.mean)
        if state.batch_prior is not None and totals.terms:
            slope = state.batch_prior.slope[None]
            residual -= (gains[EFFECTS] - 1) * statistics.fitted_cross(totals, place, spans[EFFECTS], slope)
        b = pool_studies(state.precision * gains[name] * residual, groups) + a[:, k] * mean[:, k]

        own_prior = jax.tree.map(lambda leaf: leaf[:, k], prior)
        column = update(own_prior, NaturalParameters(a[:, k], b), mean[:, k], k)
        return b, jax.tree.map(lambda part: jnp.where(block.active[:, k], part.T, 0.0).T, column)

    def update_and_store(k: Array, done: tuple[Array, Column]) -> tuple[Array, Column]:
        new = update_column(k, done[1].mean)
        return jax.tree.map(lambda whole, part: jax.lax.dynamic_update_index_in_dim(whole, part, k, 1), done, new)

    zeros = jnp.zeros_like(a)
    before = Column(block.mean, zeros, zeros, zeros, zeros, jnp.zeros(block.active.shape))
    b, columns = jax.lax.fori_loop(0, block.active.sum(1).max(), update_and_store, (zeros, before))
    return NaturalParameters(a, b), columns


def update_weights(
    model: FactorModel,
    totals: Totals,
    statistics: SufficientStats,
    state: State,
    fixed: tuple[str, ...],
    update: ColumnUpdate,
    read_hyper: Callable[[Hyperparameters], Hyperparameters] = dict,
) -> tuple[State, dict[str, Sweep]]:
    """Sweep each block that has columns and is not `fixed`, and then update its hyperparameters.

    The weights see the hyperparameters through `read_hyper`: by default, as whole variational factors.
    """
    sweeps = {}
    for name, block in state.blocks.items():
        if name in fixed or not block.width:
            continue
        updates = block_updates(model, name)
        hyper = read_hyper(block.hyper)
        prior = updates.conditional(hyper, block.active)
        likelihood, columns = sweep_columns(totals, statistics, state, name, prior, update)
        of_hyper = jnp.where(block.active, updates.kl_divergence(hyper, block.active), 0.0)
        sweeps[name] = Sweep(likelihood, columns, columns.kl_divergence + of_hyper)

        hyper = updates.update(block.hyper, columns, block.active)
        state = state.with_block(name, block._replace(mean=columns.mean, variance=columns.variance, hyper=hyper))
    return state, sweeps


def residual_squares(totals: Totals, statistics: SufficientStats, state: State) -> Array:
    """E Σ_i (x_ij − u_i'w_j)² for each study and variable, which is what the noise's update needs."""
    second_moments = statistics.second_moments(totals)

    def change_from_squares(study: Array) -> Array:
        weights = state.of_study(study)
        explained = weights.mean * (statistics.cross[study] + statistics.residual_cross(totals, study, weights.mean))
        return (second_moments[study] * weights.variance - explained).sum(0)

    return (totals.squares + jax.lax.map(change_from_squares, jnp.arange(len(second_moments)))).clip(0)
