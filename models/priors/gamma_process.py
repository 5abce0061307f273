"""The multiplicative gamma process prior on loadings."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array, reordered
from multistudy.models.beliefs import Gamma
from multistudy.models.priors.base import Column, Gaussian, Prior
from multistudy.models.variates import Variates


class Hyper(NamedTuple):
    """Beliefs about the precisions."""

    local: Gamma  # ω: shape (G, K, 1), rate (G, K, p)
    step: Gamma  # δ: (G, K)


def _precision(hyper: Hyper) -> Array:
    return hyper.local.mean * jnp.cumprod(hyper.step.mean, -1)[..., None]


def _ratios(products: Array) -> Array:
    """The inverse of a cumulative product over columns."""
    xp = products.__array_namespace__()
    return xp.concat([products[:, :1], products[:, 1:] / products[:, :-1]], axis=1)


def _following(values: Array) -> Array:
    """Each column's next one, and zero after the last."""
    return jnp.pad(values[:, 1:], [(0, 0), (0, 1)])


@dataclass(frozen=True)
class GammaProcessPrior(Prior):
    """Dense loadings that shrink more in each later column (Bhattacharya and Dunson 2011).

        φ_jk ~ N(0, 1/(ω_jk δ_1 ⋯ δ_k))    ω_jk ~ Gamma(ν/2, ν/2)    δ_1 ~ Gamma(a1, b1)    δ_k ~ Gamma(a2, 1)

    The shared loadings and each study's own loadings have separate processes. The paper has b1 = 1,
    which expects loadings larger than standardised data can have, and so inflates the first factor.
    """

    nu: float = 3.0
    a1: float = 2.1
    a2: float = 3.1
    b1: float = 0.05

    def __post_init__(self) -> None:
        if not (self.nu > 0 and self.a1 > 0 and self.a2 > 0 and self.b1 > 0):
            raise ValueError("A gamma process prior needs positive nu, a1, a2 and b1.")

    @classmethod
    def published(cls) -> Self:
        """The constants of De Vito et al. (2021)."""
        return cls(b1=1.0)

    def _step_prior(self, rank: Array) -> Gamma:
        return Gamma(np.where(rank > 0, self.a2, self.a1), np.where(rank > 0, 1.0, self.b1))

    def sample(self, name: str, rank: Array, variables: int, integrate: bool) -> Array:
        step = numpyro.sample(f"{name}_step", dist.Gamma(*self._step_prior(rank)))
        local = dist.Gamma(self.nu / 2, self.nu / 2).expand([variables]).to_event(1)
        local = numpyro.sample(f"{name}_local", local)
        # The product restarts at each study's first column.
        running = jnp.cumulative_sum(jnp.log(step), include_initial=True)
        level = jnp.exp(running[1:] - running[np.arange(len(rank)) - rank])
        return numpyro.sample(name, dist.Normal(0.0, (local * level[:, None]) ** -0.5).to_event(1))

    def _local(self, level: Array, second: Array) -> Gamma:
        shape = np.full((*level.shape, 1), (self.nu + 1) / 2)
        return Gamma(shape, (self.nu + level[..., None] * second) / 2)

    def start(self, weights: Array, error: Array) -> Hyper:
        second = weights**2 + error
        level = 1 / second.mean(-1)
        for _ in range(5):
            level = 1 / (self._local(level, second).mean * second).mean(-1)
        step = _ratios(level)
        shape = self._shapes(np.asarray(weights.any(-1)), weights.shape[-1])
        return Hyper(self._local(level, second), Gamma(shape, shape / step))

    def _shapes(self, active: Array, variables: int) -> Array:
        rank = np.arange(active.shape[-1])
        later = (active.sum(-1, keepdims=True) - rank).clip(0)
        return self._step_prior(rank).shape + variables * later / 2

    def learn(self, hyper: Hyper, columns: Column, active: Array) -> Hyper:
        local = self._local(jnp.cumprod(hyper.step.mean, -1), columns.statistic)
        energy = active * (local.mean * columns.statistic).sum(-1) / 2
        prior, rate = (active * part for part in self._step_prior(np.arange(active.shape[-1])))

        def update(_: int, step: Array) -> Array:
            # One step at a time would crawl, as neighbours trade off. So balance the forces on each product.
            level = jnp.cumprod(step, -1)
            up = columns.mean.shape[-1] / 2 + prior + _following(rate * step)
            change = jnp.where(active, up / (_following(prior) + rate * step + energy * level), 1.0)
            return jnp.where(active, step * _ratios(change), 1.0)

        shape = self._shapes(active, columns.mean.shape[-1])
        return Hyper(local, Gamma(shape, shape / jax.lax.fori_loop(0, 20, update, hyper.step.mean)))

    def draw(self, variates: Variates, hyper: Hyper, columns: Column, active: Array) -> Hyper:
        level, rank = jnp.cumprod(hyper.step.mean, -1), np.arange(active.shape[-1])
        local = self._local(level, columns.statistic).draw(variates, hyper.local)
        # A column fixes its own product of steps, so one step at a time would crawl. Each product is
        # proposed from its column's likelihood, and judged by the two steps that it touches.
        value, valid = variates.gamma(jnp.asarray(columns.mean.shape[-1] / 2), *active.shape)
        proposal = 2 * value / (local.mean * columns.statistic).sum(-1)
        log_uniform = jnp.log(variates.uniform(*active.shape))

        def costs(level: Array) -> Array:
            return active * Gamma(_ratios(level), jnp.ones(())).cost(*self._step_prior(rank), point=True)

        for parity in 0, 1:
            moved = jnp.where(valid & active & (rank % 2 == parity), proposal, level)
            gain = costs(level) - costs(moved)
            level = jnp.where(log_uniform < gain + _following(gain), moved, level)
        return Hyper(local, Gamma(hyper.step.shape, hyper.step.shape / jnp.where(active, _ratios(level), 1.0)))

    def easing(self, before: Hyper, after: Hyper, columns: Column) -> Array:
        return ((_precision(after) - _precision(before)) * columns.statistic).sum(-1)

    def rescale(self, hyper: Hyper, factor: Array) -> Hyper:
        return Hyper(hyper.local, Gamma(hyper.step.shape, hyper.step.rate * _ratios(factor) ** 2))

    def reorder(self, hyper: Hyper, order: Array) -> Hyper:
        step = _ratios(reordered(jnp.cumprod(hyper.step.mean, -1), order))
        return Hyper(reordered(hyper.local, order), Gamma(hyper.step.shape, hyper.step.shape / step))

    def conditional(self, hyper: Hyper, active: Array, point: bool) -> Gaussian:
        log_level = jnp.cumsum(hyper.step.expected_log(point), -1)[..., None]
        return Gaussian(_precision(hyper), hyper.local.expected_log(point) + log_level)

    def cost(self, hyper: Hyper, active: Array, point: bool) -> Array:
        local = hyper.local.cost(self.nu / 2, self.nu / 2, point).sum(-1)
        return local + hyper.step.cost(*self._step_prior(np.arange(active.shape[-1])), point)

    def guide(self, name: str, hyper: Hyper) -> None:
        numpyro.sample(f"{name}_step", dist.Gamma(*hyper.step))
        numpyro.sample(f"{name}_local", dist.Gamma(*hyper.local).to_event(1))
