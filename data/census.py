"""What a first pass over the rows finds. Like everything that a factor fit needs, it is a sum over them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from multistudy.data.studies import Studies


def _in_one_process(values: Any, _combine: np.ufunc) -> Any:
    return values


class Shard(NamedTuple):
    """The rows that this process reads, and how to combine arrays with those of the other processes."""

    rows: range | None = None  # None is all of them
    combine: Callable[[Any, np.ufunc], Any] = _in_one_process

    def blocks(self, data: Studies) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Rows of one study at a time: the study, their positions, and a copy of their cells."""
        for start, x in data.chunks(self.rows):
            study = data.study[start : start + len(x)]
            order = np.argsort(study, kind="stable")
            for own in np.split(order, np.flatnonzero(np.diff(study[order])) + 1):
                yield study[own[0]], start + own, x[own]


class Summary(NamedTuple):
    """Summary statistics of each study and variable, (S, p), over the observed cells."""

    counts: np.ndarray
    means: np.ndarray  # zero where there are no cells
    lowest: np.ndarray  # NaN where there are none
    highest: np.ndarray
    has_data: np.ndarray  # (n,): whether a row has any observed cell

    @property
    def constant(self) -> np.ndarray:
        """Whether a study has at most one value of a variable."""
        return ~(self.highest > self.lowest)


def summarise(data: Studies, shard: Shard) -> Summary:
    """Read the rows once."""
    shape = len(data.studies), len(data.variables)
    counts = np.zeros(shape)
    sums = np.zeros(shape)
    lowest = np.full(shape, np.nan)
    highest = np.full(shape, np.nan)
    has_data = np.zeros(len(data.x), np.int8)
    for s, rows, x in shard.blocks(data):
        lowest[s] = np.fmin(lowest[s], np.fmin.reduce(x))
        highest[s] = np.fmax(highest[s], np.fmax.reduce(x))
        missing = np.isnan(x)
        has_data[rows] = ~missing.all(1)
        x[missing] = 0
        counts[s] += len(x) - (missing.sum(0) if missing.any() else 0)
        sums[s] += x.sum(0)
    counts, sums, has_data = shard.combine((counts, sums, has_data), np.add)
    lowest = shard.combine(lowest, np.fmin)
    highest = shard.combine(highest, np.fmax)
    return Summary(counts, sums / counts.clip(1), lowest, highest, has_data > 0)
