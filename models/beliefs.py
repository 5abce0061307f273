"""Conjugate factors of the approximate posterior, which serve EM as well.

A Gamma's mode in log coordinates is its mean, and so is a Beta's in logit coordinates. EM and VI
therefore share their updates. With `point=True`, all the mass sits at that mean, and `cost` is the
negative log prior in those coordinates in place of the Kullback-Leibler divergence. A Gibbs
sampler's values are such points too.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import digamma, gammaln

from multistudy.models.arrays import Array
from multistudy.models.variates import Variates


class Gamma(NamedTuple):
    """Gamma(shape, rate)."""

    shape: Array
    rate: Array

    @property
    def mean(self) -> Array:
        return self.shape / self.rate

    def draw(self, variates: Variates, current: "Gamma") -> "Gamma":
        """The point that follows `current` in a chain, if this is its conditional."""
        value, valid = variates.gamma(self.shape, *self.rate.shape)
        return Gamma(self.shape, self.shape / jnp.where(valid, value / self.rate, current.mean))

    def expected_log(self, point: bool) -> Array:
        return (jnp.log(self.shape) if point else digamma(self.shape)) - jnp.log(self.rate)

    def cost(self, shape: Array | float, rate: Array | float, point: bool) -> Array:
        """Against the prior Gamma(`shape`, `rate`)."""
        log = self.expected_log(point)
        prior = shape * (log + jnp.log(rate)) - rate * self.mean - gammaln(shape)
        if point:
            return -prior
        return self.shape * (digamma(self.shape) - 1) - gammaln(self.shape) - prior


class Beta(NamedTuple):
    """Beta(yes, no)."""

    yes: Array
    no: Array

    def draw(self, variates: Variates, current: "Beta") -> "Beta":
        """The point that follows `current` in a chain, if this is its conditional."""
        values, valid = variates.gamma(jnp.stack(self), 2, *self.yes.shape)
        return Beta(*jnp.where(valid.all(0), values, jnp.stack(current)))

    def expected_logs(self, point: bool) -> tuple[Array, Array]:
        """E log ζ and E log(1 − ζ)."""
        log = jnp.log if point else digamma
        yes, no, total = log(jnp.stack([self.yes, self.no, self.yes + self.no]))
        return yes - total, no - total

    def cost(self, yes: Array | float, no: Array | float, point: bool) -> Array:
        """Against the prior Beta(`yes`, `no`)."""
        log_yes, log_no = self.expected_logs(point)

        def expected_log_density(a: Array | float, b: Array | float) -> Array:
            return a * log_yes + b * log_no + gammaln(a + b) - gammaln(a) - gammaln(b)

        return (0.0 if point else expected_log_density(*self)) - expected_log_density(yes, no)
