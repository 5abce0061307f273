"""Reading tables from files of every kind."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from multistudy.data.answers import answers_of
from multistudy.data.columns import Names, as_list
from multistudy.data.errors import DataError, listing
from multistudy.data.io import parquet, statistical, workbooks
from multistudy.data.io.backed import BackedRows
from multistudy.data.io.delimited import read_delimited
from multistudy.data.io.hints import Hints
from multistudy.data.missing import as_codes
from multistudy.data.rows import depth_column
from multistudy.data.sheets import Sheet
from multistudy.data.studies import Studies

File = str | os.PathLike[str]
Files = File | Sequence[File] | Mapping[Hashable, File]
Sheets = File | pd.DataFrame | Sequence[File | pd.DataFrame] | Mapping[Hashable, File | pd.DataFrame]
UTF_8 = "utf-8-sig"  # with or without a byte-order mark
COMPRESSED = (".gz", ".zip", ".bz2", ".xz")
EXTRAS = (
    {".h5ad": "anndata"} | dict.fromkeys(workbooks.SUFFIXES, "excel") | dict.fromkeys(statistical.READERS, "readstat")
)


def read(
    path: Files,
    study: Hashable | None = None,
    covariates: Names = None,
    variables: Names = None,
    id: Hashable | None = None,
    *,
    samples: Sheets | None = None,
    sheet: str | None = None,
    encoding: str = UTF_8,
    on_disk: bool = False,
    **options: Any,
) -> Studies:
    """Read a table from CSV or TSV (compressed or not), Excel, Parquet, AnnData, SPSS, Stata or SAS.

    The separator and decimal commas need no option. Titles and comments above the header, and empty rows, are skipped.
    Labels stay text, so "007" and "NA" come through as written. An unnamed first column, as R and pandas write, names
    the rows. Without IDs, rows are numbered from 1.

    Parameters
    ----------
    path : path, or a list or dict of paths
        One file or Parquet folder; or one for each study, which is named after its file or its key.
    study : label, optional
        The column that says which study a row is from.
    covariates : label, list or formula, optional
        Columns whose effects are estimated, and kept in corrected data.
    variables : list, optional
        The columns to model. By default, all that are not named elsewhere.
    id : label, optional
        The column that names the rows.
    samples : path or DataFrame, or a list or dict of them, optional
        A separate sample sheet, or one for each study, with the IDs, studies and covariates. `path` is then a matrix
        whose first column names its rows, with the samples along either axis.
    sheet : str, optional
        Which sheet of a workbook, if it has several.
    encoding : str, default UTF-8
        The encoding of a text file, such as "cp1252".
    on_disk : bool, default False
        Whether to read only the labels now, and leave the variables in a Parquet file or folder, or an .h5ad file.
        "svi" streams them, and several processes each read a part.
    **options
        The other keywords of `Studies`, such as `remove`, `missing` and `transform`.

    Returns
    -------
    Studies
        The table, checked and ready to fit.

    Raises
    ------
    DataError
        If the file can't be read, or its table can't be used as given.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import multistudy as ms
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "cohorts.csv")
    ...     _ = path.write_text("id;cohort;iron\\n007;a;11,5\\n008;a;14\\n009;b;\\n010;b;15,5\\n")
    ...     data = ms.read(path, study="cohort", id="id")
    >>> list(data.index)
    ['007', '008', '009', '010']
    >>> data.x[:, 0].tolist()
    [11.5, 14.0, nan, 15.5]
    """
    if on_disk:
        table = _left_on_disk(path, options.get("layer"))
        return Studies(table, study, covariates, variables, id, samples=samples, **options)
    missing = options.get("missing")
    row_columns = as_list(options.get("weights")) + depth_column(options.get("library_size"))
    hints = Hints(
        labels=as_list(study) + as_list(id),
        ids=as_list(id),
        literal=as_list(options.get("categorical")) + as_list(options.get("ignore")),
        terms=as_list(covariates) + as_list(options.get("remove")) + row_columns,
        numeric=as_list(options.get("numeric")) + row_columns,
        variables=variables,
        answers=answers_of(options.get("coding") or {}),
        missing=[
            c for part in (missing.values() if isinstance(missing, Mapping) else [missing]) for c in as_codes(part)
        ],
    )
    reader = _Reader(hints, sheet, encoding, options.get("samples_in") == "columns")
    table, annotation = reader.tables(path, samples, by_table=False)
    return Studies(table, study, covariates, variables, id, samples=annotation, **options)


def read_like(
    data: Studies,
    path: Files,
    samples: Sheets | None = None,
    sheet: str | None = None,
    encoding: str = UTF_8,
    id: Hashable | None = None,
    ignore: Names = None,
) -> Studies:
    """New rows for a fit of `data`, from files like those that `read` takes. `id` replaces the fit's column of IDs."""
    schema = replace(data.schema, id_column=id or data.id_column)
    answers = answers_of(schema.codes)
    hints = Hints(
        labels=as_list(schema.study_column) + as_list(schema.id_column),
        ids=as_list(schema.id_column),
        literal=[name for name, known in schema.terms.levels.items() if known is not None],
        terms=[*schema.terms.levels, *schema.row_columns],
        numeric=[name for name, known in schema.terms.levels.items() if known is None] + schema.row_columns,
        variables=list(schema.variables),
        answers=answers if schema.codes_empty_cells else answers - {"", "na"},
        missing=[*schema.missing.everywhere, *(code for codes in schema.missing.by_column.values() for code in codes)],
    )
    reader = _Reader(hints, sheet, encoding, schema.samples_in == "columns")
    table, annotation = reader.tables(path, samples, schema.by_table)
    return Studies.from_parts(*schema.read(table, True, None if annotation is None else Sheet(annotation, ignore)))


class _Reader(NamedTuple):
    """Reads the files of one call, each in the same way."""

    hints: Hints
    sheet: str | None
    encoding: str
    samples_in_columns: bool

    def tables(self, path: Any, samples: Sheets | None, by_table: bool) -> tuple[Any, Any]:
        """The table, or each study's; and the sample sheets, if any. With `by_table`, even one file is a study."""
        files = list(path.values()) if isinstance(path, Mapping) else [path] if _is_path(path) else as_list(path)
        if isinstance(path, pd.DataFrame) or not files or not all(map(_is_path, files)):
            raise DataError("`read` takes a path, or a list or dict of paths. For tables in memory, use `Studies`.")
        sheets = None if samples is None else self._sample_sheets(samples, Path(files[0]))
        hints = self._matrix_hints(sheets) if sheets is not None or self.samples_in_columns else self.hints
        if not isinstance(path, Mapping) and len(files) == 1 and not by_table:
            return _read_file(Path(files[0]), hints, self.sheet, self.encoding), sheets

        tables = {}
        for name, file in zip(path if isinstance(path, Mapping) else _study_names(files), files, strict=True):
            try:
                tables[name] = _read_file(Path(file), hints, self.sheet, self.encoding)
            except DataError as error:
                raise DataError(f"In {file}: {error}") from error
        return tables, sheets

    def _sample_sheets(self, samples: Any, matrix: Path) -> Any:
        """`samples` with each path replaced by its table."""
        if isinstance(samples, Mapping):
            return {name: self._sample_sheets(part, matrix) for name, part in samples.items()}
        if isinstance(samples, list | tuple):
            return [self._sample_sheets(part, matrix) for part in samples]
        if not _is_path(samples):
            return samples
        taken = self.sheet if Path(samples) == matrix else None  # both may be in one workbook
        hints = self.hints._replace(variables=[], answers=(), sample_sheet=True)
        return _read_file(Path(samples), hints, None, self.encoding, taken)

    def _matrix_hints(self, sheets: Any) -> Hints:
        """For a table whose first column names its rows. Without sample `sheets`, some of its rows may be labels."""
        given = self.hints
        frames = [] if sheets is None else Sheet(sheets).frames
        return Hints(
            ids=given.ids,
            literal=[*given.literal, *given.ids, *(name for frame in frames for name in getattr(frame, "columns", ()))],
            answers=given.answers,
            as_text=sheets is None and bool(given.labels or given.terms),
            matrix=True,
        )


def _is_path(path: object) -> bool:
    return isinstance(path, str | os.PathLike)


def _study_names(files: list[File]) -> pd.Index:
    """The names of files without their suffixes."""
    paths = [Path(file) for file in files]
    names = pd.Index([Path(path.stem).stem if path.suffix.lower() in COMPRESSED else path.stem for path in paths])
    if not names.is_unique:
        raise DataError(f"Several files are called {listing(names[names.duplicated()])}. Rename them by study.")
    return names


def _left_on_disk(path: Files, layer: str | None) -> BackedRows | parquet.ParquetRows:
    if isinstance(path, str | os.PathLike):
        file = Path(path)
        with _reading(file):
            if file.is_dir() or file.suffix.lower() in parquet.SUFFIXES:
                return parquet.ParquetRows(file)
            if file.suffix.lower() == ".h5ad":
                return BackedRows.open(file, layer)
    raise DataError("Only one Parquet file, a folder of them, or an .h5ad file can stay on disk. Convert it to one.")


def _read_file(path: Path, hints: Hints, sheet: str | None, encoding: str, taken: str | None = None) -> Any:
    """One file's table, read by the library for its suffix. Any other suffix means delimited text."""
    suffix = path.suffix.lower()
    with _reading(path):
        if path.is_dir() or suffix in parquet.SUFFIXES:
            return parquet.read_parquet(path, hints)
        if suffix in statistical.READERS:
            return statistical.read_statistical(path, hints, None if encoding == UTF_8 else encoding)
        if suffix == ".h5ad":
            import anndata

            return anndata.read_h5ad(path)
        content = workbooks.sheet_as_text(path, sheet, taken) if suffix in workbooks.SUFFIXES else None
    return read_delimited(path, hints, encoding if content is None else "utf-8", content)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn a library's failure to read `path` into a `DataError`."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own
        if isinstance(error, ImportError) and (extra := EXTRAS.get(path.suffix.lower())):
            raise DataError(f"Reading {path.suffix} files needs: pip install 'multistudy[{extra}]'") from error
        raise DataError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}") from error
