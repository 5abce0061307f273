"""The files of SPSS, Stata and SAS, with their value labels and their declared missing codes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from multistudy.data.answers import WORDS
from multistudy.data.columns import spelling
from multistudy.data.io.hints import Hints, among
from multistudy.data.sheets import numbered

READERS = {
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".dta": "read_dta",
    ".xpt": "read_xport",
    ".sas7bdat": "read_sas7bdat",
}


def read_statistical(path: Path, hints: Hints, encoding: str | None) -> pd.DataFrame:
    """A file's table. Values that the file declares missing are empty cells.

    Studies and covariates get their value labels. Variables keep their numbers, unless the labels are yes and no, or
    are the answers of a coding.
    """
    import pyreadstat

    options: dict[str, Any] = {} if encoding is None else {"encoding": encoding}
    read = getattr(pyreadstat, READERS[path.suffix.lower()])
    table, metadata = read(str(path), **options)
    labels = among(table.columns, [*hints.labels, *hints.literal])
    covariates = [name for name in hints.covariates(table.columns) if name not in among(table.columns, hints.numeric)]
    ids = among(table.columns, hints.ids)

    for name in {*labels, *metadata.variable_value_labels}:
        column = table[name]
        # A code under `missing` keeps its number, by which it will be recognised.
        meanings = {
            v: text for v, text in metadata.variable_value_labels.get(name, {}).items() if v not in hints.missing
        }
        values = [value for value in column.dropna().unique() if value not in hints.missing]
        found = {spelling(meanings.get(value, value)) for value in values}
        all_labelled = all(value in meanings for value in values)
        if name in labels:
            table[name] = _labelled(column, {} if name in ids else meanings)
        elif all_labelled and (name in covariates or _are_answers(found, hints)):
            table[name] = _labelled(column, meanings)

    if hints.codes_blanks and path.suffix.lower() not in (".por", ".xpt"):
        # A declared code is no empty answer. Portable files can't show which is which.
        declared = table.isna() & read(str(path), user_missing=True, **options)[0].notna()
        table = table.astype(dict.fromkeys(table.columns[declared.any()], object))
        for name in table.columns[declared.any()].difference([*labels, *hints.covariates(table.columns)]):
            table[name] = table[name].mask(declared[name], "<NA>")
    return numbered(table)


def _are_answers(labels: set[str], hints: Hints) -> bool:
    """Whether a variable's value `labels` are all answers of its coding or, without one, yes and no."""
    known = [set(hints.answers)] if hints.answers else [set(words) for words in WORDS]
    return any(labels <= answers for answers in known)


def _labelled(column: pd.Series, meanings: Mapping[Any, str]) -> pd.Series:
    """A column's values as their labels, in the order of their codes. These files store the number 7 as 7.0."""
    names = {}
    for value in sorted(column.dropna().unique()):
        names[value] = meanings.get(value, int(value) if isinstance(value, float) and value.is_integer() else value)
    if not meanings:
        return column.astype("Int64") if all(isinstance(name, int) for name in names.values()) else column
    texts = {value: str(name) for value, name in names.items()}
    return column.map(texts).astype(pd.CategoricalDtype(list(dict.fromkeys(texts.values()))))
