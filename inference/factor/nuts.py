"""NumPyro's NUTS on the program, with scores and indicators integrated out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import NUTS
from numpyro.infer.util import constrain_fn

from ..chains import Plan, Run, run_chains
from ..options import Options
from .draws import Draw, laid_out
from .solution import Solution
from .sources import Source
from .state import SHARED, SITES, State

PLAN = Plan(warmup=500, first=1000, most=1000)


def run_nuts(solution: Solution, source: Source, starts: Sequence[State], options: Options) -> tuple[Run, np.ndarray]:
    """The run, and which of its draws diverged. Under a spike-and-slab prior, `included` holds probabilities."""
    keywords = solution.arguments(source.whole())
    data = tuple(keywords.pop(name) for name in ("covariates", "x", "observed"))

    def program(covariates: Any, x: Any, observed: Any) -> None:
        solution.model.program(covariates=covariates, x=x, observed=observed, integrate=True, **keywords)

    def sites(values: dict[str, Any]) -> dict[str, Any]:
        trace = handlers.trace(handlers.substitute(handlers.seed(program, 0), values)).get_trace(*data)
        return {name: site for name, site in trace.items() if site["type"] == "sample" and not site["is_observed"]}

    shapes = jax.eval_shape(lambda: {name: site["value"] for name, site in sites({}).items()})

    def unconstrained(state: State) -> dict[str, Any]:
        """The hyperparameters start at the middle of their ranges."""
        known = {name: block.mean[block.active] for name, block in zip(SITES, state.blocks, strict=True)}
        known["precision"] = np.log(state.precision)
        return {name: known.get(name, np.zeros(like.shape)) for name, like in shapes.items()}

    def to_draw(z: dict[str, Any]) -> Draw:
        return Draw(laid_out(z, solution.state, z["precision"].shape[:-2]), np.exp(z["precision"]))

    def inclusion(z: dict[str, Any]) -> dict[str, Any]:
        traced = sites(constrain_fn(program, data, {}, z))
        return {name: traced[name]["fn"].base_dist.inclusion(z[name]) for name in SITES[SHARED:] if name in z}

    def watch(block: Any) -> np.ndarray:
        return to_draw(block[0]).invariants()

    first = [unconstrained(state) for state in starts]
    run = run_chains(NUTS(program), data, options, PLAN, watch, starts=first, later=solution.row_bytes(source))
    z, diverging = run.draws
    draws = to_draw(z)
    if solution.model.loading_prior.sparse:
        probabilities = jax.jit(jax.vmap(partial(jax.lax.map, inclusion)))(z)
        draws = draws._replace(included=laid_out(probabilities, solution.state, diverging.shape)[SHARED:])
    return run._replace(draws=draws), diverging
