"""Spike-and-slab loadings, with the Indian-buffet prior on their indicators."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import ndtr

from multistudy.models.arrays import Array
from multistudy.models.beliefs import Beta, Gamma
from multistudy.models.distributions import SpikeAndSlab, mixture_moments
from multistudy.models.priors.base import Column, Prior
from multistudy.models.tilted import Shape, Tilt, Tilted

# The slab's shape, then λ0 and λ1 of Avalos-Pacheco, Rossell and Savage (2022). They put 95% of the
# spike inside |φ| = √0.1 and 95% of a MOM slab outside it; a local slab has its MOM form's variance.
SLABS = {
    "mom": (Shape(moment=True), 0.026032, 0.284215),
    "normal": (Shape(), 0.026032, 0.852645),
    "laplace": (Shape(laplace=True), 0.105559, 0.9473),
    "laplace-mom": (Shape(laplace=True, moment=True), 0.105559, 0.386732),
}


class Hyper(NamedTuple):
    """Beliefs about each column, (G, K)."""

    share: Beta  # ζ, the probability that a loading is in the slab
    tightness: Gamma  # 1/λ1


@dataclass(frozen=True)
class SpikeSlabPrior(Prior):
    """Each loading comes from a narrow spike or a wide slab.

        φ_jk ~ (1 − γ_jk) spike(λ0) + γ_jk slab(λ1_k)    γ_jk ~ Bernoulli(ζ_k)    ζ_k ~ Beta(a/k, b)

    `kind` is "mom", "normal", "laplace" or "laplace-mom". `spike` is λ0 and `slab` is λ1: variances
    for the Normal kinds and scales for the Laplace ones, on standardised data. By default the spike's
    standard deviation is 2/p, kept within 0.001 and 0.07. With `learn_slab`, each column's λ1 has an
    inverse-gamma prior worth one loading at `slab`, by default the published value.
    `published` gives the paper's fixed constants.
    """

    kind: str = "mom"
    spike: float | None = None
    slab: float | None = None
    learn_slab: bool = True
    a: float = 1.0
    b: float = 1.0

    sparse: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.kind not in SLABS:
            raise ValueError(f"kind must be one of {', '.join(SLABS)}, not {self.kind!r}.")
        if not (0 < self.spike_width(1) < self.slab_width < math.inf and self.a > 0 and self.b > 0):
            raise ValueError("A spike-and-slab prior needs 0 < spike < slab, and positive a and b.")

    @classmethod
    def published(cls, kind: str = "mom") -> Self:
        """The constants of Avalos-Pacheco et al. (2022). Their wide spike loses factors when p ≫ n."""
        return cls(kind, spike=SLABS[cls(kind).kind][1], learn_slab=False)

    @property
    def slab_shape(self) -> Shape:
        return SLABS[self.kind][0]

    @property
    def spike_shape(self) -> Shape:
        return Shape(laplace=self.slab_shape.laplace)

    def spike_width(self, variables: int) -> float:
        """λ0. Every loading in the spike pulls on its column's scale, so more variables need a narrower one."""
        if self.spike is not None:
            return self.spike
        deviation = min(max(2 / variables, 0.001), 0.07)
        return deviation / math.sqrt(2) if self.slab_shape.laplace else deviation**2

    @property
    def slab_width(self) -> float:
        return SLABS[self.kind][2] if self.slab is None else self.slab

    @property
    def _tightness(self) -> tuple[float, float]:
        """Shape and rate of the prior on 1/λ1."""
        return self.slab_shape.power, self.slab_shape.power * self.slab_width

    def mixture(self, probs: Array, width: Array | float, variables: int) -> SpikeAndSlab:
        """The distribution of a loading, given ζ (or γ) and λ1."""
        spike = self.spike_shape.distribution(self.spike_width(variables))
        return SpikeAndSlab(probs, spike, self.slab_shape.distribution(width))

    def sample(self, name: str, rank: Array, variables: int, integrate: bool) -> Array:
        share = numpyro.sample(f"{name}_share", dist.Beta(self.a / (rank + 1), self.b))
        probs = jnp.broadcast_to(share[:, None], (len(rank), variables))
        if not integrate:
            probs = numpyro.sample(f"{name}_included", dist.Bernoulli(probs).to_event(1))
        width = self.slab_width
        if self.learn_slab:
            width = 1 / numpyro.sample(f"{name}_tightness", dist.Gamma(*self._tightness))[:, None]
        return numpyro.sample(name, self.mixture(probs, width, variables).to_event(1))

    def _beliefs(self, inclusion: Array, statistic: Array) -> Hyper:
        count, (shape, rate) = inclusion.sum(-1), self._tightness
        order = np.arange(1, count.shape[-1] + 1)
        return Hyper(
            Beta(self.a / order + count, self.b + (inclusion.shape[-1] - count)),
            Gamma(shape + self.slab_shape.power * count, rate + statistic.sum(-1)),
        )

    def start(self, weights: Array, error: Array) -> Hyper:
        clear = weights**2 > 4 * error
        return self._beliefs(clear, clear * self.slab_shape.statistic(weights))

    def learn(self, hyper: Hyper, columns: Column, active: Array) -> Hyper:
        return self._beliefs(columns.inclusion, columns.statistic)

    def easing(self, before: Hyper, after: Hyper, columns: Column) -> Array | None:
        change = after.tightness.mean - before.tightness.mean
        return self.slab_shape.degree * change * columns.statistic.sum(-1) if self.learn_slab else None

    def rescale(self, hyper: Hyper, factor: Array) -> Hyper:
        shape, rate = hyper.tightness
        return Hyper(hyper.share, Gamma(shape, rate * factor**self.slab_shape.degree))

    def conditional(self, hyper: Hyper, active: Array, point: bool) -> "Mixture":
        log_slab, log_spike = hyper.share.expected_logs(point)
        width = jnp.full(active.shape, self.slab_width)
        if self.learn_slab:
            width = 1 / jnp.asarray(hyper.tightness.mean)
            log_slab += self.slab_shape.power * (hyper.tightness.expected_log(point) + jnp.log(width))
        return Mixture(log_spike[..., None], log_slab[..., None], width[..., None], self)

    def cost(self, hyper: Hyper, active: Array, point: bool) -> Array:
        cost = hyper.share.cost(self.a / np.arange(1, active.shape[-1] + 1), self.b, point)
        return cost + hyper.tightness.cost(*self._tightness, point) if self.learn_slab else cost

    def guide(self, name: str, hyper: Hyper) -> None:
        numpyro.sample(f"{name}_share", dist.Beta(*hyper.share))
        if self.learn_slab:
            numpyro.sample(f"{name}_tightness", dist.Gamma(*hyper.tightness))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixture:
    """The conditional of a `SpikeSlabPrior`: the two components' log weights, and the slab's λ1."""

    log_spike: Array
    log_slab: Array
    width: Array
    prior: SpikeSlabPrior = field(metadata={"static": True})

    def _tilt(self, a: Array, b: Array) -> tuple[Tilt, Tilt, Array]:
        """Spike and slab times the likelihood, and the slab's posterior log odds."""
        spike = self.prior.spike_shape.tilt(self.prior.spike_width(b.shape[-1]), a, b)
        slab = self.prior.slab_shape.tilt(self.width, a, b)
        return spike, slab, self.log_slab + slab.log_evidence - self.log_spike - spike.log_evidence

    def posterior(self, a: Array, b: Array) -> Column:
        """Update a loading and its indicator together: apart, neither would ever move."""
        spike, slab, odds = self._tilt(a, b)
        inclusion = jax.nn.sigmoid(odds)
        mean, variance = mixture_moments(inclusion, spike, slab)
        # The last two terms are softplus(odds), which XLA takes five times as long for.
        log_evidence = self.log_spike + spike.log_evidence + odds.clip(0) - jnp.log(0.5 + abs(inclusion - 0.5))
        cost = (b * mean - a * (mean**2 + variance) / 2 - log_evidence).sum(-1)
        return Column(mean, variance, variance, inclusion, inclusion * slab.statistic, cost)

    def mode(self, a: Array, b: Array, previous: Array) -> Column:
        """Maximise bφ − aφ²/2 + E log prior, over γ given `previous`: a root of a quadratic in |φ|."""
        shape, variables = self.prior.slab_shape, b.shape[-1]
        mixture = self.prior.mixture(jnp.exp(self.log_slab), self.width, variables)
        inclusion = mixture.inclusion(previous)
        shrinkage = (1 - inclusion) / self.prior.spike_width(variables) + inclusion / self.width
        curvature, slope = (a + 1e-12, jnp.abs(b) - shrinkage) if shape.laplace else (a + shrinkage, jnp.abs(b))
        repulsion = 2 * inclusion * shape.moment
        root = jnp.sqrt(slope**2 + 4 * curvature * repulsion) + 1e-100
        size = jnp.where(slope > 0, (root + slope) / (2 * curvature), 2 * repulsion / (root - slope))
        mean = jnp.where(jnp.where(b == 0, previous, b) < 0, -size, size)
        statistic, cost = inclusion * shape.statistic(mean), -mixture.log_prob(previous).sum(-1)
        return Column(mean, jnp.zeros_like(mean), size / root, inclusion, statistic, cost)

    def _tilted(self, a: Array, b: Array) -> tuple[Tilted, Tilted]:
        spike = Tilted(self.prior.spike_shape, self.prior.spike_width(b.shape[-1]), a, b)
        return spike, Tilted(self.prior.slab_shape, self.width, a, b)

    def guide(self, name: str, a: Array, b: Array) -> Array:
        included = numpyro.sample(f"{name}_included", dist.Bernoulli(logits=self._tilt(a, b)[2]).to_event(1))
        return numpyro.sample(name, SpikeAndSlab(included, *self._tilted(a, b)).to_event(1))

    @property
    def normals(self) -> int:
        return 1 + self.prior.slab_shape.normals

    def draw(self, a: Array, b: Array, normals: Array) -> Column:
        """The indicator with the loading integrated out, and then the loading."""
        included, (spike, slab) = ndtr(normals[0]) < jax.nn.sigmoid(self._tilt(a, b)[2]), self._tilted(a, b)
        value = jnp.where(included, slab.transform(normals[1:]), spike.transform(normals[1:]))
        return Column.drawn(value, included * 1.0, included * self.prior.slab_shape.statistic(value))

    def log_prob(self, weights: Array, included: Array) -> Array:
        parts = self.prior.mixture(included, self.width, weights.shape[-1])
        return jnp.where(included, parts.slab.log_prob(weights), parts.spike.log_prob(weights)).sum(-1)

    def stiffness(self, included: Array) -> Array:
        return 1 / self.prior.mixture(included, self.width, included.shape[-1]).variance
