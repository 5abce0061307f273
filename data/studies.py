"""A table of several studies, checked and ready to fit."""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from multistudy.data.answers import Codes
from multistudy.data.columns import Names
from multistudy.data.depths import Depths
from multistudy.data.errors import count, listing
from multistudy.data.learning import Keywords, learn
from multistudy.data.limits import BelowLimit
from multistudy.data.missing import Missing, MissingCodes
from multistudy.data.rows import Rows
from multistudy.data.schema import Schema
from multistudy.data.sheets import Sheet
from multistudy.data.stored import chunk_rows
from multistudy.data.terms import Terms
from multistudy.data.transforms import Transform


class Studies:
    """Rows from one or more studies (or batches, or groups), with variables and covariates.

    Parameters
    ----------
    frame : DataFrame, AnnData, or a dict of either by study
        One row for each sample. Empty cells among the variables are left out of the likelihood. An AnnData in backed
        mode stays on disk.
    study : label, optional
        The column that says which study a row is from. Without it there is one study.
    covariates : label, list or formula, optional
        Columns whose effects are estimated, and kept in corrected data. A formula such as "age + age^2 + stage*sex"
        gives powers and interactions.
    variables : list, optional
        The columns to model. By default, all that are not named elsewhere, except those that only count rows.
    id : label, optional
        The column that names the rows. By default, the frame's index does.
    ignore : label or list, optional
        Columns to leave out.
    samples : DataFrame, or a list or dict of them, optional
        A separate sample sheet, or one for each study. `frame` is then a matrix with the sheet's IDs along either axis.
    samples_in : {"rows", "columns"}, optional
        Which way round a table without a sample sheet is. Left out, samples are in rows, and tables that look
        transposed are refused.
    layer : str, optional
        The layer of an AnnData to use in place of X.
    remove : label, list or formula, optional
        Covariates whose effects are estimated and removed, such as a plate. "order:batch", where `batch` is the study
        column, is a drift within each study. A few repeated whole numbers are taken as labels.
    reference : label, optional
        The study that correction makes the others like. By default, an average one.
    categorical : label or list, optional
        Covariates to take as categories exactly as written, even numbers.
    numeric : label or list, optional
        Covariates to take as numbers, even a few repeated whole ones under `remove`.
    coding : dict, optional
        The number that each answer stands for, with None for missing, such as {1: 1, 2: 0, 9: None}; or such a dict
        for each of some variables. The answer "" is an empty cell. Columns of yes and no, or true and false, need none.
    missing : list, or a dict of lists by column, optional
        Values that mean missing, such as [-99]. Left out, values that look like such codes are refused; [] says that
        there are none.
    weights : label, optional
        A column of survey weights, which must be positive. New rows need none.
    library_size : label or False, optional
        For counts: a column of each row's sequencing depth, or False if rows don't differ in that. Left out, a factor
        model estimates the depths, under likelihood="counts" and for 50 or more variables of counts under "log1p".
    below_limit : bool, number, or a dict of numbers by variable, optional
        Whether empty cells lie below a detection limit, or else are missing at random. Unless a number is given, the
        limit is the variable's lowest value in that study.
    transform : {"log", "log1p"}, optional
        "log" models amounts in any units as log(x + c), where c follows each variable's scale. "log1p" models
        counts as log(1 + x / depth).
    drop_unlabelled : bool, default False
        Whether to drop the rows that lack a study or a covariate, or refuse them.

    Attributes
    ----------
    schema : Schema
        How the columns were read, and so how new rows will be.
    rows : Rows
        What belongs to single rows. The properties of this class lead to the parts of both.

    Raises
    ------
    DataError
        If the table can't be used as given.

    See Also
    --------
    read : The same for a file.

    Examples
    --------
    >>> import pandas as pd
    >>> import multistudy as ms
    >>> frame = pd.DataFrame(
    ...     {
    ...         "site": ["north", "north", "south", "south"],
    ...         "sex": ["f", "m", "f", "m"],
    ...         "iron": [11.5, 14.0, -99, 15.5],
    ...         "zinc": [8.0, 9.5, 7.5, 10.0],
    ...     }
    ... )
    >>> data = ms.Studies(frame, study="site", covariates="sex", missing=[-99])
    >>> data
    Studies(2 studies, 4 rows, 2 variables, 1 covariate)
    >>> data.x[:, 0].tolist()
    [11.5, 14.0, nan, 15.5]
    >>> list(data.design.columns)
    ['sex[T.m]']
    """

    schema: Schema
    rows: Rows

    def __init__(
        self,
        frame: Any,
        study: Hashable | None = None,
        covariates: Names = None,
        variables: Names = None,
        id: Hashable | None = None,
        ignore: Names = None,
        *,
        samples: Any = None,
        samples_in: str | None = None,
        layer: str | None = None,
        remove: Names = None,
        reference: Hashable | None = None,
        categorical: Names = None,
        numeric: Names = None,
        coding: Mapping[Any, Any] | None = None,
        missing: Missing = None,
        weights: Hashable | None = None,
        library_size: Hashable | None = None,
        below_limit: BelowLimit = None,
        transform: str | None = None,
        drop_unlabelled: bool = False,
    ) -> None:
        given = Keywords(
            study=study,
            covariates=covariates,
            variables=variables,
            id=id,
            ignore=ignore,
            samples=samples,
            samples_in=samples_in,
            layer=layer,
            remove=remove,
            reference=reference,
            categorical=categorical,
            numeric=numeric,
            coding=coding,
            missing=missing,
            weights=weights,
            library_size=library_size,
            below_limit=below_limit,
            transform=transform,
            drop_unlabelled=drop_unlabelled,
        )
        self.schema, self.rows = learn(frame, given)

    @classmethod
    def from_parts(cls, schema: Schema, rows: Rows) -> Self:
        """The `Studies` of `rows` that have been read by `schema` already."""
        data = cls.__new__(cls)
        data.schema = schema
        data.rows = rows
        return data

    def like(self, table: Any, new_studies: bool = False, sheet: Sheet | None = None) -> "Studies":
        """Read new rows in the way that these were read.

        Parameters
        ----------
        table : DataFrame, AnnData, Studies, or a dict of tables by study
            The new rows. Columns are matched by name, and others are ignored. A few variables may be lacking: they
            are missing, with a warning.
        new_studies : bool, default False
            Whether to add unknown studies at the end of `studies`, or refuse them. Rows with a new level of what is
            removed, such as a new plate, then become a study too.
        sheet : Sheet, optional
            A sample sheet for a `table` that is a matrix.

        Returns
        -------
        Studies
            The new rows, with the same variables, design columns and transform.
        """
        if not isinstance(table, Studies):
            schema, rows = self.schema.read(table, new_studies, sheet)
        elif table.terms is self.terms and table.schema.depths is self.schema.depths:
            return table
        elif table.terms is self.terms and table.schema.depths is None and self.schema.depths is not None:
            return table.at_depths(self.schema.depths)
        else:
            # Its answers and missing codes have been read already.
            plain = replace(self.schema, codes={}, missing=MissingCodes(checked=False))
            extended, rows = plain.read(table.to_frame(), new_studies)
            schema = replace(self.schema, studies=extended.studies, limits=extended.limits)
        for note in rows.notes:
            warnings.warn(note, UserWarning, stacklevel=2)
        return self.from_parts(schema, rows)

    def subset(self, rows: np.ndarray | slice, x: np.ndarray | None = None) -> Self:
        """Some of the `rows`, by position or mask, with the same schema. `x` are their cells, if already read."""
        return self.from_parts(self.schema, self.rows.take(rows, x))

    def at_depths(self, depths: Depths, offset: np.ndarray | None = None) -> Self:
        """These counts, which have no depths yet, with the `depths`. `offset` has their logarithms, if known."""
        if offset is None:
            offset = np.concat([depths.estimate(self.transform.inverse(x)) for _, x in self.chunks()])
        schema = replace(self.schema, depths=depths)
        x = self.x
        if self.in_memory and self.transform.name:
            x = schema.transformed(self.transform.inverse(x), self.index, offset)
        return self.from_parts(schema, replace(self.rows, x=x, offset=offset))

    def at_own_depths(self, values: np.ndarray) -> np.ndarray:
        """Cells whose transform has been undone, at each row's own depth again."""
        return values * np.exp(self.offset)[:, None] if self.transform.name and self.offset is not None else values

    def log_derivative(self) -> np.ndarray:
        """The logarithm of the derivative of each cell of `x` by its own value."""
        derivative = self.transform.log_derivative(self.x)
        return derivative - self.offset[:, None] if self.transform.name and self.offset is not None else derivative

    def without_rows(self) -> Self:
        """The same schema with no rows, and so with no row's values, covariates or ID. It can still read new rows."""
        covariates = pd.DataFrame(columns=self.covariates.columns, index=pd.RangeIndex(0), dtype=float)
        rows = self.schema.rows(np.empty((0, len(self.variables))), covariates, np.zeros(0, int))
        return self.from_parts(self.schema, rows)

    def labels(self) -> pd.DataFrame:
        """Each row's study, covariates, weight and given library size, as a table."""
        table = pd.DataFrame(index=self.index)
        if self.study_column is not None:
            table[self.study_column] = pd.Categorical.from_codes(self.study, self.studies)
        for name, known in self.terms.levels.items():
            values = self.covariates[name]
            if known is None:
                table[name] = values.to_numpy(copy=True)
            else:
                table[name] = pd.Categorical.from_codes(values.fillna(-1).to_numpy(int), known)
        if self.weight is not None:
            table[self.schema.weight_column] = self.weight.copy()
        if self.offset is not None and self.schema.depths is not None and self.schema.depths.profile is None:
            table[self.schema.library_size] = self.schema.depths.typical_size * np.exp(self.offset)
        return table

    def to_frame(self) -> pd.DataFrame:
        """A table of each row's study, covariates and weight, and of the variables as numbers before any transform."""
        values = self.at_own_depths(self.transform.inverse(np.asarray(self.x)))
        cells = pd.DataFrame(values, self.index, self.variables, copy=True)
        return pd.concat([self.labels(), cells], axis=1)

    def position(self, study: Hashable) -> int:
        """Where the label `study` is in `studies`."""
        return self.schema.position(study)

    def chunks(self, part: range | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """The cells of all the rows, or of a `part` of them, a chunk at a time, each with its first row's position."""
        part = range(len(self.x)) if part is None else part
        if self.in_memory:
            size = chunk_rows(len(self.variables))
            return ((start, self.x[start : min(start + size, part.stop)]) for start in part[::size])
        return ((start, self._read(start, frame)) for start, frame in self.x.chunks(part, self.variables))

    def _read(self, start: int, frame: pd.DataFrame) -> np.ndarray:
        offset = None if self.offset is None else self.offset[start : start + len(frame)]
        return self.schema.transformed(self.schema.values(frame), frame.index, offset)

    @property
    def x(self) -> Any:
        """The variables after any transform, (rows, variables), with NaN where missing. See also `in_memory`."""
        return self.rows.x

    @property
    def in_memory(self) -> bool:
        """Whether `x` is an array. If not, it has only a shape, and `chunks` reads the cells from their file."""
        return isinstance(self.x, np.ndarray)

    @property
    def index(self) -> pd.Index:
        """The labels of the rows."""
        return self.rows.covariates.index

    @property
    def variables(self) -> pd.Index:
        """The labels of the modelled columns."""
        return self.schema.variables

    @property
    def studies(self) -> pd.Index:
        """The labels of the studies."""
        return self.schema.studies

    @property
    def study(self) -> np.ndarray:
        """Each row's position in `studies`."""
        return self.rows.study

    @property
    def sizes(self) -> pd.Series:
        """The number of rows in each study."""
        return pd.Series(np.bincount(self.study, minlength=len(self.studies)), self.studies, name="rows")

    @property
    def covariates(self) -> pd.DataFrame:
        """Each covariate as a number or as its level's position; NaN in a study that never recorded it."""
        return self.rows.covariates

    @property
    def design(self) -> pd.DataFrame:
        """The design matrix of the covariates, without an intercept. It has no empty cell."""
        return self.rows.design

    @property
    def removed(self) -> np.ndarray:
        """Which columns of `design` come from `remove`."""
        return self.terms.removed

    @property
    def weight(self) -> np.ndarray | None:
        """Each row's weight, or None if all count alike."""
        return self.rows.weight

    @property
    def offset(self) -> np.ndarray | None:
        """The logarithm of each row's depth, if depths were given or, in a fit's `data`, estimated."""
        return self.rows.offset

    @property
    def censored(self) -> np.ndarray | None:
        """Under `below_limit`, which of the empty cells of `x` lie below their limits."""
        return self.rows.censored

    @property
    def dropped(self) -> pd.Index:
        """The labels of the rows that `drop_unlabelled` dropped."""
        return self.rows.dropped

    @property
    def unmatched(self) -> pd.Index:
        """The IDs in `samples` that have no data."""
        return self.rows.unmatched

    @property
    def terms(self) -> Terms:
        """The covariates' levels, and the terms to keep and to remove."""
        return self.schema.terms

    @property
    def transform(self) -> Transform:
        """The scale of `x`. Its `name` is None if the variables are modelled as they are."""
        return self.schema.transform

    @property
    def reference(self) -> int | None:
        """The position in `studies` of the one that correction makes the others like, if there is one."""
        return self.schema.reference

    @property
    def codes(self) -> Mapping[Hashable, Codes]:
        """For each variable that holds answers, the number that each answer stands for."""
        return self.schema.codes

    @property
    def study_column(self) -> Hashable | None:
        """The column that names each row's study."""
        return self.schema.study_column

    @property
    def id_column(self) -> Hashable | None:
        """The column that names the rows."""
        return self.schema.id_column

    @property
    def layer(self) -> str | None:
        """The layer of an AnnData that holds the variables."""
        return self.schema.layer

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences on how the table was read: what was dropped or left out, and what could be read in two ways."""
        notes = []
        if len(self.dropped):
            notes.append(
                f"Dropped {count(len(self.dropped), 'row')} with no study or covariate: {listing(self.dropped)}."
            )
        if len(self.unmatched):
            notes.append(
                f"The sample sheet has {count(len(self.unmatched), 'ID')} with no data: {listing(self.unmatched)}."
            )
        return (*notes, *self.rows.notes, *self.schema.notes)

    def __repr__(self) -> str:
        parts = [(len(self.x), "row"), (len(self.variables), "variable"), (len(self.terms.levels), "covariate")]
        return f"Studies({count(len(self.studies), 'study', 'studies')}, {', '.join(count(*part) for part in parts)})"
