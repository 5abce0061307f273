"""Likelihoods: the distribution of each cell of a factor model, given its linear predictor."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array


class Likelihood(ABC):
    """The distribution of the cells, and the prior of its own parameters."""

    @abstractmethod
    def sample_parameters(self, studies: int, variables: int) -> dict[str, Array]:
        """Declare the likelihood's own sites, and return their values by name."""

    @abstractmethod
    def distribution(self, predictor: Array, parameters: dict[str, Array], study: Array) -> dist.Distribution:
        """The distribution of independent cells (n, p), given their linear `predictor` and each row's `study`."""


@dataclass(frozen=True)
class NormalLikelihood(Likelihood):
    """Normal noise, with its own precision in each study and variable.

        x_ij ~ N(η_ij, 1/τ_sj)      τ_sj ~ Gamma(shape, rate)

    Parameters
    ----------
    precision_prior : (float, float) or None
        The shape and rate of the site `precision`. None is a flat prior, for maximum likelihood.
    """

    precision_prior: tuple[float, float] | None

    def sample_parameters(self, studies: int, variables: int) -> dict[str, Array]:
        """Declare the site `precision`, (S, p)."""
        if self.precision_prior is None:
            prior = dist.ImproperUniform(dist.constraints.positive, (), ())
        else:
            prior = dist.Gamma(*self.precision_prior)
        with numpyro.plate("study", studies):
            return {"precision": numpyro.sample("precision", prior.expand([variables]).to_event(1))}

    def distribution(self, predictor: Array, parameters: dict[str, Array], study: Array) -> dist.Distribution:
        """Normal cells whose mean is the `predictor`."""
        return dist.Normal(predictor, (parameters["precision"] ** -0.5)[study])
