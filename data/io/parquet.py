"""Parquet files, and folders of them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd

from multistudy.data.columns import natural
from multistudy.data.errors import DataError, listing
from multistudy.data.stored import chunk_rows, file_stamps

NO_KEY = "__HIVE_DEFAULT_PARTITION__"  # names the subfolder of the rows without a label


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
        self.files, self.stamps = (
            [ParquetFile(p, buffer_size=2**16, pre_buffer=False) for p in paths],
            file_stamps(paths),
        )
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
