"""The multiplicative gamma process prior on loadings."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array
from multistudy.models.priors.base import Prior


@dataclass(frozen=True)
class GammaProcessPrior(Prior):
    """Dense loadings that shrink more in each later column (Bhattacharya and Dunson 2011).

        φ_jk ~ N(0, 1/(ω_jk τ_k))      ω_jk ~ Gamma(ν/2, ν/2)      the local shrinkage
        τ_k = δ_1 ⋯ δ_k                                            the global shrinkage
        δ_1 ~ Gamma(a1, b1)            δ_k ~ Gamma(a2, 1)

    The shared loadings and each study's own loadings have separate processes.

    Parameters
    ----------
    nu : float
        ν, the degrees of freedom of each loading given τ.
    a1, b1 : float
        The shape and rate of δ_1. The paper has b1 = 1, which expects loadings larger than
        standardised data can have, and so inflates the first factor.
    a2 : float
        The shape of each later δ. The larger it is, the faster the columns shrink.

    Examples
    --------
    >>> GammaProcessPrior.published()
    GammaProcessPrior(nu=3.0, a1=2.1, a2=3.1, b1=1.0)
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
        """The prior with the constants of De Vito et al. (2021)."""
        return cls(b1=1.0)

    @property
    def is_published(self) -> bool:
        """Whether it is the `published` preset."""
        return self == GammaProcessPrior.published()

    def delta_prior(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shape and rate of δ, for columns in these places."""
        return np.where(order > 0, self.a2, self.a1), np.where(order > 0, 1.0, self.b1)

    def sample(self, name: str, order: np.ndarray, variables: int) -> Array:
        """Declare δ as `{name}_delta`, ω as `{name}_local_shrinkage`, and the loadings."""
        delta = numpyro.sample(f"{name}_delta", dist.Gamma(*self.delta_prior(order)))
        local_prior = dist.Gamma(self.nu / 2, self.nu / 2).expand([variables]).to_event(1)
        local_shrinkage = numpyro.sample(f"{name}_local_shrinkage", local_prior)

        # The product of the δ restarts at each study's first column.
        log_products = jnp.cumulative_sum(jnp.log(delta), include_initial=True)
        first_column = np.arange(len(order)) - order
        global_shrinkage = jnp.exp(log_products[1:] - log_products[first_column])
        precision = local_shrinkage * global_shrinkage[:, None]
        return numpyro.sample(name, dist.Normal(0.0, precision**-0.5).to_event(1))
