"""The comparison methods of Avalos-Pacheco, Rossell and Savage (2022), from the library's public parts."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import multistudy as ms
from multistudy.inference.factor import updates
from multistudy.inference.factor.updates import Column, NaturalParameters
from multistudy.models import Prior

PUBLISHED = {"Normal-SS": "normal", "MOM-SS": "mom", "Laplace-SS": "laplace", "Laplace-MOM-SS": "laplace-mom"}


def em(
    prior: Any, data: ms.Studies, iterations: int, start: ms.FactorFit | None = None, factors: int | None = None
) -> ms.FactorFit:
    """The papers run textbook EM, and stop it after a set number of iterations, converged or not."""
    with warnings.catch_warnings(action="ignore", category=ms.ConvergenceWarning):
        return ms.fit(
            ms.FactorRegression(prior, factors), data, "em", start=start, max_iterations=iterations, accelerate=False
        )


def flat(data: ms.Studies, factors: int = 100) -> ms.FactorFit:
    """Maximum likelihood with many factors, or as many as the data can hold. Its varimax rotation starts the others."""
    rows, variables = data.x.shape
    return em(
        "flat", data, 10, factors=min(factors, variables - 1, rows - len(data.studies) - data.design.shape[1] - 2)
    )


def published(name: str, start: ms.FactorFit, iterations: int = 5) -> ms.FactorFit:
    """The authors' package stops after about five iterations."""
    return em(ms.SpikeSlabPrior.published(PUBLISHED[name]), start.data, iterations, start)


class NonZero(NamedTuple):
    """Reports every loading that isn't zero as selected, and hands the slab's probability on as the statistic."""

    mixture: Any

    def map_update(self, likelihood: NaturalParameters, previous: jax.Array) -> Column:
        column = self.mixture.map_update(likelihood, previous)
        return column._replace(inclusion=(column.mean != 0) * 1.0, statistic=column.inclusion)


@dataclass(frozen=True)
class SpikeSlabLasso(ms.SpikeSlabPrior):
    """The Laplace spike and slab, whose EM update sets loadings exactly to zero."""


@updates.register(SpikeSlabLasso)
class SpikeSlabLassoUpdates(updates.SpikeSlabUpdates):
    def conditional(self, hyper: Any, active: jax.Array) -> Any:
        return NonZero(super().conditional(hyper, active))

    def update(self, hyper: Any, columns: Column, active: jax.Array) -> Any:
        return super().update(hyper, columns._replace(inclusion=columns.statistic), active)


def fast_bfa(start: ms.FactorFit) -> ms.FactorFit:
    """Ročková and George (2016): a nearly flat Laplace slab, and a spike that narrows in three warm starts.

    A varimax start stands in for their rotation step.
    """
    for rate in 5, 10, 20:
        start = em(SpikeSlabLasso("laplace", 1 / rate, 1000.0, learn_slab=False), start.data, 10, start)
    return start


class Threshold(NamedTuple):
    penalty: jax.Array

    def map_update(self, likelihood: NaturalParameters, previous: jax.Array) -> Column:
        a, b = likelihood
        mean = jnp.sign(b) * (abs(b) - self.penalty).clip(0) / a
        neg_log_prior = -dist.Laplace(0, 1 / self.penalty).log_prob(previous).sum(-1)
        return Column(mean, 0 * mean, (mean != 0) / a, (mean != 0) * 1.0, abs(mean), neg_log_prior)


@dataclass(frozen=True)
class Lasso(Prior):
    """An L1 penalty on the loadings, for EM only."""

    penalty: float
    sparse = True

    def sample(self, name: str, order: np.ndarray, variables: int) -> jax.Array:
        return numpyro.sample(name, dist.Laplace(jnp.zeros(variables), 1 / self.penalty).to_event(1))


@updates.register(Lasso)
class LassoUpdates(updates.PriorUpdates):
    def conditional(self, hyper: Any, active: jax.Array) -> Any:
        return Threshold(jnp.full((*active.shape, 1), self.prior.penalty))


def lasso_bic(data: ms.Studies) -> ms.FactorFit:
    """BIC chooses both the number of factors and the penalty."""
    rows, starts = len(data.x), [flat(data, factors) for factors in (6, 8, 10, 12, 14, 16)]
    fits = [em(Lasso(share * rows**0.5), data, 30, start) for start in starts for share in (1, 2, 4)]
    return min(fits, key=lambda fit: math.log(rows) * np.count_nonzero(fit.loadings) - 2 * fit.log_density().sum())
