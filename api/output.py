"""Writing a fit's tables and report into a folder, without harming what is already there."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow.csv import write_csv

from multistudy.data.errors import DataError, listing

TABLES = (
    "loadings",
    "scores",
    "corrected",
    "noise",
    "variance_explained",
    "coefficients",
    "inclusion",
    "specific_loadings",
    "specific_scores",
    "edges",
    "relatedness",
    "differences",
    "checks",
    "log_density",
)
FILES = ("report.html", "fit.nc", *(f"{name}.csv" for name in TABLES))
SIGNATURE = b'<meta name="generator" content="multistudy">'
FORMULA = re.compile(r"\s*[=@+-](?![\d.]*$)|[\t\r]")


def prepare(folder: Path, sources: Iterable[Path] = ()) -> None:
    """Check, before a fit, that `folder` can be written and that only earlier results would be replaced."""
    if folder.is_file():
        raise DataError(f"{folder} is a file. Name a folder for the results.")
    present, report = [folder / name for name in FILES if (folder / name).exists()], folder / FILES[0]
    if taken := [source for source in sources for path in present if source.exists() and path.samefile(source)]:
        raise DataError(f"The results would replace the input, {taken[0]}. Choose another output folder.")
    if present and not (report.is_file() and SIGNATURE in report.read_bytes()):
        names = listing(path.name for path in present)
        raise DataError(f"{folder} has {names}, but no earlier report. Move them, or choose another output folder.")
    with staged(folder):
        pass


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all are whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".multistudy-", dir=folder) as scratch:
        yield Path(scratch)
        files = list(Path(scratch).iterdir())
        for path in files:
            with path.open("rb+") as file:
                os.fsync(file.fileno())  # a disk may only now say that it is full
        for path in files:
            path.replace(folder / path.name)


def write_results(
    folder: Path, named: Mapping[str, pd.DataFrame], page: str, save: Callable[[Path], None] | None = None
) -> list[str]:
    """Replace any earlier results in `folder`, and return the names of the files."""
    tables = {f"{name}.csv": table for name, table in named.items()}
    # The report is written last, so a table that is newer than the earlier one was put there or edited by the user.
    earlier = (folder / FILES[0]).stat().st_mtime if (folder / FILES[0]).exists() else 0
    with staged(folder) as scratch:
        for name, table in tables.items():
            _write_csv(table, scratch / name)
        if save:
            save(scratch / FILES[1])
        (scratch / FILES[0]).write_text(page, encoding="utf-8")
    for stale in (folder / name for name in FILES[2:] if name not in tables):
        if stale.exists() and stale.stat().st_mtime <= earlier:
            stale.unlink()
    return [*FILES[: 2 if save else 1], *tables]


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    """Arrow writes numbers in full, ten times as fast as pandas."""
    levels = [table.index.get_level_values(level).map(_as_text) for level in range(table.index.nlevels)]
    uniform = table.dtypes.nunique() == 1  # then one array yields the columns, far quicker than the frame does
    columns = [*levels, *(table.to_numpy().T.copy() if uniform else (column for _, column in table.items()))]
    names = [*(label or "row" for label in table.index.names), *table.columns]
    write_csv(pa.table([pa.array(column, from_pandas=True) for column in columns], list(map(_as_text, names))), path)


def _as_text(label: object) -> str:
    """A spreadsheet would run a label like "=1+1". An apostrophe before it keeps it text."""
    return f"'{label}" if isinstance(label, str) and FORMULA.match(label) else str(label)
