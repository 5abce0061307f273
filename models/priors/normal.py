"""Priors with no hyperparameters: a fixed Normal, and none at all."""

from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array
from multistudy.models.priors.base import Prior


@dataclass(frozen=True)
class NormalPrior(Prior):
    """Independent Normal weights, as on the study means and the covariates' effects.

    Parameters
    ----------
    scale : float
        Their standard deviation.
    """

    scale: float = 1.0

    def sample(self, name: str, order: np.ndarray, variables: int) -> Array:
        """Declare the weights, N(0, scale²)."""
        return numpyro.sample(name, dist.Normal(0.0, self.scale).expand([variables]).to_event(1))


@dataclass(frozen=True)
class FlatPrior(Prior):
    """No prior on anything, so that "em" gives maximum likelihood. It is poor when variables outnumber rows.

    Parameters
    ----------
    criterion : {"bic", "aic"}
        What chooses a number of factors that is not given.
    """

    criterion: str = "bic"

    def __post_init__(self) -> None:
        if self.criterion not in ("aic", "bic"):
            raise ValueError(f"criterion must be 'aic' or 'bic', not {self.criterion!r}.")

    def sample(self, name: str, order: np.ndarray, variables: int) -> Array:
        """Declare the weights, with an improper uniform density."""
        return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), (variables,)))
