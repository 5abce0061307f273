"""Cells that lie far out in their variable, and tables in which some cells are replaced or left out.

A single typo can dominate a variable's mean and spread. So a first, provisional standardisation pulls such
cells in to a fence that is set by quantiles. Whether they are really wrong is for the factors to say.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from multistudy.data.census import Shard
from multistudy.data.studies import Studies
from multistudy.data.survey import Survey

FENCE = 5.0  # standard deviations within which no cell is suspect
NORMAL_Q90 = 1.645  # the 90% quantile of |z|
MOST_SAMPLED = 2**22  # cells from which the quantiles are found


class Edits(NamedTuple):
    """New values for some cells, with NaN to leave a cell out."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    dropped: np.ndarray  # whole rows to leave out

    @property
    def size(self) -> int:
        """The number of edits."""
        return len(self.rows) + len(self.dropped)

    def apply(self, start: int, x: np.ndarray) -> np.ndarray:
        """The chunk `x`, whose first row is row `start`, with the edits made. `x` itself is not changed."""
        cells = (self.rows >= start) & (self.rows < start + len(x))
        dropped = self.dropped[(self.dropped >= start) & (self.dropped < start + len(x))]
        if not (cells.any() or len(dropped)):
            return x
        result = x.copy()
        result[self.rows[cells] - start, self.columns[cells]] = self.values[cells]
        result[dropped - start] = np.nan
        return result


class _Edited(Studies):
    edits: Edits

    def chunks(self, part: range | None = None) -> Iterator[tuple[int, np.ndarray]]:
        return ((start, self.edits.apply(start, x)) for start, x in super().chunks(part))


def edited(data: Studies, edits: Edits) -> Studies:
    """`data`, whose `chunks` come with the `edits` made. Nothing is copied, and `x` stays as it was."""
    result = _Edited.from_parts(data.schema, data.rows)
    result.edits = edits
    return result


class Fences(NamedTuple):
    """Robust bounds on some variables."""

    centre: np.ndarray  # (S, p): the medians
    spread: np.ndarray  # (S, p): robust standard deviations, and no less than the pooled ones
    distance: np.ndarray  # (p,): from the centre to the fence, in those

    @classmethod
    def of(cls, x: np.ndarray, study: np.ndarray) -> "Fences":
        """The fences of rows `x`, among which each study has some.

        They are further out for a variable with long tails, and infinite for one that is nearly always
        the same, such as a rare answer or a sparse gene: its few other values are all that it has to say.
        """
        table = pd.DataFrame(x)
        centre = table.groupby(study).median().to_numpy()
        distances = abs(table - centre[study])
        q75, q90 = distances.quantile([0.75, 0.9], interpolation="lower").to_numpy()
        own_q90 = distances.groupby(study).quantile(0.9, interpolation="lower").to_numpy()
        # Under a Normal this comes to about 5, and under an exponential to 7.
        tail = NORMAL_Q90 * (1 + 7 * (q90 - q75) / np.where(q90 > 0, q90, 1.0))
        spread = np.where(q90 > 0, np.fmax(own_q90, q90) / NORMAL_Q90, 1.0)
        return cls(centre, spread, np.where(q90 > 0, np.maximum(tail, FENCE), np.inf))

    def pull_in(self, x: np.ndarray, study: np.ndarray) -> np.ndarray:
        """Rows `x`, with no cell beyond its fence."""
        reach = (self.distance * self.spread)[study]
        return np.where(
            abs(x - self.centre[study]) > reach, x.clip(self.centre[study] - reach, self.centre[study] + reach), x
        )


def find_extremes(data: Studies, survey: Survey, shard: Shard) -> tuple[Edits, np.ndarray]:
    """The edits that pull far-out cells in to their fence, and each variable's fence in standard deviations."""
    distances = np.full(len(data.variables), FENCE)
    found = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    suspect = np.flatnonzero(survey.furthest > FENCE)
    if len(suspect):
        fences = Fences.of(*_sample(data, suspect, shard))
        distances[suspect] = fences.distance
        for start, x in data.chunks(shard.rows):
            cells = x[:, suspect]
            pulled_in = fences.pull_in(cells, data.study[start : start + len(x)])
            rows, columns = np.nonzero(abs(pulled_in - cells) > 0)
            found.append((start + rows, suspect[columns], pulled_in[rows, columns]))
    rows, columns, values = map(np.concat, zip(*found, strict=True))
    return Edits(rows, columns, values, dropped=np.zeros(0, int)), distances


def _sample(data: Studies, columns: np.ndarray, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """Some `columns` of all the rows or, if they are many, of evenly spaced ones; and those rows' studies."""
    step = 1 + len(data.study) * len(columns) // MOST_SAMPLED
    place = pd.Series(data.study).groupby(data.study).cumcount().to_numpy()
    chosen = np.flatnonzero((place % step == 0) | (place < 20))
    sample = np.zeros((len(chosen), len(columns)))
    for start, x in data.chunks(shard.rows):
        here = slice(*np.searchsorted(chosen, [start, start + len(x)]))
        sample[here] = x[np.ix_(chosen[here] - start, columns)]
    return shard.combine(sample, np.add), data.study[chosen]
