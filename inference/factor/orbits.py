"""Parameter expansion for the sampler: moves of scores and weights together that leave the likelihood alone.

They follow the directions of `expansion.py`. Each is a Metropolis step along the orbit of a group,
with its Jacobian (Liu and Sabatti 2000), so the posterior is invariant. The scores are drawn afresh
in the next sweep, so only their moments are carried from move to move.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from multistudy.inference.factor.moments import Moments
from multistudy.inference.factor.rows import Rows
from multistudy.inference.factor.state import SHARED, Block, State
from multistudy.inference.factor.updates import pool
from multistudy.models import Prior
from multistudy.models.arrays import Array, reordered
from multistudy.models.variates import Variates

TURNS = 6  # rounds of rotations in a sweep


def rescale(
    variates: Variates, prior: Prior, rows: Rows, moments: Moments, state: State, index: int, included: Array
) -> tuple[State, Moments]:
    """Multiply each score by exp(t), and divide its loadings and their learned scale by the same.

    Loadings in a spike would resist, so they stay, and the likelihood changes a little.
    """
    block, span = state.blocks[index], state.spans[index]
    copies, held = len(block.mean), block.mean * (1 - included)
    energy, size = pool(moments.gram[:, span, span].diagonal(0, 1, 2), copies), pool(rows.sizes, copies)[:, None]

    def likelihood_terms(study: Array) -> tuple[Array, Array]:
        (mean, _, precision), own = state.of_study(study), held[study % copies]
        slope = (moments.unexplained(rows, study, mean)[span] * own) @ precision
        return slope, moments.overlap(rows, study, span, own * jnp.sqrt(precision))

    slope, curvature = (pool(part, copies) for part in jax.lax.map(likelihood_terms, jnp.arange(len(rows.sizes))))

    def moved(t: Array) -> Block:
        factor = jnp.exp(-t)
        mean = held + (block.mean - held) * factor[..., None]
        return block._replace(mean=mean, hyper=prior.rescale(block.hyper, factor))

    def log_density(t: Array) -> Array:
        new = moved(t)
        # The hyperparameters' cost is in log coordinates, where the move is a shift and has no Jacobian.
        total = prior.conditional(new.hyper, new.active, True).log_prob(new.mean, included)
        total += t * (size - included.sum(2)) - energy * jnp.exp(2 * t) / 2 - prior.cost(new.hyper, new.active, True)
        if prior.sparse:
            total += jnp.expm1(t) * (slope - (curvature * jnp.expm1(t)[:, None]).sum(2) / 2)
        return jnp.where(block.active, total, 0.0).sum(1)

    t = _newton_step(variates, log_density, block.active)
    return state.with_block(index, moved(t)), moments.rescaled(span, jnp.exp(t))


def _newton_step(variates: Variates, log_density: Callable[[Array], Array], free: Array) -> Array:
    """A Metropolis step from zero in the `free` entries (G, K), for a nearly separable `log_density` (G,)."""
    normals = variates.normal(*free.shape)

    def gradient(t: Array) -> tuple[Array, Array]:
        value, pullback = jax.vjp(log_density, t)
        return value, pullback(jnp.ones(len(t)))[0]

    def leg(here: jax.Array, back: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        """Out to a proposal, and then back to zero. Gives the log of density times proposal density."""
        (value, slope), (_, bend) = jax.jvp(gradient, (here,), (free * 1.0,))
        precision = abs(bend) + 1
        centre = here + (slope / precision).clip(-1, 1)  # far from the mode, a whole step would overshoot
        there = jnp.where(free & ~back, centre + normals / jnp.sqrt(precision), 0.0)
        proposal = jnp.where(free, jnp.log(precision) - precision * (there - centre) ** 2, 0.0).sum(1) / 2
        return there, (there, value + proposal)

    legs: Any = jax.lax.scan(leg, jnp.zeros(free.shape), jnp.array([False, True]))[1]
    (proposal, _), (out, back) = legs
    return jnp.where(variates.accepts(back - out)[:, None], proposal, 0.0)


def shear(
    variates: Variates, prior: Prior, gram: Array, state: State, index: int, included: Array
) -> tuple[State, Array]:
    """For each column k of a block, add e_m u_k to every other score m, and take Σ e_m w_m from its weights.

    The vector e is drawn as if the weights' prior were Normal. Metropolis corrects for the difference.
    """
    block, spans = state.blocks[index], state.spans
    copies, width, variables = block.mean.shape
    if not (sources := state.sources(index)):
        return state, gram
    span = slice(spans[SHARED].start, spans[sources[-1]].stop)
    places, conditional = jnp.arange(span.start, span.stop), prior.conditional(block.hyper, block.active, True)
    normals, uniforms = variates.normal(width, copies, len(places), 1), variates.uniform(width, copies)

    def update(k: Array, carried: tuple[jax.Array, jax.Array]) -> tuple[Array, Array]:
        (mean, gram), place = carried, spans[index].start + k
        given, old = jax.tree.map(lambda leaf: leaf[:, k], conditional), mean[:, k]
        parts = [mean if source == index else state.blocks[source].mean for source in sources]
        others = jnp.concat([jnp.broadcast_to(w, (copies, w.shape[1], variables)) for w in parts], axis=1)
        others, stiffness = others * (places != place)[:, None], given.stiffness(included[:, k])
        own, pulled = pool(gram[:, place], copies), others * stiffness[:, None]
        root = jnp.linalg.cholesky(pulled @ others.mT + own[:, place, None, None] * jnp.eye(len(places)))
        half = solve_triangular(root, pulled @ old[..., None] - own[:, span, None], lower=True)
        e = solve_triangular(root, half + normals[k], trans=1, lower=True)[..., 0] * (places != place)

        def remainder(weights: Array) -> Array:
            return given.log_prob(weights, included[:, k]) + (stiffness * weights**2).sum(1) / 2

        new = old - (e[..., None] * others).sum(1)
        taken = (block.active[:, k] & (jnp.log(uniforms[k]) < remainder(new) - remainder(old)))[:, None]
        e = jnp.zeros(gram.shape[:2]).at[:, span].set(jnp.where(taken, e, 0.0))
        gram = gram + e[..., None] * gram[:, place, None]
        return mean.at[:, k].set(jnp.where(taken, new, old)), gram + gram[:, :, place, None] * e[:, None]

    mean, gram = jax.lax.fori_loop(0, block.active.sum(1).max(), update, (block.mean, gram))
    return state.with_block(index, block._replace(mean=mean)), gram


def rotate(variates: Variates, prior: Prior, block: Block, included: Array) -> Block:
    """Turn pairs of columns by random angles. The scores' prior is indifferent, so the angles can be large."""
    conditional, rank = prior.conditional(block.hyper, block.active, True), jnp.arange(block.active.shape[1])
    count, stiffness = block.active.sum(1, keepdims=True).clip(1), conditional.stiffness(included)
    first = (variates.uniform(len(count), 1) * count).astype(int)
    normals, uniforms = variates.normal(TURNS, *block.active.shape), variates.uniform(TURNS, *block.active.shape)

    def turn(step: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
        (mean, density), partner = carried, jnp.where(block.active, (first + step - rank) % count, rank)
        other = partial(reordered, order=partner)

        def agreed(values: Array) -> Array:
            return jnp.where(rank < partner, values, other(values))

        # No rotation of the pair changes this bound on the curvature, so the proposal is symmetric.
        curvature = (abs(stiffness - other(stiffness)) * (mean**2 + other(mean) ** 2)).sum(2)
        angle = (3 * agreed(normals[step]) * jnp.sign(partner - rank) / jnp.sqrt(curvature + 4))[..., None]
        turned = jnp.cos(angle) * mean + jnp.sin(angle) * other(mean)
        gain = (new := conditional.log_prob(turned, included)) - density
        taken = jnp.log(agreed(uniforms[step])) < gain + other(gain)
        return jnp.where(taken[..., None], turned, mean), jnp.where(taken, new, density)

    start = block.mean, conditional.log_prob(block.mean, included)
    return block._replace(mean=jax.lax.fori_loop(0, TURNS, turn, start)[0])


def exchange(variates: Variates, prior: Prior, block: Block, included: Array) -> tuple[Block, Array]:
    """Swap two columns. Their places differ a little in prior, and no small step leads from one order to another."""
    rank = jnp.arange(block.active.shape[1])
    first, second = (variates.uniform(2, len(block.mean), 1) * block.active.sum(1, keepdims=True)).astype(int)
    order = jnp.where(rank == first, second, jnp.where(rank == second, first, rank))
    before, after = (prior.cost(own, block.active, True) for own in (block.hyper, prior.reorder(block.hyper, order)))
    order = jnp.where(variates.accepts(jnp.where(block.active, before - after, 0.0).sum(1))[:, None], order, rank)
    hyper = prior.reorder(block.hyper, order)
    return block._replace(mean=reordered(block.mean, order), hyper=hyper), reordered(included, order)
