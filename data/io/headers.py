"""Finding a text file's separator and header, from its first lines.

General sniffers don't suit here. DuckDB's takes the rows before a line with one cell too many for a title, and drops
them. CleverCSV's is misled by titles, and finds no header.
"""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from multistudy.data.columns import loose
from multistudy.data.errors import DataError
from multistudy.data.io.hints import Hints

HEAD = 50  # lines in which to look for the header
BLANKS = r"\s+"
SEPARATORS = {"\t": 2, ";": 2, ",": 2, "|": 1, " ": 1, BLANKS: 1}  # those that labels and titles hold too count less
WORDLESS = r"(?i)(?:[\W\d]|(?<=\d)e|nan|na)*"
COMMA_DECIMAL = r"\s*[-+−]?\d*,\d+(?:[eE][-+]?\d+)?\s*"
POINT_DECIMAL = r"\s*[-+−]?[\d.]*\.\d+(?:,\d+|[eE][-+]?\d+)?\s*"
DECIMAL = f"{POINT_DECIMAL}|{COMMA_DECIMAL}"


class Header(NamedTuple):
    """How to cut a file into columns."""

    separator: str
    row: int  # the header's last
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
    # A row of labels, such as each sample's batch, starts with the name that was asked for. The header is above it.
    named = [i for i in named if i == full[0] or len(set(rows[i]) - {""}) > filled[i] / 2]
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
    # Under the names, Qualtrics writes each question's wording, and then a row of JSON.
    extra = 2 if len(best.rows) > 2 and any(cell.startswith('{"ImportId"') for cell in best.rows[2]) else 0
    # Spare columns take stray separators at a row's end, which pandas would answer by shifting every column.
    return Header(best.separator, best.first + extra, names + [""] * (1 + max(map(len, best.rows)) - len(names)))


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
