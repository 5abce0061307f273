"""Finding a text file's separator and header, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from multistudy.data.columns import Names, loose
from multistudy.data.errors import DataError

HEAD = 50  # lines in which to look for the header
BLANKS = r"\s+"
SEPARATORS = {"\t": 2, ";": 2, ",": 2, "|": 1, " ": 1, BLANKS: 1}  # those that labels and titles hold too count less
WORDLESS = r"(?i)(?:[\W\d]|(?<=\d)e|nan|na)*"
COMMA_DECIMAL = r"\s*[-+−]?\d*,\d+(?:[eE][-+]?\d+)?\s*"
POINT_DECIMAL = r"\s*[-+−]?[\d.]*\.\d+(?:,\d+|[eE][-+]?\d+)?\s*"
DECIMAL = f"{POINT_DECIMAL}|{COMMA_DECIMAL}"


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


def cut(lines: pd.Series, separator: str) -> Any:
    """A reader of the lines' cells. One space divides cells that may be empty, unlike `BLANKS`."""
    if separator == BLANKS:
        return csv.reader(lines.str.replace("\t", " ").str.strip(), delimiter=" ", skipinitialspace=True)
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")


def _candidate(lines: pd.Series, separator: str, wanted: set[str]) -> Candidate:
    try:
        rows = list(cut(lines, separator))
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


def find_header(lines: pd.Series, hints: Hints, path: Path) -> Header:
    """Take the separator that gives the likeliest header, and cuts the most lines alike."""
    wanted = set(map(loose, hints.labels))
    best = max((_candidate(lines, separator, wanted) for separator in SEPARATORS), key=lambda found: found[:3])
    if not best.rows:
        raise DataError(f"{path} has no table: its lines aren't divided by commas, tabs, semicolons or spaces.")
    names = [name.strip() for name in best.rows[0]]
    if not best.worded and not _are_names(names, hints.matrix):
        raise DataError(f"{path} starts with numbers, not with column names. Add a header row, with letters.")
    if len(names) == best.width - 1 and _has_row_names(best, loose(names[0]) in map(loose, hints.ids)):
        names = ["", *names]
    # Spare columns take stray separators at a row's end, which pandas would answer by shifting every column.
    return Header(best.separator, best.first, names + [""] * (1 + max(map(len, best.rows)) - len(names)))


def _are_names(numbers: list[str], matrix: bool) -> bool:
    """Whether a row of numbers is a header: whole ones that count the columns, or that stand beside row names."""
    if not all(number.isdecimal() for number in numbers[1:] if number):
        return False
    return matrix or not numbers[0] or numbers in ([str(i + k) for i in range(len(numbers))] for k in (0, 1))


def _has_row_names(found: Candidate, identified: bool) -> bool:
    """For rows with one cell more than the header: R leaves out the cell above its row names.

    But a separator may end each row, or two spaces stand for one. A header that starts with the IDs is `identified`.
    """
    first, *others, last = zip(*(row for row in found.rows if len(row) == found.width), strict=True)
    doubled = found.separator == " " and not all(map(any, others))
    if (any(last) and not doubled) or not any(first):
        return True
    if not doubled and (identified or len(set(first)) < len(first) or any(re.fullmatch(DECIMAL, c) for c in first)):
        return False
    raise DataError(
        "The rows have one cell more than the header, and a column with no values. So it is unclear whether the "
        "first column holds row names. Give every column a name, or remove the extra separators."
    )
