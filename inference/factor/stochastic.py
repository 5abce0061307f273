"""Stochastic VI: natural-gradient steps on minibatches of rows.

Every global factor's natural parameters are linear in the scores' moments. So a natural-gradient
step averages those moments with a minibatch's estimate, and then runs the usual updates. Plain
estimates are too noisy to select loadings from. Each is therefore taken as a change from the last
full pass, measured on the same minibatch, so that its noise vanishes as the fit converges. The
full passes also give the exact ELBO, by which the fitting loop guards and stops.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.factor.moments import Moments
from multistudy.inference.factor.passes import pass_over
from multistudy.inference.factor.rows import Rows, tile_height
from multistudy.inference.factor.state import State
from multistudy.inference.factor.steps import Pass, Step, maximise, step
from multistudy.inference.loop import Stride
from multistudy.models import FactorModel
from multistudy.models.arrays import Array

RATE = 0.5  # the natural-gradient step size
MAX_STEPS = 12  # between two full passes


def stochastic_step(
    model: FactorModel,
    rows: Rows,
    stream: Pass | None,
    batch_size: int,
    rng: np.random.Generator,
    state: State,
    anchor: State,
    stride: Stride,
) -> Step:
    """One full pass, whose bold state is then carried on by minibatch steps.

    With a `stream` to make that pass, `rows` holds only a sample, and the minibatches come from it.
    """
    full = step(model, False, rows, state, anchor, stride, elsewhere=stream)
    bounds, sizes = np.asarray(rows.bounds), np.asarray(rows.sizes)
    batch_size = min(batch_size, bounds[-1])
    # Every study is in every minibatch, and one array length serves whatever their sizes.
    quota = np.ceil(batch_size * sizes / sizes.sum()).astype(int)
    height = tile_height(batch_size, len(sizes), rows.x.shape[1], rows.observed is None)
    owner = np.resize(np.repeat(np.arange(len(sizes)), quota), batch_size + len(sizes) + height)
    moments, state = full.moments, full.bold
    for _ in range(min(-(-int(sizes.sum()) // batch_size), MAX_STEPS)):
        batch = _minibatch(rows, rng.integers(bounds[owner], bounds[owner + 1]), quota, height)
        moments = _average(moments, full.moments, pass_over(batch, state), pass_over(batch, full.origin), sizes / quota)
        state = maximise(model, rows, moments, state, False).safe
    return full._replace(bold=state)


@partial(jax.jit, static_argnames="height")
def _minibatch(rows: Rows, chosen: Array, quota: Array, height: int) -> Rows:
    x, design, observed = jax.tree.map(lambda part: part[chosen], (rows.x, rows.design, rows.observed))
    bounds = jnp.cumulative_sum(quota, include_initial=True)
    splits = bounds[1:] if observed is None else bounds[:-1]
    return replace(rows.with_tiles((x, design, observed, bounds, splits)), height=height)


@jax.jit
def _average(running: Moments, full: Moments, now: Moments, before: Moments, weights: Array) -> Moments:
    """Move the `running` moments towards the `full` pass's, plus their change since then on a minibatch."""

    def average(running: Array, full: Array, now: Array, before: Array) -> Array:
        change = ((now - before).T * weights).T if now.ndim else 0.0  # the cost moves nothing
        return (1 - RATE) * running + RATE * (full + change)

    return jax.tree.map(average, running, full, now, before)
