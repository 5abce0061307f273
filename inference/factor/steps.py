"""One iteration of each engine: scores, then weights, then noise."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from multistudy.inference.factor.expansion import expand
from multistudy.inference.factor.moments import Moments
from multistudy.inference.factor.passes import pass_over
from multistudy.inference.factor.rows import Rows
from multistudy.inference.factor.state import State, extrapolate
from multistudy.inference.factor.updates import (
    NOISE_FLOOR,
    noise_objective,
    residual_squares,
    update_noise,
    update_weights,
)
from multistudy.inference.loop import Stride
from multistudy.models import FactorModel
from multistudy.models.arrays import Array
from multistudy.models.beliefs import Gamma

Pass = Callable[[State], Moments]  # over rows that are not all on one device


class Evidence(NamedTuple):
    """What is kept of a block's `Sweep`."""

    a: Array
    b: Array
    inclusion: Array
    cost: Array


class Step(NamedTuple):
    """One iteration's outcome."""

    objective: Array
    origin: State  # what the scores were updated from, with the hyperparameters that the sweeps used
    safe: State  # the updated state
    bold: State  # that, with parameter expansion
    moments: Moments
    sweeps: dict[int, Evidence]
    noise: Gamma


def maximise(
    model: FactorModel,
    rows: Rows,
    moments: Moments,
    origin: State,
    point: bool,
    frozen: bool = False,
    reach: float = 1.0,
) -> Step:
    """Update everything but the scores, and evaluate the objective."""
    objective, safe, bold, sweeps, noise = _update(model, rows.totals, moments, origin, point, frozen, reach)
    return Step(objective, origin, safe, bold, moments, sweeps, noise)


@partial(jax.jit, static_argnames=("model", "point", "frozen"))
def _update(
    model: FactorModel, rows: Rows, moments: Moments, origin: State, point: bool, frozen: bool, reach: float
) -> Any:
    state, sweeps = update_weights(model, rows, moments, origin, point, frozen)
    squares = residual_squares(rows, moments, state)
    noise = update_noise(model, rows, squares)
    if point:
        # Straight after the E-step, the bound equals the log density at the origin.
        at_origin = Gamma(origin.precision, jnp.ones(()))
        fit = noise_objective(model, rows, residual_squares(rows, moments, origin), at_origin, point)
    else:
        fit = noise_objective(model, rows, squares, noise, point)
    objective = fit - moments.cost - sum(sweep.cost.sum() for sweep in sweeps.values())
    state = state._replace(precision=noise.mean)
    bold = expand(model.loading_prior, rows, moments, origin, state, sweeps, reach)
    kept = {index: Evidence(s.a, s.b, s.columns.inclusion, s.cost) for index, s in sweeps.items()}
    return objective, state, bold, kept, noise


@partial(jax.jit, static_argnames="flat")
def _origin(flat: bool, state: State, anchor: State, momentum: float) -> State:
    origin = extrapolate(state, anchor, momentum)
    return origin._replace(precision=origin.precision.clip(max=1 / NOISE_FLOOR)) if flat else origin


def step(
    model: FactorModel,
    point: bool,
    rows: Rows,
    state: State,
    anchor: State,
    stride: Stride,
    frozen: bool = False,
    elsewhere: Pass | None = None,
) -> Step:
    """Coordinate ascent on the ELBO or, with `point`, EM on the program's log density.

    With `frozen`, the weights that studies share stay as they are. With a pass over rows that are
    `elsewhere`, only the totals of `rows` are read. The pass is compiled apart from the other updates,
    which take most of that time and so are compiled once for any number of rows.
    """
    origin = _origin(model.flat, state, anchor, stride.momentum)
    moments = elsewhere(origin) if elsewhere else pass_over(rows, origin)
    return maximise(model, rows, moments, origin, point, frozen, stride.reach)
