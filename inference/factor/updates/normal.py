"""The updates of weights whose prior is Normal, given any hyperparameters."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from multistudy.inference.factor.updates.base import Column, Hyperparameters, NaturalParameters, PriorUpdates, register
from multistudy.models.arrays import Array
from multistudy.models.priors.normal import FlatPrior, NormalPrior


class NormalConditional(NamedTuple):
    """The prior N(0, 1/t), which serves any scale mixture of Normals.

    Times the likelihood exp(bφ − aφ²/2), it is Normal with variance 1/(a + t) and mean b/(a + t).

    Parameters
    ----------
    precision, log_precision : arrays (G, K, p or 1)
        E t and E log t.
    """

    precision: Array
    log_precision: Array

    def _moments(self, likelihood: NaturalParameters) -> tuple[Array, Array]:
        total = likelihood.precision + self.precision
        variance = jnp.where(total > 0, 1 / total, 0.0)  # no data and a flat prior: stay at zero
        return likelihood.information * variance, variance

    def map_update(self, likelihood: NaturalParameters, previous: Array) -> Column:
        """The mode, which is the mean."""
        mean, variance = self._moments(likelihood)
        included = jnp.ones_like(mean)
        return Column(mean, jnp.zeros_like(mean), variance, included, mean**2, -self.log_prob(previous, included))

    def cavi_update(self, likelihood: NaturalParameters) -> Column:
        """The Normal factor. Its statistic is E φ²."""
        mean, variance = self._moments(likelihood)
        second_moment = mean**2 + variance
        kl_divergence = (self.precision * second_moment - 1 - jnp.log(variance) - self.log_precision).sum(-1) / 2
        return Column(mean, variance, variance, jnp.ones_like(mean), second_moment, kl_divergence)

    def gibbs_update(self, likelihood: NaturalParameters, normals: Array) -> Column:
        """A draw from the Normal."""
        mean, variance = self._moments(likelihood)
        value = mean + jnp.sqrt(variance) * normals[0]
        return Column.drawn(value, jnp.ones_like(value), value**2)

    @property
    def normals_needed(self) -> int:
        """One number makes one draw."""
        return 1

    def guide(self, name: str, likelihood: NaturalParameters) -> Array:
        """Declare the Normal factor as the site `name`."""
        mean, variance = self._moments(likelihood)
        return numpyro.sample(name, dist.Normal(mean, jnp.sqrt(variance)).to_event(1))

    def log_prob(self, weights: Array, included: Array) -> Array:
        """The log density of a column's `weights`."""
        return (self.log_precision - self.precision * weights**2 - math.log(2 * math.pi)).sum(-1) / 2

    def normal_precision(self, included: Array) -> Array:
        """E t, for each weight."""
        return jnp.broadcast_to(self.precision, included.shape)


@register(NormalPrior)
class NormalUpdates(PriorUpdates):
    """The updates of a `NormalPrior`."""

    def conditional(self, hyper: Hyperparameters, active: Array) -> NormalConditional:
        """The prior itself."""
        precision = jnp.full((*active.shape, 1), self.prior.scale**-2)
        return NormalConditional(precision, jnp.log(precision))


@register(FlatPrior)
class FlatUpdates(PriorUpdates):
    """The updates of a `FlatPrior`, which are least squares."""

    def conditional(self, hyper: Hyperparameters, active: Array) -> NormalConditional:
        """No precision, and the constant that makes the log density zero."""
        shape = (*active.shape, 1)
        return NormalConditional(jnp.zeros(shape), jnp.full(shape, math.log(2 * math.pi)))
