"""The factor models' likelihood with the scores integrated out.

A row's residual from its study's mean and its covariates' effects is then Normal, with covariance

    Σ_s = ΦΦ' + Λ_sΛ_s' + diag(1/τ_s)

That is low rank plus diagonal, so no variable × variable array is formed.
"""

import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array, places
from multistudy.models.structure import Structure


def observe_marginally(
    structure: Structure,
    study: np.ndarray,
    residuals: Array,
    observed: Array | None,
    shared: Array,
    specific: Array,
    noise: Array,
) -> None:
    """Declare the site `x`: the log density of each row of `residuals`, given the loadings and `noise` variances."""
    loadings = jnp.zeros((structure.studies, max(structure.scores, 1), structure.variables))
    loadings = loadings.at[:, : structure.shared].set(shared)
    loadings = loadings.at[structure.owner, structure.shared + structure.specific_order].set(specific)
    if observed is None:
        log_density = _complete_rows(study, residuals, loadings, noise)
    else:
        log_density = _incomplete_rows(residuals, observed, loadings[study], noise[study])
    with numpyro.plate("row", len(study)):
        numpyro.factor("x", log_density)


def _complete_rows(study: np.ndarray, residuals: Array, loadings: Array, noise: Array) -> Array:
    """Laid out as (place, study), the rows share one factorisation of each study's covariance."""
    place = places(study)
    table = jnp.zeros((place.max() + 1, *noise.shape)).at[place, study].set(residuals)
    return dist.LowRankMultivariateNormal(jnp.zeros(noise.shape), loadings.mT, noise).log_prob(table)[place, study]


def _incomplete_rows(residuals: Array, observed: Array, loadings: Array, noise: Array) -> Array:
    """A missing cell is given no residual, no loadings and the variance 1/2π. Its density is then one."""
    residuals = jnp.where(observed, residuals, 0.0)
    loadings = loadings * observed[:, None]
    noise = jnp.where(observed, noise, 1 / (2 * math.pi))
    return dist.LowRankMultivariateNormal(jnp.zeros(noise.shape), loadings.mT, noise).log_prob(residuals)
