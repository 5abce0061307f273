"""The updates of the multiplicative gamma process prior.

    φ_jk ~ N(0, 1/(ω_jk τ_k))      τ_k = δ_1 ⋯ δ_k

The hyperparameters are "local_shrinkage" ω, with shape (G, K, 1) and rate (G, K, p), and "delta" δ, (G, K).
"""

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.conjugate import Gamma, GammaPoint
from multistudy.inference.factor.updates.base import Column, Hyperparameters, PriorUpdates, register, reordered
from multistudy.inference.factor.updates.normal import NormalConditional
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
from multistudy.models.priors.gamma_process import GammaProcessPrior


@register(GammaProcessPrior)
class GammaProcessUpdates(PriorUpdates):
    """The updates of a `GammaProcessPrior`. A column's statistic is E φ²."""

    prior: GammaProcessPrior

    def conditional(self, hyper: Hyperparameters, active: Array) -> NormalConditional:
        """Each loading is Normal, with precision ω τ."""
        log_global = jnp.cumsum(hyper["delta"].expected_log, -1)[..., None]
        return NormalConditional(_precision(hyper), hyper["local_shrinkage"].expected_log + log_global)

    def _local_factor(self, global_shrinkage: Array, squares: Array) -> Gamma:
        """ω_jk ~ Gamma((ν + 1)/2, (ν + τ_k φ_jk²)/2)."""
        shape = np.full((*global_shrinkage.shape, 1), (self.prior.nu + 1) / 2)
        return Gamma(shape, (self.prior.nu + global_shrinkage[..., None] * squares) / 2)

    def _delta_factor(self, mean: Array, active: Array, variables: int) -> Gamma:
        """The factor of δ with this `mean`. Its shape counts the loadings in its own and all later columns."""
        order = np.arange(active.shape[-1])
        columns_shrunk = (active.sum(-1, keepdims=True) - order).clip(0)
        prior_shape, _ = self.prior.delta_prior(order)
        shape = prior_shape + variables * columns_shrunk / 2
        return Gamma(shape, shape / mean)

    def init(self, weights: Array, error: Array) -> Hyperparameters:
        """A few rounds of the updates of ω and τ, without the prior on δ."""
        squares = weights**2 + error
        global_shrinkage = 1 / squares.mean(-1)
        for _ in range(5):
            global_shrinkage = 1 / (self._local_factor(global_shrinkage, squares).mean * squares).mean(-1)
        delta = self._delta_factor(_ratios(global_shrinkage), np.asarray(weights.any(-1)), weights.shape[-1])
        return {"local_shrinkage": self._local_factor(global_shrinkage, squares), "delta": delta}

    def update(self, hyper: Hyperparameters, columns: Column, active: Array) -> Hyperparameters:
        """Update ω, and then all the δ together.

        One δ at a time would crawl, as neighbours trade off. So this iterates on the products τ,
        scaling each by the ratio of the positive to the negative terms of its gradient.
        """
        variables = columns.mean.shape[-1]
        local = self._local_factor(_global_shrinkage(hyper), columns.statistic)
        weighted_squares = active * (local.mean * columns.statistic).sum(-1) / 2
        shape, rate = (active * part for part in self.prior.delta_prior(np.arange(active.shape[-1])))

        def improve(_: int, delta: Array) -> Array:
            positive = variables / 2 + shape + _next_column(rate * delta)
            negative = _next_column(shape) + rate * delta + weighted_squares * jnp.cumprod(delta, -1)
            change = jnp.where(active, positive / negative, 1.0)
            return jnp.where(active, delta * _ratios(change), 1.0)

        delta = jax.lax.fori_loop(0, 20, improve, hyper["delta"].mean)
        return {"local_shrinkage": local, "delta": self._delta_factor(delta, active, variables)}

    def gibbs_update(self, pool: RandomPool, hyper: Hyperparameters, columns: Column, active: Array) -> Hyperparameters:
        """Draw ω from its full conditional, and each product τ by a Metropolis step.

        A column fixes its own τ, so one δ at a time would crawl. Each τ is proposed from its column's
        likelihood, and accepted by the priors of the two δ that it touches: even columns, then odd ones.
        """
        order = np.arange(active.shape[-1])
        shrinkage = _global_shrinkage(hyper)
        local = self._local_factor(shrinkage, columns.statistic).draw(pool, hyper["local_shrinkage"])
        value, succeeded = pool.gamma(jnp.asarray(columns.mean.shape[-1] / 2), *active.shape)
        proposal = 2 * value / (local.mean * columns.statistic).sum(-1)
        log_uniform = jnp.log(pool.uniform(*active.shape))

        def log_prior(shrinkage: Array) -> Array:
            delta = GammaPoint(_ratios(shrinkage), jnp.ones(()))
            return active * delta.expected_log_prior(*self.prior.delta_prior(order))

        for parity in 0, 1:
            moved = jnp.where(succeeded & active & (order % 2 == parity), proposal, shrinkage)
            gain = log_prior(moved) - log_prior(shrinkage)
            shrinkage = jnp.where(log_uniform < gain + _next_column(gain), moved, shrinkage)
        return {"local_shrinkage": local, "delta": _with_mean(hyper["delta"], jnp.where(active, _ratios(shrinkage), 1))}

    def kl_divergence(self, hyper: Hyperparameters, active: Array) -> Array:
        """That of each column's ω and of its δ."""
        local = hyper["local_shrinkage"].kl_divergence(self.prior.nu / 2, self.prior.nu / 2).sum(-1)
        return local + hyper["delta"].kl_divergence(*self.prior.delta_prior(np.arange(active.shape[-1])))

    def scale_gradient_change(self, before: Hyperparameters, after: Hyperparameters, columns: Column) -> Array:
        """The change in Σ_j ω τ φ²."""
        return ((_precision(after) - _precision(before)) * columns.statistic).sum(-1)

    def rescale(self, hyper: Hyperparameters, factor: Array) -> Hyperparameters:
        """Divide each τ by the square of its column's `factor`."""
        shape, rate = hyper["delta"]
        return hyper | {"delta": Gamma(shape, rate * _ratios(factor) ** 2)}

    def reorder(self, hyper: Hyperparameters, order: Array) -> Hyperparameters:
        """Each column takes its ω and its product τ along."""
        delta = _ratios(reordered(_global_shrinkage(hyper), order))
        local = reordered(hyper["local_shrinkage"], order)
        return {"local_shrinkage": local, "delta": _with_mean(hyper["delta"], delta)}


def _with_mean(factor: Gamma, mean: Array) -> Gamma:
    return Gamma(factor.shape, factor.shape / mean)


def _global_shrinkage(hyper: Hyperparameters) -> Array:
    return jnp.cumprod(hyper["delta"].mean, -1)


def _precision(hyper: Hyperparameters) -> Array:
    return hyper["local_shrinkage"].mean * _global_shrinkage(hyper)[..., None]


def _ratios(products: Array) -> Array:
    """The inverse of a cumulative product over the columns."""
    xp = products.__array_namespace__()
    return xp.concat([products[:, :1], products[:, 1:] / products[:, :-1]], axis=1)


def _next_column(values: Array) -> Array:
    """The value in each column's next one, and zero after the last."""
    return jnp.pad(values[:, 1:], [(0, 0), (0, 1)])
