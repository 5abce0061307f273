"""The rows that are resampled to judge the factors, and their principal axes. NumPy only."""

from typing import NamedTuple, Self

import numpy as np

from multistudy.inference.factor.backend.sharding import choose_rows, gather_rows
from multistudy.inference.factor.backend.sources import Source
from multistudy.models.base import Observations

SEED = 0  # of all the resampling. It is not the user's, which must not change the named factors.
MOST_CELLS, FEWEST_ROWS = 2**20, 1000  # of the sample
TYPICAL_CELLS = 20  # what the usual spread is worth in the estimate of a row's own


class SampledRows(NamedTuple):
    """Standardised rows: all of them, or a sample of a large table.

    They are sorted by length, so that the order of the table's rows and columns changes no split of them.
    """

    observations: Observations
    share: float  # of the table's rows

    @classmethod
    def of(cls, source: Source) -> Self:
        """Read the rows from a `source`."""
        chosen = choose_rows(source, max(MOST_CELLS // source.counts.shape[1], FEWEST_ROWS), SEED)
        rows = gather_rows(source, chosen)
        lengths = np.square(rows.x).sum(1, where=rows.mask)
        rows = rows._replace(x=rows.x.astype(np.float32))
        return cls(rows.take(np.argsort(lengths, kind="stable")), len(chosen) / source.lengths.sum())

    @property
    def study(self) -> np.ndarray:
        """Each row's study."""
        return self.observations.study

    def of_largest_study(self) -> Self:
        """The rows of the study that has the most."""
        return self._replace(observations=self.observations.take(self.study == np.bincount(self.study).argmax()))

    def less(self, part: np.ndarray) -> Self:
        """The rows without a `part` (n, p) of their values."""
        return self._replace(observations=self.observations._replace(x=self.observations.x - part))

    def at_one_scale(self) -> np.ndarray:
        """The rows (n, p) with a mean square of one in each study, and with zeros in their missing cells."""
        x = np.nan_to_num(self.observations.x).astype(np.float32)
        squares = np.bincount(self.study, np.einsum("ij,ij->i", x, x))
        cells = np.bincount(self.study, self.observations.mask.sum(1))
        x /= np.sqrt(squares / cells.clip(1), dtype=np.float32).clip(1e-6)[self.study, None]
        return x

    def evened(self) -> np.ndarray:
        """The rows (n, p) with nearly the same spread each, so that a few long ones make no axis; and then weighted."""
        x = self.at_one_scale()
        mean_square = (np.einsum("ij,ij->i", x, x) + TYPICAL_CELLS) / (self.observations.mask.sum(1) + TYPICAL_CELLS)
        weight = 1.0 if self.observations.weight is None else self.observations.weight
        x *= np.sqrt(weight / mean_square, dtype=np.float32)[:, None]
        return x

    def halves(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The positions in two random halves, which share each study's rows evenly."""
        shuffled = rng.permutation(len(self.study))
        by_study = shuffled[np.argsort(self.study[shuffled], kind="stable")]
        return by_study[::2], by_study[1::2]


def leading_axes(x: np.ndarray, count: int, noise: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest variances of rows `x` along principal axes, falling, and the axes as loadings (count, p).

    Among few variables, one's own `noise` could pass for an axis, so it is taken off the diagonal first.
    """
    rows, variables = x.shape
    if rows < variables:
        values, vectors = np.linalg.eigh(x @ x.T / rows)
        loadings = vectors[:, ::-1][:, :count].T @ x / np.float32(np.sqrt(rows))
    else:
        values, vectors = np.linalg.eigh(x.T @ x / rows - np.eye(variables, dtype=x.dtype) * np.float32(noise))
        loadings = (vectors * np.sqrt(values.clip(0)))[:, ::-1][:, :count].T
    return values[::-1][:count], loadings
