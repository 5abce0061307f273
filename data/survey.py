"""The spread and the shape of each variable within the studies, as the batch effects need them."""

from typing import NamedTuple

import numpy as np

from multistudy.data.census import Shard, Summary, summarise
from multistudy.data.studies import Studies

FLAT = 0.02  # the share of its expected standard deviation below which a variable counts as flat in a study
FEWEST_FLAT = 10  # cells, below which ties may well be chance


class Survey(NamedTuple):
    """A `Summary`, and sums of the powers of each cell's distance from its study's mean."""

    summary: Summary
    squares: np.ndarray  # (S, p)
    cubes: np.ndarray  # (p,)

    @property
    def _freedom(self) -> np.ndarray:
        return (self.summary.counts - 1).clip(0)

    @property
    def furthest(self) -> np.ndarray:
        """How far out each variable's most extreme cell lies, in standard deviations of all its other cells."""
        counts, means, lowest, highest, _ = self.summary
        # Leaving a cell out moves its study's mean, so the sum of squares falls by more than its own square.
        own = np.nan_to_num(np.fmax(highest - means, means - lowest) ** 2 * counts / self._freedom.clip(1)).max(0)
        others = (self.squares.sum(0) - own) / (self._freedom.sum(0) - 1).clip(1)
        return np.sqrt(own / others.clip(1e-20 * own + 1e-300))

    @property
    def skewness(self) -> float:
        """That of the median variable."""
        squares = self.squares.sum(0)
        varies = ~self.summary.constant.all(0) & (squares > 0)
        counts = self.summary.counts.sum(0)[varies]
        return float(np.median(self.cubes[varies] / squares[varies] * np.sqrt(counts / squares[varies])))

    @property
    def _standard_squares(self) -> np.ndarray:
        """The squares, over each variable's pooled variance."""
        squares = np.where(self.summary.constant, 0.0, self.squares)
        return squares / (squares.sum(0) / self._freedom.sum(0).clip(1)).clip(1e-300)

    @property
    def levels(self) -> np.ndarray:
        """Each study's variance over the pooled one, on average over the variables that vary, (S, 1)."""
        squares = self._standard_squares
        levels = squares.sum(1) / (self._freedom @ squares.any(0)).clip(1)
        return np.where(levels > 0, levels, 1.0)[:, None]

    @property
    def flat(self) -> np.ndarray:
        """Where a variable that varies elsewhere is as good as constant in a study, (S, p), unless all of them are."""
        squares = self._standard_squares / self.levels
        pooled = squares.sum(0) / self._freedom.sum(0).clip(1)
        flat = (squares < FLAT**2 * self._freedom * pooled) & (self.summary.counts >= FEWEST_FLAT)
        return flat & squares.any(1, keepdims=True)


def take_survey(data: Studies, shard: Shard) -> Survey:
    """Read the rows twice."""
    summary = summarise(data, shard)
    squares = np.zeros(summary.counts.shape)
    cubes = np.zeros(len(data.variables))
    for s, _, x in shard.blocks(data):
        x -= summary.means[s]
        x[np.isnan(x)] = 0
        squares[s] += np.einsum("ij,ij->j", x, x)
        cubes += np.einsum("ij,ij,ij->j", x, x, x)
    return Survey(summary, *shard.combine((squares, cubes), np.add))
