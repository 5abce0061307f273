"""Gamma and Beta factors of an approximate posterior, and the point masses that EM and Gibbs use in their place.

A Gamma's mode in log coordinates is its mean, and so is a Beta's in logit coordinates. EM and VI
therefore share their updates of the hyperparameters, and differ only in the expectations that they
then take: under the whole factor, or under a point mass at its mean.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import digamma, gammaln

from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array


class Gamma(NamedTuple):
    """The variational factor Gamma(shape, rate)."""

    shape: Array
    rate: Array

    @property
    def mean(self) -> Array:
        """E x."""
        return self.shape / self.rate

    @property
    def expected_log(self) -> Array:
        """E log x."""
        return digamma(self.shape) - jnp.log(self.rate)

    def expected_log_prior(self, shape: Array | float, rate: Array | float) -> Array:
        """The expected log density of log x, under the prior Gamma(`shape`, `rate`) on x."""
        return shape * (self.expected_log + jnp.log(rate)) - rate * self.mean - gammaln(shape)

    def kl_divergence(self, shape: Array | float, rate: Array | float) -> Array:
        """The Kullback-Leibler divergence from the prior Gamma(`shape`, `rate`)."""
        negative_entropy = self.shape * (digamma(self.shape) - 1) - gammaln(self.shape)
        return negative_entropy - self.expected_log_prior(shape, rate)

    def at_mean(self) -> "GammaPoint":
        """The point mass at the mean."""
        return GammaPoint(*self)

    def draw(self, pool: RandomPool, current: "Gamma") -> "Gamma":
        """A factor whose mean is the chain's next value after `current`, if this is the full conditional."""
        value, succeeded = pool.gamma(self.shape, *self.rate.shape)
        return Gamma(self.shape, self.shape / jnp.where(succeeded, value / self.rate, current.mean))

    def distribution(self) -> dist.Distribution:
        """The factor as a NumPyro distribution."""
        return dist.Gamma(self.shape, self.rate)


class GammaPoint(Gamma):
    """A point mass at shape / rate."""

    @property
    def expected_log(self) -> Array:
        """log x."""
        return jnp.log(self.shape) - jnp.log(self.rate)

    def kl_divergence(self, shape: Array | float, rate: Array | float) -> Array:
        """The divergence without a point's infinite entropy: the negative log prior of log x."""
        return -self.expected_log_prior(shape, rate)


class Beta(NamedTuple):
    """The variational factor Beta(concentration1, concentration0)."""

    concentration1: Array
    concentration0: Array

    @property
    def mean(self) -> Array:
        """E x."""
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def _concentrations(self) -> Array:
        return jnp.stack([self.concentration1, self.concentration0, self.concentration1 + self.concentration0])

    @property
    def expected_logs(self) -> tuple[Array, Array]:
        """E log x and E log(1 − x)."""
        first, second, total = digamma(self._concentrations)
        return first - total, second - total

    def expected_log_prior(self, a: Array | float, b: Array | float) -> Array:
        """The expected log density of logit x, under the prior Beta(`a`, `b`) on x."""
        log_x, log_complement = self.expected_logs
        return a * log_x + b * log_complement + gammaln(a + b) - gammaln(a) - gammaln(b)

    def kl_divergence(self, a: Array | float, b: Array | float) -> Array:
        """The Kullback-Leibler divergence from the prior Beta(`a`, `b`)."""
        return self.expected_log_prior(*self) - self.expected_log_prior(a, b)

    def at_mean(self) -> "BetaPoint":
        """The point mass at the mean."""
        return BetaPoint(*self)

    def draw(self, pool: RandomPool, current: "Beta") -> "Beta":
        """A factor whose mean is the chain's next value after `current`, if this is the full conditional."""
        values, succeeded = pool.gamma(jnp.stack(self), 2, *self.concentration1.shape)
        return Beta(*jnp.where(succeeded.all(0), values, jnp.stack(current)))

    def distribution(self) -> dist.Distribution:
        """The factor as a NumPyro distribution."""
        return dist.Beta(self.concentration1, self.concentration0)


class BetaPoint(Beta):
    """A point mass at concentration1 / (concentration1 + concentration0)."""

    @property
    def expected_logs(self) -> tuple[Array, Array]:
        """log x and log(1 − x)."""
        first, second, total = jnp.log(self._concentrations)
        return first - total, second - total

    def kl_divergence(self, a: Array | float, b: Array | float) -> Array:
        """The divergence without a point's infinite entropy: the negative log prior of logit x."""
        return -self.expected_log_prior(a, b)
