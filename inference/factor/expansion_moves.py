"""Parameter expansion for the Gibbs sampler (PX-DA): moves of scores and weights that leave the likelihood alone.

They follow the directions of `parameter_expansion.py`. Each is a generalised Gibbs step: Metropolis along
the orbit of a group, with its Jacobian (Liu and Sabatti 2000), so the posterior is invariant. The scores are
drawn afresh in the next sweep, so only their sufficient statistics are carried from move to move.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from multistudy.inference.factor.state import SHARED, Block, State, pool_studies
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.inference.factor.updates.base import PriorUpdates, at_means, reordered
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array

ROTATIONS = 6  # rounds in a sweep


def rescale(
    pool: RandomPool,
    updates: PriorUpdates,
    totals: Totals,
    statistics: SufficientStats,
    state: State,
    name: str,
    included: Array,
) -> tuple[State, SufficientStats]:
    """Multiply each score of a block by exp(t), and divide its loadings and their learned scale by that.

    Loadings in a spike would resist, so they stay, and the likelihood changes a little.
    """
    block = state.blocks[name]
    span = state.spans[name]
    groups = len(block.mean)
    in_spike = block.mean * (1 - included)
    squares = pool_studies(statistics.gram[:, span, span] * state.score_precision_of(name), groups)
    gain = jnp.broadcast_to(state.gain(name), state.precision.shape)
    rows = pool_studies(totals.sizes, groups)[:, None]

    def likelihood_terms(study: Array) -> tuple[Array, Array]:
        """The log-likelihood is quadratic in exp(t) − 1, through the loadings that stay."""
        parameters = state.of_study(study)
        own = in_spike[study % groups] * gain[study]
        slope = (statistics.residual_cross(totals, study, parameters.mean)[span] * own) @ parameters.precision
        return slope, statistics.fitted_products(totals, study, span, own * jnp.sqrt(parameters.precision))

    by_study = jax.lax.map(likelihood_terms, jnp.arange(len(totals.sizes)))
    slope, curvature = (pool_studies(part, groups) for part in by_study)

    def moved(t: Array) -> Block:
        factor = jnp.exp(-t)
        mean = in_spike + (block.mean - in_spike) * factor[..., None]
        return block._replace(mean=mean, hyper=updates.rescale(block.hyper, factor))

    def log_density(t: Array) -> Array:
        new = moved(t)
        hyper = at_means(new.hyper)
        # The hyperparameters' prior is in log coordinates, where the move is a shift and has no Jacobian.
        log_prior = updates.conditional(hyper, new.active).log_prob(new.mean, included)
        log_prior -= updates.kl_divergence(hyper, new.active) + jnp.exp(t) * (squares * jnp.exp(t)[:, None]).sum(2) / 2
        total = log_prior + t * (rows - included.sum(2))
        if updates.prior.sparse:
            total += jnp.expm1(t) * (slope - (curvature * jnp.expm1(t)[:, None]).sum(2) / 2)
        return jnp.where(block.active, total, 0.0).sum(1)

    t = _metropolis_newton(pool, log_density, block.active)
    return state.with_block(name, moved(t)), statistics.rescaled(span, jnp.exp(t))


def _metropolis_newton(pool: RandomPool, log_density: Callable[[Array], Array], free: Array) -> Array:
    """A Metropolis step from zero in the `free` entries (G, K), for a nearly separable `log_density` (G,)."""
    normals = pool.normal(*free.shape)

    def value_and_gradient(t: Array) -> tuple[Array, Array]:
        value, pullback = jax.vjp(log_density, t)
        return value, pullback(jnp.ones(len(t)))[0]

    def propose(here: jax.Array, returning: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        """Go out to a proposal or, if `returning`, to zero. Also give the log of density times proposal density."""
        (value, gradient), (_, curvature) = jax.jvp(value_and_gradient, (here,), (free * 1.0,))
        precision = abs(curvature) + 1
        centre = here + (gradient / precision).clip(-1, 1)  # far from the mode, a whole step would overshoot
        there = jnp.where(free & ~returning, centre + normals / jnp.sqrt(precision), 0.0)
        log_proposal = jnp.where(free, jnp.log(precision) - precision * (there - centre) ** 2, 0.0).sum(1) / 2
        return there, (there, value + log_proposal)

    both_ways: Any = jax.lax.scan(propose, jnp.zeros(free.shape), jnp.array([False, True]))[1]
    (proposal, _), (forward, backward) = both_ways
    return jnp.where(pool.accepts(backward - forward)[:, None], proposal, 0.0)


def shear(
    pool: RandomPool, updates: PriorUpdates, gram: Array, state: State, name: str, included: Array
) -> tuple[State, Array]:
    """For each column k of a block, add e_m u_k to every other score m, and take Σ e_m w_m from its weights.

    The vector e is drawn as if the weights' prior were Normal. Metropolis corrects for the difference.
    """
    sources = state.exchangeable_with(name)
    if not sources:
        return state, gram
    block = state.blocks[name]
    groups, width, variables = block.mean.shape
    span = slice(state.spans[SHARED].start, state.spans[sources[-1]].stop)
    score_places = jnp.arange(span.start, span.stop)
    conditional = updates.conditional(at_means(block.hyper), block.active)
    normals = pool.normal(width, groups, len(score_places), 1)
    uniforms = pool.uniform(width, groups)
    level = state.regressor_level(name)
    score_precision = state.score_precision[:, : len(score_places), : len(score_places)]

    def update(k: Array, carried: tuple[jax.Array, jax.Array]) -> tuple[Array, Array]:
        mean, gram = carried
        place = state.spans[name].start + k
        prior = jax.tree.map(lambda leaf: leaf[:, k], conditional)
        prior_precision = prior.normal_precision(included[:, k])
        old = mean[:, k]
        parts = [mean if source == name else state.blocks[source].mean for source in sources]
        parts = [state.as_weights_of(name, source, part) for source, part in zip(sources, parts, strict=True)]
        others = jnp.concat([jnp.broadcast_to(w, (groups, w.shape[1], variables)) for w in parts], axis=1)
        moved = score_places != place
        others *= moved[:, None]

        # The Normal conditional of e, from the Normal stand-in for the weights' prior and from the scores' prior
        products = pool_studies(level[..., None] * score_precision @ gram[:, span, place, None], groups)
        squares = pool_studies((level**2 * gram[:, place, place, None])[..., None] * score_precision, groups)
        weighted = others * prior_precision[:, None]
        precision = weighted @ others.mT + jnp.where(moved[:, None] & moved, squares, jnp.eye(len(moved)))
        root = jnp.linalg.cholesky(precision)
        whitened_mean = solve_triangular(root, weighted @ old[..., None] - products, lower=True)
        e = solve_triangular(root, whitened_mean + normals[k], trans=1, lower=True)[..., 0] * moved
        new = old - (e[..., None] * others).sum(1)

        def log_prior_over_normal(weights: Array) -> Array:
            return prior.log_prob(weights, included[:, k]) + (prior_precision * weights**2).sum(1) / 2

        log_ratio = log_prior_over_normal(new) - log_prior_over_normal(old)
        accepted = (block.active[:, k] & (jnp.log(uniforms[k]) < log_ratio))[:, None]
        e = jnp.zeros(gram.shape[:2]).at[:, span].set(level * jnp.where(accepted, e, 0.0))
        gram = gram + e[..., None] * gram[:, place, None]
        gram = gram + gram[:, :, place, None] * e[:, None]
        return mean.at[:, k].set(jnp.where(accepted, new, old)), gram

    mean, gram = jax.lax.fori_loop(0, block.active.sum(1).max(), update, (block.mean, gram))
    return state.with_block(name, block._replace(mean=mean)), gram


def rotate(pool: RandomPool, updates: PriorUpdates, block: Block, included: Array) -> tuple[Block, Array]:
    """Rotate pairs of columns by random angles, and give the whole rotation (G, K, K).

    The scores' prior is indifferent, if any precision that it has is rotated too. So the angles can be large.
    """
    conditional = updates.conditional(at_means(block.hyper), block.active)
    prior_precision = conditional.normal_precision(included)
    order = jnp.arange(block.width)
    rank = block.active.sum(1, keepdims=True).clip(1)
    first_pairing = (pool.uniform(len(rank), 1) * rank).astype(int)
    normals = pool.normal(ROTATIONS, *block.active.shape)
    uniforms = pool.uniform(ROTATIONS, *block.active.shape)

    def rotate_pairs(step: Array, carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mean, log_prior, rotation = carried
        partner = jnp.where(block.active, (first_pairing + step - order) % rank, order)
        of_partner = partial(reordered, order=partner)

        def one_for_each_pair(values: Array) -> Array:
            return jnp.where(order < partner, values, of_partner(values))

        # No rotation of the pair changes this bound on the curvature, so the proposal is symmetric.
        curvature = (abs(prior_precision - of_partner(prior_precision)) * (mean**2 + of_partner(mean) ** 2)).sum(2)
        angle = 3 * one_for_each_pair(normals[step]) * jnp.sign(partner - order) / jnp.sqrt(curvature + 4)

        def rotated(values: Array) -> Array:
            return jnp.cos(angle[..., None]) * values + jnp.sin(angle[..., None]) * of_partner(values)

        new_log_prior = conditional.log_prob(rotated(mean), included)
        gain = new_log_prior - log_prior
        accepted = jnp.log(one_for_each_pair(uniforms[step])) < gain + of_partner(gain)
        mean, rotation = (jnp.where(accepted[..., None], rotated(values), values) for values in (mean, rotation))
        return mean, jnp.where(accepted, new_log_prior, log_prior), rotation

    start = block.mean, conditional.log_prob(block.mean, included), jnp.tile(jnp.eye(block.width), (len(rank), 1, 1))
    mean, _, rotation = jax.lax.fori_loop(0, ROTATIONS, rotate_pairs, start)
    return block._replace(mean=mean), rotation


def swap(pool: RandomPool, updates: PriorUpdates, block: Block) -> tuple[Block, Array]:
    """Swap two columns, and give the new order. Their places differ in prior, and no small step changes the order."""
    current = jnp.arange(block.width)
    first, second = (pool.uniform(2, len(block.mean), 1) * block.active.sum(1, keepdims=True)).astype(int)
    proposal = jnp.where(current == first, second, jnp.where(current == second, first, current))

    before = updates.kl_divergence(at_means(block.hyper), block.active)
    after = updates.kl_divergence(at_means(updates.reorder(block.hyper, proposal)), block.active)
    accepted = pool.accepts(jnp.where(block.active, before - after, 0.0).sum(1))
    order = jnp.where(accepted[:, None], proposal, current)
    block = block._replace(mean=reordered(block.mean, order), hyper=updates.reorder(block.hyper, order))
    return block, order
