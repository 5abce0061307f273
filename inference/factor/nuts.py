"""NumPyro's NUTS on the program, with scores and indicators integrated out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import NUTS
from numpyro.infer.util import constrain_fn

from multistudy.inference.chains import Plan, Run, run_chains
from multistudy.inference.factor.draws import Draw, laid_out
from multistudy.inference.factor.solution import Solution
from multistudy.inference.factor.sources import Source, Table
from multistudy.inference.factor.state import SHARED, SITES, State
from multistudy.inference.options import Options

PLAN = Plan(warmup=500, first=1000, most=1000)


def stand_ins(source: Source) -> tuple[Table, np.ndarray]:
    """Fewer rows with the same likelihood as complete data, and how many each stands for.

    The likelihood reads only each study's means and covariances. Two rows on each principal axis have those.
    """
    (x, _, covariates), parts = source.whole(), []
    for s in range(len(source.sizes)):
        own = np.c_[covariates[source.study == s], x[source.study == s]]
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(own.T, bias=True)))
        reach = (vectors * np.sqrt(len(values) * values.clip(0))).T
        parts.append(own.mean(0) + np.r_[reach, -reach])
    study, (covariates, x) = np.arange(len(parts)).repeat(len(parts[0])), np.hsplit(np.vstack(parts), [source.terms])
    return Table(x, study, covariates), source.sizes[study] / len(parts[0])


def run_nuts(solution: Solution, source: Source, starts: Sequence[State], options: Options) -> tuple[Run, np.ndarray]:
    """The run, and which of its draws diverged. Under a spike-and-slab prior, `included` holds probabilities."""
    table, counts = stand_ins(source) if source.condensable else (source.whole(), None)
    keywords = solution.arguments(table)
    data = tuple(keywords.pop(name) for name in ("covariates", "x", "observed"))

    def program(covariates: Any, x: Any, observed: Any) -> None:
        solution.model.program(covariates=covariates, x=x, observed=observed, integrate=True, counts=counts, **keywords)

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
