"""What was learnt about a table's columns, which is all that is needed to read new rows in the same way."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from multistudy.data.answers import Codes, apply_codes
from multistudy.data.columns import (
    NOT_A_VARIABLE,
    as_list,
    blank,
    encode,
    find,
    levels,
    locate,
    match,
    numbers,
    refuse_cells,
)
from multistudy.data.covariates import empty_cells
from multistudy.data.depths import Depths
from multistudy.data.errors import DataError, count, listing
from multistudy.data.formulas import columns_of, term_name
from multistudy.data.limits import censored_cells, with_further_studies
from multistudy.data.missing import MissingCodes
from multistudy.data.rows import (
    POSITIVE_DEPTHS,
    POSITIVE_WEIGHTS,
    Rows,
    depth_column,
    empty_throughout,
    indexed_by_id,
    positive_numbers,
    study_labels,
    unlabelled_rows,
    unrecorded_note,
)
from multistudy.data.shapes import Layout, gather, is_anndata
from multistudy.data.sheets import Sheet
from multistudy.data.terms import Terms
from multistudy.data.transforms import Transform


@dataclass(frozen=True, eq=False)
class Schema:
    """The roles of a table's columns, and how each is turned into numbers. It holds nothing of any single row.

    Attributes
    ----------
    variables, studies : pandas.Index
        The labels of the modelled columns, and of the studies.
    terms : Terms
        The covariates, and the design matrix that they make.
    study_column, id_column : label or None
        The columns that name each row's study, and the row itself.
    weight_column : label or None
        The column of the training rows' survey weights.
    reference : int or None
        The position in `studies` of the one that correction makes the others like.
    codes : dict
        For each variable that holds answers, the number that each answer stands for.
    codes_empty_cells : bool
        Whether the code of the answer "" is also that of an empty cell.
    missing : MissingCodes
        The values that mean missing.
    transform : Transform
        The scale on which the variables are modelled.
    layer : str or None
        The layer of an AnnData that holds the variables.
    by_table : bool
        Whether each study came as a table of its own.
    samples_in : {"rows", "columns"} or None
        Which way round the tables were said to be.
    library_size : label, False or None
        The column of the rows' depths; False if they have none; or None if a fit may estimate them.
    depths : Depths or None
        How each row's depth is found, once that is settled.
    below_limit : bool or None
        Whether empty cells lie below a detection limit, if the user said.
    given_limits, limits : arrays (variables,) and (studies, variables), or None
        If they do: the limits that the user gave, and those that each study has. Both are transformed, and NaN if none.
    notes : tuple of str
        Sentences on how columns were read.
    """

    variables: pd.Index
    studies: pd.Index
    terms: Terms
    study_column: Hashable | None = None
    id_column: Hashable | None = None
    weight_column: Hashable | None = None
    reference: int | None = None
    codes: Mapping[Hashable, Codes] = field(default_factory=dict)
    codes_empty_cells: bool = True
    missing: MissingCodes = field(default_factory=MissingCodes)
    transform: Transform = field(default_factory=Transform)
    layer: str | None = None
    by_table: bool = False
    samples_in: str | None = None
    library_size: Hashable | None = None
    depths: Depths | None = None
    below_limit: bool | None = None
    given_limits: np.ndarray | None = None
    limits: np.ndarray | None = None
    notes: tuple[str, ...] = ()

    @property
    def row_columns(self) -> list[Any]:
        """The columns of numbers that belong to whole rows, and are no covariates."""
        return as_list(self.weight_column) + depth_column(self.library_size)

    def position(self, study: Hashable) -> int:
        """Where the label `study` is in `studies`."""
        place = int(locate(pd.Series([study]), self.studies)[0])
        if place < 0:
            raise DataError(f"{study!r} is not among the studies: {listing(self.studies, 8)}.")
        return place

    def values(self, frame: pd.DataFrame, absent: np.ndarray | None = None) -> np.ndarray:
        """A `frame` of variables as numbers, before any transform. `absent` marks cells that no table had.

        The result is a copy, so that later changes to the frame can't reach a fit.
        """
        missing = self.missing.in_variables(frame)
        if absent is not None:
            missing |= absent
        if missing.any():
            frame = frame.where(~missing)
        x = np.array(numbers(apply_codes(frame, self.codes, self.codes_empty_cells), NOT_A_VARIABLE), order="C")
        x[missing] = np.nan
        return x

    def transformed(self, x: np.ndarray, index: pd.Index, offset: np.ndarray | None = None) -> np.ndarray:
        """The `values` of the rows labelled `index`, on the scale on which they are modelled. `x` is overwritten.

        Before a logarithm, counts are divided by their rows' depths, whose logarithms are the `offset`.
        """
        if self.transform.name is not None:
            fix = f"{self.transform.name} is for counts and amounts; these may be logged already."
            refuse_cells(pd.DataFrame(x, index, self.variables, copy=False), x < 0, "negative", fix)
            if offset is not None:
                x /= np.exp(offset)[:, None]
        return self.transform.forward(x, out=x)

    def rows(self, x: Any, covariates: pd.DataFrame, study: np.ndarray, **others: Any) -> Rows:
        """The `Rows` with these cells, covariate values and positions in `studies`, and with their design matrix."""
        return Rows(x, study, covariates, self.terms.design(covariates, study), **others)

    def read(self, table: Any, new_studies: bool = False, sheet: Sheet | None = None) -> tuple[Self, Rows]:
        """Read new rows as the training rows were read. `Studies.like` describes the arguments.

        Returns this schema, with any new studies added at the end, and the rows.
        """
        layer = self.layer if is_anndata(table) else None
        gathered = gather(table, Layout(self.study_column, self.id_column, sheet, layer, variables=self.variables))
        frame = indexed_by_id(gathered.frame, self.id_column)
        cells, lacking = self._variables_in(frame)
        labels = self._labels_in(frame)
        notes = self._check_labels(labels)
        if lacking.any():
            notes.append(
                f"The new rows lack {count(int(lacking.sum()), 'variable')} of the fit, taken as missing: "
                f"{listing(self.variables[lacking])}."
            )

        schema = self
        study = study_labels(labels, self.study_column)
        if new_studies:
            study, labels = self._split_off_new_levels(study, labels)
            schema = self._with_studies(study)
        absent = gathered.absent(cells.columns) | lacking
        x = self.values(cells, absent)
        self.missing.refuse_undeclared(x, self.variables)
        offset = self._depths_in(frame, x)
        rows = schema.rows(
            self.transformed(x, frame.index, offset),
            self.terms.values(labels),
            encode(study, schema.studies),
            weight=self._weights_in(frame) if len(schema.studies) > len(self.studies) else None,
            offset=offset,
            unmatched=gathered.unmatched,
            notes=tuple(notes),
        )
        return schema.with_limits(rows, absent)

    def with_limits(self, rows: Rows, absent: np.ndarray | None) -> tuple[Self, Rows]:
        """Under `below_limit`: this schema with the limits of any further studies, and the `rows` as censored by them.

        `absent` marks cells that no table had.
        """
        if self.given_limits is None:
            return self, rows
        known = np.zeros((0, len(self.variables))) if self.limits is None else self.limits
        limits = with_further_studies(known, self.given_limits, rows.x, rows.study)
        return replace(self, limits=limits), replace(rows, censored=censored_cells(rows.x, limits[rows.study], absent))

    def _weights_in(self, frame: pd.DataFrame) -> np.ndarray | None:
        """The survey weights in `frame`, if it has their column. Only the fit of a new study needs them."""
        places = match(frame.columns, pd.Index(as_list(self.weight_column), tupleize_cols=False))
        return positive_numbers(frame.iloc[:, places], "weight", POSITIVE_WEIGHTS) if (places >= 0).any() else None

    def _depths_in(self, frame: pd.DataFrame, counts: np.ndarray) -> np.ndarray | None:
        """The logarithm of each row's depth, if the training rows had depths."""
        if self.depths is None:
            return None
        if self.depths.profile is not None:
            return self.depths.estimate(counts.clip(0))
        column = frame[find(frame.columns, self.library_size, "library size")]
        return np.log(positive_numbers(column, "library size", POSITIVE_DEPTHS) / self.depths.typical_size)

    def _variables_in(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        """The variables' columns of `frame`, and which of them it lacks. Lacking most, it is some other table."""
        places = match(frame.columns, self.variables)
        lacking = places < 0
        if lacking.mean() >= 0.5:
            find(frame.columns, self.variables[lacking], "training")
        cells = frame.iloc[:, places[~lacking]].set_axis(self.variables[~lacking], axis=1)
        return cells.reindex(columns=self.variables) if lacking.any() else cells, lacking

    def _labels_in(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The study's and the covariates' columns of `frame`. It may lack a covariate that a training study did."""
        names = pd.Index([*as_list(self.study_column), *self.terms.levels], dtype=object, tupleize_cols=False)
        needed = names[(match(frame.columns, names) >= 0) | ~names.isin(list(self.terms.unrecorded))]
        labels = frame[find(frame.columns, needed, "training")].set_axis(needed, axis=1).reindex(columns=names)
        labels = self.missing.emptied_in(labels, self.terms.levels)
        # In a covariate that may go unrecorded, R's "NA" is an empty cell, unless the fit has it as a level.
        for name in self.terms.averages:
            known = self.terms.levels[name]
            if known is not None and "NA" not in known:
                labels[name] = labels[name].where(labels[name].astype(str) != "NA")
        return labels

    def _check_labels(self, labels: pd.DataFrame) -> list[str]:
        """Refuse empty labels, except a covariate that a study never recorded. Returns notes on new such studies."""
        study = study_labels(labels, self.study_column)
        unlabelled_rows({self.study_column: blank(study)}, labels.index, None)
        position = locate(study, self.studies)
        notes = []
        for name, known in self.terms.levels.items():
            empty = empty_cells(labels, name, known is not None)
            excused = np.isin(position, self.terms.unrecorded.get(name, []))
            new = (position < 0) & empty_throughout(empty, study) & (name in self.terms.averages)
            unlabelled_rows({name: empty & ~excused & ~new}, labels.index, None)
            if new.any():
                notes.append(unrecorded_note(name, pd.Index(study[new].unique())))
        return notes

    def _split_off_new_levels(self, study: pd.Series, labels: pd.DataFrame) -> tuple[pd.Series, pd.DataFrame]:
        """Make the rows with a new level of what is removed, such as a new plate, a study of their own."""
        labels = labels.copy()
        for name, known in self.terms.levels.items():
            if known is None or name in columns_of(self.terms.keep):
                continue
            column: Any = labels[name]
            unseen = (locate(column, known) < 0) & ~blank(column)
            if unseen.any():
                study = study.astype(object).mask(unseen, study.astype(str) + f", {name} " + column.astype(str))
                labels[name] = column.astype(object).mask(unseen, known[0])
        return study, labels

    def _with_studies(self, study: pd.Series) -> Self:
        """This schema, with the labels of `study` that it does not know added to its studies."""
        unseen = study[locate(study, self.studies) < 0]
        if unseen.empty:
            return self
        if self.terms.within_studies:
            raise DataError(
                f"The fit removes {listing(map(term_name, self.terms.within_studies))}, which is different in each "
                f"study, and it never saw {listing(unseen.unique())}. Fit again with those rows."
            )
        return replace(self, studies=self.studies.append(levels(unseen)))
