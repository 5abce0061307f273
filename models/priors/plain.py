"""Priors with nothing to learn: a fixed Normal, and none at all."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array
from multistudy.models.priors.base import Gaussian, Prior


@dataclass(frozen=True)
class NormalPrior(Prior):
    """Independent N(0, `scale`²) weights, as on the study means and covariate effects."""

    scale: float = 1.0

    def sample(self, name: str, rank: Array, variables: int, integrate: bool) -> Array:
        return numpyro.sample(name, dist.Normal(0.0, self.scale).expand([variables]).to_event(1))

    def conditional(self, hyper: Any, active: Array, point: bool) -> Gaussian:
        precision = jnp.full((*active.shape, 1), self.scale**-2)
        return Gaussian(precision, jnp.log(precision))


@dataclass(frozen=True)
class FlatPrior(Prior):
    """No prior on anything, so that `em` gives maximum likelihood. Poor when variables outnumber rows.

    A factor count that is not given is chosen by `criterion`, "bic" or "aic".
    """

    criterion: str = "bic"

    def __post_init__(self) -> None:
        if self.criterion not in ("aic", "bic"):
            raise ValueError(f"criterion must be 'aic' or 'bic', not {self.criterion!r}.")

    def price(self, rows: int) -> float:
        """What one parameter costs in log-likelihood."""
        return 1.0 if self.criterion == "aic" else math.log(rows) / 2

    def sample(self, name: str, rank: Array, variables: int, integrate: bool) -> Array:
        return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), (variables,)))

    def conditional(self, hyper: Any, active: Array, point: bool) -> Gaussian:
        # No curvature, and the constant that makes the log density zero.
        shape = (*active.shape, 1)
        return Gaussian(jnp.zeros(shape), jnp.full(shape, math.log(2 * math.pi)))
