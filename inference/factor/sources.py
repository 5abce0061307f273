"""Standardised data as the engines take them: whole, or in chunks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

PIECE = 4096  # rows, which bounds the per-row covariances of incomplete data
MOST_STREAMED_PRODUCTS = 2**23  # that condensing may hold for rows on disk


class Table(NamedTuple):
    x: np.ndarray  # (n, p), NaN where missing
    study: np.ndarray  # (n,), numbered from 0
    covariates: np.ndarray  # (n, C)


class Source(NamedTuple):
    """The same, as chunks that can be read when they are needed, perhaps by several processes."""

    read: Callable[[range], Iterable[tuple[int, Table]]]  # the chunks of some rows, each with its first position
    study: np.ndarray  # (n,), and −1 for a row with no data, which says nothing
    counts: np.ndarray  # (S, p) observed cells
    sizes: np.ndarray  # (S,) rows with data
    terms: int  # C
    part: range  # the rows that this process reads
    total: Callable[[Any, np.ufunc], Any] = lambda values, _: values  # combines arrays over the processes
    streams: bool = False  # whether the rows are too many to hold

    @classmethod
    def of(cls, table: Table) -> "Source":
        seen = ~np.isnan(table.x)
        study, studies = np.where(seen.any(1), table.study, -1), range(table.study.max() + 1)
        counts, sizes = np.stack([seen[study == s].sum(0) for s in studies]) * 1.0, np.bincount(study + 1)[1:]
        return cls(lambda _: [(0, table)], study, counts, sizes, table.covariates.shape[1], range(len(study)))

    def whole(self) -> Table:
        return Table(*map(np.concat, zip(*(table for _, table in self.read(self.part)), strict=True)))

    @property
    def complete(self) -> bool:
        return bool((self.counts == self.sizes[:, None]).all())

    @property
    def condensable(self) -> bool:
        width = 1 + self.terms + self.counts.shape[1]
        small = len(self.sizes) * width**2 < MOST_STREAMED_PRODUCTS or not self.streams
        return self.complete and small and self.sizes.sum() >= 2 * len(self.sizes) * width


def runs(study: np.ndarray, variables: int) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Each study that has rows, and their positions in parts of a bounded size."""
    order, height = np.argsort(study, kind="stable"), np.clip(PIECE**2 // 4 // variables, 64, PIECE)
    for s, own in enumerate(np.split(order, np.bincount(study).cumsum()[:-1])):
        if len(own):
            yield s, np.array_split(own, -(-len(own) // height))


def pieces(table: Table) -> Iterator[tuple[Any, ...]]:
    """Such parts in turn, with the complete rows apart: the study, the positions, and x, design and observed cells."""
    for kind, parts in runs(2 * table.study + np.isnan(table.x).any(1), table.x.shape[1]):
        for rows in parts:
            cells, design = table.x[rows], np.c_[np.ones(len(rows)), table.covariates[rows]]
            observed = ~np.isnan(cells) if kind % 2 else None
            yield kind // 2, rows, cells if observed is None else np.where(observed, cells, 0.0), design, observed
