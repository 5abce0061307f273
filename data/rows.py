"""The rows of a table once they have been read, and the checks on their labels."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from multistudy.data.columns import as_list, blank, find, loose, numbers, refuse_cells, require_unique
from multistudy.data.errors import DataError, count, listing

ONE_STUDY = "all"  # the study of every row, in a table with no study column
POSITIVE_WEIGHTS = "Weights must be positive numbers. Leave out the rows that should not count."
POSITIVE_DEPTHS = "Library sizes must be positive numbers. Leave out the samples that have no reads."


def _no_labels() -> pd.Index:
    return pd.RangeIndex(0)


@dataclass(frozen=True, eq=False)
class Rows:
    """Everything that belongs to single rows. `Studies` documents the fields."""

    x: Any  # an array, or an `OnDisk`
    study: np.ndarray
    covariates: pd.DataFrame  # its index labels the rows
    design: pd.DataFrame
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    censored: np.ndarray | None = None
    dropped: pd.Index = field(default_factory=_no_labels)
    unmatched: pd.Index = field(default_factory=_no_labels)
    notes: tuple[str, ...] = ()  # on how these rows were read, beyond `dropped` and `unmatched`

    def take(self, rows: np.ndarray | slice, x: np.ndarray | None = None) -> Self:
        """Some of the rows. `x` are their cells, if those have been read already."""
        return replace(
            self,
            x=self.x[rows] if x is None else x,
            study=self.study[rows],
            covariates=self.covariates.iloc[rows],
            design=self.design.iloc[rows],
            weight=None if self.weight is None else self.weight[rows],
            offset=None if self.offset is None else self.offset[rows],
            censored=None if self.censored is None else self.censored[rows],
        )


def indexed_by_id(frame: pd.DataFrame, id: Hashable | None) -> pd.DataFrame:
    """A `frame` whose rows are labelled by its column `id`, if it has that column."""
    if id is None or loose(id) not in map(loose, frame.columns):
        return frame
    ids = frame[find(frame.columns, id, "id")[0]]
    if (empty := blank(ids)).any():
        raise DataError(f"Column {id!r} is empty in rows {listing(frame.index[empty])}. Give each an ID.")
    require_unique(pd.Index(ids), "IDs")
    return frame.set_axis(pd.Index(ids).copy(deep=True))


def study_labels(frame: pd.DataFrame, column: Hashable | None) -> pd.Series:
    """Each row's study, as the `frame` has it in `column`."""
    return pd.Series(ONE_STUDY, frame.index) if column is None else frame[column]


def positive_numbers(column: pd.DataFrame, kind: str, advice: str) -> np.ndarray:
    """The numbers in a frame of one `column`. Any that is not a positive `kind` is refused with this `advice`."""
    values = numbers(column, advice)
    refuse_cells(column, ~(values > 0), f"not a positive {kind}", advice)
    return values[:, 0].copy()


def depth_column(library_size: Hashable | None) -> list[Any]:
    """The column that the keyword `library_size` names, in a list; or an empty list."""
    return [] if isinstance(library_size, bool) else as_list(library_size)


def empty_throughout(empty: np.ndarray, study: pd.Series) -> np.ndarray:
    """Which rows are of a study, with two rows or more, in which a covariate is always `empty`."""
    group = pd.factorize(study)[0] + 1
    sizes = np.bincount(group)
    return ((np.bincount(group, empty) == sizes) & (sizes > 1))[group]


def unlabelled_rows(empty: Mapping[Any, np.ndarray], index: pd.Index, drop: bool | None) -> np.ndarray:
    """Which rows lack a label, given the cells that are `empty` in each column of labels.

    They are refused unless `drop` is true. None means that dropping them is not on offer.
    """
    unlabelled = np.zeros(len(index), bool)
    for name, cells in empty.items():
        if cells.any() and (not drop or cells.all()):
            option = ", or set drop_unlabelled=True (--drop-unlabelled) to drop them" if drop is False else ""
            raise DataError(
                f"Column {name!r} is empty in {count(int(cells.sum()), 'row')}: {listing(index[cells])}. "
                f"Fill them in{option}."
            )
        unlabelled |= cells
    if unlabelled.all():
        raise DataError(f"No row has all of {listing(empty)}. Use fewer covariates.")
    return unlabelled


def unrecorded_note(covariate: Hashable, studies: pd.Index) -> str:
    """What is done about a `covariate` that some `studies` never recorded."""
    return (
        f"{str(covariate)!r} was never recorded in {listing(studies)}. Those rows are taken to have its average, "
        "so they say nothing of its effect."
    )
