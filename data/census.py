"""What a first pass over the rows finds. Like everything that a factor fit needs, it is a sum over them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from multistudy.data.studies import Studies


def _alone(values: Any, _combine: Any) -> Any:
    return values


class Share(NamedTuple):
    """The rows that this process reads, and how to combine arrays with those of the other processes."""

    rows: range | None = None
    total: Callable[[Any, np.ufunc], Any] = _alone

    def blocks(self, data: Studies) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Rows of one study at a time: the study, their positions, and a copy of their cells."""
        for start, x in data.chunks(self.rows):
            study = data.study[start : start + len(x)]
            order = np.argsort(study, kind="stable")
            for own in np.split(order, np.flatnonzero(np.diff(study[order])) + 1):
                yield study[own[0]], start + own, x[own]


class Census(NamedTuple):
    counts: np.ndarray  # (S, p): observed cells
    means: np.ndarray  # (S, p): zero where there are none
    constant: np.ndarray  # (S, p): whether they are all alike
    informative: np.ndarray  # (n,): whether a row has any data
    negative: bool  # whether any value is


def take_census(data: Studies, share: Share) -> Census:
    shape = len(data.studies), len(data.variables)
    counts, sums, informative = np.zeros(shape), np.zeros(shape), np.zeros(len(data.x), np.int8)
    lowest, highest = np.full(shape, np.nan), np.full(shape, np.nan)
    for s, rows, x in share.blocks(data):
        lowest[s], highest[s] = np.fmin(lowest[s], np.fmin.reduce(x)), np.fmax(highest[s], np.fmax.reduce(x))
        missing = np.isnan(x)
        x[missing], informative[rows] = 0, ~missing.all(1)
        counts[s] += len(x) - (missing.sum(0) if missing.any() else 0)
        sums[s] += x.sum(0)
    counts, sums, informative = share.total((counts, sums, informative), np.add)
    lowest, highest = share.total(lowest, np.fmin), share.total(highest, np.fmax)
    return Census(counts, sums / counts.clip(1), ~(highest > lowest), informative > 0, bool((lowest < 0).any()))
