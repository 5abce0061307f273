"""Reading delimited text, as people and spreadsheets save it."""

import csv
import zlib
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from multistudy.data.columns import MISSING, as_list, is_text, loose, refuse_cells, require_unique
from multistudy.data.errors import DataError, listing
from multistudy.data.formulas import columns_of, find_terms
from multistudy.data.io.headers import COMMA_DECIMAL, HEAD, POINT_DECIMAL, Header, Hints, cut, find_header

THOUSANDS = r"\s*[-+−]?[1-9]\d{0,2},\d{3}\s*"


class Source(NamedTuple):
    path: Path
    encoding: str
    content: bytes | None  # in place of the file's

    def parse(self, **options: Any) -> pd.DataFrame:
        return pd.read_csv(
            self.path if self.content is None else BytesIO(self.content), encoding=self.encoding, **options
        )


def read_delimited(path: Path, hints: Hints, encoding: str, content: bytes | None = None) -> pd.DataFrame:
    source = Source(path, encoding, content)
    try:
        header = find_header(_lines(source, HEAD), hints, path)
        columns = pd.Index([name for name in header.names if name])
        require_unique(columns, "column names")
        terms = columns_of(find_terms(columns, hints.terms))
        labels = list(columns[columns.map(loose).isin([loose(name) for name in hints.labels + hints.literal])])
        labels += header.names[: hints.matrix]
        if hints.variables is not None:
            labels += list(
                columns[~columns.map(loose).isin([loose(name) for name in as_list(hints.variables) + terms])]
            )
        # "None" can be a category or an answer, so these columns are left for `Studies` to read.
        return _read_body(source, header, labels, list(columns) if hints.coded else terms)
    except UnicodeError as error:
        raise DataError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text. Save it as 'CSV UTF-8', "
            "or name its encoding, such as cp1252 or utf-16, with `encoding`."
        ) from error
    except pd.errors.EmptyDataError as error:
        raise DataError(f"{path} is empty.") from error
    except (OSError, EOFError, LookupError, BadZipFile, zlib.error, pd.errors.ParserError) as error:
        raise DataError(f"Can't read {path}: {getattr(error, 'strerror', None) or str(error).strip()}") from error


def _lines(source: Source, most: int | None = None) -> pd.Series:
    """The file's lines, uncut."""
    whole: dict[str, Any] = {"sep": "\x1f", "quoting": csv.QUOTE_NONE, "skip_blank_lines": False, "na_filter": False}
    return source.parse(names=["line"], nrows=most, dtype=str, **whole)["line"] + "\n"


def _read_body(source: Source, header: Header, labels: list[str], worded: list[str]) -> pd.DataFrame:
    names = np.array(header.names, object)
    literal = np.isin(names, [*labels, ""])
    verbatim = literal | np.isin(names, worded)

    def parse(decimal: str = ".") -> pd.DataFrame:
        # Types and missing values by column would make a wide file five times slower. A prefix keeps text as written.
        prefixed = dict.fromkeys(np.flatnonzero(verbatim).tolist(), "_".__add__)
        layout = {"sep": header.separator, "skiprows": header.row + 1, "names": range(len(names)), "decimal": decimal}
        blanks = {"keep_default_na": False, "na_values": MISSING, "skip_blank_lines": False}
        blanks["skipinitialspace"] = header.separator != " "
        cells = source.parse(**layout, **blanks, converters=prefixed, low_memory=False)
        for i in prefixed:
            text = cells[i].astype(str).str[1:]
            cells[i] = text.mask(text.isin([""] if literal[i] else ["", "NA"]))
        return cells

    cells = parse()
    width = int(np.flatnonzero(names)[-1]) + 1
    written = _written(source, header, width) if cells[width - 1].isna().any() else np.ones(len(cells), bool)
    frame = _tidy(cells, written, header.names)
    numeric = frame.columns.difference(labels, sort=False)
    if _has_decimal_commas(frame[numeric], header.separator):
        frame = _tidy(parse(decimal=","), written, header.names)
        left = frame[numeric].loc[:, is_text(frame[numeric])]
        refuse_cells(
            left,
            _matches(left, POINT_DECIMAL),
            "written with a point, in a file with decimal commas",
            "Use one decimal mark, and no thousands separators.",
        )
        frame[left.columns] = left.mask(_matches(left, COMMA_DECIMAL), left.replace(",", ".", regex=True))
    return frame


def _written(source: Source, header: Header, width: int) -> np.ndarray:
    """Which rows have anything in them, if only "NA". To pandas, those and blank and cut-off rows look alike."""
    reader, written = cut(_lines(source), header.separator), []
    for row in islice(reader, header.row + 1, None):
        written.append(any(map(str.strip, row)))
        if written[-1] and len(row) < width:
            raise DataError(
                f"Line {reader.line_num:,} has {len(row):,} of the header's {width:,} cells, starting with "
                f"{row[0][:40]!r}. Complete or remove it; the file may have been cut off."
            )
    return np.array(written, bool)


def _tidy(frame: pd.DataFrame, written: np.ndarray, names: list[str]) -> pd.DataFrame:
    """Name the rows and columns, and remove those that hold nothing."""
    frame = frame.copy().loc[written]  # the copy merges pandas' blocks, one for each column
    index: pd.Index = pd.RangeIndex(1, len(frame) + 1, name="row")
    used = np.flatnonzero(frame.notna().to_numpy().any(0) | np.array(names, bool)).tolist()
    unnamed = [i for i in used if not names[i]]
    if unnamed[:1] == used[:1] != []:
        index = pd.Index(frame[unnamed.pop(0)], name="row")
        require_unique(index, "row names")
    if unnamed:
        where = f"the first is in row {str(index[int(frame[unnamed[0]].notna().argmax())])!r}"
        raise DataError(
            f"Columns {listing(i + 1 for i in unnamed)} have values but no name: {where}. Name or empty them."
        )
    return frame.loc[:, np.array(names, bool)].set_axis([name for name in names if name], axis=1).set_axis(index)


def _matches(frame: pd.DataFrame, pattern: str) -> np.ndarray:
    cells = pd.Series(frame.to_numpy(object).ravel(), dtype=str)
    return cells.str.fullmatch(pattern).to_numpy(bool).reshape(frame.shape)


def _has_decimal_commas(frame: pd.DataFrame, separator: str) -> bool:
    text = frame.loc[:, is_text(frame)]
    commas = _matches(text, COMMA_DECIMAL)
    if commas.any() and separator != ";" and (commas == _matches(text, THOUSANDS)).all():
        refuse_cells(text, commas, "ambiguous", "The comma may mark decimals or thousands: save numbers without it.")
    return bool(commas.any())
