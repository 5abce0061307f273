"""Selecting among loadings that were fitted densely and then rotated, by a spike-and-slab prior.

Each estimate is taken as Normal about its loading. The prior's variational updates then give the probabilities of the
slab, with each factor's share of selected loadings and their size learned as in a sparse fit.
"""

import jax
import numpy as np

from multistudy.inference.compiling import compiled, float64
from multistudy.inference.factor.backend.padding import capacity
from multistudy.inference.factor.updates import Column, Hyperparameters, NaturalParameters, updates_for
from multistudy.models.arrays import Array
from multistudy.models.priors.base import Prior

ROUNDS = 30


def inclusion_probabilities(prior: Prior, estimates: np.ndarray, variances: np.ndarray) -> np.ndarray:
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
