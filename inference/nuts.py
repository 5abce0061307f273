"""NumPyro's NUTS, for any model. It needs nothing but the program.

Discrete latent sites have no gradient, so they get Gibbs updates between the NUTS steps.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.distributions import constraints
from numpyro.infer import NUTS, DiscreteHMCGibbs, HMCGibbs
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import log_density

from multistudy.inference.base import TRUSTED, Convergence, Draws, FitStats, Posterior
from multistudy.inference.mcmc import MONITORED, StoppingRule, diagnose, run_chains
from multistudy.inference.options import Options
from multistudy.inference.sites import BoundProgram, Site, latent_sites

STOPPING_RULE = StoppingRule(warmup=500, fewest=1000, most=1000)


def every_site(draws: Draws) -> np.ndarray:
    """An even spread of the entries of all the sites, (draw, quantity): what is monitored by default."""
    entries = np.concat([values.reshape(len(values), -1) for values in draws.values()], axis=1)
    return entries[:, :: 1 + entries.shape[1] // MONITORED]


def sample(
    program: BoundProgram,
    options: Options,
    monitor: Callable[[Draws], np.ndarray] = every_site,
    diagnose: Callable[[np.ndarray], Convergence] = diagnose,
    starts: Sequence[dict[str, np.ndarray]] | None = None,
    extra_bytes: int = 0,
) -> Posterior:
    """Sample a program's posterior.

    Parameters
    ----------
    program
        A NumPyro program with its data.
    options
        The seed, and the numbers of chains, draws and warm-up steps.
    monitor, diagnose, extra_bytes
        As for `mcmc.run_chains`. `monitor` gets a block of draws by site name.
    starts
        For each chain, the unconstrained starting values of some sites. The others start at zero.
        By default, NumPyro draws them all.

    Returns
    -------
    Posterior
        The draws of the latent and the deterministic sites, and their means.
    """
    sites = latent_sites(program)
    if all(site.is_discrete for site in sites.values()):
        raise ValueError("NUTS needs a program with at least one continuous latent site.")
    if starts is not None:
        zeros = {name: np.zeros(site.shape) for name, site in sites.items() if not site.is_discrete}
        starts = [{name: start.get(name, zero) for name, zero in zeros.items()} for start in starts]

    kernel = _Constrained(_kernel_for(program, sites))
    run = run_chains(
        kernel,
        (program.arrays,),
        options,
        STOPPING_RULE,
        lambda block: monitor(block[0]),
        diagnose,
        starts,
        extra_bytes,
    )
    draws, diverging = run.draws
    converged = run.convergence.meets(TRUSTED) and not diverging.any()
    stats = FitStats(converged, run.sweeps, convergence=run.convergence, diverging=diverging)
    return Posterior({name: values.mean((0, 1)) for name, values in draws.items()}, stats, draws=draws)


def _kernel_for(program: BoundProgram, sites: dict[str, Site]) -> MCMCKernel:
    nuts = NUTS(program.run)
    discrete = {name: site for name, site in sites.items() if site.is_discrete}
    if not discrete:
        return nuts
    if all(site.support is constraints.boolean for site in discrete.values()):
        return _FlipsWithinNUTS(nuts, list(discrete))
    return DiscreteHMCGibbs(nuts)


class _FlipsWithinNUTS(HMCGibbs):
    """Draws each binary latent entry in turn, given all else. Unlike NumPyro's own, it takes vectors of them."""

    def __init__(self, nuts: NUTS, binary_sites: list[str]) -> None:
        self._program = nuts.model
        super().__init__(nuts, self._flip_each, binary_sites)

    def sample(self, state: Any, model_args: Any, model_kwargs: Any) -> Any:
        self._arguments = model_args  # NumPyro doesn't pass them on to the Gibbs step
        return super().sample(state, model_args, model_kwargs)

    def _flip_each(self, rng_key: jax.Array, gibbs_sites: dict[str, Any], hmc_sites: dict[str, Any]) -> dict[str, Any]:
        start, unflatten = ravel_pytree(gibbs_sites)
        thresholds = jax.random.logistic(rng_key, start.shape)

        def density(entries: jax.Array) -> jax.Array:
            return log_density(self._program, self._arguments, {}, hmc_sites | unflatten(entries))[0]

        def flip(i: jax.Array, current: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            entries, old_density = current
            flipped = entries.at[i].set(1 - entries[i])
            new_density = density(flipped)
            accepted = thresholds[i] < new_density - old_density
            return jnp.where(accepted, flipped, entries), jnp.where(accepted, new_density, old_density)

        entries, _ = jax.lax.fori_loop(0, len(start), flip, (start, density(start)))
        return unflatten(entries)


class _State(NamedTuple):
    inner: Any
    sites: dict[str, jax.Array]
    diverging: jax.Array


class _Constrained(MCMCKernel):
    """Runs a kernel that moves in unconstrained coordinates, and reports the sites' own values."""

    sample_field = "sites"
    default_fields = ("sites", "diverging")

    def __init__(self, kernel: MCMCKernel) -> None:
        self._kernel = kernel

    def init(self, rng_key: jax.Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any) -> _State:
        return self._report(self._kernel.init(rng_key, num_warmup, init_params, model_args, model_kwargs), model_args)

    def sample(self, state: _State, model_args: Any, model_kwargs: Any) -> _State:
        return self._report(self._kernel.sample(state.inner, model_args, model_kwargs), model_args)

    def _report(self, inner: Any, model_args: Any) -> _State:
        sites = self._kernel.postprocess_fn(model_args, {})(inner.z)
        return _State(inner, sites, getattr(inner, "hmc_state", inner).diverging)
