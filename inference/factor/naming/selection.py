"""Selecting among loadings that were fitted densely and then rotated, by a spike-and-slab prior.

Each estimate is taken as Normal about its loading. The prior's variational updates then give the probabilities of the
slab, with each factor's share of selected loadings and their size learned as in a sparse fit.
"""

import jax
import numpy as np

from multistudy.inference.compiling import compiled, float64
from multistudy.inference.factor.backend.padding import capacity
from multistudy.inference.factor.posterior import FactorPosterior, Naming
from multistudy.inference.factor.state import SHARED, SPECIFIC
from multistudy.inference.factor.updates import Column, Hyperparameters, NaturalParameters, updates_for
from multistudy.models.arrays import Array
from multistudy.models.priors.base import Prior

ROUNDS = 30


def shared_inclusion(prior: Prior, posterior: FactorPosterior, naming: Naming) -> np.ndarray:
    """The probability that each loading (k, p) of the named factors is in the slab."""
    named, background = np.split(naming.rotation @ posterior.estimate[SHARED], [naming.named])
    variance = _sampling_variance(posterior, SHARED, slice(None), slice(None))
    # Beyond the noise, the background's scores correlate with a named factor's by chance.
    variance = variance + (background**2).sum(0) / posterior.gram[:, 0, 0].sum()
    inflation = (naming.oblique**2).sum(1, keepdims=True)  # from the factors' correlations
    return _inclusion(prior, naming.oblique @ named, inflation * variance)


def specific_inclusion(prior: Prior, posterior: FactorPosterior, study: int, loadings: np.ndarray) -> np.ndarray:
    """The probability that each of a `study`'s own rotated `loadings` is in the slab."""
    own = posterior.structure.own_factors(study)
    variance = _sampling_variance(posterior, SPECIFIC, own, slice(study, study + 1))
    return _inclusion(prior, loadings, np.broadcast_to(variance, loadings.shape))


def _sampling_variance(posterior: FactorPosterior, name: str, columns: slice, studies: slice) -> np.ndarray:
    """That of each variable's loadings in some `columns` of a block, (p,): from its noise in the `studies`' rows.

    The posterior's own variances are larger where cells are missing, and then count instead.
    """
    information = posterior.gram[studies, 0, 0] @ posterior.estimate["precision"][studies]
    variances = posterior.variance[name][columns]
    return np.maximum(1 / information, variances.min(0)) if len(variances) else 1 / information


def _inclusion(prior: Prior, estimates: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The probability that each loading (K, p) is in the slab, given its estimate and that one's sampling variance."""
    count = len(estimates)
    if not count:
        return np.zeros(estimates.shape)
    unused = [(0, capacity(count) - count), (0, 0)]
    estimates = np.pad(estimates, unused)[None]
    variances = np.pad(variances, unused, constant_values=1)[None]
    hyper = updates_for(prior).init(estimates, variances)
    with float64():
        return np.asarray(_select(prior, hyper, NaturalParameters(1 / variances, estimates / variances)))[0, :count]


@compiled("prior")
def _select(prior: Prior, hyper: Hyperparameters, likelihood: NaturalParameters) -> Array:
    updates = updates_for(prior)
    active = np.ones(likelihood.precision.shape[:2], bool)

    def update(_: int, carried: tuple[Hyperparameters, Array]) -> tuple[Hyperparameters, Array]:
        columns: Column = updates.conditional(carried[0], active).cavi_update(likelihood)
        return updates.update(carried[0], columns, active), columns.inclusion

    return jax.lax.fori_loop(0, ROUNDS, update, (hyper, 0 * likelihood.precision))[1]
