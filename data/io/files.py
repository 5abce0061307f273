"""Reading tables from files of every kind."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd

from multistudy.data.columns import Names, as_list
from multistudy.data.errors import DataError, listing
from multistudy.data.io.delimited import read_delimited
from multistudy.data.io.headers import Hints
from multistudy.data.io.parquet import ParquetRows
from multistudy.data.sheets import Sheet
from multistudy.data.studies import Studies

File = str | os.PathLike[str]
Files = File | Sequence[File] | Mapping[Hashable, File]
EXCEL, PARQUET = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", ".pq")


def read(
    path: Files,
    study: Hashable | None = None,
    covariates: Names = None,
    variables: Names = None,
    id: Hashable | None = None,
    *,
    samples: File | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
    on_disk: bool = False,
    **options: Any,
) -> Studies:
    """Read CSV or TSV (compressed or not), Excel, Parquet or AnnData. Other arguments are those of `Studies`.

    The separator and decimal commas need no option. Titles above the header and
    empty rows are skipped. Labels stay text, so "007" and "NA" come through as written. An unnamed
    first column, as R and pandas write, names the rows. Without IDs, rows are numbered from 1.

    Args:
        path: One file; or one for each study, in a list (named after the files) or a dict.
        samples: A separate sample sheet, with the IDs, studies and covariates. `path` is then a matrix
            whose first column names its rows, with the samples along either axis.
        sheet: Which sheet of a workbook, if it has several.
        encoding: Of a text file.
        on_disk: Whether to read only the labels now, and leave the variables in the file: Parquet (or a
            folder of Parquet files) or AnnData. "svi" streams them, and several processes each read a part.
    """
    if on_disk:
        return Studies(_opened(path), study, covariates, variables, id, samples=samples, **options)  # type: ignore[arg-type]
    literal = as_list(options.get("categorical")) + as_list(options.get("ignore"))
    terms = as_list(covariates) + as_list(options.get("remove"))
    hints = Hints(as_list(study) + as_list(id), literal, terms, variables, bool(options.get("coding")), as_list(id))
    table, annotation = read_tables(path, samples, hints, sheet, encoding, id, by_table=False)
    return Studies(table, study, covariates, variables, id, samples=annotation, **options)


def read_like(
    data: Studies, path: Files, samples: File | None, sheet: str | None, encoding: str, **options: Any
) -> Studies:
    """New rows for a fit of `data`, from files like those that `read` takes. `options` are `id` and `ignore`."""
    data = Studies.from_parts(replace(data.schema, id_column=options.get("id") or data.id_column), data.rows)
    categories = [name for name, known in data.terms.levels.items() if known is not None]
    labels = as_list(data.study_column) + as_list(data.id_column)
    hints = Hints(
        labels, categories, list(data.terms.levels), list(data.variables), bool(data.codes), as_list(data.id_column)
    )
    table, annotation = read_tables(path, samples, hints, sheet, encoding, data.id_column, data.schema.by_table)
    return data.like(table, True, None if annotation is None else Sheet(annotation, options.get("ignore")))


def read_tables(
    path: Any, samples: File | None, hints: Hints, sheet: str | None, encoding: str, id: Hashable | None, by_table: bool
) -> tuple[Any, Any]:
    """The table, or each study's; and the sample sheet, if there is one. With `by_table`, even one file is a study."""
    path = [path] if isinstance(path, str | os.PathLike) else path if isinstance(path, Mapping) else list(path)
    files = list(path.values()) if isinstance(path, Mapping) else path
    if not files or not all(isinstance(file, str | os.PathLike) for file in files):
        raise DataError("`read` takes a path, or a list or dict of paths. For tables in memory, use `Studies`.")
    annotation = None
    if samples is not None:
        taken = sheet if Path(samples) == Path(files[0]) else None  # both may be in one workbook
        annotation = _read_file(Path(samples), hints._replace(variables=[]), None, encoding, taken)
        hints = Hints(
            [], [*hints.literal, *as_list(id), *annotation.columns], [], None, hints.coded, hints.ids, matrix=True
        )
    if not isinstance(path, Mapping):
        if len(path) == 1 and not by_table:
            return _read_file(Path(path[0]), hints, sheet, encoding), annotation
        names = pd.Index([_stem(Path(file)) for file in path])
        if not names.is_unique:
            raise DataError(f"Several files are called {listing(names[names.duplicated()])}. Rename them by study.")
        path = dict(zip(names, path, strict=True))
    tables = {}
    for name, file in path.items():
        try:
            tables[name] = _read_file(Path(file), hints, sheet, encoding)
        except DataError as error:
            raise DataError(f"In {file}: {error}") from error
    return tables, annotation


def _opened(path: Files) -> Any:
    if not isinstance(path, str | os.PathLike) or not (Path(path).is_dir() or Path(path).suffix in (*PARQUET, ".h5ad")):
        raise DataError(
            "Only one Parquet file, a folder of them, or an .h5ad file can stay on disk. Convert it to one."
        )
    with _reading(path := Path(path)):
        return import_module("anndata").read_h5ad(path, backed="r") if path.suffix == ".h5ad" else ParquetRows(path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        extra = "excel" if path.suffix.lower() in EXCEL else "anndata"
        raise DataError(f"Reading {path.suffix} files needs: pip install 'multistudy[{extra}]'") from error
    except Exception as error:  # each library has errors of its own
        raise DataError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}") from error


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() in (".gz", ".zip", ".bz2", ".xz") else path.stem


def _read_file(path: Path, hints: Hints, sheet: str | None, encoding: str, taken: str | None = None) -> Any:
    suffix = path.suffix.lower()
    if path.is_dir():
        with _reading(path):
            folder = ParquetRows(path)
            return folder.labels(list(folder.columns)).drop(columns=folder.index)
    if suffix not in (*EXCEL, *PARQUET, ".h5ad"):
        return read_delimited(path, hints, encoding)
    with _reading(path):
        if suffix == ".h5ad":
            return import_module("anndata").read_h5ad(path)
        if suffix in PARQUET:
            table = pd.read_parquet(path)
            return (
                table.set_axis(table.index + 1).rename_axis("row") if isinstance(table.index, pd.RangeIndex) else table
            )
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    filled = [name for name, cells in sheets.items() if not cells.empty and name == (sheet or name) != taken]
    if len(filled) != 1:
        raise DataError(
            f"{path} has the sheets {listing(sheets)}. Name the data's with `sheet`. Samples can be in one other."
        )
    # As text, a sheet gets the same care for titles, blank rows and labels as any other table.
    return read_delimited(path, hints, "utf-8", sheets[filled[0]].to_csv(sep="\t", header=False, index=False).encode())
