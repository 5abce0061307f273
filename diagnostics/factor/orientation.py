"""A posterior's factors, named and oriented for reading."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from multistudy.inference.factor.alignment import orientation
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import SHARED, SPECIFIC


class Factors(NamedTuple):
    """The shared factors, or one study's own, on the standardised scale."""

    names: pd.Index
    rotation: np.ndarray  # (K, K): from the engine's columns to these
    mean: np.ndarray  # (K, p): the posterior mean of the loadings
    inclusion: np.ndarray  # (K, p); all ones under a dense prior

    @property
    def selected(self) -> np.ndarray:
        """The loadings, with zeros where the slab's probability is at most a half."""
        return np.where(self.inclusion > 0.5, self.mean, 0.0)


def shared_factors(posterior: FactorPosterior, sparse: bool) -> Factors:
    """F1, F2, …: the strongest first, and varimax-rotated unless the prior is `sparse`."""
    return _oriented("F", posterior.estimate[SHARED], posterior.inclusion[SHARED], sparse)


def specific_factors(posterior: FactorPosterior, study: int, sparse: bool) -> Factors:
    """One study's S1, S2, …: the strongest first, and varimax-rotated unless the prior is `sparse`."""
    own = posterior.structure.own_factors(study)
    return _oriented("S", posterior.estimate[SPECIFIC][own], posterior.inclusion[SPECIFIC][own], sparse)


def _oriented(letter: str, mean: np.ndarray, inclusion: np.ndarray, sparse: bool) -> Factors:
    rotation = orientation(mean * (inclusion > 0.5), rotate=not sparse)
    names = pd.Index([f"{letter}{k + 1}" for k in range(len(mean))], dtype=str, name="factor")
    return Factors(names, rotation, rotation @ mean, abs(rotation) @ inclusion if sparse else inclusion)
