"""A posterior's factors, named and oriented for reading."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from multistudy.inference.factor.alignment import orientation
from multistudy.inference.factor.naming.named import name_all
from multistudy.inference.factor.naming.selection import shared_inclusion, specific_inclusion
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import SHARED, SPECIFIC
from multistudy.models.arrays import Array
from multistudy.models.priors.base import Prior


class Factors(NamedTuple):
    """The K shared factors, or one study's own, on the standardised scale. The first k are named."""

    names: pd.Index
    rotation: np.ndarray  # (K, K), orthogonal: from the engine's columns to these
    uncorrelated: np.ndarray  # (K, p): the posterior mean of the loadings after that rotation
    oblique: np.ndarray  # (k, k): from the named ones among those to their correlated form
    inclusion: np.ndarray  # (k, p); all ones under a dense prior

    @property
    def mean(self) -> np.ndarray:
        """The posterior mean of the named factors' loadings, (k, p)."""
        return self.oblique @ self.uncorrelated[: len(self.names)]

    @property
    def selected(self) -> np.ndarray:
        """The named factors' loadings, with zeros where the slab's probability is at most a half."""
        return np.where(self.inclusion > 0.5, self.mean, 0.0)

    @property
    def background(self) -> np.ndarray:
        """The loadings of the factors that have no name, (K − k, p)."""
        return self.uncorrelated[len(self.names) :]

    @property
    def all_names(self) -> pd.Index:
        """The `names`, and then B1, B2, … for the background."""
        return self.names.append(_names("B", len(self.background)))

    @property
    def are_correlated(self) -> bool:
        """Whether the named factors were rotated obliquely."""
        return not np.array_equal(self.oblique, np.eye(len(self.names)))

    @property
    def are_as_fitted(self) -> bool:
        """Whether all are named and uncorrelated."""
        return not (len(self.background) or self.are_correlated)

    def named_scores(self, scores: Array) -> np.ndarray:
        """`scores` (…, K) on the `uncorrelated` factors, as scores (…, k) on the named ones."""
        return np.asarray(scores)[..., : len(self.names)] @ np.linalg.inv(self.oblique)


def shared_factors(posterior: FactorPosterior, prior: Prior) -> Factors:
    """F1, F2, …: the strongest first."""
    naming = posterior.naming or name_all(posterior, prior.sparse)
    uncorrelated = naming.rotation @ posterior.estimate[SHARED]
    inclusion = np.ones((naming.named, posterior.structure.variables))
    factors = Factors(_names("F", naming.named), naming.rotation, uncorrelated, naming.oblique, inclusion)
    if naming.dense:
        return factors._replace(inclusion=shared_inclusion(prior, posterior, naming))
    return factors._replace(inclusion=abs(naming.rotation) @ posterior.inclusion[SHARED]) if prior.sparse else factors


def specific_factors(posterior: FactorPosterior, study: int, prior: Prior) -> Factors:
    """One study's S1, S2, …: the strongest first, and varimax-rotated unless they were fitted under a sparse prior."""
    own = posterior.structure.own_factors(study)
    is_sparse = prior.sparse and not posterior.selects_afterwards
    rotation = orientation(posterior.selected(SPECIFIC)[own], rotate=not is_sparse)
    mean = rotation @ posterior.estimate[SPECIFIC][own]
    inclusion = abs(rotation) @ posterior.inclusion[SPECIFIC][own] if is_sparse else np.ones(mean.shape)
    if posterior.selects_afterwards:
        inclusion = specific_inclusion(prior, posterior, study, mean)
    return Factors(_names("S", len(mean)), rotation, mean, np.eye(len(mean)), inclusion)


def _names(letter: str, count: int) -> pd.Index:
    return pd.Index([f"{letter}{k + 1}" for k in range(count)], dtype=str, name="factor")
