"""The data, laid out so that one compiled loop serves studies of any sizes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from ...models.arrays import Array

MAX_TILE = 256
PIECE = 4096  # rows, which bounds the per-row covariances of incomplete data


class Table(NamedTuple):
    """Data as the engines take them."""

    x: np.ndarray  # (n, p), NaN where missing
    study: np.ndarray  # (n,), numbered from 0
    covariates: np.ndarray  # (n, C)


def runs(study: np.ndarray, variables: int) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Each study that has rows, and their positions in parts of a bounded size."""
    order, height = np.argsort(study, kind="stable"), np.clip(PIECE**2 // 4 // variables, 64, PIECE)
    for s, own in enumerate(np.split(order, np.bincount(study).cumsum()[:-1])):
        if len(own):
            yield s, np.array_split(own, -(-len(own) // height))


def pieces(table: Table) -> Iterator[tuple[Any, ...]]:
    """Those parts in turn: the study, the positions, and the rows' x, design and observed cells."""
    for s, parts in runs(table.study, table.x.shape[1]):
        for rows in parts:
            cells, design = table.x[rows], np.c_[np.ones(len(rows)), table.covariates[rows]]
            missing = np.isnan(cells)
            cells[missing] = 0
            yield s, rows, cells, design, ~missing if missing.any() else None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """Rows sorted by study, to be read in tiles of `height` rows that never span two studies.

    Shapes depend on the numbers of rows, variables and studies, but not on the studies' sizes.
    """

    x: Array  # (rows + height, p), zero in missing cells and in the padding
    design: Array  # (rows + height, 1 + C): a column of ones, then the covariates
    observed: Array | None  # like x; None when no cell is missing
    gapped: Array  # (J,), rising: the variables with missing cells, and others to round their number up
    bounds: Array  # (S + 1,): each study's first row, and the end
    sizes: Array  # (S,) rows in the original data
    counts: Array  # (S, p) observed cells, or (S, 1) when none is missing
    squares: Array  # (S, p) sums of squares
    height: int = field(metadata={"static": True})
    condensed: bool = field(metadata={"static": True})

    def average(self, precision: Array, values: Array) -> Array:
        """Σ_j τ_sj values_skj over the cells that an average row of each study has, (S, K)."""
        weights = precision * self.counts / self.sizes[:, None]
        return weights @ values[0].T if len(values) == 1 else (values * weights[:, None]).sum(2)

    def patch(self, whole: Array, part: Array) -> Array:
        """`whole` (…, p or 1), with `part` (…, J) in place of the gapped variables."""
        xp, variables = part.__array_namespace__(), self.squares.shape[1]
        if len(self.gapped) == variables:
            return part
        slot = xp.searchsorted(self.gapped, xp.arange(variables)).clip(max=len(self.gapped) - 1)
        return xp.where(self.gapped[slot] == xp.arange(variables), part[..., slot], whole)

    def studies(self) -> Iterator[slice]:
        return (slice(start, stop) for start, stop in pairwise(np.asarray(self.bounds)))


def tile_height(rows: int, studies: int) -> int:
    """Tall enough for fast products, and short enough that a study's last tile wastes little."""
    typical = -(-rows // studies)
    return -(-typical // max(-(-typical // MAX_TILE), min(studies, 2)))


def arrange(table: Table, condense: bool = True) -> Rows:
    """Lay out a table. Wholly empty rows say nothing, and are left out.

    Complete data enter the likelihood only through each study's cross-products. So with `condense`,
    tall data are replaced by a few rows that have the same ones: their symmetric square root.
    """
    x, study, covariates = table
    gaps = np.isnan(x).sum(1)
    order = np.argsort(study, kind="stable")
    order = order[gaps[order] < x.shape[1]]
    sizes = np.bincount(study[order])
    bounds = np.r_[0, sizes.cumsum()]
    design = np.c_[np.ones(len(x)), covariates]
    known, width = design.shape[1], design.shape[1] + x.shape[1]
    complete = not gaps[order].any()
    if condense := condense and complete and len(order) >= 2 * len(sizes) * width:
        roots = [_square_root(np.c_[design[own], x[own]]) for own in np.split(order, bounds[1:-1])]
        order, bounds = np.arange(width * len(sizes)), np.r_[0, sizes.clip(max=width).cumsum()]
        design, x = np.hsplit(np.vstack([*roots, np.zeros((len(order) - bounds[-1], width))]), [known])
    height = tile_height(len(order), len(sizes))

    def padded(values: np.ndarray) -> np.ndarray:
        result = np.zeros((len(order) + height, values.shape[1]), values.dtype)
        np.take(values, order, axis=0, out=result[: len(order)], mode="clip")
        return result

    observed = None if complete else padded(~np.isnan(x))
    x, counts, gapped = padded(x), sizes[:, None].astype(float), np.arange(0)
    if observed is not None:
        x[~observed] = 0
        counts = np.add.reduceat(observed, bounds[:-1], dtype=float)
        # Only these variables cost more than complete ones, so a few gaps in a wide table cost little.
        intact = (counts == sizes[:, None]).all(0)
        gapped = np.sort(np.argsort(intact, kind="stable")[: max(64, 1 << int((~intact).sum() - 1).bit_length())])
    squares = np.stack([np.einsum("ij,ij->j", x[a:b], x[a:b]) for a, b in pairwise(bounds)])
    return Rows(x, padded(design), observed, gapped, bounds, sizes.astype(float), counts, squares, height, condense)


def _square_root(block: np.ndarray) -> np.ndarray:
    if len(block) <= block.shape[1]:
        return block
    values, vectors = np.linalg.eigh(block.T @ block)
    return vectors * np.sqrt(values.clip(0)) @ vectors.T
