"""Bringing the shapes that data come in to one table with a row for each sample."""

from collections.abc import Hashable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .columns import Names, as_list, blank, find, loose, require_unique
from .errors import DataError, count, listing

MOST_ROWS, MOST_VARIABLES, MOST_CELLS = 50_000_000, 1_000_000, 1_000_000_000
STUDY = "study"  # the column that tables given by study get, unless it is named


class Gathered(NamedTuple):
    frame: pd.DataFrame
    annotations: pd.Index  # columns that are variables only if they are named as such
    unmatched: pd.Index  # IDs in the sample sheet with no data


class Sheet(NamedTuple):
    """A sample sheet, and what to do about parts of the matrix that it lacks."""

    frame: pd.DataFrame
    ignore: Names = None  # columns of the matrix that are no samples, such as descriptions of genes
    lenient: bool = False  # whether other samples get empty labels, and so can be dropped


def is_anndata(table: object) -> bool:
    return hasattr(table, "obs_names") and hasattr(table, "var_names")


def gather(
    table: Any, samples: Sheet | None, study: Hashable | None, id: Hashable | None, layer: str | None
) -> Gathered:
    """From a DataFrame, an AnnData, a matrix with a sheet of `samples`, or a dict of those by study."""
    if isinstance(table, Mapping) and table and not any(isinstance(part, list | np.ndarray) for part in table.values()):
        return _stacked({name: gather(part, samples, None, id, layer) for name, part in table.items()}, study, id)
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
    return Gathered(table, table.columns[:0], table.index[:0]) if samples is None else _joined(table, samples, id)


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


def _text(labels: Any) -> pd.Index:
    return pd.Index(labels).to_flat_index().map(lambda label: str(label).strip())


def _joined(matrix: pd.DataFrame, samples: Sheet, id: Hashable | None) -> Gathered:
    """Join by ID, along whichever of the matrix's axes has the sheet's. The matrix's order is kept."""
    require_table(sheet := samples.frame)
    if isinstance(matrix.index, pd.RangeIndex) and matrix.dtypes.iloc[0].kind not in "fb":
        matrix = matrix.set_index(matrix.columns[0])
    if id is None or id == sheet.index.name:
        ids = sheet.iloc[:, 0] if isinstance(sheet.index, pd.RangeIndex) else sheet.index.to_series()
    else:
        ids = sheet[find(sheet.columns, id, "id")[0]]
    if blank(ids).any():
        raise DataError(f"The sample sheet has no ID in rows {listing(sheet.index[blank(ids)])}. Give each one.")
    require_unique(known := _text(ids), "IDs in the sample sheet")
    down, across = (int(_text(axis).isin(known).sum()) for axis in matrix.axes)
    if bool(down) == bool(across):
        raise DataError(
            f"The sheet's IDs, such as {listing(known, 3)}, match {'both' if down else 'neither'} the matrix's rows "
            f"({listing(matrix.index, 3)}) {'and' if down else 'nor'} its columns ({listing(matrix.columns, 3)}). "
            "Name the sheet's column of IDs with `id`, and give samples names that no variable has."
        )
    require_unique(matrix.index, "row names in the matrix")
    if across:
        notes = matrix.columns[matrix.columns.map(loose).isin([loose(name) for name in as_list(samples.ignore)])]
        matrix, sheet = matrix.drop(columns=notes).T, sheet.reindex(columns=sheet.columns.union(notes, sort=False))
    places = known.get_indexer(_text(matrix.index))
    unmatched = known.delete(places[places >= 0])
    if (places < 0).any() and not samples.lenient:
        others = f" The sheet's IDs with no data are {listing(unmatched)}." if len(unmatched) else ""
        raise DataError(
            f"The sample sheet lacks {count(int((places < 0).sum()), 'ID')} of the matrix: "
            f"{listing(matrix.index[places < 0])}.{others} Spell them alike, `ignore` columns that are no "
            "samples, or set drop_unlabelled=True (--drop-unlabelled)."
        )
    sheet = sheet.reset_index(drop=True).reindex(places)
    if ids.name in sheet.columns:
        sheet[ids.name] = matrix.index
    return _beside(sheet, matrix.set_axis(matrix.index.rename(ids.name)).rename_axis(columns=None), unmatched)


def _stacked(parts: dict[Hashable, Gathered], study: Hashable | None, id: Hashable | None) -> Gathered:
    """Columns are matched by name. A variable that a study lacks is missing there."""
    study, frames = STUDY if study is None else study, []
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
