"""Recognising layouts other than one row for each sample, to say why a table was refused and how to reshape it.

Only a table that has already been refused is looked at, so no guess here can turn a good one away.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from multistudy.data.columns import is_text, match, parse
from multistudy.data.errors import count, listing
from multistudy.data.shapes import with_row_names

MOST_HEADER_ROWS = 3
MOST_LONG_COLUMNS = 20


def explain_layout(table: Any, study: Hashable | None, samples_in: str | None) -> str | None:
    """The cause and the fix, if a refused `table`, or a dict of them, has a layout that is known."""
    tables = list(table.values()) if isinstance(table, Mapping) else [table]
    if not tables or not all(isinstance(t, pd.DataFrame) and not t.empty and t.columns.is_unique for t in tables):
        return None
    if tables[0].columns.nlevels > 1:
        return None
    if samples_in == "columns":
        return _one_file_for_each_sample(tables)
    return (
        _one_file_for_each_sample(tables)
        or _samples_in_columns(tables[0], study)
        or _more_header_rows(tables[0])
        or _long_format(tables[0])
    )


def _words_and_numbers(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Which cells hold words, and which hold numbers."""
    values, stray = parse(pd.Series(frame.to_numpy(object).ravel(), dtype=object))
    return stray.reshape(frame.shape), np.isfinite(values).reshape(frame.shape)


def _one_file_for_each_sample(tables: list[pd.DataFrame]) -> str | None:
    """Files of names and counts with no header, so that each one's first line was taken for the header."""
    if len(tables) < 2 or not all(2 <= table.shape[1] <= 4 for table in tables):
        return None
    for table in tables:
        words, numbers = _words_and_numbers(table.columns.to_frame())
        if not words[0] or not numbers[1:].all() or table.columns[0] != tables[0].columns[0]:
            return None
    return (
        f"These {len(tables):,} files have no header, and each seems to hold one sample. Join them into a matrix with "
        r'pd.concat({path.stem: pd.read_csv(path, sep="\t", header=None, index_col=0)[1] for path in paths}, axis=1), '
        "and give that to `Studies` with a sheet of `samples`."
    )


def _samples_in_columns(table: pd.DataFrame, study: Hashable | None) -> str | None:
    """A table whose study column is one of its rows."""
    if study is None or match(table.columns, study)[0] >= 0:
        return None
    names = with_row_names(table).index.unique()
    if names.nlevels > 1 or (match(names, study) < 0).any():
        return None
    return (
        f"{study!r} names a row and not a column, so the samples seem to be in columns. Set samples_in='columns' "
        "(--samples-in columns), which reads the table as pandas' `frame.T` would turn it."
    )


def _more_header_rows(table: pd.DataFrame) -> str | None:
    """Rows of words, such as the questions' wording or units, between the names and the numbers."""
    words, numbers = _words_and_numbers(table.iloc[:200, :200])
    numeric = numbers[MOST_HEADER_ROWS:].any(0) & ~words[MOST_HEADER_ROWS:].any(0)
    if numeric.sum() < 2:
        return None
    worded = (words[:, numeric].mean(1) > 0.5) & ~numbers[:, numeric].any(1)
    extra = int(worded.argmin())
    if not extra:
        return None
    example = str(table.iat[0, int((numeric & words[0]).argmax())])[:40]
    return (
        f"The header has {count(extra, 'more row')} of text below the names, with {example!r}. Remove that text, or "
        f"give `Studies` the table pd.read_csv(path, skiprows={list(range(1, extra + 1))}). If such a row labels "
        "samples that are in columns, set samples_in='columns' (--samples-in columns)."
    )


def _long_format(table: pd.DataFrame) -> str | None:
    """One row for each measurement: two columns of repeated names whose pairs are all different, and the values."""
    if not 3 <= table.shape[1] <= MOST_LONG_COLUMNS or len(table) < 6:
        return None
    codes = pd.DataFrame({name: pd.factorize(column)[0] for name, column in table.items()})
    sizes = codes.nunique()
    holds_words = pd.Series(is_text(table) & _words_and_numbers(table[:100])[0].any(0), table.columns)
    repeated: list[Any] = list(sizes.index[(sizes > 1) & (sizes <= len(table) / 2)])
    for i, first in enumerate(repeated):
        for second in repeated[i + 1 :]:
            crossed = sizes[first] * sizes[second] <= 2 * len(table) and not codes.duplicated([first, second]).any()
            if not crossed or not holds_words[[first, second]].any():
                continue
            # The sample is whichever of the two determines more of the other columns, such as its study.
            fixed = {key: codes.groupby(key).nunique().max() == 1 for key in (first, second)}
            sample, variable = (second, first) if fixed[second].sum() > fixed[first].sum() else (first, second)
            labels = [sample, *fixed[sample].index[fixed[sample]]]
            values = [name for name in table.columns[~holds_words] if name not in [*labels, variable]]
            if 1 <= len(values) <= 3:
                return (
                    f"The table is in long format, with one row for each pair of {listing([sample])} and "
                    f"{listing([variable])}. Give `Studies` one row for each sample: "
                    f"frame.pivot(index={labels}, columns={variable!r}, values={values[-1]!r}).reset_index()."
                )
    return None
