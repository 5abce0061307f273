"""The engines of the factor family, from standardised arrays to a `Solution`. They need a float64 scope."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from multistudy.inference.factor.moves import Limits, Moves, Start, limits_of
from multistudy.inference.factor.rows import Rows, arrange
from multistudy.inference.factor.search import Candidate, Search
from multistudy.inference.factor.solution import Approximation, Solution
from multistudy.inference.factor.sources import Source, Table
from multistudy.inference.factor.spread import sample_of, sharded, streamed
from multistudy.inference.factor.state import EFFECTS, SHARED, SPECIFIC, State, empty_state
from multistudy.inference.factor.steps import step
from multistudy.inference.factor.stochastic import stochastic_step
from multistudy.inference.loop import Budget
from multistudy.inference.options import Options
from multistudy.models import FactorModel

# An engine stops when it gains less than this per iteration and parameter.
TOLERANCE = {"vi": 3e-6, "svi": 3e-6, "em": 1e-8}


def solve(
    model: FactorModel,
    source: Source,
    method: str,
    options: Options,
    start: Start | None = None,
    devices: Sequence[Any] | None = None,
) -> Solution:
    """Find the numbers of factors, and then fit to convergence. From a `start`, factors can only be dropped."""
    tolerance, point, elsewhere = options.tolerance or TOLERANCE[method], method == "em", None
    apart = devices is not None or (source.streams and method == "svi")
    if not apart or source.condensable:
        moves, rows = _prepare(model, source, options.seed, condense=apart or method != "svi")
    else:
        sample = sample_of(source, options.seed)
        rows, elsewhere = streamed(source, sample) if method == "svi" else sharded(source, devices or ())
        moves = Moves(model, rows, arrange(sample, condense=False), np.random.default_rng(options.seed))
    # A posterior mode can't weigh one rank against another, so EM takes its ranks from the ELBO.
    budget = Budget(options.max_iterations, options.progress)
    accelerate = options.accelerate or method == "svi"
    search = Search(moves, partial(step, model, model.flat, rows, elsewhere=elsewhere), budget, accelerate)
    if method == "svi" and not rows.condensed:
        minibatches = partial(stochastic_step, model, jax.device_put(rows), elsewhere, options.batch_size, moves.rng)
        search = replace(search, step=minibatches, window=2)
    mode = point and not model.flat
    state = moves.resume(start) if start else _as_point(search.run()) if mode else search.run().state
    if mode:
        search = replace(search, step=partial(step, model, True, rows, elsewhere=elsewhere))
    return _solution(search, search.settle(state, tolerance=tolerance, bar=-np.inf if mode else 0.0), point)


def with_spare_columns(solution: Solution, source: Source, budget: Budget, seed: int = 0) -> Solution:
    """A variational fit continued with more columns, within the model's bounds, for prediction.

    The ELBO understates the evidence for weak factors, and the posterior averages over them where
    the search must say yes or no. Columns that the data don't support shrink away.
    """
    moves, rows = _prepare(solution.model, source, seed, condense=True)
    search = Search(moves, partial(step, solution.model, False, rows), budget)
    state = moves.grow(solution.state, SHARED, max(8, solution.state.ranks[0] // 2))
    return _solution(search, search.climb(moves.grow(state, SPECIFIC, 2), 10 * TOLERANCE["vi"]), False)


def solve_study(known: Solution, table: Table, seed: int = 0) -> Solution:
    """The means, noise and own factors of one further study, with all that `known`'s studies share held fixed."""
    room = max(128, 1 << len(table.x).bit_length())  # so that studies of many sizes compile few passes
    model, (moves, rows) = known.model, _prepare(known.model, Source.of(table), seed, condense=True, room=room)
    own = limits_of(model, np.repeat(moves.rows.sizes.astype(int), 2), table.x.shape[1], 0)[SPECIFIC]
    most = own.most[:1] * (len(known.state.precision) > 1)
    moves.limits = {SPECIFIC: Limits(min(own.least, int(most[0])), most)}
    state = empty_state(moves.rows, np.median(1 / known.state.precision, 0))
    for index in EFFECTS, SHARED:
        state = state.with_block(index, known.state.blocks[index])
    search = Search(moves, partial(step, model, model.flat, rows, frozen=True), Budget(5000))
    start = moves.grow(state, SPECIFIC, moves.limits[SPECIFIC].least)
    fit = search.improve(start, [moves.add_specific, partial(search.drop, SPECIFIC)])
    return _solution(search, search.settle(fit.state, tolerance=TOLERANCE["vi"] / 100), known.point)


def _prepare(model: FactorModel, source: Source, seed: int, condense: bool, room: int = 0) -> tuple[Moves, Rows]:
    """The rows on the device, and moves that read them from NumPy. On a CPU the two share their memory."""
    rows = arrange(source, condense, room)
    return Moves(model, rows, rows, np.random.default_rng(seed)), jax.device_put(rows)


def _as_point(fit: Candidate) -> State:
    """EM can't carry a loading between the spike and the slab, so each starts where VI put it."""
    blocks = list(fit.state.blocks)
    for index, sweep in fit.step.sweeps.items():
        mean = np.where(sweep.inclusion > 0.5, blocks[index].mean, 0.0)
        blocks[index] = blocks[index]._replace(mean=mean, variance=np.zeros_like(mean))
    return fit.state._replace(blocks=tuple(blocks))


def _solution(search: Search, fit: Candidate, point: bool) -> Solution:
    full = [
        index
        for index, (least, most) in search.moves.limits.items()
        if not least and ((search.moves.room(fit.state, index) == 0) & (most > 0)).any()
    ]
    outcome = fit.step
    evidence = {index: (sweep.a, sweep.b) for index, sweep in outcome.sweeps.items()}
    return Solution(
        search.moves.model,
        outcome.origin if point else outcome.safe,  # the state whose objective ends the trace
        {index: sweep.inclusion for index, sweep in outcome.sweeps.items() if index >= SHARED},
        outcome.moments.gram,
        np.array(fit.trace.values),
        iterations=search.budget.used,
        converged=not search.budget.spent and bool(np.isfinite(fit.score)),
        parameters=search.parameters(fit.state),
        full=tuple(full),
        approximation=None if point else Approximation(outcome.origin, evidence, outcome.noise),
    )
