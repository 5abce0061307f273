"""The data, laid out so that one compiled loop serves studies of any sizes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from ...models.arrays import Array

AXIS = "rows"  # of the mesh of devices
MAX_TILE = 256
MOST_STREAMED_PRODUCTS = 2**23  # that condensing may hold for rows on disk
PIECE = 4096  # rows, which bounds the per-row covariances of incomplete data


class Table(NamedTuple):
    """Data as the engines take them."""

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
    mesh: Any = field(default=None, metadata={"static": True})  # if each of several devices has `tiles` of its own

    @property
    def tiles(self) -> tuple[Any, ...]:
        return self.x, self.design, self.observed, self.bounds

    def with_tiles(self, tiles: tuple[Any, ...]) -> "Rows":
        return replace(self, **dict(zip(("x", "design", "observed", "bounds"), tiles, strict=True)), mesh=None)

    def totals(self) -> "Rows":
        """Without the tiles, in NumPy arrays."""
        return jax.tree.map(np.asarray, self.with_tiles((np.zeros(0), np.zeros((0, self.design.shape[1])), None, None)))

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


def arrange(source: "Source | Table", condense: bool = True) -> Rows:
    """Lay out all the rows on one device, condensed if that pays."""
    source = Source.of(source) if isinstance(source, Table) else source
    return (
        condensed(source) if condense and source.condensable else lay_out(source, source.read(source.part), source.part)
    )


def lay_out(source: Source, chunks: Iterable[tuple[int, Table]], part: range, room: int = 0, height: int = 0) -> Rows:
    """Sort the `chunks` that make up `part` of the source into arrays with `room` for so many rows."""
    study, (studies, variables) = source.study[part.start : part.stop], source.counts.shape
    sizes = np.bincount(study + 1, minlength=studies + 1)
    place, bounds = np.argsort(np.argsort(study, kind="stable")) - sizes[0], np.r_[0, sizes[1:].cumsum()]
    height = height or tile_height(bounds[-1], studies)
    x, design = (
        _aligned_zeros((room or bounds[-1]) + height, variables),
        np.zeros(((room or bounds[-1]) + height, 1 + source.terms)),
    )
    observed = None if source.complete else np.zeros(x.shape, bool)
    for start, table in chunks:
        target = place[start - part.start : start - part.start + len(table.x)]
        used = slice(None) if target.min() >= 0 else target >= 0
        target, cells = target[used], table.x[used]
        if observed is not None:
            observed[target] = seen = ~np.isnan(cells)
            cells = np.where(seen, cells, 0.0)
        x[target], design[target] = cells, np.c_[np.ones(len(target)), table.covariates[used]]
    return _rows(source, x, design, observed, bounds, height, condensed=False)


def condensed(source: Source) -> Rows:
    """Complete data enter the likelihood only through each study's cross-products.

    So tall data can be replaced by a few rows that have the same ones: a square root of them.
    """
    known, (studies, variables) = 1 + source.terms, source.counts.shape
    grams = np.zeros((studies, known + variables, known + variables))
    for start, table in source.read(source.part):
        for s, parts in runs(source.study[start : start + len(table.x)] + 1, variables):
            for rows in parts if s else ():
                block = np.c_[np.ones(len(rows)), table.covariates[rows], table.x[rows]]
                grams[s - 1] += block.T @ block
    values, vectors = np.linalg.eigh(source.total(grams, np.add))
    roots = (vectors * np.sqrt(values.clip(0))[:, None]).mT
    # A study with fewer rows than columns has only so many non-zero roots.
    roots = [
        root[-size:] if size < len(root) else vector @ root
        for root, vector, size in zip(roots, vectors, source.sizes, strict=True)
    ]
    bounds, height = np.r_[0, np.cumsum([len(root) for root in roots])], tile_height(studies * len(grams[0]), studies)
    design, x = np.hsplit(
        np.pad(np.vstack(roots), [(0, studies * len(grams[0]) + height - bounds[-1]), (0, 0)]), [known]
    )
    return _rows(source, x, design, None, bounds, height, condensed=True)


def _rows(source: Source, x: Any, design: Any, observed: Any, bounds: np.ndarray, height: int, condensed: bool) -> Rows:
    sizes, counts, gapped = source.sizes.astype(float), source.counts, np.arange(0)
    if source.complete:
        counts = sizes[:, None]
    else:
        # Only these variables cost more than complete ones, so a few gaps in a wide table cost little.
        intact = (counts == sizes[:, None]).all(0)
        gapped = np.sort(np.argsort(intact, kind="stable")[: max(64, 1 << int((~intact).sum() - 1).bit_length())])
    squares = np.stack([np.einsum("ij,ij->j", x[a:b], x[a:b]) for a, b in pairwise(bounds)])
    return Rows(x, design, observed, gapped, bounds, sizes, counts, squares, height, condensed)


def _aligned_zeros(rows: int, columns: int) -> np.ndarray:
    """On a CPU, JAX takes over an array that starts at a multiple of 64 bytes, and copies any other."""
    buffer = np.zeros(rows * columns + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + rows * columns].reshape(rows, columns)
