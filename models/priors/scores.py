"""Priors on each row's factor scores."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array
from multistudy.models.structure import Structure


class ScorePrior(ABC):
    """A prior on the scores, with any hyperparameters of its own."""

    @abstractmethod
    def distribution(self, structure: Structure, study: Array) -> dist.Distribution:
        """Declare any hyperparameters, and return the distribution of each row's vector of scores."""

    def sample(self, structure: Structure, study: Array) -> Array:
        """Declare the site `scores`, (n, score), if there is any factor."""
        if not structure.scores:
            return jnp.zeros((len(study), 0))
        prior = self.distribution(structure, study)
        with numpyro.plate("row", len(study)):
            return numpyro.sample("scores", prior)


@dataclass(frozen=True)
class StandardScores(ScorePrior):
    """Independent standard Normal scores in every study, which leave the factors' scale to the loadings."""

    def distribution(self, structure: Structure, study: Array) -> dist.Distribution:
        """N(0, I)."""
        return dist.Normal().expand([structure.scores]).to_event(1)


@dataclass(frozen=True)
class StudyScores(ScorePrior):
    """Shared scores whose `precision` (S, K, K) differs between studies. A study's own stay standard Normal."""

    precision: Array

    def distribution(self, structure: Structure, study: Array) -> dist.Distribution:
        """N(0, precision⁻¹) beside N(0, I)."""
        shared = slice(structure.shared)
        precision = jnp.tile(jnp.eye(structure.scores), (structure.studies, 1, 1)).at[:, shared, shared]
        root = jnp.linalg.cholesky(jnp.linalg.inv(precision.set(self.precision)))
        return dist.MultivariateNormal(scale_tril=root[study])
