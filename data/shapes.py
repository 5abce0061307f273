"""Bringing the shapes that data come in to one table with a row for each sample."""

from collections.abc import Hashable, Mapping
from difflib import get_close_matches
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from multistudy.data.columns import loose, require_unique
from multistudy.data.errors import DataError, listing
from multistudy.data.sheets import Sheet, join

MOST_ROWS, MOST_VARIABLES, MOST_CELLS = 50_000_000, 1_000_000, 1_000_000_000
STUDY = "study"  # the column that tables given by study get, unless it is named


class Gathered(NamedTuple):
    frame: pd.DataFrame
    annotations: pd.Index  # columns that are variables only if they are named as such
    unmatched: pd.Index  # IDs in the sample sheet with no data


def is_anndata(table: object) -> bool:
    return hasattr(table, "obs_names") and hasattr(table, "var_names")


def gather(
    table: Any, samples: Sheet | None, study: Hashable | None, id: Hashable | None, layer: str | None
) -> Gathered:
    """From a DataFrame, an AnnData, a matrix with a sheet of `samples`, or a dict of those by study."""
    if isinstance(table, Mapping) and table and not any(isinstance(part, list | np.ndarray) for part in table.values()):
        return _stacked(
            {name: gather(part, samples, None, id, layer) for name, part in table.items()}, study or STUDY, id
        )
    if is_anndata(table):
        require_size(*table.shape)
        if layer is not None and layer not in table.layers:
            raise DataError(
                f"There is no layer {layer!r}; the layers are {listing(filter(None, table.layers)) or 'none'}."
            )
        matrix = table.to_df(layer)
        if samples is None:
            require_table(matrix)
            return _beside(table.obs, matrix, matrix.index[:0])
        table = matrix
    elif layer is not None:
        raise DataError("`layer` is for AnnData only.")
    require_table(table)
    if samples is None:
        return Gathered(table, table.columns[:0], table.index[:0])
    require_table(samples.frame)
    return _beside(*join(table, samples, id))


def require_size(rows: int, columns: int) -> None:
    if rows > MOST_ROWS or columns > MOST_VARIABLES or rows * columns > MOST_CELLS:
        raise DataError(
            f"{rows:,} rows × {columns:,} columns would need about {24e-9 * rows * columns:,.0f} GB to fit. The limits "
            f"are {MOST_ROWS:,} rows, {MOST_VARIABLES:,} columns and {MOST_CELLS:,} cells. Keep the most variable "
            "columns, or fit a sample of the rows and apply the fit to the rest."
        )


def require_table(frame: Any) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"Expected a pandas DataFrame with one row per sample, not a {type(frame).__name__}.")
    if frame.empty:
        raise DataError("The table has no rows or no columns.")
    require_size(*frame.shape)
    if frame.columns.nlevels > 1:
        raise DataError("The columns have several levels of names. Give each column a single name.")
    require_unique(frame.columns, "column names")


def _beside(sheet: pd.DataFrame, matrix: pd.DataFrame, unmatched: pd.Index) -> Gathered:
    frame = pd.concat([sheet.reset_index(drop=True), matrix.reset_index(drop=True)], axis=1).set_axis(matrix.index)
    require_unique(frame.columns, "names of variables and of the samples' columns")
    return Gathered(frame, sheet.columns, unmatched)


def _stacked(parts: dict[Hashable, Gathered], study: Hashable, id: Hashable | None) -> Gathered:
    """Columns are matched by name. A variable that a study lacks is missing there."""
    lacking = [name for name, part in parts.items() if loose(study) not in part.frame.columns.map(loose)]
    every = [str(column) for part in parts.values() for column in part.frame.columns[:1000]]
    if lacking and (close := get_close_matches(str(study), every, 1, 0.8)):
        raise DataError(
            f"The tables {listing(lacking)} have no study column {study!r}, but there is a column {close[0]!r}. Give "
            "every table that column and name it as `study`; or give it to none, to name the studies after the tables."
        )
    frames = []
    spelled = {loose(study): study}
    for name, (frame, _, _) in parts.items():
        own = frame.columns.map(loose)
        clear = ~own.duplicated(keep=False)  # where a table has "Aa" and "AA", case matters
        names = [
            spelled.setdefault(key, c) if fits else c for c, key, fits in zip(frame.columns, own, clear, strict=True)
        ]
        frame = frame.set_axis(names, axis=1)
        if isinstance(frame.index, pd.RangeIndex):
            frame = frame.set_axis(pd.Index([f"{name}:{row}" for row in frame.index], name="row"))
        frames.append(
            frame
            if study in frame.columns
            else pd.concat([frame, pd.Series([name] * len(frame), frame.index, name=study)], axis=1)
        )
    annotations = pd.Index([name for part in parts.values() for name in part.annotations]).unique()
    for name, frame in zip(parts, frames, strict=True):
        others = {column for other in frames if other is not frame for column in other.columns}
        if others and not set(frame.columns) & others - {study, id, *annotations}:
            raise DataError(f"Study {str(name)!r} shares no variable with the others. Name the columns alike.")
    unmatched = reduce(pd.Index.intersection, (part.unmatched for part in parts.values()))
    require_size(sum(map(len, frames)), len(spelled))
    return Gathered(pd.concat(frames), annotations, unmatched)
