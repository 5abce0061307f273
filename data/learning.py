"""Reading a training table: from it and the user's keywords come its schema and its rows."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from multistudy.data.answers import learn_codes
from multistudy.data.bookkeeping import leave_out
from multistudy.data.columns import (
    Names,
    as_list,
    blank,
    encode,
    find,
    levels,
    numbers,
    parse,
    require_unique,
)
from multistudy.data.covariates import classify, empty_cells, learn_levels
from multistudy.data.depths import Depths
from multistudy.data.errors import DataError
from multistudy.data.io.backed import BackedRows
from multistudy.data.io.parquet import ParquetRows
from multistudy.data.layouts import explain_layout
from multistudy.data.limits import BelowLimit, given_limits
from multistudy.data.missing import Missing, MissingCodes
from multistudy.data.roles import Roles, assign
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
from multistudy.data.schema import Schema
from multistudy.data.shapes import STUDY, Gathered, Layout, gather
from multistudy.data.sheets import Sheet
from multistudy.data.stored import CHUNK, OnDisk, Stored, chunk_rows
from multistudy.data.terms import Terms
from multistudy.data.transforms import learn_transform, require_known

MOST_CHECKED = 10_000  # rows of a table on disk


class Keywords(NamedTuple):
    """The keywords of `Studies`, which documents them."""

    study: Hashable | None
    covariates: Names
    variables: Names
    id: Hashable | None
    ignore: Names
    samples: Any
    samples_in: str | None
    layer: str | None
    remove: Names
    reference: Hashable | None
    categorical: Names
    numeric: Names
    coding: Mapping[Any, Any] | None
    missing: Missing
    weights: Hashable | None
    library_size: Hashable | None
    below_limit: BelowLimit
    transform: str | None
    drop_unlabelled: bool


def learn(table: Any, given: Keywords) -> tuple[Schema, Rows]:
    """The schema and the rows of a training `table`."""
    require_known(given.transform)
    if given.library_size is True:
        raise DataError("`library_size` takes a column, or False for no depths. Leave it out to have them estimated.")
    if depth_column(given.library_size) and given.transform == "log":
        raise DataError("`library_size` is for counts. Use transform='log1p', or likelihood='counts' and no transform.")
    if depth_column(given.library_size) and _is_censored(given):
        raise DataError("`library_size` is for counts, and `below_limit` for amounts. Leave one of them out.")
    try:
        return _learn(table, given)
    except DataError as error:
        # A table in another layout fails at some check that says little of the true cause.
        if cause := explain_layout(table, given.study, given.samples_in):
            raise DataError(f"{cause}\nAs it is, the table was refused for this: {error}") from None
        raise


def _learn(table: Any, given: Keywords) -> tuple[Schema, Rows]:
    by_table = isinstance(table, Mapping)
    study_column = STUDY if given.study is None and by_table else given.study
    stored = _on_disk(table, given)
    gathered = _gather(table, stored, study_column, given)
    frame = gathered.frame
    if given.id is not None and given.id == frame.index.name and given.id not in frame.columns:
        frame = frame.reset_index()
    named: dict[str, Names] = {"study": study_column, "id": given.id, "weights": given.weights}
    named |= {"ignored": given.ignore, "variable": given.variables, "library_size": depth_column(given.library_size)}
    roles = assign(frame.columns, gathered.annotations, given.covariates, given.remove, **named)
    gathered.refuse_misspelled(roles.covariates)
    missing = MissingCodes.declared(given.missing, roles.variables, roles.covariates)

    label_columns = [*as_list(roles.study), *as_list(roles.id), *as_list(roles.weights), *roles.covariates]
    label_columns += as_list(roles.library_size)
    labels = indexed_by_id(stored.labels(label_columns) if stored else frame[label_columns], roles.id)
    schema, rows, kept = _learn_labels(missing.emptied_in(labels, roles.covariates), roles, missing, given)
    schema = replace(schema, by_table=by_table, layer=given.layer, samples_in=given.samples_in)
    schema = replace(schema, below_limit=None if given.below_limit is None else _is_censored(given))

    # Of a table on disk, the first rows stand for the whole in the checks of its columns.
    cells = _first_rows(stored, roles.variables, len(labels)) if stored else frame[roles.variables]
    cells = cells.set_axis(labels.index[: len(cells)])
    if given.variables is None:
        variables, notes = leave_out(cells, study_labels(labels, roles.study).iloc[: len(cells)])
        schema = replace(schema, variables=variables, notes=(*schema.notes, *notes))
        cells = cells[variables] if notes else cells
    absent = None if stored else gathered.absent(schema.variables)
    if not kept.all():
        cells = cells.loc[kept[: len(cells)]]
        absent = None if absent is None else absent[kept]

    if not stored:
        schema = replace(schema, codes=learn_codes(cells, given.coding, missing))
    x = schema.values(cells, absent)
    missing.refuse_undeclared(x, schema.variables)
    if given.transform:
        missing.refuse_unmeasured_zeros(x, schema.variables)

    if stored:
        on_disk = OnDisk((int(kept.sum()), len(schema.variables)), stored, np.flatnonzero(kept))
        chunks = (schema.values(chunk) for _, chunk in on_disk.chunks(range(len(on_disk)), schema.variables))
        return replace(schema, transform=learn_transform(given.transform, chunks)), replace(rows, x=on_disk)
    schema = replace(schema, transform=learn_transform(given.transform, np.array_split(x, 1 + x.size // CHUNK)))
    if _is_censored(given):
        schema = _with_given_limits(schema, given.below_limit, x)
    rows = replace(rows, x=schema.transformed(x, cells.index, rows.offset), unmatched=gathered.unmatched)
    return schema.with_limits(rows, absent)


def _is_censored(given: Keywords) -> bool:
    return given.below_limit is not None and given.below_limit is not False


def _with_given_limits(schema: Schema, below_limit: BelowLimit, x: np.ndarray) -> Schema:
    """The `schema` for values `x` whose empty cells lie below limits."""
    transform = schema.transform
    limits = given_limits(below_limit, schema.variables)
    if transform.name and (limits <= 0).any():
        raise DataError("Under a transform, the limits in `below_limit` must be positive.")
    if transform.offset is not None:
        # The usual offset lies near the limit, and would leave no room for the amounts below it.
        transform = replace(transform, offset=transform.offset * np.where((x == 0).any(0), 1, 1e-3))
    return replace(schema, transform=transform, given_limits=transform.forward(limits), library_size=False)


def _on_disk(table: Any, given: Keywords) -> Stored | None:
    """The table's file, if its variables are to stay there."""
    # AnnData reads all of a subset at once, and has its layers in memory already, so those are not streamed.
    if getattr(table, "isbacked", None) is True and not table.is_view and given.layer is None:
        table = BackedRows(Path(table.filename), table.obs, table.var_names, None)
    if not isinstance(table, BackedRows | ParquetRows):
        return None
    if given.samples is not None or given.coding or given.samples_in == "columns":
        raise DataError("A table on disk takes no `samples` or `coding`, and has samples in rows. Read it into memory.")
    if _is_censored(given):
        raise DataError("A table on disk takes no `below_limit`. Read it into memory.")
    if given.layer is not None and isinstance(table, ParquetRows):
        raise DataError("`layer` is for AnnData only.")
    require_unique(table.columns, "column names")
    return table


def _gather(table: Any, stored: Stored | None, study_column: Hashable | None, given: Keywords) -> Gathered:
    """One table with a row for each sample. Of a table on disk, it has only the columns' names."""
    if stored:
        return Gathered(pd.DataFrame(columns=stored.columns), stored.annotations)
    sheet = None if given.samples is None else Sheet(given.samples, given.ignore, given.drop_unlabelled)
    return gather(table, Layout(study_column, given.id, sheet, given.layer, given.samples_in))


def _first_rows(stored: Stored, variables: pd.Index, rows: int) -> pd.DataFrame:
    """About a chunk from the start of the `rows` of a table on disk, however small its parts are."""
    batches = stored.batches(list(variables), 0, min(rows, chunk_rows(len(variables)), MOST_CHECKED))
    return pd.concat([batch for _, batch in batches])


def _learn_labels(
    labels: pd.DataFrame, roles: Roles, missing: MissingCodes, given: Keywords
) -> tuple[Schema, Rows, np.ndarray]:
    """The schema and the rows as far as the studies and covariates go; and which rows of `labels` are kept."""
    study = study_labels(labels, roles.study)
    is_categorical, notes = classify(labels, study, roles, given.categorical, given.numeric)
    literal = find(pd.Index(roles.covariates, tupleize_cols=False), given.categorical, "covariate")

    empty = {} if roles.study is None else {roles.study: blank(study)}
    for name, categorical in is_categorical.items():
        if categorical and name not in literal:
            labels[name] = _numbered_labels(labels[name])
        cells = empty_cells(labels, name, categorical)
        empty[name] = cells if cells[~blank(study)].all() else cells & ~empty_throughout(cells, study)
    if roles.weights is not None:
        empty[roles.weights] = np.isnan(numbers(labels[[roles.weights]], POSITIVE_WEIGHTS)[:, 0])
    kept = ~unlabelled_rows(empty, labels.index, given.drop_unlabelled)
    dropped = labels.index[~kept]
    if len(dropped):
        labels = labels.loc[kept]
        study = study.loc[kept]

    studies = levels(study)
    position = encode(study, studies)
    known = {
        name: learn_levels(labels[name], name in literal) if is_categorical[name] else None for name in is_categorical
    }
    terms = Terms(known, roles.keep, roles.remove)
    values = terms.values(labels)
    numeric = values[[name for name in known if known[name] is None]]
    missing.refuse_undeclared(numeric.to_numpy(), numeric.columns)
    terms = terms.fitted_to(values, position, pd.Series(studies, name=roles.study))
    notes += [unrecorded_note(name, studies[list(places)]) for name, places in terms.unrecorded.items()]

    schema = Schema(
        roles.variables, studies, terms, roles.study, roles.id, roles.weights, missing=missing, notes=tuple(notes)
    )
    if given.reference is not None:
        schema = replace(schema, reference=schema.position(given.reference))
    weight = None if roles.weights is None else positive_numbers(labels[[roles.weights]], "weight", POSITIVE_WEIGHTS)
    offset = None
    if roles.library_size is not None:
        sizes = positive_numbers(labels[[roles.library_size]], "library size", POSITIVE_DEPTHS)
        schema = replace(schema, library_size=roles.library_size, depths=Depths(typical_size=float(np.median(sizes))))
        offset = np.log(sizes / np.median(sizes))
    elif given.library_size is False:
        schema = replace(schema, library_size=False)
    return schema, schema.rows(None, values, position, weight=weight, offset=offset, dropped=dropped), kept


def _numbered_labels(column: pd.Series) -> pd.Series:
    """A column of labels. If they are all numbers, words like "N/A" among them are empty cells, and 2.0 is 2."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column
    values, stray = parse(column)
    if stray.any():
        return column
    return column.astype("Int64") if column.dtype.kind == "f" else column.where(~np.isnan(values))
