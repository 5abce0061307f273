"""A table of several studies, checked and ready to fit."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from multistudy.data.answers import apply_codes, learn_codes
from multistudy.data.columns import Names, as_list, blank, cells_of, encode, find, levels, locate, loose, require_unique
from multistudy.data.covariates import Terms, columns_of, is_categorical, lacking
from multistudy.data.errors import DataError, count, listing
from multistudy.data.roles import assign
from multistudy.data.shapes import STUDY, gather, is_anndata
from multistudy.data.sheets import Sheet
from multistudy.data.stored import BackedRows, OnDisk, ParquetRows, Stored, chunk_rows


class Studies:
    """Rows from one or more studies (or batches, or groups), with variables and covariates.

    Args:
        frame: A DataFrame with one row per sample, or an AnnData, or a dict of either by study.
            An AnnData in backed mode stays on disk. Empty cells among the variables are left out of the likelihood.
        study: The column that says which study a row is from. Without it there is one study.
        covariates: Columns whose effects are estimated, and kept in corrected data. A formula such as
            "age + stage*sex" gives interactions.
        variables: The columns to model. By default, all that are not named elsewhere.
        id: The column that names the rows. By default, the frame's index does.
        ignore: Columns to leave out.
        samples: A separate sample sheet. `frame` is then a matrix, with the sheet's IDs along either axis.
        layer: Of an AnnData, to use in place of X.
        remove: Covariates whose effects are estimated and removed, such as a plate or a run date.
        reference: The study that correction makes the others like. By default, an average one.
        categorical: Covariates to take as categories exactly as written, even numbers.
        coding: The number that each answer stands for, with None for missing, such as
            {1: 1, 2: 0, 9: None}; or such a mapping for each of some variables. Columns of yes and
            no, or true and false, need none.
        transform: "log1p" to model log(1 + x), for counts and skewed amounts.
        drop_unlabelled: Whether to drop the rows that lack a study or a covariate, or refuse them.

    Attributes:
        x: The variables after any transform, (rows, variables), with NaN where missing.
        index, variables, studies: The labels of the rows, the columns and the studies.
        study: Each row's position in `studies`.
        design: The covariates as numbers. `removed` marks the columns that come from `remove`.
        dropped: The labels of the rows that `drop_unlabelled` dropped.
        unmatched: The IDs in `samples` that have no data.
    """

    def __init__(
        self,
        frame: Any,
        study: Hashable | None = None,
        covariates: Names = None,
        variables: Names = None,
        id: Hashable | None = None,
        ignore: Names = None,
        *,
        samples: pd.DataFrame | None = None,
        layer: str | None = None,
        remove: Names = None,
        reference: Hashable | None = None,
        categorical: Names = None,
        coding: Mapping[Any, Any] | None = None,
        transform: str | None = None,
        drop_unlabelled: bool = False,
    ) -> None:
        if transform not in (None, "log1p"):
            raise DataError(f"transform must be 'log1p' or left out, not {transform!r}.")
        sheet = None if samples is None else Sheet(samples, ignore, drop_unlabelled)
        self.by_table = isinstance(frame, Mapping)
        study = STUDY if study is None and self.by_table else study
        stored = _stored(frame, bool(sheet or layer or coding))
        frame, annotations, self.unmatched = (
            (pd.DataFrame(columns=stored.columns), stored.annotations, stored.columns[:0])
            if stored
            else gather(frame, sheet, study, id, layer)
        )
        if id is not None and id == frame.index.name and id not in frame.columns:
            frame = frame.reset_index()
        roles = assign(
            frame.columns, annotations, covariates, remove, study=study, id=id, ignored=ignore, variable=variables
        )
        self.study_column, self.id_column, self.variables = roles.study, roles.id, roles.variables
        self.transform, self.layer = transform, layer

        labels = [*as_list(roles.study), *as_list(roles.id), *roles.covariates]
        frame = self._indexed(stored.labels(labels) if stored else frame)
        forced = find(pd.Index(roles.covariates), categorical, "covariate")
        kinds = {name: name in forced or is_categorical(frame[name]) for name in roles.covariates}
        frame, labelled = self._labelled(frame, kinds, drop_unlabelled)
        self.studies = levels(self._study_labels(frame))
        self.reference = None if reference is None else self.position(reference)
        self.terms = Terms.learn(frame, roles.keep, roles.remove, [name for name in kinds if kinds[name]], forced)
        self.codes = {} if stored else learn_codes(frame[self.variables], coding)
        self._take_labels(frame, self._study_labels(frame))
        self.x: Any = (
            OnDisk(stored, (len(frame), len(self.variables)), np.flatnonzero(labelled))
            if stored
            else cells_of(apply_codes(frame[self.variables], self.codes), transform)
        )
        self.terms = self.terms.pruned(self.covariates, self.study)
        self.design, self.removed = self.terms.design(self.covariates)

    @classmethod
    def restored(cls, attributes: Mapping[str, Any]) -> Self:
        """From the attributes that a saved fit holds, whose tables lack their index."""
        data = cls.__new__(cls)
        vars(data).update(attributes)
        data.covariates.index = data.design.index = data.index
        return data

    def like(self, table: Any, new_studies: bool = False, sheet: Sheet | None = None) -> "Studies":
        """New rows, read in the same way. Columns are matched by name, and others are ignored.

        With `new_studies`, labels that are not in `studies` are added at its end. So are new levels
        of what is to be removed, such as a new plate: its rows become a study of their own.
        """
        if isinstance(table, Studies) and table.terms is self.terms:
            return table
        frame = table.to_frame() if isinstance(table, Studies) else table
        layer = self.layer if is_anndata(frame) else None
        frame, _, unmatched = gather(frame, sheet, self.study_column, self.id_column, layer)
        needed = [*as_list(self.study_column), *self.terms.levels, *self.variables]
        frame = self._indexed(frame)
        frame = frame[find(frame.columns, needed, "training")].set_axis(pd.Index(needed), axis=1)
        new = copy.copy(self)
        new.unmatched = unmatched
        frame, _ = new._labelled(frame, {name: known is not None for name, known in self.terms.levels.items()}, None)
        study = self._study_labels(frame)
        for name, known in self.terms.levels.items() if new_studies else ():
            if (
                known is not None
                and name not in columns_of(self.terms.keep)
                and (odd := locate(frame[name], known) < 0).any()
            ):
                study = study.astype(object).mask(odd, study.astype(str) + f", {name} " + frame[name].astype(str))
                frame[name] = frame[name].astype(object).mask(odd, known[0])
        if new_studies and len(unseen := study[locate(study, self.studies) < 0]):
            new.studies = self.studies.append(levels(unseen))
        new._take_labels(frame, study)
        codes = {} if isinstance(table, Studies) else self.codes
        new.x = cells_of(apply_codes(frame[self.variables], codes), self.transform)
        new.design = self.terms.design(new.covariates)[0]
        return new

    def subset(self, rows: np.ndarray | slice, x: np.ndarray | None = None) -> Self:
        """Some of the rows, with the same studies and coding. `x` are their cells, if those have been read."""
        new = copy.copy(self)
        new.x, new.study, new.index = self.x[rows] if x is None else x, self.study[rows], self.index[rows]
        new.covariates, new.design = self.covariates.iloc[rows], self.design.iloc[rows]
        return new

    def labels(self) -> pd.DataFrame:
        """Each row's study and covariates."""
        table = pd.DataFrame(index=self.index)
        if self.study_column is not None:
            table[self.study_column] = pd.Categorical.from_codes(self.study, self.studies)
        for name, known in self.terms.levels.items():
            column = self.covariates[name].to_numpy()
            table[name] = column if known is None else pd.Categorical.from_codes(column.astype(int), known)
        return table

    def to_frame(self) -> pd.DataFrame:
        """The `labels`, and the variables as numbers before any transform."""
        cells = pd.DataFrame(np.expm1(self.x) if self.transform else np.asarray(self.x), self.index, self.variables)
        return pd.concat([self.labels(), cells], axis=1)

    def _indexed(self, frame: pd.DataFrame) -> pd.DataFrame:
        if self.id_column is None or loose(self.id_column) not in map(loose, frame.columns):
            return frame
        ids = frame[find(frame.columns, self.id_column, "id")[0]]
        if (empty := blank(ids)).any():
            raise DataError(
                f"Column {self.id_column!r} is empty in rows {listing(frame.index[empty])}. Give each an ID."
            )
        require_unique(pd.Index(ids), "IDs")
        return frame.set_axis(pd.Index(ids))

    def _labelled(
        self, frame: pd.DataFrame, categorical: dict[Any, bool], drop: bool | None
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """The rows that have a study and every covariate. With `drop=None`, dropping isn't on offer."""
        unlabelled = np.zeros(len(frame), bool)
        labels = ({} if self.study_column is None else {self.study_column: True}) | categorical
        for name, is_label in labels.items():
            empty = lacking(frame[name], is_label)
            if empty.any() and (not drop or empty.all()):
                option = ", or set drop_unlabelled=True (--drop-unlabelled) to drop them" if drop is False else ""
                raise DataError(
                    f"Column {name!r} is empty in {count(int(empty.sum()), 'row')}: "
                    f"{listing(frame.index[empty])}. Fill them in{option}."
                )
            unlabelled |= empty
        if unlabelled.all():
            raise DataError(f"No row has all of {listing(labels)}. Use fewer covariates.")
        self.dropped = frame.index[unlabelled]
        return frame.loc[~unlabelled] if unlabelled.any() else frame, ~unlabelled

    def _take_labels(self, frame: pd.DataFrame, study: pd.Series) -> None:
        self.index, self.covariates, self.study = frame.index, self.terms.values(frame), encode(study, self.studies)

    def _study_labels(self, frame: pd.DataFrame) -> pd.Series:
        return pd.Series("all", frame.index) if self.study_column is None else frame[self.study_column]

    def position(self, study: Hashable) -> int:
        """Where a label is in `studies`."""
        if (place := int(locate(pd.Series([study]), self.studies)[0])) < 0:
            raise DataError(f"{study!r} is not among the studies: {listing(self.studies, 8)}.")
        return place

    @property
    def in_memory(self) -> bool:
        return isinstance(self.x, np.ndarray)

    def chunks(self, part: range | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """The cells of all the rows, or of a `part` of them, a chunk at a time, each with its first row's position."""
        part = range(len(self.x)) if part is None else part
        if not self.in_memory:
            return self.x.chunks(part, self.variables, self.transform)
        size = chunk_rows(len(self.variables))
        return ((start, self.x[start : min(start + size, part.stop)]) for start in part[::size])

    @property
    def sizes(self) -> pd.Series:
        """The number of rows in each study."""
        return pd.Series(np.bincount(self.study, minlength=len(self.studies)), self.studies, name="rows")

    def __repr__(self) -> str:
        parts = [(len(self.x), "row"), (len(self.variables), "variable"), (len(self.terms.levels), "covariate")]
        return f"Studies({count(len(self.studies), 'study', 'studies')}, {', '.join(count(*part) for part in parts)})"


def _stored(table: Any, needs_memory: bool) -> Stored | None:
    # AnnData reads all of a subset at once, so that can't be streamed.
    stored = BackedRows(table) if getattr(table, "isbacked", None) is True and not table.is_view else table
    if not isinstance(stored, BackedRows | ParquetRows):
        return None
    if needs_memory:
        raise DataError("A table on disk takes no `samples`, `layer` or `coding`. Read it into memory.")
    require_unique(stored.columns, "column names")
    return stored
