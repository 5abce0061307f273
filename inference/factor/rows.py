"""The data, laid out so that one compiled loop serves studies of any sizes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from multistudy.inference.factor.sources import Source, Table, runs
from multistudy.models.arrays import Array, places

TILE = 5 * 2**18  # cells, or 10 MB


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
    splits: Array  # (S,): where each study's incomplete rows start. Those before share one covariance, and cost less.
    sizes: Array  # (S,) rows in the original data
    counts: Array  # (S, p) observed cells, or (S, 1) when none is missing
    squares: Array  # (S, p) sums of squares
    terms: int = field(metadata={"static": True})  # C
    height: int = field(metadata={"static": True})
    condensed: bool = field(metadata={"static": True})

    @property
    def tiles(self) -> tuple[Any, ...]:
        return self.x, self.design, self.observed, self.bounds, self.splits

    def with_tiles(self, tiles: tuple[Any, ...]) -> "Rows":
        return replace(self, **dict(zip(("x", "design", "observed", "bounds", "splits"), tiles, strict=True)))

    @cached_property
    def totals(self) -> "Rows":
        """Without the tiles. What is compiled for these serves any number of rows."""
        return replace(self.with_tiles((None,) * len(self.tiles)), height=0, condensed=False)

    @cached_property
    def incomplete(self) -> float:
        """At most this share of the rows have missing cells."""
        sizes, counts = np.asarray(self.sizes), np.asarray(self.counts)
        return min((sizes[:, None] - counts).sum() / sizes.sum(), 1.0)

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


def among(values: Array, gapped: Array) -> Array:
    """The part of `values` (…, p) that belongs to the `gapped` variables."""
    return values if len(gapped) == values.shape[-1] else values[..., gapped]


def tile_height(rows: int, studies: int, variables: int, complete: bool) -> int:
    """Tall enough for fast products, and short enough to stay in the cache and that a study's last wastes little.

    A GPU pays more for each tile's calls than for its rows, so there they are as tall as memory allows.
    """
    typical = -(-rows // studies)
    if jax.default_backend() != "cpu":
        return int(min(typical * 9 // 8, np.clip(32 * TILE // variables, 128, 8192)))
    most = np.clip(TILE // variables, 32, 256) if complete else 128
    return int(max(-(-typical // max(-(-typical // most), min(studies, 2))), min(2 * typical, 24)))


def arrange(source: Source | Table, condense: bool = True, room: int = 0) -> Rows:
    """Lay out all the rows on one device: condensed if that pays, and else with any further `room`."""
    source = Source.of(source) if isinstance(source, Table) else source
    if condense and source.condensable:
        return condensed(source)
    return lay_out(source, source.read(source.part), source.part, room)


def lay_out(source: Source, chunks: Iterable[tuple[int, Table]], part: range, room: int = 0) -> Rows:
    """Sort the `chunks` that make up `part` of the source into arrays with `room` for so many rows."""
    study, (studies, variables) = source.study[part.start : part.stop], source.counts.shape
    bounds = np.r_[0, np.bincount(study[study >= 0], minlength=studies).cumsum()]
    height = tile_height(room := room or bounds[-1], studies, variables, source.complete)
    x, design = _aligned_zeros(room + height, variables), np.zeros((room + height, 1 + source.terms))
    observed = None if source.complete else np.zeros(x.shape, bool)
    # Complete rows fill each study's space from its start, and the others from its end.
    cursors, steps = np.c_[bounds[:-1], bounds[1:] - 1].ravel(), np.tile([1, -1], studies)
    for start, table in chunks:
        own = source.study[start : start + len(table.x)]
        used = slice(None) if own.min() >= 0 else own >= 0
        cells, kind = table.x[used], 2 * own[used]
        if observed is not None:
            seen = ~np.isnan(cells)
            cells, kind = np.where(seen, cells, 0.0), kind + ~seen.all(1)
        target = cursors[kind] + steps[kind] * places(kind)
        cursors += steps * np.bincount(kind, minlength=len(cursors))
        x[target], design[target] = cells, np.c_[np.ones(len(target)), table.covariates[used]]
        if observed is not None:
            observed[target] = seen
    return _rows(source, (x, design, observed, bounds, cursors[::2].copy()), height, condensed=False)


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
    axes, room = (vectors * np.sqrt(values.clip(0))[:, None]).mT, studies * (known + variables)
    # The symmetric root doesn't depend on the eigenvectors' signs. A small study needs no more rows than it has.
    roots = [own[-n:] if n < len(own) else turn @ own for own, turn, n in zip(axes, vectors, source.sizes, strict=True)]
    bounds, height = np.r_[0, np.cumsum([len(root) for root in roots])], tile_height(room, studies, variables, True)
    design, x = np.hsplit(np.pad(np.vstack(roots), [(0, room + height - bounds[-1]), (0, 0)]), [known])
    return _rows(source, (x, design, None, bounds, bounds[1:]), height, condensed=True)


def _rows(source: Source, tiles: tuple[Any, ...], height: int, condensed: bool) -> Rows:
    x, design, observed, bounds, splits = tiles
    sizes, counts, gapped = source.sizes.astype(float), source.counts, np.arange(0)
    if source.complete:
        counts = sizes[:, None]
    else:
        # Only these variables cost more than complete ones, so a few gaps in a wide table cost little.
        intact = (counts == sizes[:, None]).all(0)
        gapped = np.sort(np.argsort(intact, kind="stable")[: max(64, 1 << int((~intact).sum() - 1).bit_length())])
    squares = np.stack([np.einsum("ij,ij->j", x[a:b], x[a:b]) for a, b in pairwise(bounds)])
    return Rows(x, design, observed, gapped, bounds, splits, sizes, counts, squares, source.terms, height, condensed)


def _aligned_zeros(rows: int, columns: int) -> np.ndarray:
    """On a CPU, JAX takes over an array that starts at a multiple of 64 bytes, and copies any other."""
    buffer = np.zeros(rows * columns + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + rows * columns].reshape(rows, columns)
