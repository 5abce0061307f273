"""Standardised data in chunks, so that they need never be whole in memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from multistudy.inference.factor.e_step import Rows
from multistudy.inference.factor.updates.noise import working_response
from multistudy.models.base import Observations

PIECE = 4096  # rows, which bounds the per-row covariances of incomplete data
MOST_STREAMED_PRODUCTS = 2**23  # that compression may hold for rows on disk


def _in_one_process(values: Any, _combine: np.ufunc) -> Any:
    return values


class Source(NamedTuple):
    """Observations that can be read when they are needed, perhaps by several processes.

    EM and VI raise a row's likelihood to its weight. The Gibbs sampler takes the weight as the row's precision. For
    complete rows whose weights average one in each study, the two are the same. Survey weights average less, and the
    sampler allows for that.
    """

    read: Callable[[range], Iterable[tuple[int, Observations]]]  # the chunks of some rows, each with its position
    study: np.ndarray  # (n,), and −1 for a row with no data, which says nothing
    counts: np.ndarray  # (S, p): the observed cells, each with its row's weight
    sizes: np.ndarray  # (S,): the rows with data, each with its weight
    terms: int  # C
    part: range  # the rows that this process reads
    combine: Callable[[Any, np.ufunc], Any] = _in_one_process  # arrays over the processes
    streams: bool = False  # whether the rows are too many to hold
    identified: np.ndarray | bool = True  # (p,): whether a variable has data on every mean and effect
    slope: np.ndarray | float = 0.0  # (C, p): the covariates' effects that were taken out of x
    varies: np.ndarray | bool = True  # (S,): whether a study's rows differ at all, and so have a scale

    @classmethod
    def of(cls, observations: Observations) -> "Source":
        """Observations that are in memory."""
        mask = observations.mask
        study = np.where(mask.any(1), observations.study, -1)
        weight = np.ones(len(study)) if observations.weight is None else observations.weight
        members = [study == s for s in range(observations.study.max() + 1)]
        sizes = np.array([weight[own].sum() for own in members])
        counts = sizes[:, None] - np.stack([weight[own] @ ~mask[own] for own in members])
        return cls(
            lambda _: [(0, observations)], study, counts, sizes, observations.covariates.shape[1], range(len(study))
        )

    def with_rows(self, observations: Observations) -> "Source":
        """The source of other `observations`, which have the same studies, weights and missing cells."""
        return self._replace(read=lambda _: [(0, observations)])

    def whole(self) -> Observations:
        """All the rows at once."""
        return Observations.joined(chunk for _, chunk in self.read(self.part))

    @property
    def lengths(self) -> np.ndarray:
        """The number of rows with data in each study, whatever their weights."""
        return np.bincount(self.study + 1, minlength=len(self.sizes) + 1)[1:]

    @property
    def surveyed(self) -> bool:
        """Whether the rows are worth less than their number, as under uneven survey weights."""
        return not np.allclose(self.sizes, self.lengths)

    @property
    def complete(self) -> bool:
        """Whether the rows with data have no missing cell."""
        return bool((self.counts == self.sizes[:, None]).all())

    @property
    def compressible(self) -> bool:
        """Whether the data are complete, and so tall that their cross-products are at most half their size."""
        width = 1 + self.terms + self.counts.shape[1]
        affordable = len(self.sizes) * width**2 < MOST_STREAMED_PRODUCTS or not self.streams
        return self.complete and affordable and self.lengths.sum() >= 2 * len(self.sizes) * width


def regression_rows(observations: Observations) -> tuple[np.ndarray, np.ndarray]:
    """The responses, with NaN where missing, and the design with its constant. Both carry the root of any weights."""
    x = working_response(observations)
    design = np.c_[np.ones(len(x)), observations.covariates]
    if observations.weight is None:
        return x, design
    root = np.sqrt(observations.weight)[:, None]
    return x * root, design * root


def cell_weights(observations: Observations) -> np.ndarray:
    """Which cells were observed or, in working rows, each one's weight."""
    return observations.mask if observations.precision is None else observations.mask * observations.precision


def split_by_study(study: np.ndarray, variables: int) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Each study that has rows, and their positions in parts of a bounded size."""
    height = np.clip(PIECE**2 // 4 // variables, 64, PIECE)
    by_study = np.split(np.argsort(study, kind="stable"), np.bincount(study).cumsum()[:-1])
    for s, own in enumerate(by_study):
        if len(own):
            yield s, np.array_split(own, math.ceil(len(own) / height))


def pieces(observations: Observations) -> Iterator[tuple[int, np.ndarray, Rows]]:
    """A study, some positions and their rows, in turn, with complete rows apart from others. Weights are left out."""
    incomplete = np.isnan(observations.x).any(1) | (observations.precision is not None)
    for kind, parts in split_by_study(2 * observations.study + incomplete, observations.x.shape[1]):
        study, is_incomplete = divmod(kind, 2)
        for positions in parts:
            own = observations.take(positions)._replace(weight=None)
            x, design = regression_rows(own)
            observed = cell_weights(own) if is_incomplete else None
            yield study, positions, Rows(x if observed is None else np.where(observed, x, 0.0), design, observed)
