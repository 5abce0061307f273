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
from multistudy.inference.factor.updates import Column, Gamma, NormalConditional, PriorUpdates, register
from multistudy.models import Prior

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
# Its NumPyro sites are all that `ms.fit` needs, and it then runs NUTS.


# %%
@dataclass(frozen=True)
class Relevance(Prior):
    shape: float = 2.0
    rate: float = 0.1

    def sample(self, name: str, order: np.ndarray, variables: int) -> jax.Array:
        precision = numpyro.sample(f"{name}_relevance", dist.Gamma(self.shape, self.rate))
        return numpyro.sample(name, dist.Normal(jnp.zeros(variables), precision[:, None] ** -0.5).to_event(1))


# %% [markdown]
# This prior is conjugate. Four short methods give its updates, and with them VI, EM and Gibbs work too.


# %%
@register(Relevance)
class RelevanceUpdates(PriorUpdates):
    def init(self, weights: np.ndarray, error: np.ndarray) -> dict[str, Gamma]:
        """The factor of α, given the loadings' expected squares."""
        squares = weights**2 + error
        shape = np.full(squares.shape[:2], self.prior.shape + squares.shape[2] / 2)
        return {"relevance": Gamma(shape, self.prior.rate + squares.sum(2) / 2)}

    def update(self, hyper: dict[str, Gamma], columns: Column, active: jax.Array) -> dict[str, Gamma]:
        return self.init(columns.mean, columns.variance)

    def conditional(self, hyper: dict[str, Gamma], active: jax.Array) -> NormalConditional:
        return NormalConditional(hyper["relevance"].mean[..., None], hyper["relevance"].expected_log[..., None])

    def kl_divergence(self, hyper: dict[str, Gamma], active: jax.Array) -> jax.Array:
        return hyper["relevance"].kl_divergence(self.prior.shape, self.prior.rate)


fits = {"relevance": ms.fit(ms.FactorRegression(Relevance()), data), "mom": ms.fit(ms.FactorRegression(), data)}
print(fits["relevance"].summary())
show(ms.plots.loadings(fits["relevance"]), "own_prior", chosen.out)

# %% [markdown]
# The loadings are dense, where `"mom"` would leave blanks. Held-out rows say which suits these data.

# %%
print(ms.compare(fits, "kfold", folds=3)[["elpd", "elpd_diff", "dse", "weight"]].round(2))
