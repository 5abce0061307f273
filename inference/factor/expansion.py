"""Parameter expansion: a long step along the directions in which coordinate ascent crawls.

Adding E_mk u_m to score k, and taking E_mk w_k from weight m, leaves the likelihood as it was. So
the scale and rotation of the factors, their split between shared and specific, and their overlap
with the covariates are all set by the priors alone, and updates that hold the scores or the weights
fixed barely move them. This takes one Newton step in E. It is only a proposal: the fitting loop
keeps it if the objective rises.
"""

import jax.numpy as jnp

from multistudy.inference.factor.moments import Moments
from multistudy.inference.factor.rows import Rows
from multistudy.inference.factor.state import SHARED, SPECIFIC, Block, State
from multistudy.inference.factor.updates import Sweep, pool
from multistudy.models import Prior
from multistudy.models.arrays import Array

LONGEST = 0.3  # of any entry of E


def expand(
    prior: Prior, rows: Rows, moments: Moments, origin: State, state: State, sweeps: dict[int, Sweep], reach: float
) -> State:
    """`state`, which `sweeps` made from `origin`, with its weights moved by `reach` times that step."""
    blocks, spans = list(state.blocks), state.spans
    # A larger score costs through its own prior, and through the doubt about its loadings.
    prices = {i: 1 + rows.average(state.precision, blocks[i].variance)[:, None] for i in (SHARED, SPECIFIC)}
    for target, sweep in sweeps.items():
        block, span = state.blocks[target], spans[target]
        copies, energy = len(block.mean), moments.gram[:, span, span].diagonal(0, 1, 2)
        # The prior's force on each weight, and how freely the weight moves: not at all in a spike.
        force, freedom = sweep.b - sweep.a * block.mean, sweep.a * sweep.columns.response
        stiffness, shift, stretch = sweep.a * (1 - freedom), jnp.zeros(()), None
        for source in state.sources(target):
            loadings, price = state.blocks[source].mean, prices[source]
            gradient = force @ loadings.mT - pool(moments.gram[:, span, spans[source]] * price, copies)
            curvature = (stiffness @ (loadings**2).mT).clip(0) + pool(energy[..., None] * price, copies)
            move = gradient / curvature
            if source == target:
                size = pool(rows.sizes, copies)[:, None]
                move = _paired(gradient, curvature, size[..., None])
                # Here, what the prior and the doubt add to the gradient and curvature in a column's scale.
                own = pool(energy, copies)
                push, spring = gradient.diagonal(0, 1, 2) + own, curvature.diagonal(0, 1, 2) - own
                eased = prior.easing(origin.blocks[target].hyper, block.hyper, sweep.columns)
                spring = spring + (force * block.mean).sum(2).clip(0) if eased is None else 2 * abs(push + eased)
                stretch = (size - own + push + (0 if eased is None else eased)) / (size + own + spring)
            shift = shift + (move.clip(-LONGEST, LONGEST) * block.active[..., None]) @ loadings
        block = block._replace(mean=block.mean - reach * freedom.clip(0, 1) * shift)
        blocks[target] = block if stretch is None else _rescaled(prior, block, reach * stretch.clip(-LONGEST, LONGEST))
    return state._replace(blocks=tuple(blocks))


def _paired(gradient: Array, curvature: Array, size: Array) -> Array:
    """Newton's step off the diagonal, where the scores' entropy, n log det(I + E), ties E_mk to E_km."""
    curvature = jnp.maximum(curvature, size) + 0.1 * size
    move = (gradient * curvature.mT - size * gradient.mT) / (curvature * curvature.mT - size**2)
    return move * (1 - jnp.eye(move.shape[-1]))


def _rescaled(prior: Prior, block: Block, stretch: Array) -> Block:
    """The block for scores that are exp(`stretch`) times as large."""
    factor = jnp.exp(-stretch * block.active)
    mean, variance = block.mean * factor[..., None], block.variance * factor[..., None] ** 2
    return Block(mean, variance, block.active, prior.rescale(block.hyper, factor))
