"""Tables that stay on disk, and are read a chunk of rows at a time: Parquet, and AnnData in backed mode."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

import numpy as np
import pandas as pd

from multistudy.data.columns import cells_of, natural
from multistudy.data.errors import DataError, listing

CHUNK = 2**21  # cells, or 16 MB
NO_KEY = "__HIVE_DEFAULT_PARTITION__"  # names the subfolder of the rows without a label
NOT_LOADED = "This needs the rows in memory, and they are on disk or were not saved."


def chunk_rows(variables: int) -> int:
    return max(CHUNK // variables, 64)


def _stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    return {path.absolute(): (path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()}


class Stored(Protocol):
    stamps: dict[Path, tuple[int, int]]  # each file's size and time when it was opened
    columns: pd.Index
    annotations: pd.Index  # columns that are variables only if they are named as such

    def labels(self, columns: Sequence[Any]) -> pd.DataFrame:
        """A few whole columns."""

    def batches(self, columns: Sequence[Any], start: int, stop: int) -> Iterator[tuple[int, pd.DataFrame]]:
        """Chunks that cover the rows from `start` to `stop`, each with its first row's position."""


class ParquetRows:
    """A Parquet file, or a folder of them. Subfolders named like `batch=a` give their rows that label."""

    def __init__(self, path: Path) -> None:
        from pyarrow.parquet import ParquetFile

        names = sorted((file.relative_to(path) for file in path.glob("**/*.parquet")), key=natural)
        names = [name for name in names if not any(part[0] in "._" for part in name.parts)]
        if path.is_dir() and not names:
            raise DataError(f"{path} has no .parquet files.")
        paths = [path / name for name in names] or [path]
        # A buffer makes Arrow read a page at a time, however large the file's row groups are.
        self.files, self.stamps = [ParquetFile(p, buffer_size=2**16, pre_buffer=False) for p in paths], _stamps(paths)
        self.keys = [dict(re.findall(r"([^/=]+)=([^/]*)/", name.as_posix())) for name in names] or [{}]
        stored = [[*file.schema_arrow.names, *keys] for file, keys in zip(self.files, self.keys, strict=True)]
        common = set(stored[0]).intersection(*stored)
        for file, own in zip(paths, stored, strict=True):
            if odd := [name for name in own if name not in common and not name.startswith("__index_level")]:
                raise DataError(f"{file} has the columns {listing(odd)}, which others lack. Give all files the same.")
        index = (self.files[0].schema_arrow.pandas_metadata or {}).get("index_columns", [])
        self.index = [name for name in index if isinstance(name, str) and name in common]
        self.columns = pd.Index([name for name in stored[0] if name in common])
        self.annotations = pd.Index([*self.index, *self.keys[0]])

    def labels(self, columns: Sequence[Any]) -> pd.DataFrame:
        def part(file: Any, keys: dict[str, str]) -> pd.DataFrame:
            named = {key: None if text == NO_KEY else unquote(text) for key, text in keys.items() if key in names}
            table = file.read([name for name in names if name not in keys])
            return table.to_pandas(ignore_metadata=True).assign(**named)

        names = list(dict.fromkeys([*self.index, *columns]))
        frame = pd.concat(map(part, self.files, self.keys))
        frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))
        return frame.set_index(self.index, drop=False) if self.index else frame

    def batches(self, columns: Sequence[Any], start: int, stop: int) -> Iterator[tuple[int, pd.DataFrame]]:
        end = 0
        for file, group in ((own, i) for own in self.files for i in range(own.num_row_groups)):
            first, end = end, end + file.metadata.row_group(group).num_rows
            if first < stop and end > start:
                for batch in file.iter_batches(chunk_rows(len(columns)), [group], list(columns)):
                    if first < stop and first + len(batch) > start:
                        yield first, batch.to_pandas(ignore_metadata=True)[columns]
                    first += len(batch)


class BackedRows:
    """The X of an AnnData in backed mode, dense or compressed by rows."""

    def __init__(self, adata: Any) -> None:
        if getattr(adata.X, "format", "csr") != "csr":
            raise DataError("This AnnData is stored by columns, so its rows can't be streamed. Save X as CSR.")
        self.adata, self.annotations, self.stamps = adata, adata.obs.columns, _stamps([adata.filename])
        self.columns = self.annotations.append(adata.var_names)

    def labels(self, columns: Sequence[Any]) -> pd.DataFrame:
        return self.adata.obs[list(columns)]

    def batches(self, columns: Sequence[Any], start: int, stop: int) -> Iterator[tuple[int, pd.DataFrame]]:
        for first in range(start, stop, size := chunk_rows(self.adata.n_vars)):
            x = self._dense(first, min(first + size, stop))
            yield first, pd.DataFrame(x, columns=self.adata.var_names, copy=False)[columns]

    def _dense(self, start: int, stop: int) -> np.ndarray:
        x = self.adata.X
        if not hasattr(x, "group"):
            return x[start:stop]
        # From the file's own arrays: AnnData's releases for Python 3.11 can't slice these under SciPy 1.17.
        from scipy.sparse import csr_array

        ends = x.group["indptr"][start : stop + 1]
        values, places = (x.group[name][ends[0] : ends[-1]] for name in ("data", "indices"))
        return csr_array((values, places, ends - ends[0]), (stop - start, x.shape[1])).toarray()


@dataclass(frozen=True)
class OnDisk:
    """Stands in for the array of variables. `rows` are the positions, in the file, of those that were not dropped."""

    file: Any  # a `Stored`, or None in a fit that was loaded
    shape: tuple[int, int]
    rows: Any = None

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise DataError(NOT_LOADED)

    def __getitem__(self, _: Any) -> np.ndarray:
        raise DataError(NOT_LOADED)

    def chunks(self, part: range, variables: pd.Index, transform: str | None) -> Iterator[tuple[int, np.ndarray]]:
        if self.file is None:
            raise DataError(f"{NOT_LOADED} Pass the rows as `new`.")
        if self.file.stamps != _stamps(self.file.stamps):
            raise DataError("The file has changed since its labels were read. Read it again, and fit again.")
        wanted = self.rows[part.start : part.stop]
        for first, frame in self.file.batches(list(variables), wanted[0], wanted[-1] + 1) if len(wanted) else ():
            start, stop = np.searchsorted(wanted, [first, first + len(frame)])
            frame = frame.set_axis(pd.RangeIndex(first + 1, first + 1 + len(frame)))
            if stop > start:
                kept = frame if stop - start == len(frame) else frame.iloc[wanted[start:stop] - first]
                yield part.start + int(start), cells_of(kept, transform)
