"""Effective draws a second on msfa-100, beside NumPyro's NUTS on the model as a user would write it."""

import argparse
import time

import arviz_stats
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from timing import afresh
from workloads import simulate

import multistudy as ms

PAIRS = np.transpose(np.triu_indices(100))[::5]  # the entries of ΦΦ' that are measured


def shrunk(name: str, shape: tuple[int, ...]) -> jax.Array:
    """Loadings (…, factor, variable) under the gamma process."""
    step = numpyro.sample(f"{name}_step", dist.Gamma(jnp.full(shape[-2], 3.1).at[0].set(2.1)).expand(shape[:-1]))
    local = numpyro.sample(f"{name}_local", dist.Gamma(1.5, 1.5).expand(shape))
    return numpyro.sample(name, dist.Normal(0, (local * step.cumprod(-1)[..., None]) ** -0.5))


def plain_model(x: jax.Array, factors: int) -> None:
    """For centred `x` (study, row, variable), with explicit scores and the true numbers of factors."""
    studies, rows, variables = x.shape
    shared, specific = shrunk("shared", (factors, variables)), shrunk("specific", (studies, factors, variables))
    precision = numpyro.sample("precision", dist.Gamma(1, 0.3).expand([studies, 1, variables]))
    common, own = numpyro.sample("scores", dist.Normal().expand([2, studies, rows, factors]))
    numpyro.sample("x", dist.Normal(common @ shared + own @ specific, precision**-0.5), obs=x)


def stock(seed: int) -> float:
    """One chain on each of two cores, in single precision, as NumPyro runs by default."""
    numpyro.set_host_device_count(2)
    work, start = simulate("msfa-100", seed), time.perf_counter()
    mcmc = MCMC(NUTS(plain_model), num_warmup=500, num_samples=500, num_chains=2, progress_bar=False)
    mcmc.run(jax.random.key(0), work.residuals.reshape(len(work.noise), -1, work.x.shape[1]), len(work.shared))
    loadings = np.asarray(mcmc.get_samples(group_by_chain=True)["shared"]).mT
    return report("stock NUTS", time.perf_counter() - start, loadings)


def report(name: str, seconds: float, loadings: np.ndarray) -> float:
    entries = np.stack([(loadings[:, :, j] * loadings[:, :, k]).sum(2) for j, k in PAIRS], axis=2)
    size, r_hat = (statistic(entries, chain_axis=0, draw_axis=1) for statistic in (arviz_stats.ess, arviz_stats.rhat))
    rate = np.median(size) / seconds
    print(
        f"{name:22}{seconds:7.1f} s{np.median(size):8.0f} effective{rate:8.1f} a second   R-hat {r_hat.max():.3f}",
        flush=True,
    )
    return rate


def ours(seed: int) -> list[float]:
    work, rates = simulate("msfa-100", seed), []
    for call in "first call", "repeat":
        start = time.perf_counter()
        posterior = ms.fit(ms.MultiStudyFactors(), ms.Studies(work.frame, "study"), "gibbs").idata["posterior"]
        rates.append(report(f"gibbs, {call}", time.perf_counter() - start, posterior["loadings"].to_numpy()))
    worst = max(float(values.max()) for values in arviz_stats.rhat(posterior).values())
    print(f"Worst R-hat of all in the posterior: {worst:.4f}", flush=True)
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    seed = parser.parse_args().seed
    peer, rates = afresh(stock, seed), afresh(ours, seed)
    print("gibbs ÷ NUTS: {:.0f} on the first call, {:.0f} on a repeat".format(*(rate / peer for rate in rates)))
