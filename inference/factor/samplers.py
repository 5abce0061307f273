"""From a variational fit to draws, with its numbers of factors. These need a float64 scope."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from multistudy.inference.chains import BLOCK, TRUSTED, Mixing, Plan, Run, pooled, room, run_chains, size_of
from multistudy.inference.factor.draws import Draw
from multistudy.inference.factor.gibbs import FactorGibbs
from multistudy.inference.factor.nuts import run_nuts
from multistudy.inference.factor.passes import pass_over
from multistudy.inference.factor.rows import arrange
from multistudy.inference.factor.solution import Sampled, Solution
from multistudy.inference.factor.sources import Source
from multistudy.inference.factor.state import SHARED, State, snug
from multistudy.inference.options import Options

PLAN = Plan(warmup=200, first=500, most=10_000, enough=Mixing(r_hat=1.006, effective=1000))
SHORT = Plan(warmup=BLOCK, first=250, most=250)  # to correct the guide


def sample(solution: Solution, source: Source, method: str, options: Options) -> tuple[Run, Sampled]:
    """Run "gibbs" or "nuts" from starts that are spread more widely than the posterior."""
    rng, (shared, specific) = np.random.default_rng(options.seed), solution.state.ranks
    starts = [_dispersed(solution.state, source.sizes, rng) for _ in range(options.chains)]
    if method == "gibbs":
        run = _gibbs(solution, source, starts, options, PLAN)
        return run, Sampled(run.mixing)
    run, diverging = run_nuts(solution, source, starts, options)
    run = run._replace(draws=run.draws.trimmed(shared, max(specific)))
    return run, Sampled(run.mixing, diverging, _is_stuck(solution, run.draws))


def corrected_draws(solution: Solution, source: Source, options: Options) -> Draw:
    """Short Gibbs runs from the guide, whose own intervals are too narrow. Larger fits get fewer draws."""
    each = options.chains * (size_of([block.mean for block in solution.state.blocks]) + solution.row_bytes(source))
    options = replace(options, draws=options.draws or min(room(8 * each) // BLOCK * BLOCK, SHORT.most))
    return _gibbs(solution, source, [solution.state] * options.chains, options, SHORT).draws


def _gibbs(solution: Solution, source: Source, starts: Sequence[State], options: Options, plan: Plan) -> Run:
    shared, specific = solution.state.ranks
    # The search leaves room to grow, which would only slow the sweeps.
    starts = [state.narrowed(snug(shared), snug(max(specific))) for state in starts]
    kernel, later = FactorGibbs(solution.model), solution.row_bytes(source)
    run = run_chains(kernel, (arrange(source),), options, plan, Draw.invariants, starts=starts, later=later)
    return run._replace(draws=run.draws.trimmed(shared, max(specific)))


def _dispersed(state: State, sizes: np.ndarray, rng: np.random.Generator) -> State:
    """Twice the guide's spread in each weight, and twice the standard error in each scale and precision."""
    error = 2 / np.sqrt(sizes + 8)[:, None]
    for index, block in enumerate(state.blocks):
        own = error.min() if len(block.mean) == 1 else error
        mean = block.mean * np.exp(rng.normal(0, own, block.active.shape))[..., None]
        spread = 2 * np.sqrt(block.variance.clip(max=1)) if index >= SHARED else np.reshape(own, (-1, 1, 1))
        state = state.with_block(index, block._replace(mean=rng.normal(mean, spread)))
    return state._replace(precision=state.precision * np.exp(rng.normal(0, error, state.precision.shape)))


def _is_stuck(solution: Solution, draws: Draw) -> bool:
    """Whether chains spent far less time on the unlikelier side of spike and slab than the guide expects."""
    expected = seen = 0.0
    for index, included in enumerate(draws.included, SHARED):
        if included.size:
            share, belief = included.mean(1), solution.included[index]
            # Time counts only for loadings that a chain carried from clearly one side to clearly the other.
            crossed = (included.min(1) < 0.25) & (included.max(1) > 0.75)
            seen += (crossed * np.minimum(share, 1 - share)).sum() / len(share)
            expected += np.minimum(belief, 1 - belief).sum()
    return bool(seen < expected / 2 - 0.1)


def summarised(solution: Solution, source: Source, run: Run, sampled: Sampled, loose: np.ndarray) -> Solution:
    """The moments of a run whose draws have been aligned with `solution`.

    Some mean or effect of each `loose` variable has no data. Its draws roam over a wide prior and their
    average is only Monte Carlo error, so those variables keep their variational means and effects.
    """
    state, draws, included = solution.state, pooled(run.draws), dict(solution.included)

    def widened(values: Any, index: int) -> np.ndarray:
        return np.pad(values, [(0, 0), (0, state.blocks[index].mean.shape[1] - values.shape[1]), (0, 0)])

    for index, (block, drawn) in enumerate(zip(state.blocks, draws.weights, strict=True)):
        mean = np.where(loose & (index < SHARED), block.mean, widened(drawn.mean(0), index))
        state = state.with_block(index, block._replace(mean=mean, variance=widened(drawn.var(0), index)))
    included |= {index: widened(drawn.mean(0), index) for index, drawn in enumerate(draws.included, SHARED)}
    state = state._replace(precision=draws.precision.mean(0))
    gram = np.asarray(pass_over(jax.device_put(arrange(source)), state).gram)
    sound = sampled.mixing.meets(TRUSTED) and not (sampled.stuck or np.any(sampled.diverging))
    changes: dict[str, Any] = {"state": state, "included": included, "gram": gram, "iterations": run.sweeps}
    return replace(solution, **changes, converged=solution.converged and sound, approximation=None, sampled=sampled)
