"""Edges that the data can't size, judged from the 2 × 2 table of their items in each group."""

from typing import NamedTuple

import numpy as np

STRUCTURAL = 10  # rows that an empty cell would have if its items were independent, from which it is no accident
NO_CELL = -1


class Support(NamedTuple):
    """What the data lack, for each group and edge, (S, edge)."""

    degenerate: np.ndarray  # an item never varies, or copies another; or the two were hardly answered together
    empty_cell: np.ndarray  # 2 z_a + z_b of a pair of answers that seems to be ruled out, or NO_CELL

    @property
    def ruled_out(self) -> np.ndarray:
        """Where a pair of answers seems to be ruled out, as when one item is asked only after a yes to the other."""
        return self.empty_cell != NO_CELL

    @property
    def lacking(self) -> np.ndarray:
        """Where the estimate rests on the prior."""
        return self.degenerate | self.ruled_out


def assess(z: np.ndarray, group: np.ndarray, groups: int, ordinal: np.ndarray) -> Support:
    """The support of every edge, from answers `z` (n, p) that are 0, 1, … or NaN.

    An `ordinal` item counts as 0 at the lowest level that its group uses, and as 1 above that.
    """

    def split(own: np.ndarray) -> np.ndarray:
        return (own - ordinal * np.nan_to_num(np.fmin.reduce(own))).clip(max=1)

    first, second = np.triu_indices(z.shape[1], 1)
    tables = np.stack([_pairwise_tables(split(z[group == s])) for s in range(groups)])
    degenerate = np.stack([_degenerate(table)[first, second] for table in tables])
    return Support(degenerate, _empty_cells(tables[..., first, second]))


def _pairwise_tables(z: np.ndarray) -> np.ndarray:
    """The counts (z_a, z_b, a, b) of the rows that answered both items."""
    answers = [(z == value).astype(float) for value in (0, 1)]
    return np.array([[a.T @ b for b in answers] for a in answers])


def _degenerate(table: np.ndarray) -> np.ndarray:
    """Item × item. A copy, or the reverse, of another item could take over any of its edges."""
    filled = table > 0
    thin = filled.sum((0, 1)) <= 2
    both_vary = filled.any(0).all(0) & filled.any(1).all(0)
    together = table.sum((0, 1))
    overlap = together > np.maximum.outer(together.diagonal(), together.diagonal()) / 2
    is_copy = (thin & both_vary & overlap & ~np.eye(len(thin), dtype=bool)).any(0)
    return thin | is_copy | is_copy[:, None]


def _empty_cells(tables: np.ndarray) -> np.ndarray:
    """The lone empty cell of each of `tables` (S, 2, 2, edge), if it is too large to be empty by chance.

    A cell that is empty in every group is judged by its size over all of them.
    """
    totals = tables.sum((1, 2), keepdims=True).clip(1)
    expected = tables.sum(1, keepdims=True) * tables.sum(2, keepdims=True) / totals
    empty = tables == 0
    size = np.where(empty.all(0), expected.sum(0), expected)
    lone = empty.sum((1, 2), keepdims=True) == 1
    structural = (empty & lone & (size >= STRUCTURAL)).reshape(len(tables), 4, -1)
    return np.where(structural.any(1), structural.argmax(1), NO_CELL)
