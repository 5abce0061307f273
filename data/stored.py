"""Tables that stay on disk, and are read a chunk of rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from multistudy.data.errors import DataError

CHUNK = 2**21  # cells, or 16 MB
NOT_LOADED = "This needs the rows in memory, and they are on disk or were not saved."


def chunk_rows(variables: int) -> int:
    """How many rows of so many `variables` make a chunk."""
    return max(CHUNK // variables, 64)


def file_stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    """The size and the time of the last change of each file that exists."""
    return {path.absolute(): (path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()}


class Stored(Protocol):
    """A table in a file, or in several."""

    stamps: dict[Path, tuple[int, int]]  # each file's size and time when it was opened
    columns: pd.Index
    annotations: pd.Index  # columns that are variables only if they are named as such

    def labels(self, columns: Sequence[Any]) -> pd.DataFrame:
        """A few whole columns."""

    def batches(self, columns: Sequence[Any], start: int, stop: int) -> Iterator[tuple[int, pd.DataFrame]]:
        """Chunks that cover the rows from `start` to `stop`, each with its first row's position."""


@dataclass(frozen=True, eq=False)
class OnDisk:
    """Stands in for the array of variables. It has a shape, and raises a `DataError` if its cells are asked for."""

    shape: tuple[int, ...]
    file: Stored | None = None  # None in a fit that was loaded
    rows: np.ndarray | None = None  # the positions, in the file, of the rows that were not dropped

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise DataError(NOT_LOADED)

    def __getitem__(self, _: Any) -> np.ndarray:
        raise DataError(NOT_LOADED)

    def chunks(self, part: range, variables: pd.Index) -> Iterator[tuple[int, pd.DataFrame]]:
        """A `part` of the rows as the file has them, a chunk at a time, each with its first row's position."""
        if self.file is None or self.rows is None:
            raise DataError(f"{NOT_LOADED} Pass the rows as `new`.")
        if self.file.stamps != file_stamps(self.file.stamps):
            raise DataError("The file has changed since its labels were read. Read it again, and fit again.")
        wanted = self.rows[part.start : part.stop]
        if not len(wanted):
            return
        for first, frame in self.file.batches(list(variables), wanted[0], wanted[-1] + 1):
            start, stop = np.searchsorted(wanted, [first, first + len(frame)])
            frame = frame.set_axis(pd.RangeIndex(first + 1, first + 1 + len(frame)))
            if stop > start:
                kept = frame if stop - start == len(frame) else frame.iloc[wanted[start:stop] - first]
                yield part.start + int(start), kept
