# %% [markdown]
# # Write your own
# ## A new model from our distributions
# Which genes tell tumours from other bladder samples? A logistic regression with a non-local spike-and-slab prior on
# its weights is a few lines of NumPyro. With `--data`, it tells the first study from the others.

# %%
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from common import expression, options, show
from numpyro.infer import MCMC, NUTS

import multistudy as ms
from multistudy.models import Column, Gamma, Gaussian, Prior

chosen = options()
data = expression(chosen, most=60)
x = np.nan_to_num((data.x - np.nanmean(data.x, 0)) / np.nanstd(data.x, 0))[:, :10]
y = data.study == 0 if chosen.data else (data.labels()["cancer"] == "Cancer").to_numpy()
# NUTS has to walk between spike and slab, so the spike is wide.
weight_prior = ms.SpikeAndSlab(0.2, spike=dist.Normal(0, 0.25), slab=ms.NormalMOM(1.0))


def regression(x: np.ndarray, y: np.ndarray) -> None:
    weights = numpyro.sample("weights", weight_prior.expand([x.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("level", dist.Normal(0, 3)) + x @ weights), obs=y)


mcmc = MCMC(NUTS(regression), num_warmup=500, num_samples=200 if chosen.quick else 2000, progress_bar=False)
mcmc.run(jax.random.key(0), x, y)
inclusion = weight_prior.inclusion(mcmc.get_samples()["weights"]).mean(0)
print(pd.Series(inclusion, data.variables[:10], name="P(slab)").nlargest(5).round(2))

# %% [markdown]
# ## A new loading prior
# Automatic relevance determination gives each column one precision: φ_jk ~ N(0, 1/α_k), with α_k ~ Gamma(2, 0.1).
# `sample` declares that for NumPyro, and is all that NUTS needs. The other four methods give its conjugate update,
# and with them EM, VI and Gibbs work too.


# %%
@dataclass(frozen=True)
class Relevance(Prior):
    shape: float = 2.0
    rate: float = 0.1

    def sample(self, name: str, rank: np.ndarray, variables: int, integrate: bool) -> jax.Array:
        precision = numpyro.sample(f"{name}_relevance", dist.Gamma(self.shape, self.rate))
        return numpyro.sample(name, dist.Normal(jnp.zeros(variables), precision[:, None] ** -0.5).to_event(1))

    def start(self, weights: np.ndarray, error: np.ndarray) -> Gamma:
        """The belief about α, given the loadings' squares."""
        squares = weights**2 + error
        return Gamma(np.full(squares.shape[:2], self.shape + squares.shape[2] / 2), self.rate + squares.sum(2) / 2)

    def learn(self, hyper: Gamma, columns: Column, active: jax.Array) -> Gamma:
        return self.start(columns.mean, columns.variance)

    def conditional(self, hyper: Gamma, active: jax.Array, point: bool) -> Gaussian:
        return Gaussian(hyper.mean[..., None], hyper.expected_log(point)[..., None])

    def cost(self, hyper: Gamma, active: jax.Array, point: bool) -> jax.Array:
        return hyper.cost(self.shape, self.rate, point)


fits = {"relevance": ms.fit(ms.FactorRegression(Relevance()), data), "mom": ms.fit(ms.FactorRegression(), data)}
print(fits["relevance"].summary())
show(ms.plots.loadings(fits["relevance"]), "own_prior", chosen.out)

# %% [markdown]
# The loadings are dense, where `"mom"` would leave blanks. Held-out rows say which suits these data.

# %%
print(ms.compare(fits, "kfold", folds=3)[["elpd", "elpd_diff", "dse", "weight"]].round(2))
