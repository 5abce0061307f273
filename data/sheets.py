"""Joining a matrix to its sample sheet: by ID, along whichever axis has the sheet's IDs, and never by position."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from multistudy.data.columns import Names, as_list, blank, find, loose, require_unique
from multistudy.data.errors import DataError, count, listing


class Sheet(NamedTuple):
    """A sample sheet, and what to do about parts of the matrix that it lacks."""

    frame: pd.DataFrame
    ignore: Names = None  # columns of the matrix that are no samples, such as descriptions of genes
    lenient: bool = False  # whether other samples get empty labels, and so can be dropped


def join(matrix: pd.DataFrame, samples: Sheet, id: Hashable | None) -> tuple[pd.DataFrame, pd.DataFrame, pd.Index]:
    """The sheet's rows and the matrix, both in the matrix's order of samples; and the IDs that have no data."""
    sheet, candidates = samples.frame, _id_columns(samples.frame, id)
    known = pd.Index([label for ids in candidates for label in _text(ids)])
    matrix = _named_rows(matrix, known, id)
    axes = [_text([] if isinstance(matrix.index, pd.RangeIndex) else matrix.index), _text(matrix.columns)]
    ids = max(candidates, key=lambda ids: max(axis.isin(_text(ids)).sum() for axis in axes))
    down, across = (bool(axis.isin(known := _text(ids)).any()) for axis in axes)
    if down == across:
        raise DataError(
            f"The sheet's IDs, such as {listing(ids, 3)}, match {'both' if down else 'neither'} the matrix's rows "
            f"({listing(matrix.index, 3)}) {'and' if down else 'nor'} its columns ({listing(matrix.columns, 3)}). "
            "Name the sheet's column of IDs with `id`, and spell them alike: R puts an X before a number in a header."
        )
    if blank(ids).any():
        raise DataError(f"The sample sheet has no ID in rows {listing(sheet.index[blank(ids)])}. Give each one.")
    if (isinstance(matrix.index, pd.RangeIndex) and matrix.index.name) or blank(matrix.index.to_series()).any():
        raise DataError(
            "Some rows of the matrix have no name. Put the variables' names, or the IDs, in its first column."
        )
    require_unique(known, "IDs in the sample sheet")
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
            f"{listing(matrix.index[places < 0])}.{others} Spell them alike, `ignore` columns that are no samples, or "
            "drop those samples, as drop_unlabelled=True (--drop-unlabelled) does in a fit."
        )
    sheet = sheet.reset_index(drop=True).reindex(places)
    if ids.name in sheet.columns:
        sheet[ids.name] = matrix.index
    return sheet, matrix.set_axis(matrix.index.rename(ids.name)).rename_axis(columns=None), unmatched


def _text(labels: Any) -> pd.Index:
    return pd.Index([str(label).strip().removesuffix(".0") for label in labels], dtype=object)


def _counts_rows(index: pd.Index) -> bool:
    """Whether an index holds only the row numbers that R and pandas add, perhaps shuffled or filtered."""
    return index.name in (None, "row") and all(label.isdigit() and label == str(int(label)) for label in _text(index))


def _id_columns(sheet: pd.DataFrame, id: Hashable | None) -> list[pd.Series]:
    """Where the IDs may be. Numbers count only in the first column, as others could match by chance."""
    if id is not None:
        named = id == sheet.index.name and id not in sheet.columns
        return [sheet.index.to_series() if named else sheet[find(sheet.columns, id, "id")[0]]]
    numbered = _counts_rows(sheet.index)
    found = [
        column for i, (_, column) in enumerate(sheet.items()) if numbered > i or not _text(column).str.isdigit().all()
    ]
    # Numbers that aren't 1, 2, 3, … in some order may be IDs.
    counter = numbered and max(map(int, _text(sheet.index))) <= len(sheet)
    return found if counter else [*found, sheet.index.to_series()]


def _named_rows(matrix: pd.DataFrame, known: pd.Index, id: Hashable | None) -> pd.DataFrame:
    """With the column that names its rows as its index, if the index only counts them."""
    if not _counts_rows(matrix.index):
        return matrix
    if id is not None and loose(id) in matrix.columns.map(loose):
        return matrix.set_index(find(matrix.columns, id, "id")[0])
    first, headers = matrix.iloc[:, 0], _text(matrix.columns).isin(known)
    whole = first.dtype.kind in "iu" and (headers.any() or isinstance(matrix.index, pd.RangeIndex))
    names = not headers[0] and (whole or not np.isin(first.dtype.kind, list("fiub")))
    return matrix.set_index(matrix.columns[0]) if names else matrix
