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

from multistudy.data.columns import MISSING, as_list, is_text, refuse_cells, require_unique
from multistudy.data.errors import DataError, listing
from multistudy.data.io.headers import COMMA_DECIMAL, HEAD, POINT_DECIMAL, Header, cut, find_header
from multistudy.data.io.hints import Hints, among

THOUSANDS = r"\s*[-+−]?[1-9]\d{0,2},\d{3}\s*"


class Source(NamedTuple):
    """Where text comes from."""

    path: Path
    encoding: str
    content: bytes | None  # in place of the file's

    def parse(self, **options: Any) -> pd.DataFrame:
        """The text, as `pandas.read_csv` reads it with these `options`."""
        text = self.path if self.content is None else BytesIO(self.content)
        return pd.read_csv(text, encoding=self.encoding, **options)

    def holding(self, lines: pd.Series) -> "Source":
        """The same file, as if it had these `lines`."""
        return Source(self.path, "utf-8", "".join(lines).encode())


def read_delimited(path: Path, hints: Hints, encoding: str, content: bytes | None = None) -> pd.DataFrame:
    """The table in the text file at `path`, or in its `content` if that is given."""
    try:
        source, start = _without_comments(_with_line_feeds(Source(path, encoding, content)))
        header = find_header(_lines(source, start + HEAD)[start:], hints, path)
        columns = pd.Index([name for name in header.names if name])
        _require_names(columns)
        return _read_body(source, header._replace(row=start + header.row), hints)
    except UnicodeError as error:
        raise DataError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text. Save it as 'CSV UTF-8', "
            "or name its encoding, such as cp1252 or utf-16, with `encoding`."
        ) from error
    except pd.errors.EmptyDataError as error:
        raise DataError(f"{path} is empty.") from error
    except (OSError, EOFError, LookupError, BadZipFile, zlib.error, pd.errors.ParserError) as error:
        raise DataError(f"Can't read {path}: {getattr(error, 'strerror', None) or str(error).strip()}") from error


def _lines(source: Source, most: int | None = None, **options: Any) -> pd.Series:
    """The file's lines, uncut; or the first `most` of them."""
    whole: dict[str, Any] = {"sep": "\x1f", "quoting": csv.QUOTE_NONE, "skip_blank_lines": False, "na_filter": False}
    return source.parse(names=["line"], nrows=most, dtype=str, **whole, **options)["line"] + "\n"


def _with_line_feeds(source: Source) -> Source:
    """The text, with no lines that end in a bare CR. After skipping such a line, pandas loses an empty first cell."""
    if not _lines(source, 1, lineterminator="\n").str.contains("\r[^\n]").any():
        return source
    return source.holding(_lines(source))


def _without_comments(source: Source) -> tuple[Source, int]:
    """The text with its comments emptied, and the line from which to look for the header.

    In a file that starts with "!", as GEO's do, all such lines are comments. Lines with "#" count only at the top. The
    last of them may be the header, as in "#OTU ID", and a few like "#1" may be rows, so those are left.
    """
    head = _lines(source, HEAD)
    if head[:1].str.startswith("!").any():
        lines = _lines(source)
        comments = lines.str.startswith("!").to_numpy(bool)
    elif head[:2].str.match(r"#[ #\n]").sum() == 2 or head.str.startswith("#").sum() == HEAD:
        lines = _lines(source)
        run = lines.str.match(r"#|\s*$").to_numpy(bool).argmin()  # zero if every line starts so, as IDs may
        comments = np.arange(len(lines)) < run - 1
    else:
        return source, 0
    lines = lines.mask(comments, "\n")
    start = int((lines.str.strip() != "").to_numpy(bool).argmax())
    return source.holding(lines), start


def _require_names(columns: pd.Index) -> None:
    """Refuse a header with repeated names. One that is mostly repeats is a row of labels, such as batches."""
    if len(columns) > 5 and columns.nunique() <= len(columns) / 2:
        raise DataError(
            f"The header repeats {listing(columns[columns.duplicated()].unique())}, so it holds labels, not names. "
            "If the samples are in columns and the next line names them, give `Studies` the table "
            "pd.read_csv(path, header=[0, 1], index_col=0).T.reset_index(level=0)."
        )
    require_unique(columns, "column names")


def _read_body(source: Source, header: Header, hints: Hints) -> pd.DataFrame:
    """The rows below the header. Labels stay text as written, and so do columns that `Studies` has to interpret."""
    columns = pd.Index([name for name in header.names if name])
    covariates = hints.covariates(columns)
    labels = among(columns, [*hints.labels, *hints.literal]) + header.names[: hints.matrix]
    if hints.variables is not None:
        labels += list(columns.drop(among(columns, [*as_list(hints.variables), *covariates])))
    names = np.array(header.names, object)
    is_label = np.isin(names, [*labels, ""])
    is_covariate = np.isin(names, covariates)
    # "None" can be a category or an answer. "NA" is missing there, as in R, unless it must be told from an empty cell.
    verbatim = is_label | is_covariate | bool(hints.answers) | hints.as_text
    keeps_na = is_label | (~is_covariate & (hints.codes_blanks or hints.as_text))

    def parse(decimal: str = ".") -> pd.DataFrame:
        # Types and missing values by column would make a wide file five times slower. A prefix keeps text as written.
        prefixed = dict.fromkeys(np.flatnonzero(verbatim).tolist(), "_".__add__)
        cells = source.parse(
            sep=header.separator,
            skiprows=header.row + 1,
            names=range(len(names)),
            decimal=decimal,
            keep_default_na=False,
            na_values=MISSING,
            skip_blank_lines=False,
            skipinitialspace=header.separator != " ",
            converters=prefixed,
            low_memory=False,
        )
        for i in prefixed:
            text = cells[i].astype(str).str[1:]
            cells[i] = text.mask(text.isin([""] if keeps_na[i] else ["", "NA"]))
        return cells

    cells = parse()
    width = int(np.flatnonzero(names)[-1]) + 1
    written = np.ones(len(cells), bool)
    if cells[width - 1].isna().any():
        # Where an empty cell is an answer and rows have no labels, a row of separators is someone who ticked nothing.
        written = _written(source, header, width, "" in hints.answers and not (hints.labels or covariates))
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


def _written(source: Source, header: Header, width: int, empty_too: bool) -> np.ndarray:
    """Which rows have anything in them, if only "NA". To pandas, those and blank and cut-off rows look alike."""
    reader = cut(_lines(source), header.separator)
    written = []
    for row in islice(reader, header.row + 1, None):
        written.append(any(map(str.strip, row)) or (empty_too and len(row) >= width))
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
    """Which cells of `frame` are text of this `pattern`."""
    cells = pd.Series(frame.to_numpy(object).ravel(), dtype="string")
    return cells.str.fullmatch(pattern).to_numpy(bool, na_value=False).reshape(frame.shape)


def _has_decimal_commas(frame: pd.DataFrame, separator: str) -> bool:
    text = frame.loc[:, is_text(frame)]
    commas = _matches(text, COMMA_DECIMAL)
    if commas.any() and separator != ";" and (commas == _matches(text, THOUSANDS)).all():
        refuse_cells(text, commas, "ambiguous", "The comma may mark decimals or thousands: save numbers without it.")
    return bool(commas.any())
