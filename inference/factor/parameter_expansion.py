"""Parameter expansion for EM and VI: a long step along the directions in which coordinate ascent crawls.

Adding E_mk u_m to score k, and taking E_mk w_k from weight m, leaves the likelihood as it was. So the
scale and rotation of the factors, their split between shared and specific, and their overlap with the
covariates are all set by the priors alone, and updates that hold the scores or the weights fixed barely
move them. This takes one Newton step in the matrix E. It is only a proposal: the loop keeps it if
the objective rises.
"""

import jax.numpy as jnp

from multistudy.inference.factor.m_step import Sweep
from multistudy.inference.factor.state import LOADINGS, Block, State, block_updates, pool_studies
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.inference.factor.updates import PriorUpdates
from multistudy.models.arrays import Array
from multistudy.models.factor import FactorModel

LONGEST = 0.3  # of any entry of E


def expand(
    model: FactorModel,
    totals: Totals,
    statistics: SufficientStats,
    before: State,
    state: State,
    sweeps: dict[str, Sweep],
    step_size: float,
) -> State:
    """`state`, which the `sweeps` made from `before`, with its weights moved by `step_size` times that step."""
    spans = state.spans
    # The objective has the term −z'Pz/2 for each row's scores: from their prior, and from their loadings' variances.
    score_prior = {name: state.score_precision_of(name) for name in LOADINGS}
    score_penalty = {}
    for name in LOADINGS:
        doubt = totals.per_row(state.precision * state.gain(name) ** 2, state.blocks[name].variance)
        if totals.working:
            # A cell's weight depends on its row's scores. Among many variables, ignoring that swamps the scale's step.
            moments = statistics.second_moments(totals)[:, spans[name]]
            weighted = (state.precision * state.gain(name) ** 2)[:, None] * state.blocks[name].variance * moments
            doubt = weighted.sum(2) / statistics.gram.diagonal(0, 1, 2)[:, spans[name]]
        score_penalty[name] = score_prior[name] + doubt[:, None] * jnp.eye(doubt.shape[1])
    expanded = state
    for name, sweep in sweeps.items():
        block = state.blocks[name]
        groups = len(block.mean)
        level = state.regressor_level(name)
        gram = statistics.gram[:, spans[name], spans[name]]
        squares = level**2 * gram.diagonal(0, 1, 2)

        # At the update, the likelihood's gradient balances the prior's. A weight in a spike has no mobility.
        a, b = sweep.likelihood
        prior_gradient = b - a * block.mean
        mobility = a * sweep.columns.sensitivity
        prior_curvature = a * (1 - mobility)

        shift = jnp.zeros(())
        log_scale = None
        for source in state.exchangeable_with(name):
            loadings = state.as_weights_of(name, source, state.blocks[source].mean)
            penalty = score_penalty[source]
            products = level[..., None] * statistics.gram[:, spans[name], spans[source]]
            gradient = prior_gradient @ loadings.mT - pool_studies(products @ penalty, groups)
            curvature = (prior_curvature @ (loadings**2).mT).clip(0) + pool_studies(
                squares[..., None] * penalty.diagonal(0, 1, 2)[:, None], groups
            )
            newton_step = gradient / curvature
            if source == name:
                rows = pool_studies(totals.sizes, groups)[:, None]
                newton_step = _rotation_step(gradient, curvature, rows[..., None])
                change = block_updates(model, name).scale_gradient_change(
                    before.blocks[name].hyper, block.hyper, sweep.columns
                )
                fixed_scale_curvature = (prior_gradient * block.mean).sum(2).clip(0)
                standard_squares = pool_studies((gram * score_prior[name]).sum(2), groups)
                log_scale = _scale_step(gradient, curvature, standard_squares, rows, change, fixed_scale_curvature)
            shift = shift + (newton_step.clip(-LONGEST, LONGEST) * block.active[..., None]) @ loadings

        block = block._replace(mean=block.mean - step_size * mobility.clip(0, 1) * shift)
        if log_scale is not None:
            block = _rescaled(block_updates(model, name), block, step_size * log_scale.clip(-LONGEST, LONGEST))
        expanded = expanded.with_block(name, block)
    return expanded


def _rotation_step(gradient: Array, curvature: Array, rows: Array) -> Array:
    """Newton's step off the diagonal of E, where the scores' entropy, n log det(I + E), ties E_mk to E_km."""
    curvature = jnp.maximum(curvature, rows) + 0.1 * rows
    step = (gradient * curvature.mT - rows * gradient.mT) / (curvature * curvature.mT - rows**2)
    return step * (1 - jnp.eye(step.shape[-1]))


def _scale_step(
    gradient: Array, curvature: Array, squares: Array, rows: Array, change: Array | None, fixed_scale_curvature: Array
) -> Array:
    """Newton's step in the logarithm of each score's scale: the diagonal of E.

    The scores' own prior and entropy give the gradient n − Σz², and the curvature n + Σz². The rest comes from
    the loadings. Where their prior learns a scale, which moves along, `change` is what its update took away.
    """
    from_loadings = gradient.diagonal(0, 1, 2) + squares
    if change is None:
        loadings_curvature = curvature.diagonal(0, 1, 2) - squares + fixed_scale_curvature
    else:
        from_loadings += change
        loadings_curvature = 2 * abs(from_loadings)
    return (rows - squares + from_loadings) / (rows + squares + loadings_curvature)


def _rescaled(updates: PriorUpdates, block: Block, log_scale: Array) -> Block:
    """The block for scores that are exp(`log_scale`) times as large."""
    factor = jnp.exp(-log_scale * block.active)
    mean = block.mean * factor[..., None]
    variance = block.variance * factor[..., None] ** 2
    return Block(mean, variance, block.active, updates.rescale(block.hyper, factor))
