"""The data, laid out so that one compiled loop serves studies of any sizes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import jax
import numpy as np

from multistudy.inference.factor.backend.compression import square_roots
from multistudy.inference.factor.backend.sources import Source, cell_weights, regression_rows
from multistudy.inference.factor.e_step import Rows
from multistudy.inference.factor.statistics import Totals
from multistudy.models.arrays import Array, places
from multistudy.models.base import Observations

TILE = 5 * 2**18  # cells, or 10 MB


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tiles:
    """Rows sorted by study, to be read in tiles of `height` rows that never span two studies.

    Shapes depend on the numbers of rows, variables and studies, but not on the studies' sizes.
    """

    rows: Rows  # followed by `height` rows of zeros
    bounds: Array  # (S + 1,): each study's first row, and the end
    splits: Array  # (S,): where each study's incomplete rows start. Those before share one covariance, and cost less.
    totals: Totals
    height: int = field(metadata={"static": True})
    compressed: bool = field(default=False, metadata={"static": True})
    surveyed: bool = field(default=False, metadata={"static": True})  # whether the rows are worth less than they number

    def studies(self) -> Iterator[slice]:
        """Where each study's rows lie."""
        return (slice(start, stop) for start, stop in pairwise(np.asarray(self.bounds)))


def on_cpu() -> bool:
    """Whether JAX runs on the CPU. An accelerator pays far more for each call, and far less for each number."""
    return jax.default_backend() == "cpu"


def tile_height(rows: int, studies: int, variables: int, complete: bool) -> int:
    """Tall enough for fast products, and short enough to stay in the cache and that a study's last wastes little."""
    typical_study = math.ceil(rows / studies)
    if not on_cpu():
        return int(min(typical_study * 9 // 8, np.clip(32 * TILE // variables, 128, 8192)))
    tallest = np.clip(TILE // variables, 32, 256) if complete else 128
    tiles_per_study = max(math.ceil(typical_study / tallest), min(studies, 2))
    return max(math.ceil(typical_study / tiles_per_study), min(2 * typical_study, 24))


def arrange(source: Source, compress: bool = True, room: int = 0) -> Tiles:
    """Lay out all the rows: compressed if that pays, and else with any further `room`."""
    if compress and source.compressible:
        return _compressed(source)
    return lay_out(source, source.read(source.part), source.part, room)


def arrange_for_sampling(source: Source) -> Tiles:
    """Lay out the rows for the Gibbs sampler, which takes compressed rows only if a study is worth far more."""
    width = 1 + source.terms + source.counts.shape[1]
    return arrange(source, compress=not source.surveyed or source.sizes.min() >= 2 * width)


def lay_out(source: Source, chunks: Iterable[tuple[int, Observations]], part: range, room: int = 0) -> Tiles:
    """Sort the `chunks` that make up `part` of the source into arrays with `room` for so many rows."""
    studies, variables = source.counts.shape
    study = source.study[part.start : part.stop]
    bounds = np.r_[0, np.bincount(study[study >= 0], minlength=studies).cumsum()]
    room = room or bounds[-1]
    height = tile_height(room, studies, variables, source.complete)
    x = _aligned_zeros(room + height, variables)
    design = np.zeros((room + height, 1 + source.terms))
    observed = None if source.complete else np.zeros(x.shape, bool)

    # Complete rows fill each study's space from its start, and the others from its end.
    cursors = np.c_[bounds[:-1], bounds[1:] - 1].ravel()
    directions = np.tile([1, -1], studies)
    for start, chunk in chunks:
        own = source.study[start : start + len(chunk.x)]
        has_data = slice(None) if own.min() >= 0 else own >= 0
        rows = chunk.take(has_data)
        cells, regressors = regression_rows(rows)
        kind = 2 * own[has_data]
        if observed is not None:
            seen = cell_weights(rows)
            observed = observed.astype(seen.dtype, copy=False)
            cells = np.where(seen, cells, 0.0)
            kind += (seen != 1).any(1)
        target = cursors[kind] + directions[kind] * places(kind)
        cursors += directions * np.bincount(kind, minlength=len(cursors))
        x[target] = cells
        design[target] = regressors
        if observed is not None:
            observed[target] = seen
    laid_out = Rows(x, design, observed)
    totals = _totals(source, laid_out, bounds)
    return Tiles(laid_out, bounds, cursors[::2].copy(), totals, height, surveyed=source.surveyed)


def _compressed(source: Source) -> Tiles:
    studies, variables = source.counts.shape
    roots = square_roots(source)
    bounds = np.r_[0, np.cumsum([len(root) for root in roots])]
    room = studies * (1 + source.terms + variables)
    height = tile_height(room, studies, variables, complete=True)
    padded = np.pad(np.vstack(roots), [(0, room + height - bounds[-1]), (0, 0)])
    design, x = np.hsplit(padded, [1 + source.terms])
    rows = Rows(x, design, None)
    return Tiles(rows, bounds, bounds[1:], _totals(source, rows, bounds), height, compressed=True)


def _totals(source: Source, rows: Rows, bounds: np.ndarray) -> Totals:
    sizes = source.sizes.astype(float)
    weighted = rows.weighted_x
    squares = np.stack([np.einsum("ij,ij->j", rows.x[a:b], weighted[a:b]) for a, b in pairwise(bounds)])
    if source.complete:
        return Totals(sizes, sizes[:, None], squares, np.arange(0), source.terms)
    # Only the incomplete variables cost more than others, so a few gaps in a wide table cost little.
    complete = (source.counts == sizes[:, None]).all(0)
    rounded_up = max(64, 1 << int((~complete).sum() - 1).bit_length())
    incomplete = np.sort(np.argsort(complete, kind="stable")[:rounded_up])
    working = rows.observed is not None and rows.observed.dtype != bool
    return Totals(sizes, source.counts, squares, incomplete, source.terms, working)


def _aligned_zeros(rows: int, columns: int) -> np.ndarray:
    """On a CPU, JAX takes over an array that starts at a multiple of 64 bytes, and copies any other."""
    buffer = np.zeros(rows * columns + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + rows * columns].reshape(rows, columns)
