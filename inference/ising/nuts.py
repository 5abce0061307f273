"""NumPyro's NUTS on the program, with its indicators flipped one at a time. It uses nothing but the program."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.special import logit
from numpyro.infer import NUTS, HMCGibbs
from numpyro.infer.util import log_density

from multistudy.inference.chains import Mixing, Plan, Run, run_chains
from multistudy.inference.ising.field import Field
from multistudy.inference.ising.gibbs import Draw
from multistudy.inference.options import Options
from multistudy.models import MultiIsing
from multistudy.models.arrays import Array

PLAN = Plan(warmup=500, first=1000, most=1000)


class _Kernel(HMCGibbs):
    default_fields = ("z", "hmc_state.diverging")


def run_nuts(
    model: MultiIsing,
    arguments: dict[str, Any],
    options: Options,
    watch: Callable[[Draw], np.ndarray],
    judge: Callable[[np.ndarray], Mixing],
) -> tuple[Run, np.ndarray]:
    """The run, and which of its draws diverged."""
    program, groups = partial(model.program, **arguments), arguments["z"].shape[1]

    def flip_each(rng_key: jax.Array, gibbs_sites: dict[str, Array], hmc_sites: dict[str, Array]) -> dict[str, Array]:
        start, unflatten = ravel_pytree(gibbs_sites)
        noise = jax.random.logistic(rng_key, start.shape)

        def density(indicators: jax.Array) -> jax.Array:
            return log_density(program, (), {}, hmc_sites | unflatten(indicators))[0]

        def flip(i: Array, current: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            flipped = current[0].at[i].set(1 - current[0][i])
            other = flipped, density(flipped)
            return jax.tree.map(lambda a, b: jnp.where(noise[i] < other[1] - current[1], a, b), other, current)

        return unflatten(jax.lax.fori_loop(0, len(start), flip, (start, density(start)))[0])

    linked = model.linked and groups > 1
    kernel = _Kernel(NUTS(program), flip_each, ["included", "link"] if linked else ["included"])

    @jax.jit
    def to_draws(z: dict[str, Array]) -> Draw:
        return from_sites(kernel.postprocess_fn((), {})(z))

    run = run_chains(kernel, (), options, PLAN, lambda block: watch(to_draws(block[0])), judge)
    z, diverging = run.draws
    return run._replace(draws=jax.tree.map(np.asarray, to_draws(z))), diverging


def from_sites(sites: dict[str, jax.Array]) -> Draw:
    """The program's sites, with any leading axes, as the engines' parameters."""
    *axes, groups, _ = sites["main"].shape
    links = sites["link"] * sites["strength"] if "link" in sites else jnp.zeros((*axes, groups * (groups - 1) // 2))
    field = Field(logit(sites["share"]), links, sites.get("lean", jnp.zeros(axes)))
    return Draw(sites["main"], (sites["included"] * sites["slab"]).mT, field)
