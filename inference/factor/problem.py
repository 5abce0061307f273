"""What a factor engine is asked to fit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.working.base import Cells
from multistudy.inference.options import Options
from multistudy.models.batch_effects import BatchPrior
from multistudy.models.factor import FactorModel


class Start(NamedTuple):
    """Values to start from, in place of the search for the numbers of factors."""

    shared: np.ndarray  # (K, p): the shared loadings
    specific: list[np.ndarray]  # (K_s, p): each study's own
    noise: np.ndarray  # (S, p): variances


class Problem(NamedTuple):
    """A model, standardised data, and the user's choices."""

    model: FactorModel
    source: Source
    options: Options
    start: Start | None = None
    devices: Sequence[Any] | None = None  # to shard the rows over
    most_specific: np.ndarray | None = None  # (S,): the most factors of its own that each study shows beyond chance
    has_background: bool = False  # whether the shared factors tail off into the noise
    cells: Cells | None = None  # data that aren't Normal. The `source` then has them on a Gaussian scale.

    @property
    def batch_prior(self) -> BatchPrior | None:
        """The wide prior that the batch effects start under, if the model has any."""
        source = self.source
        if not self.model.has_batch_effects(len(source.sizes)):
            return None
        return BatchPrior.wide(
            source.sizes * source.varies, source.slope + np.zeros((source.terms, source.counts.shape[1]))
        )
