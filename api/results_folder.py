"""The command's output folder. Only a file that the command wrote, and that is unchanged, is removed or replaced."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow.csv import write_csv

from multistudy.data.errors import DataError, listing
from multistudy.output import flushed, naming, scratch_folder, uninterrupted

REPORT = "report.html"
FIT = "fit.nc"
MODEL = "model.nc"
MANIFEST = ".multistudy.json"  # the checksum of each file that the last run wrote
TABLES = (
    "loadings",
    "standardised_loadings",
    "reliability",
    "factor_correlations",
    "scores",
    "corrected",
    "noise",
    "variance_explained",
    "coefficients",
    "effects",
    "outliers",
    "factor_means",
    "thresholds",
    "inclusion",
    "specific_loadings",
    "specific_scores",
    "edges",
    "relatedness",
    "differences",
    "different",
    "network_differences",
    "centrality",
    "checks",
    "log_density",
)
TABLE_FILES = tuple(f"{name}.csv" for name in TABLES)
SIGNATURE = b'<meta name="generator" content="multistudy">'
FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![\d.]*$))|[\t\r]")  # a signed number is harmless


@dataclass
class ResultsFolder:
    """A folder for the results of one run.

    Attributes
    ----------
    path : Path
        The folder.
    written : list of str
        The files that this run wrote.
    notes : list of str
        Sentences on other files: those that were moved out of the way, and old results that were left.
    """

    path: Path
    written: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def prepare(self, sources: Iterable[Path] = (), saves_fit: bool = True) -> None:
        """Check, before any work, that the folder can be written and that no input or stranger's file is in the way."""
        if self.path.is_file():
            raise DataError(f"{self.path} is a file. Name a folder for the results.")
        recorded = self._manifest()
        if not saves_fit and ((self.path / FIT).exists() or (MODEL in recorded and (self.path / MODEL).exists())):
            raise DataError(f"{self.path} holds a fit and its results. Choose another output folder.")
        names = {REPORT, *TABLE_FILES, *recorded, *((FIT, MODEL) if saves_fit else ())}
        present = [self.path / name for name in sorted(names) if (self.path / name).exists()]
        if taken := [source for source in sources for path in present if source.exists() and path.samefile(source)]:
            raise DataError(f"The results would replace the input, {taken[0]}. Choose another output folder.")
        report = self.path / REPORT
        if present and not recorded and not (report.is_file() and SIGNATURE in report.read_bytes()):
            raise DataError(
                f"{self.path} has {listing(path.name for path in present)}, but no earlier report. "
                "Move them, or choose another output folder."
            )
        with scratch_folder(self.path):
            pass

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """A scratch folder for the new results. Once all are whole, they replace the earlier ones."""
        with scratch_folder(self.path) as scratch:
            yield scratch
            checksums = {path.name: _checksum(path) for path in sorted(flushed(scratch))}
            with naming(scratch / MANIFEST):
                (scratch / MANIFEST).write_text(json.dumps({"sha256": checksums}, indent=1), encoding="utf-8")
            recorded = self._manifest()
            unchanged = {name for name, checksum in recorded.items() if _checksum(self.path / name) == checksum}
            with uninterrupted():
                self._set_aside([name for name in checksums if name not in unchanged], checksums)
                for name in checksums:
                    (scratch / name).replace(self.path / name)
                for name in unchanged - checksums.keys():
                    (self.path / name).unlink()
                (scratch / MANIFEST).replace(self.path / MANIFEST)
        self.written = list(checksums)
        others = sorted({*TABLE_FILES, *recorded} - checksums.keys())
        if left := [name for name in others if (self.path / name).exists()]:
            self.notes.append(f"Not from this run, and left as they were: {', '.join(left)}")

    def _manifest(self) -> dict[str, str]:
        """The files of the last run that are still here, with their checksums then; none if it left no record."""
        try:
            checksums = dict(json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))["sha256"])
        except (OSError, ValueError, KeyError, TypeError):
            return {}
        return {path.name: checksums[path.name] for path in self.path.iterdir() if path.name in checksums}

    def _set_aside(self, names: list[str], new: Mapping[str, str | None]) -> None:
        """Move the files with these `names` into a new subfolder, unless they equal the `new` ones."""
        present = [name for name in names if (self.path / name).exists() and _checksum(self.path / name) != new[name]]
        if not present:
            return
        kept = next(path for number in count(1) if not (path := self.path / f"kept-{number}").exists())
        kept.mkdir()
        for name in present:
            (self.path / name).rename(kept / name)
        self.notes.append(f"Moved to {kept}, as you may have written or changed them: {', '.join(present)}")


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a table as CSV. Arrow writes numbers in full, ten times as fast as pandas."""
    columns: list[Any] = [table.index.get_level_values(level).map(_as_text) for level in range(table.index.nlevels)]
    if table.dtypes.nunique() == 1 and table.dtypes.iloc[0].kind == "f":
        columns += list(table.to_numpy().T.copy())  # one array yields the columns far quicker than the frame does
    else:
        for _, column in table.items():
            columns.append(column if column.dtype.kind in "fiub" else column.astype(object).map(_as_text, "ignore"))
    names = [*(label or "row" for label in table.index.names), *table.columns]
    arrays = [pa.array(column, from_pandas=True) for column in columns]
    with naming(path), path.open("wb") as file:
        write_csv(pa.table(arrays, [_as_text(name) for name in names]), file)


def _as_text(label: object) -> str:
    """A spreadsheet would run a label like "=1+1". An apostrophe before it keeps it text."""
    return f"'{label}" if isinstance(label, str) and FORMULA.match(label) else str(label)
