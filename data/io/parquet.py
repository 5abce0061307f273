"""Parquet files, and folders of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd

from multistudy.data.columns import natural
from multistudy.data.errors import DataError, listing
from multistudy.data.io.hints import Hints
from multistudy.data.sheets import is_default_index, numbered
from multistudy.data.stored import chunk_rows, file_stamps

SUFFIXES = (".parquet", ".pq", ".parq")


def read_parquet(path: Path, hints: Hints) -> pd.DataFrame:
    """A file or a folder, in memory. The keys of subfolders become columns only if they have been given a role."""
    if not path.is_dir():
        table = pd.read_parquet(path)
        return numbered(table) if is_default_index(table.index) and not hints.sample_sheet else table
    folder = ParquetRows(path)
    unused = folder.annotations.difference(hints.named(folder.annotations), sort=False)
    return folder.labels(list(folder.columns.drop(unused)))


class ParquetRows:
    """A Parquet file, or a folder of them. Subfolders named like `batch=a` give their rows that label.

    A file is open only while it is being read, as a folder may have more than a process can keep open.
    """

    def __init__(self, path: Path) -> None:
        self.keys = _parts(path.absolute())  # of each file, in the order of the rows
        self.stamps = file_stamps(self.keys)
        self.group_sizes: dict[Path, list[int]] = {}
        indexes = []
        names = {}
        for part, keys in self.keys.items():
            with _open(part) as file:
                self.group_sizes[part] = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
                indexes.append(file.read([], use_pandas_metadata=True).to_pandas().index)
                stored_index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
                own = [name for name in file.schema_arrow.names if name not in stored_index and name not in keys]
            names[part] = [*own, *keys]

        first, *others = names.values()
        common = set(first).intersection(*others)
        for part, own in names.items():
            if odd := [name for name in own if name not in common]:
                raise DataError(f"{part} has the columns {listing(odd)}, which others lack. Give all files the same.")
        self.index = _row_labels(indexes)
        self.index_columns: list[Any] = [name for name in self.index.names if name not in (None, "row", *first)]
        self.columns = pd.Index([*first, *self.index_columns])
        self.annotations = pd.Index([*self.index_columns, *next(iter(self.keys.values()))])

    def labels(self, columns: Sequence[Any]) -> pd.DataFrame:
        """A few whole columns."""
        frames = []
        for part, sizes in self.group_sizes.items():
            with _open(part) as file:
                frames.append(self._frame(part, file.read(self._in_files(columns)), sum(sizes)))
        frame = pd.concat([frame for frame in frames if len(frame)] or frames).set_axis(self.index)
        for name in self.index_columns:
            frame[name] = self.index.get_level_values(name)
        return frame[list(columns)]

    def batches(self, columns: Sequence[Any], start: int, stop: int) -> Iterator[tuple[int, pd.DataFrame]]:
        """Chunks that cover the rows from `start` to `stop`, each with its first row's position."""
        offset = 0
        for part, sizes in self.group_sizes.items():
            edges = offset + np.cumsum([0, *sizes])
            offset = edges[-1]
            groups = np.flatnonzero((edges[:-1] < stop) & (edges[1:] > start)).tolist()
            if not groups:
                continue
            with _open(part) as file:
                for group in groups:
                    first = int(edges[group])
                    for batch in file.iter_batches(chunk_rows(len(columns)), [group], self._in_files(columns)):
                        if first >= stop:
                            return
                        if first + len(batch) > start:
                            yield first, self._frame(part, batch, len(batch))[list(columns)]
                        first += len(batch)

    def _in_files(self, columns: Sequence[Any]) -> list[Any]:
        """Those of the `columns` that are neither an index nor the key of a subfolder."""
        others = set(self.annotations)
        return [name for name in columns if name not in others]

    def _frame(self, part: Path, table: Any, rows: int) -> pd.DataFrame:
        """An Arrow `table` of so many `rows` from the file `part`, with the labels of that file's subfolders."""
        frame = table.to_pandas(ignore_metadata=True) if table.num_columns else pd.DataFrame(index=range(rows))
        return frame.assign(**self.keys[part]) if self.keys[part] else frame


def _open(path: Path) -> Any:
    from pyarrow.parquet import ParquetFile

    # A buffer makes Arrow read a page at a time, however large the file's row groups are.
    return ParquetFile(path, buffer_size=2**16, pre_buffer=False)


def _parts(path: Path) -> dict[Path, dict[str, str | None]]:
    """The files of a data set, with `part-2` before `part-10`, and the labels that each gets from its subfolders."""
    if not path.is_dir():
        return {path: {}}
    import pyarrow as pa
    import pyarrow.dataset as ds

    # With a schema given, Arrow lists the files and opens none. It skips names that start with a dot or an underscore.
    files = [name for name in ds.dataset(path, pa.schema([]), "parquet").files if _is_parquet(Path(name))]
    if not files:
        raise DataError(f"{path} has no Parquet files.")
    files.sort(key=natural)
    # Arrow would make a number of the label "007", so each key is declared to be text.
    folders = {name: f"{Path(name).parent.relative_to(path).as_posix()}/" for name in files}
    keys = [unquote(part.partition("=")[0]) for name in files for part in folders[name].split("/") if "=" in part]
    keys = list(dict.fromkeys(keys))
    partitioning = ds.HivePartitioning(pa.schema([(key, pa.string()) for key in keys]))
    return {
        Path(name): dict.fromkeys(keys) | ds.get_partition_keys(partitioning.parse(folders[name])) for name in files
    }


def _is_parquet(path: Path) -> bool:
    """By its name, so that a damaged part is reported and not skipped; or by its start, as Hive's have no suffix."""
    with path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(4) == b"PAR1"


def _row_labels(indexes: list[pd.Index]) -> pd.Index:
    """The files' own labels of their rows, if they all have some; or else the numbers from 1."""
    filled = [index for index in indexes if len(index)] or indexes
    whole = filled[0].append(filled[1:])
    alike = all(index.names == filled[0].names and not is_default_index(index) for index in filled)
    # Parts that pandas cut from one table carry its row numbers, which name nothing.
    leftover = len(filled) > 1 and whole.name is None and whole.dtype.kind == "i" and whole.min() == 0
    return whole if alike and not leftover else pd.RangeIndex(1, len(whole) + 1, name="row")
