"""Bringing the shapes that data come in to one table with a row for each sample."""

import re
from collections.abc import Hashable, Mapping, Sequence
from difflib import get_close_matches
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from multistudy.data.columns import find, loose, match, parse, require_unique
from multistudy.data.errors import DataError, listing
from multistudy.data.sheets import Sheet, as_text, counts_rows, is_default_index, join

MOST_ROWS = 50_000_000
MOST_VARIABLES = 1_000_000
MOST_CELLS = 1_000_000_000
STUDY = "study"  # the column that tables given by study get, unless it is named


class Layout(NamedTuple):
    """What is known of how a table is laid out."""

    study: Hashable | None = None
    id: Hashable | None = None
    sheet: Sheet | None = None
    layer: str | None = None
    samples_in: str | None = None
    variables: pd.Index | None = None  # of a fit. They show which way round its new rows are.


class Gathered(NamedTuple):
    """One table with a row for each sample."""

    frame: pd.DataFrame
    annotations: pd.Index  # columns that are variables only if they are named as such
    unmatched: pd.Index = pd.RangeIndex(0)  # IDs in the sample sheet with no data
    parts: Sequence[tuple[int, pd.Index]] = ()  # the number of rows and the columns of each table that was stacked

    def absent(self, columns: pd.Index) -> np.ndarray:
        """Which cells of these `columns` are empty only because their own table had no such column."""
        if not self.parts:
            return np.broadcast_to(False, (len(self.frame), len(columns)))
        sizes = [size for size, _ in self.parts]
        return np.repeat([match(own, columns) < 0 for _, own in self.parts], sizes, axis=0)

    def refuse_misspelled(self, covariates: Sequence[Hashable]) -> None:
        """Refuse a table that lacks one of the `covariates`, but has a column of its own with nearly that name."""
        for name in covariates if self.parts else ():
            having = [own for _, own in self.parts if name in own]
            for _, own in self.parts:
                others = [] if name in own else [str(column) for column in own.difference(having[0], sort=False)]
                close = [other for other in others if re.match(rf"{re.escape(loose(name))}[\W_]", loose(other))]
                if close := close or get_close_matches(str(name), others, 1, 0.8):
                    raise DataError(
                        f"One table has no covariate {name!r}, but has a column {close[0]!r}. Name them alike or, if "
                        f"that study never recorded {name!r}, give its table an empty column of that name."
                    )


def is_anndata(table: object) -> bool:
    """Whether `table` is an AnnData, which can be asked without importing that package."""
    return hasattr(table, "obs_names") and hasattr(table, "var_names")


def gather(table: Any, layout: Layout) -> Gathered:
    """One table from a DataFrame, an AnnData, a matrix with a sample sheet, or a dict of those by study."""
    if layout.samples_in not in (None, "rows", "columns"):
        raise DataError(f"samples_in must be 'rows' or 'columns', not {layout.samples_in!r}.")
    if not isinstance(table, Mapping) or not table or any(isinstance(t, list | np.ndarray) for t in table.values()):
        return _gather_one(table, layout)
    parts = {name: _gather_one(part, layout, list(table), name) for name, part in table.items()}
    _refuse_misspelled_study(parts, layout.study or STUDY)
    if layout.sheet is None and layout.samples_in is None and layout.variables is None:
        _refuse_transposed({name: part for name, part in table.items() if not is_anndata(part)}, layout)
    return _stacked(parts, layout)


def _gather_one(table: Any, layout: Layout, names: Sequence[Hashable] = (), name: Hashable = None) -> Gathered:
    """One study's table, or the only one. With several, this one has the `name` among all their `names`."""
    if is_anndata(table):
        require_size(*table.shape)
        if layout.layer is not None and layout.layer not in table.layers:
            layers = listing(filter(None, table.layers)) or "none"
            raise DataError(f"There is no layer {layout.layer!r}; the layers are {layers}.")
        matrix = table.to_df(layout.layer)
        if layout.sheet is None:
            require_table(matrix)
            return _beside(table.obs, matrix, matrix.index[:0])
        table = matrix
    elif layout.layer is not None:
        raise DataError("`layer` is for AnnData only.")
    require_table(table)
    if layout.sheet is not None:
        for frame in layout.sheet.frames:
            require_table(frame)
        return _beside(*join(table, layout.sheet.chosen_for(table, layout.id, names, name), layout.id))
    if layout.samples_in == "columns" or _has_variables_in_rows(table, layout.variables):
        table = _transposed(table, layout.id)
    return Gathered(table, table.columns[:0], table.index[:0])


def require_size(rows: int, columns: int) -> None:
    """Refuse a table that is past a limit, before any memory is spent on it."""
    limits = [(rows, MOST_ROWS, "rows"), (columns, MOST_VARIABLES, "columns"), (rows * columns, MOST_CELLS, "cells")]
    for size, most, unit in limits:
        if size > most:
            memory = f" They would need about {24e-9 * size:,.0f} GB to fit." if unit == "cells" else ""
            raise DataError(
                f"A table of {rows:,} rows × {columns:,} columns has too many {unit}: the limit is {most:,}.{memory} "
                "Keep the most variable columns, fit a sample of the rows and apply the fit to the rest, or stream "
                "the rows with on_disk=True."
            )


def require_table(frame: Any) -> None:
    """Refuse anything but a DataFrame with rows, and with one name of its own for each column."""
    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"Expected a pandas DataFrame with one row per sample, not a {type(frame).__name__}.")
    if frame.empty:
        raise DataError("The table has no rows or no columns.")
    require_size(*frame.shape)
    if frame.columns.nlevels > 1:
        raise DataError("The columns have several levels of names. Give each column a single name.")
    require_unique(frame.columns, "column names")


def _beside(sheet: pd.DataFrame, matrix: pd.DataFrame, unmatched: pd.Index) -> Gathered:
    """A sheet and a matrix with the same rows, as one table."""
    frame = pd.concat([sheet.reset_index(drop=True), matrix.reset_index(drop=True)], axis=1).set_axis(matrix.index)
    require_unique(frame.columns, "names of variables and of the samples' columns")
    return Gathered(frame, sheet.columns, unmatched)


def with_row_names(table: pd.DataFrame) -> pd.DataFrame:
    """A table whose index is its first column, if the index only counts the rows and that column could name them.

    Words could; and in a file, so could whole numbers that are all different, as those of genes are.
    """
    if not counts_rows(table.index):
        return table
    first = table.iloc[:, 0]
    values, words = parse(first.iloc[:100])
    is_numbered = table.index.name == "row" and is_default_index(table.index) and (values % 1 == 0).all()
    return table.set_index(table.columns[0]) if words.any() or (is_numbered and first.is_unique) else table


def _has_variables_in_rows(table: pd.DataFrame, variables: pd.Index | None) -> bool:
    """Whether most of a fit's `variables` name the rows of `table`, and none names a column."""
    if variables is None or (match(table.columns, variables) >= 0).any():
        return False
    names = with_row_names(table).index
    return not _could_be_row_numbers(names) and bool(variables.isin(names).mean() > 0.5)


def _transposed(table: pd.DataFrame, id: Hashable | None) -> pd.DataFrame:
    """A table with its samples in columns, turned round. A row of labels, such as the studies, becomes a column."""
    table = with_row_names(table)
    if is_default_index(table.index) and table.index.name:
        raise DataError("With samples in columns, the first column must name the variables. Add their names.")
    require_unique(table.index, "row names")
    samples = table.columns.rename(id if id is not None and match(table.index, id)[0] < 0 else None)
    return table.T.set_axis(samples).rename_axis(columns=None)


def _refuse_transposed(tables: Mapping[Hashable, pd.DataFrame], layout: Layout) -> None:
    """Studies have their own samples and share their variables. So names that they share in rows are of variables."""
    names = {}
    for study, table in tables.items():
        if layout.study is not None and match(table.columns, layout.study)[0] >= 0:
            return
        if layout.id is not None and match(table.columns, layout.id)[0] >= 0:
            index = pd.Index(table[find(table.columns, layout.id, "id")[0]])
        else:
            index = with_row_names(table).index
        if index.is_unique and not _could_be_row_numbers(index):
            names[study] = index
    for first, second in combinations(list(names)[:20], 2):
        shared = names[first].intersection(names[second])
        if len(shared) > max(min(len(names[first]), len(names[second])) / 2, 1):
            raise DataError(
                f"The tables {str(first)!r} and {str(second)!r} have the same row names, such as {listing(shared, 3)}, "
                "so they are likely transposed. If the rows are variables, set samples_in='columns' "
                "(--samples-in columns). If they are samples with the same names, set samples_in='rows'."
            )


def _could_be_row_numbers(index: pd.Index) -> bool:
    """Whether labels are the row numbers of a table, perhaps filtered, unlike the sparse numbers of genes."""
    if isinstance(index, pd.RangeIndex | pd.MultiIndex):
        return isinstance(index, pd.RangeIndex)
    return counts_rows(index.rename(None)) and max(map(int, as_text(index))) <= 10 * len(index)


def _stacked(parts: dict[Hashable, Gathered], layout: Layout) -> Gathered:
    """The studies' tables, one below the other. Columns are matched by name, and one that a study lacks is empty."""
    study = layout.study or STUDY
    spelled = {loose(study): study}
    frames = []
    for name, part in parts.items():
        own = part.frame.columns.map(loose)
        clear = ~own.duplicated(keep=False)  # where a table has "Aa" and "AA", case matters
        columns = zip(part.frame.columns, own, clear, strict=True)
        frame = part.frame.set_axis([spelled.setdefault(key, c) if fits else c for c, key, fits in columns], axis=1)
        if study not in frame.columns:
            frame = pd.concat([frame, pd.Series([name] * len(frame), frame.index, name=study)], axis=1)
        frames.append(frame)

    annotations = pd.Index([name for part in parts.values() for name in part.annotations]).unique()
    uses = pd.Series([column for frame in frames for column in frame.columns], dtype=object).value_counts()
    shared = set(uses.index[uses > 1]) - {study, layout.id, *annotations}
    for name, frame in zip(parts, frames, strict=True):
        if len(frames) > 1 and shared.isdisjoint(frame.columns):
            raise DataError(f"Study {str(name)!r} shares no variable with the others. Name the columns alike.")
    require_size(sum(map(len, frames)), len(spelled))

    stacked = pd.concat(_distinctly_named(dict(zip(parts, frames, strict=True)), layout))
    unmatched = pd.Index([label for part in parts.values() for label in part.unmatched], dtype=object).unique()
    if len(unmatched):
        unmatched = unmatched[~unmatched.isin([label for frame in frames for label in as_text(frame.index)])]
    return Gathered(stacked, annotations, unmatched, [(len(frame), frame.columns) for frame in frames])


def _distinctly_named(frames: dict[Hashable, pd.DataFrame], layout: Layout) -> list[pd.DataFrame]:
    """The studies' tables. Where their rows are only numbered, or named alike on purpose, "3" becomes "north:3"."""
    first, *others = (frame.index for frame in frames.values())
    repeated = not first.append(others).is_unique
    renamed = []
    for name, frame in frames.items():
        is_range = isinstance(frame.index, pd.RangeIndex) and frame.index.name is None and layout.sheet is None
        counted = is_default_index(frame.index) or (is_range and (repeated or is_default_index(first)))
        if counted or (repeated and layout.samples_in):
            title = "row" if counted else frame.index.name
            frame = frame.set_axis(pd.Index([f"{name}:{row}" for row in frame.index], name=title))
        renamed.append(frame)
    return renamed


def _refuse_misspelled_study(parts: dict[Hashable, Gathered], study: Hashable) -> None:
    lacking = [name for name, part in parts.items() if loose(study) not in part.frame.columns.map(loose)]
    every = [str(column) for part in parts.values() for column in part.frame.columns[:1000]]
    if lacking and (close := get_close_matches(str(study), every, 1, 0.8)):
        raise DataError(
            f"The tables {listing(lacking)} have no study column {study!r}, but there is a column {close[0]!r}. Give "
            "every table that column and name it as `study`; or give it to none, to name the studies after the tables."
        )
