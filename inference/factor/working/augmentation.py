"""Exact draws for ordinal answers and censored cells: the Gibbs sampler, with their latent values drawn too.

Given its latent values, a table is Normal, and the usual sweep applies (Albert and Chib, 1993). Before each sweep come
three more steps: the rows' scores, the gaps between thresholds by Metropolis, and then the latent values.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri

from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.backend.tiles import Tiles, arrange
from multistudy.inference.factor.e_step import infer_scores
from multistudy.inference.factor.gibbs import Chain, FactorGibbs, sweep
from multistudy.inference.factor.state import State
from multistudy.inference.factor.working.base import WorkingCells
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
from multistudy.models.distributions.intervals import FAR, OrderedProbit
from multistudy.models.likelihoods import OrdinalLikelihood

SWEEPS_PER_DRAW = 3  # since latent values and parameters hold each other back


class Seen(NamedTuple):
    """What was seen of the latent values. Its rows are in the order of the `Tiles`, and carry no weights."""

    values: Array  # (n, p): each answer's level, or each measured value or limit
    hidden: Array  # (n, p): the cells that show only an interval
    likelihood: OrdinalLikelihood | None
    gap_steps: Array  # (p, L − 2): the standard deviations of the Metropolis proposals


def model_arguments(source: Source, cells: WorkingCells, likelihood: OrdinalLikelihood | None) -> tuple[Tiles, Seen]:
    """The arguments of `LatentGibbs`, for the rows of a `source` and their working `cells`, where chains start."""
    rows = source.whole()

    def laid_out(values: np.ndarray) -> Tiles:
        return arrange(source.with_rows(rows._replace(x=np.where(rows.mask, values, np.nan))), compress=False)

    tiles = laid_out(cells.response)
    root = np.asarray(tiles.rows.design[:, :1]).clip(1e-300)
    values = np.asarray(laid_out(rows.x).rows.x) / root
    hidden = np.asarray(laid_out(rows.mask if rows.censored is None else rows.censored).rows.x) > 0
    if likelihood is None:
        return tiles, Seen(values, hidden, None, np.zeros((rows.x.shape[1], 0)))

    # The logarithm of a gap is known to about one over the root of the number of answers within it.
    is_gap = np.asarray(likelihood.thresholds[:, 1:] < FAR)
    levels = 1 + np.arange(is_gap.shape[1])
    within = np.einsum("ij,ijl->jl", hidden * root**2, values.round()[..., None] == levels)
    steps = 2 * is_gap / np.sqrt((within + 1) * is_gap.sum(1, keepdims=True).clip(1))
    return tiles, Seen(values.round(), hidden, likelihood, steps)


class LatentChain(NamedTuple):
    """The kernel's state."""

    chain: Chain
    latent: Array  # (n, p): as `Tiles` hold their cells
    log_gap_ratio: Array  # (p, L − 2)
    draw: dict[str, Any]  # what is recorded: the chain's, and any `thresholds`


@dataclass(frozen=True)
class LatentGibbs(FactorGibbs):
    """The sampler as a NumPyro kernel. Its model arguments come from `model_arguments`."""

    def init(self, rng_key: jax.Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any) -> Any:
        """Start at the means of the `State` in `init_params`."""
        tiles, seen = model_args
        chain = super().init(rng_key, num_warmup, init_params, model_args, model_kwargs)
        return _recorded(chain, tiles.rows.x, jnp.zeros(seen.gap_steps.shape), seen)

    def sample(self, state: Any, model_args: Any, model_kwargs: Any) -> Any:
        """Take a few sweeps."""
        tiles, seen = model_args

        def one_sweep(_: Array, current: LatentChain) -> LatentChain:
            def run(pool: RandomPool) -> LatentChain:
                parameters = current.chain.state
                latent, log_gap_ratio = draw_latent(pool, _with_cells(tiles, current.latent), seen, current)
                parameters, included = sweep(pool, self.factor_model, _with_cells(tiles, latent), parameters)
                return _recorded(self._chain(parameters, included, pool.key), latent, log_gap_ratio, seen)

            return RandomPool.supply(current.chain.key, run)

        return jax.lax.fori_loop(0, SWEEPS_PER_DRAW, one_sweep, state)


def _recorded(chain: Chain, latent: Array, log_gap_ratio: Array, seen: Seen) -> LatentChain:
    own = {} if seen.likelihood is None else {"thresholds": seen.likelihood.thresholds_at(log_gap_ratio)}
    return LatentChain(chain, latent, log_gap_ratio, chain.draw | own)


def _study_of_each_row(tiles: Tiles) -> Array:
    """The rows of zeros at the end count to the last study."""
    return jnp.searchsorted(tiles.bounds[1:-1], jnp.arange(len(tiles.rows.x)), side="right")


def _with_cells(tiles: Tiles, x: Array) -> Tiles:
    squares = jax.ops.segment_sum(x**2, _study_of_each_row(tiles), len(tiles.totals.sizes))
    return replace(tiles, rows=tiles.rows._replace(x=x), totals=replace(tiles.totals, squares=squares))


def draw_latent(pool: RandomPool, tiles: Tiles, seen: Seen, current: LatentChain) -> tuple[Array, Array]:
    """New latent values and, for ordinal answers, new gaps between their thresholds."""
    state = current.chain.state
    root = tiles.rows.design[:, :1]
    mean = _draw_predictor(pool, tiles, state)
    deviation = state.precision[_study_of_each_row(tiles)] ** -0.5
    log_gap_ratio = current.log_gap_ratio
    if seen.likelihood is None:
        lower, upper = seen.values - FAR, seen.values
    else:
        if log_gap_ratio.size:
            log_gap_ratio = _draw_gaps(pool, seen, seen.hidden * root**2, mean, deviation, log_gap_ratio)
        lower, upper = OrderedProbit(mean, deviation, seen.likelihood.thresholds_at(log_gap_ratio)).bounds(seen.values)
    standard = truncated_normal(pool.uniform(*mean.shape), (lower - mean) / deviation, (upper - mean) / deviation)
    return jnp.where(seen.hidden, root * (mean + deviation * standard), tiles.rows.x), log_gap_ratio


def _draw_predictor(pool: RandomPool, tiles: Tiles, state: State) -> Array:
    """Each cell's linear predictor, at a draw of its row's scores."""
    root = jnp.asarray(tiles.rows.design[:, :1]).clip(1e-300)
    normals = pool.normal(len(root), state.score_span.stop - state.score_span.start)
    unweighted = tiles.rows._replace(x=tiles.rows.x / root, design=tiles.rows.design / root)

    def of_study(study: Array, predictor: Array) -> Array:
        parameters = state.of_study(study)
        first = tiles.bounds[study]

        # A study's last tile runs on into the next study's rows, which are written later.
        def of_tile(number: Array, predictor: Array) -> Array:
            start = first + number * tiles.height
            rows, own = jax.tree.map(
                lambda part: jax.lax.dynamic_slice_in_dim(part, start, tiles.height), (unweighted, normals)
            )
            scores = infer_scores(rows, parameters, tiles.totals.incomplete).draw(own)
            drawn = jnp.concat([rows.design, scores], axis=1) @ parameters.mean
            return jax.lax.dynamic_update_slice_in_dim(predictor, drawn, start, 0)

        return jax.lax.fori_loop(
            0, (tiles.bounds[study + 1] - first + tiles.height - 1) // tiles.height, of_tile, predictor
        )

    return jax.lax.fori_loop(0, len(tiles.totals.sizes), of_study, jnp.zeros(tiles.rows.x.shape))


def _draw_gaps(pool: RandomPool, seen: Seen, weights: Array, mean: Array, deviation: Array, current: Array) -> Array:
    """A Metropolis step for each item's gaps, with its latent values integrated out."""

    def log_density(log_ratio: Array) -> Array:
        assert seen.likelihood is not None
        cells = OrderedProbit(mean, deviation, seen.likelihood.thresholds_at(log_ratio)).log_prob(seen.values)
        return (weights * cells).sum(0) - (log_ratio**2).sum(1) / 2

    proposal = current + seen.gap_steps * pool.normal(*current.shape)
    return jnp.where(pool.accepts(log_density(proposal) - log_density(current))[:, None], proposal, current)


def truncated_normal(uniform: Array, lower: Array, upper: Array) -> Array:
    """Standard Normal values between the bounds, from `uniform` ones. Far out in a tail, they are the nearer bound."""
    mirrored = lower + upper > 0
    low = jnp.where(mirrored, -upper, lower)
    high = jnp.where(mirrored, -lower, upper)
    below = ndtr(low)
    probability = below + uniform * (ndtr(high) - below)
    drawn = jnp.where(probability > 0, ndtri(probability).clip(low, high), high)
    return jnp.where(mirrored, -drawn, drawn)
