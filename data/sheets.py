"""Joining a matrix to its sample sheet: by ID, along whichever axis has the sheet's IDs, and never by position."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import pandas as pd

from multistudy.data.columns import Names, as_list, blank, find, loose, require_unique
from multistudy.data.errors import DataError, count, listing


class Sheet(NamedTuple):
    """A sample sheet, and what to do about parts of the matrix that it lacks."""

    frame: Any  # a DataFrame; or a list or dict of them, until one is chosen
    ignore: Names = None  # columns of the matrix that are no samples, such as descriptions of genes
    lenient: bool = False  # whether other samples get empty labels, and so can be dropped

    @property
    def frames(self) -> list[Any]:
        """The one sheet, or all of them."""
        if isinstance(self.frame, Mapping):
            return list(self.frame.values())
        return list(self.frame) if isinstance(self.frame, list | tuple) and self.frame else [self.frame]

    def chosen_for(self, matrix: pd.DataFrame, id: Hashable | None, names: Sequence[Hashable], name: Hashable) -> Self:
        """The sheet of one `matrix`, which has the `name` among the `names` of all the studies' matrices.

        That is the sheet with its key or in its place, if the IDs agree; or else all the sheets that have its IDs.
        """
        frames = self.frames
        if len(frames) == 1:
            return self._replace(frame=frames[0])
        if isinstance(self.frame, Mapping):
            paired = self.frame.get(name)
        else:
            paired = frames[names.index(name)] if len(frames) == len(names) else None
        labels = as_text([*_row_names(matrix), *matrix.columns, *matrix.iloc[:, 0]])
        matching = [frame for frame in frames if any(labels.isin(as_text(ids)).any() for ids in _id_columns(frame, id))]
        if any(frame is paired for frame in matching):
            return self._replace(frame=paired)
        if not matching:
            return self._replace(frame=frames[0] if paired is None else paired)
        only_counted = all(_numbers_rows(frame.index) for frame in matching)
        return self._replace(frame=pd.concat(matching, ignore_index=only_counted))


def join(matrix: pd.DataFrame, samples: Sheet, id: Hashable | None) -> tuple[pd.DataFrame, pd.DataFrame, pd.Index]:
    """The sheet's rows and the matrix, both in the matrix's order of samples; and the IDs that have no data."""
    sheet = samples.frame
    candidates = _id_columns(sheet, id)
    matrix = _named_rows(matrix, pd.Index([label for ids in candidates for label in as_text(ids)]), id)
    if id is None and _is_numbered_like_columns(sheet, matrix):
        candidates.append(sheet.index.to_series())
    ids, across = _matching_ids(matrix, candidates)
    known = as_text(ids)
    if blank(ids).any():
        raise DataError(f"The sample sheet has no ID in rows {listing(sheet.index[blank(ids)])}. Give each one.")
    unnamed = is_default_index(matrix.index) and matrix.index.name == "row"
    if unnamed or blank(matrix.index.to_series()).any():
        raise DataError(
            "Some rows of the matrix have no name. Put the variables' names, or the IDs, in its first column."
        )
    require_unique(known, "IDs in the sample sheet")
    require_unique(matrix.index, "row names in the matrix")
    if across:
        ignored = matrix.columns[matrix.columns.map(loose).isin([loose(name) for name in as_list(samples.ignore)])]
        matrix = matrix.drop(columns=ignored).T
        sheet = sheet.reindex(columns=sheet.columns.union(ignored, sort=False))
    places = known.get_indexer(as_text(matrix.index))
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


def as_text(labels: Any) -> pd.Index:
    """IDs in the form in which they are compared, so that 7, 7.0 and "7" agree."""
    return pd.Index([str(label).strip().removesuffix(".0") for label in labels], dtype=object)


def counts_rows(index: pd.Index) -> bool:
    """Whether an index may hold only the row numbers that R and pandas add, perhaps shuffled or filtered."""
    if index.name not in (None, "row"):
        return False
    return isinstance(index, pd.RangeIndex) or all(
        label.isdecimal() and label == str(int(label)) for label in as_text(index)
    )


def _numbers_rows(index: pd.Index) -> bool:
    """Whether an index is 0, 1, 2, … or 1, 2, 3, … in some order. Other numbers may be IDs."""
    return counts_rows(index) and max(map(int, as_text(index))) <= len(index)


def is_default_index(index: pd.Index) -> bool:
    """Whether an index is pandas' own 0, 1, 2, …, or our numbering of a file's rows. Any other range holds IDs."""
    if not isinstance(index, pd.RangeIndex):
        return False
    return index.step == 1 and (index.name, index.start) in ((None, 0), ("row", 1))


def numbered(table: pd.DataFrame) -> pd.DataFrame:
    """A file's table with its rows numbered from 1, as its user would count them."""
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _row_names(matrix: pd.DataFrame) -> pd.Index:
    """The labels of a matrix's rows, or none if the rows are only counted."""
    return matrix.index[:0] if is_default_index(matrix.index) else matrix.index


def _matching_ids(matrix: pd.DataFrame, candidates: list[pd.Series]) -> tuple[pd.Series, bool]:
    """The candidate that has most labels of one axis of the matrix, and whether that axis is the columns."""
    rows = as_text(_row_names(matrix))
    columns = as_text(matrix.columns)

    def matches(ids: pd.Series) -> int:
        return max(int(axis.isin(as_text(ids)).sum()) for axis in (rows, columns))

    # Names that match are surer than 1, 2, 3, …, which could agree with the numbers of a matrix's rows by chance.
    if any(matches(ids) and not as_text(ids).str.isdigit().any() for ids in candidates):
        candidates = [ids for ids in candidates if not _numbers_rows(pd.Index(ids).rename(None))]
    ids = max(candidates, key=matches)
    down = bool(rows.isin(as_text(ids)).any())
    across = bool(columns.isin(as_text(ids)).any())
    if down == across:
        raise DataError(
            f"The sheet's IDs, such as {listing(ids, 3)}, match {'both' if down else 'neither'} the matrix's rows "
            f"({listing(matrix.index, 3)}) {'and' if down else 'nor'} its columns ({listing(matrix.columns, 3)}). "
            "Name the sheet's column of IDs with `id`, and spell them alike: R puts an X before a number in a header. "
            "If the IDs are an index that counts 0, 1, 2, …, give it a name."
        )
    return ids, across


def _id_columns(sheet: pd.DataFrame, id: Hashable | None) -> list[pd.Series]:
    """Where the IDs may be. Numbers count only in the first column, as others could match by chance."""
    if id is not None:
        named = loose(id) == loose(sheet.index.name) and id not in sheet.columns
        return [sheet.index.to_series(name=id) if named else sheet[find(sheet.columns, id, "id")[0]]]
    counted = counts_rows(sheet.index)
    found = [
        column
        for i, (_, column) in enumerate(sheet.items())
        if (counted and i == 0) or not as_text(column).str.isdigit().all()
    ]
    # In a text file, an index of 1, 2, 3, … is what R leaves. Elsewhere someone put it there.
    doubtful = _numbers_rows(sheet.index) and (sheet.index.name == "row" or _has_rival_numbers(sheet))
    return found if doubtful or is_default_index(sheet.index) else [*found, sheet.index.to_series()]


def _has_rival_numbers(sheet: pd.DataFrame) -> bool:
    """Whether a column numbers the sheet's rows otherwise than its index does, so that either might hold the IDs."""
    index = as_text(sheet.index)
    columns = (as_text(column) for _, column in sheet.items())
    return any(labels.is_unique and labels.isin(index).mean() > 0.5 and not labels.equals(index) for labels in columns)


def _is_numbered_like_columns(sheet: pd.DataFrame, matrix: pd.DataFrame) -> bool:
    """Whether a sheet's index is pandas' own 0, 1, 2, …, but the matrix has a column that was given each such name."""
    if not is_default_index(sheet.index) or sheet.index.name or is_default_index(matrix.columns):
        return False
    return set(as_text(sheet.index)) == set(as_text(matrix.columns)) and not _has_rival_numbers(sheet)


def _named_rows(matrix: pd.DataFrame, known: pd.Index, id: Hashable | None) -> pd.DataFrame:
    """A matrix with the column that names its rows as its index, if the index only counts them."""
    if not counts_rows(matrix.index):
        return matrix
    if id is not None and loose(id) in matrix.columns.map(loose):
        return matrix.set_index(find(matrix.columns, id, "id")[0])
    first = matrix.iloc[:, 0]
    headers = as_text(matrix.columns).isin(known)
    whole = first.dtype.kind in "iu" and (headers.any() or is_default_index(matrix.index))
    holds_names = not headers[0] and (whole or first.dtype.kind not in "fiub")
    return matrix.set_index(matrix.columns[0]) if holds_names else matrix
