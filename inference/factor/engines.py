"""The engines of the factor family, from standardised arrays to a `Solution`. They need a float64 scope."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from ...models import FactorModel
from ..loop import Budget
from .moves import Moves
from .rows import Rows, Table, arrange
from .search import Candidate, Search
from .solution import Solution
from .state import SHARED, SPECIFIC, State
from .steps import step
from .stochastic import stochastic_step

# An engine stops when it gains less than this per iteration and parameter.
TOLERANCE = {"vi": 3e-6, "svi": 3e-6, "em": 1e-8}


def solve(
    model: FactorModel,
    table: Table,
    method: str,
    budget: Budget,
    seed: int = 0,
    tolerance: float | None = None,
    batch_size: int = 512,
) -> Solution:
    """Find the numbers of factors, and then fit to convergence."""
    tolerance, point = TOLERANCE[method] if tolerance is None else tolerance, method == "em"
    moves, rows = _prepare(model, table, seed, condense=method != "svi")
    del table  # the largest array here, and the rows hold all of it
    # A posterior mode can't weigh one rank against another, so EM takes its ranks from the ELBO.
    search = Search(moves, partial(step, model, model.flat, rows), budget)
    if method == "svi":
        search = replace(search, step=partial(stochastic_step, model, rows, batch_size, moves.rng), window=2)
    fit = search.run()
    if point and not model.flat:
        search = replace(search, step=partial(step, model, True, rows))
        return _solution(search, search.settle(_as_point(fit), tolerance=tolerance, bar=-np.inf), point)
    return _solution(search, search.settle(fit.state, tolerance=tolerance), point)


def with_spare_columns(solution: Solution, table: Table, budget: Budget, seed: int = 0) -> Solution:
    """A variational fit continued with more columns, within the model's bounds, for prediction.

    The ELBO understates the evidence for weak factors, and the posterior averages over them where
    the search must say yes or no. Columns that the data don't support shrink away.
    """
    moves, rows = _prepare(solution.model, table, seed, condense=True)
    search = Search(moves, partial(step, solution.model, False, rows), budget)
    state = moves.grow(solution.state, SHARED, max(8, solution.state.ranks[0] // 2))
    return _solution(search, search.climb(moves.grow(state, SPECIFIC, 2), 10 * TOLERANCE["vi"]), False)


def _prepare(model: FactorModel, table: Table, seed: int, condense: bool) -> tuple[Moves, Rows]:
    """The rows on the device, and moves that read them from NumPy. On a CPU the two share their memory."""
    rows = jax.device_put(arrange(table, condense))
    return Moves(model, jax.tree.map(np.asarray, rows), np.random.default_rng(seed)), rows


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
    return Solution(
        search.moves.model,
        point,
        fit.step,
        np.array(fit.trace.values),
        iterations=search.budget.used,
        converged=not search.budget.spent and bool(np.isfinite(fit.score)),
        parameters=search.parameters(fit.state),
        full=tuple(full),
    )
