"""NumPyro's NUTS on the program, with its indicators flipped one at a time. It uses nothing but the program."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.special import logit
from numpyro.infer import MCMC, NUTS, HMCGibbs
from numpyro.infer.util import log_density

from ...models import MultiIsing
from ...models.arrays import Array
from .field import Field
from .gibbs import Draw


def run_nuts(
    model: MultiIsing, arguments: dict[str, Any], chains: int, draws: int, warmup: int, seed: int
) -> tuple[Draw, np.ndarray]:
    """The draws, (chain, draw, …), and which of them diverged."""
    groups = arguments["z"].shape[1]

    def flip_each(rng_key: jax.Array, gibbs_sites: dict[str, Array], hmc_sites: dict[str, Array]) -> dict[str, Array]:
        start, unflatten = ravel_pytree(gibbs_sites)
        noise = jax.random.logistic(rng_key, start.shape)

        def density(indicators: jax.Array) -> jax.Array:
            return log_density(model.program, (), arguments, hmc_sites | unflatten(indicators))[0]

        def flip(i: Array, current: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            flipped = current[0].at[i].set(1 - current[0][i])
            other = flipped, density(flipped)
            return jax.tree.map(lambda a, b: jnp.where(noise[i] < other[1] - current[1], a, b), other, current)

        return unflatten(jax.lax.fori_loop(0, len(start), flip, (start, density(start)))[0])

    linked = model.linked and groups > 1
    kernel = HMCGibbs(NUTS(model.program), flip_each, ["included", "link"] if linked else ["included"])
    mcmc = MCMC(
        kernel, num_warmup=warmup, num_samples=draws, num_chains=chains, chain_method="sequential", progress_bar=False
    )
    mcmc.run(jax.random.key(seed), extra_fields=("hmc_state.diverging",), **arguments)
    diverging = mcmc.get_extra_fields(group_by_chain=True)["hmc_state.diverging"]
    return jax.tree.map(np.asarray, (from_sites(mcmc.get_samples(group_by_chain=True)), diverging))


def from_sites(sites: dict[str, jax.Array]) -> Draw:
    """The program's sites, with any leading axes, as the engines' parameters."""
    *axes, groups, _ = sites["main"].shape
    links = sites["link"] * sites["strength"] if "link" in sites else jnp.zeros((*axes, groups * (groups - 1) // 2))
    field = Field(logit(sites["share"]), links, sites.get("lean", jnp.zeros(axes)))
    return Draw(sites["main"], (sites["included"] * sites["slab"]).mT, field)
