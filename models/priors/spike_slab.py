"""Spike-and-slab loadings, with the Indian-buffet prior on their indicators."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array
from multistudy.models.distributions.mom import LaplaceMOM, NormalMOM
from multistudy.models.distributions.spike_slab import SpikeAndSlab
from multistudy.models.priors.base import Prior


@dataclass(frozen=True)
class SlabFamily:
    """The Normal or the Laplace density, or its moment (MOM) form. Each can be written as

        p(φ | λ) ∝ φ^(2·moment) λ^(−power) exp(−T(φ) / λ)

    with T = φ²/2 (Normal; λ is a variance) or T = |φ| (Laplace; λ is a scale).
    So a Gamma prior on 1/λ is conjugate.
    """

    laplace: bool = False
    moment: bool = False

    @property
    def degree(self) -> int:
        """The d in T(cφ) = c^d T(φ)."""
        return 1 if self.laplace else 2

    @property
    def power(self) -> float:
        """The power of 1/λ in the normalising constant."""
        return (3 if self.moment else 1) / self.degree

    def statistic(self, value: Array) -> Array:
        """The sufficient statistic T(φ)."""
        return value.__array_namespace__().abs(value) ** self.degree / self.degree

    def distribution(self, dispersion: Array | float) -> dist.Distribution:
        """The density with λ = `dispersion`."""
        if self.laplace:
            return LaplaceMOM(dispersion) if self.moment else dist.Laplace(0.0, dispersion)
        return NormalMOM(dispersion**0.5) if self.moment else dist.Normal(0.0, dispersion**0.5)


class PublishedPrior(NamedTuple):
    """A slab's family, with λ0 and λ1 of Avalos-Pacheco, Rossell and Savage (2022)."""

    family: SlabFamily
    spike: float
    slab: float


# These put 95% of the spike inside |φ| = √0.1, and 95% of a MOM slab outside it.
# A local slab has the variance of its MOM form.
SLABS = {
    "mom": PublishedPrior(SlabFamily(moment=True), 0.026032, 0.284215),
    "normal": PublishedPrior(SlabFamily(), 0.026032, 0.852645),
    "laplace": PublishedPrior(SlabFamily(laplace=True), 0.105559, 0.9473),
    "laplace-mom": PublishedPrior(SlabFamily(laplace=True, moment=True), 0.105559, 0.386732),
}


@dataclass(frozen=True)
class SpikeSlabPrior(Prior):
    """Each loading comes from a narrow spike or a wide slab.

        φ_jk ~ (1 − γ_jk) spike(λ0) + γ_jk slab(λ1_k)      γ_jk ~ Bernoulli(ζ_k)      ζ_k ~ Beta(a/k, b)

    The dispersions λ0 and λ1 are variances for the Normal kinds and scales for the Laplace ones,
    on standardised data.

    Parameters
    ----------
    kind : {"mom", "normal", "laplace", "laplace-mom"}
        The slab. The MOM slabs vanish at zero, which keeps selected loadings away from it.
    spike : float, optional
        λ0. By default the spike's standard deviation is 2/p, kept within 0.001 and 0.07.
    slab : float, optional
        λ1. By default, the published value.
    learn_slab : bool
        Whether each column learns its λ1, under an inverse-gamma prior worth one loading at `slab`.
    a, b : float
        The constants of the Indian-buffet prior, under which later columns are sparser.

    Examples
    --------
    >>> SpikeSlabPrior.published("mom").spike
    0.026032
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
        if not (0 < self.spike_dispersion(1) < self.slab_dispersion < math.inf and self.a > 0 and self.b > 0):
            raise ValueError("A spike-and-slab prior needs 0 < spike < slab, and positive a and b.")

    @classmethod
    def published(cls, kind: str = "mom") -> Self:
        """The prior of this `kind` in Avalos-Pacheco et al. (2022). Its wide spike loses factors when p ≫ n."""
        checked_kind = cls(kind).kind
        return cls(kind, spike=SLABS[checked_kind].spike, learn_slab=False)

    @property
    def is_published(self) -> bool:
        """Whether it is a `published` preset."""
        return self == SpikeSlabPrior.published(self.kind)

    def sample(self, name: str, order: np.ndarray, variables: int) -> Array:
        """Declare ζ, the indicators γ as `{name}_included`, 1/λ1 and the loadings."""
        probability = self._sample_probability(name, order, variables)
        included = numpyro.sample(f"{name}_included", dist.Bernoulli(probability).to_event(1))
        slab_dispersion = self._sample_slab_dispersion(name)
        return numpyro.sample(name, self.mixture(included, slab_dispersion, variables).to_event(1))

    def sample_marginal(self, name: str, order: np.ndarray, variables: int) -> Array:
        """Declare the sites with γ summed out. `{name}_included` records each loading's probability of the slab."""
        probability = self._sample_probability(name, order, variables)
        mixture = self.mixture(probability, self._sample_slab_dispersion(name), variables)
        loadings = numpyro.sample(name, mixture.to_event(1))
        numpyro.deterministic(f"{name}_included", mixture.inclusion(loadings))
        return loadings

    def _sample_probability(self, name: str, order: np.ndarray, variables: int) -> Array:
        probability = numpyro.sample(f"{name}_inclusion_probability", dist.Beta(*self.inclusion_prior(order)))
        return jnp.broadcast_to(probability[:, None], (len(order), variables))

    def _sample_slab_dispersion(self, name: str) -> Array | float:
        if not self.learn_slab:
            return self.slab_dispersion
        return 1 / numpyro.sample(f"{name}_slab_precision", dist.Gamma(*self.slab_precision_prior))[:, None]

    def mixture(self, probability: Array, slab_dispersion: Array | float, variables: int) -> SpikeAndSlab:
        """The distribution of a loading, given its `probability` of the slab (ζ, or γ) and λ1."""
        spike = self.spike_family.distribution(self.spike_dispersion(variables))
        return SpikeAndSlab(probability, spike, self.slab_family.distribution(slab_dispersion))

    def inclusion_prior(self, order: np.ndarray) -> tuple[np.ndarray, float]:
        """The two concentrations of the Beta prior on ζ, for columns in these places."""
        return self.a / (order + 1), self.b

    @property
    def slab_precision_prior(self) -> tuple[float, float]:
        """The shape and rate of the Gamma prior on 1/λ1."""
        return self.slab_family.power, self.slab_family.power * self.slab_dispersion

    @property
    def slab_family(self) -> SlabFamily:
        """The family of the slab."""
        return SLABS[self.kind].family

    @property
    def spike_family(self) -> SlabFamily:
        """The family of the spike: the slab's, in its local form."""
        return SlabFamily(laplace=self.slab_family.laplace)

    @property
    def slab_dispersion(self) -> float:
        """λ1 or, with `learn_slab`, its prior's typical value."""
        return SLABS[self.kind].slab if self.slab is None else self.slab

    def spike_dispersion(self, variables: int) -> float:
        """λ0. Every loading in the spike pulls on its column's scale, so more `variables` need a narrower one."""
        if self.spike is not None:
            return self.spike
        deviation = min(max(2 / variables, 0.001), 0.07)
        return deviation / math.sqrt(2) if self.slab_family.laplace else deviation**2
