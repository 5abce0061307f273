"""What a reader is told about a file's columns before it reads them."""

from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import pandas as pd

from multistudy.data.columns import Names, as_list, loose
from multistudy.data.formulas import columns_of, written_terms


class Hints(NamedTuple):
    """The roles that the user gave. Names that the file lacks are left for `Studies` to report."""

    labels: Collection[Hashable] = ()  # the study and the IDs, which mark the header
    ids: Collection[Hashable] = ()  # the IDs alone
    literal: Collection[Hashable] = ()  # other columns to take exactly as written
    terms: Collection[Hashable] = ()  # covariates, or formulas of them
    numeric: Collection[Hashable] = ()  # covariates that are known to be numbers
    variables: Names = None
    answers: Collection[str] = ()  # those that the variables' coding names, in their plain spelling
    missing: Collection[Any] = ()  # the declared missing codes, of any column
    as_text: bool = False  # whether any column may hold labels, so that none is parsed as numbers yet
    matrix: bool = False  # whether the first column names the rows
    sample_sheet: bool = False  # whether the file is one, so that even an index of 0, 1, 2, … may hold IDs

    @property
    def codes_blanks(self) -> bool:
        """Whether the coding tells empty cells from those that say NA."""
        return "" in self.answers or "na" in self.answers

    def covariates(self, columns: pd.Index) -> list[Any]:
        """Those of the `columns` that the terms use."""
        return among(columns, columns_of(written_terms(columns, self.terms)))

    def named(self, columns: pd.Index) -> list[Any]:
        """Those of the `columns` that have been given any role."""
        return among(columns, [*self.labels, *self.literal, *self.covariates(columns), *as_list(self.variables)])


def among(columns: pd.Index, names: Iterable[Hashable]) -> list[Any]:
    """Those of the `columns` that have one of the `names`, in any letter case."""
    wanted = set(map(loose, names))
    return [column for column in columns if loose(column) in wanted]
