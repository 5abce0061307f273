"""Reading delimited text, as people and spreadsheets save it."""

import csv
import re
import zlib
from collections import Counter
from collections.abc import Hashable
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from .columns import MISSING, Names, as_list, is_text, loose, refuse_cells, require_unique
from .covariates import columns_of, find_terms
from .errors import DataError, listing

HEAD = 50  # lines in which to look for the header
BLANKS = r"\s+"
SEPARATORS = {"\t": 2, ";": 2, ",": 2, "|": 1, " ": 1, BLANKS: 1}  # those that labels and titles hold too count less
WORDLESS = r"(?i)(?:[\W\d]|(?<=\d)e|nan|na)*"
COMMA_DECIMAL = r"\s*[-+−]?\d*,\d+(?:[eE][-+]?\d+)?\s*"
POINT_DECIMAL = r"\s*[-+−]?[\d.]*\.\d+(?:,\d+|[eE][-+]?\d+)?\s*"
DECIMAL = f"{POINT_DECIMAL}|{COMMA_DECIMAL}"
THOUSANDS = r"\s*[-+−]?[1-9]\d{0,2},\d{3}\s*"


class Header(NamedTuple):
    separator: str
    row: int
    names: list[str]


class Candidate(NamedTuple):
    """The first lines as one separator cuts them. The first three fields rank it."""

    named: bool  # whether the header has the labels that were asked for
    worded: bool  # whether it is more than numbers
    alike: int  # the lines of the usual width, weighted
    separator: str
    first: int  # the header's line
    width: int
    rows: list[list[str]]  # from the header on


class Hints(NamedTuple):
    """What is known of the columns before they are read. Names that the file lacks are left for `Studies` to report."""

    labels: list[Hashable]  # the study and the IDs, which mark the header
    literal: list[Hashable]  # other columns to take exactly as written
    terms: list[Hashable]  # covariates, or formulas of them
    variables: Names
    coded: bool  # whether the variables have a coding
    ids: list[Hashable]  # the IDs alone
    matrix: bool = False  # whether the first column names the rows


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
        header = _find_header(source, hints)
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


def _cut(lines: pd.Series, separator: str) -> Any:
    """A reader of the lines' cells. One space divides cells that may be empty, unlike `BLANKS`."""
    if separator == BLANKS:
        return csv.reader(lines.str.replace("\t", " ").str.strip(), delimiter=" ", skipinitialspace=True)
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")


def _candidate(lines: pd.Series, separator: str, wanted: set[str]) -> Candidate:
    try:
        rows = list(_cut(lines, separator))
    except csv.Error:  # the wrong separator leaves a wide table's lines as cells too long to read
        rows = []
    widths = Counter(len(row) for row in rows if len(row) > 1 and any(row))
    width = max(widths, key=lambda size: (widths[size], size), default=0)
    alike = SEPARATORS[separator] * (widths[width] + (widths[width - 1] == 1))
    if alike < 2:
        return Candidate(False, False, 0, separator, 0, 0, [])
    filled = [sum(map(bool, row)) for row in rows]
    full = [i for i, row in enumerate(rows) if filled[i] > max(filled) / 2 and len(row) >= width - 1]
    named = [i for i in full if wanted <= set(map(loose, rows[i]))]
    first = min(named or full, default=0)
    worded = not all(re.fullmatch(WORDLESS, cell) for cell in rows[first])
    return Candidate(bool(named) and worded, worded, alike, separator, first, width, rows[first:])


def _find_header(source: Source, hints: Hints) -> Header:
    """Take the separator that gives the likeliest header, and cuts the most lines alike."""
    lines, wanted = _lines(source, HEAD), set(map(loose, hints.labels))
    best = max((_candidate(lines, separator, wanted) for separator in SEPARATORS), key=lambda cut: cut[:3])
    if not best.rows:
        raise DataError(f"{source.path} has no table: its lines aren't divided by commas, tabs, semicolons or spaces.")
    names = [name.strip() for name in best.rows[0]]
    if not best.worded and not _are_names(names, hints.matrix):
        raise DataError(f"{source.path} starts with numbers, not with column names. Add a header row, with letters.")
    if len(names) == best.width - 1 and _has_row_names(best, loose(names[0]) in map(loose, hints.ids)):
        names = ["", *names]
    # Spare columns take stray separators at a row's end, which pandas would answer by shifting every column.
    return Header(best.separator, best.first, names + [""] * (1 + max(map(len, best.rows)) - len(names)))


def _are_names(numbers: list[str], matrix: bool) -> bool:
    """Whether a row of numbers is a header: whole ones that count the columns, or that stand beside row names."""
    if not all(number.isdecimal() for number in numbers[1:] if number):
        return False
    return matrix or not numbers[0] or numbers in ([str(i + k) for i in range(len(numbers))] for k in (0, 1))


def _has_row_names(cut: Candidate, identified: bool) -> bool:
    """For rows with one cell more than the header: R leaves out the cell above its row names.

    But a separator may end each row, or two spaces stand for one. A header that starts with the IDs is `identified`.
    """
    first, *others, last = zip(*(row for row in cut.rows if len(row) == cut.width), strict=True)
    doubled = cut.separator == " " and not all(map(any, others))
    if (any(last) and not doubled) or not any(first):
        return True
    if not doubled and (identified or len(set(first)) < len(first) or any(re.fullmatch(DECIMAL, c) for c in first)):
        return False
    raise DataError(
        "The rows have one cell more than the header, and a column with no values. So it is unclear whether the "
        "first column holds row names. Give every column a name, or remove the extra separators."
    )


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
    reader, written = _cut(_lines(source), header.separator), []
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
