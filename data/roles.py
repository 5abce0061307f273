"""Which columns of a table are the study, the IDs, the covariates and the variables."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import pandas as pd

from multistudy.data.columns import Names, find
from multistudy.data.errors import DataError, listing
from multistudy.data.formulas import Term, columns_of, find_terms, term_name


class Roles(NamedTuple):
    """The columns in each role, spelled as in the table."""

    study: Hashable | None
    id: Hashable | None
    weights: Hashable | None
    library_size: Hashable | None
    keep: list[Term]
    remove: list[Term]
    variables: pd.Index

    @property
    def covariates(self) -> list[Any]:
        """The columns that the terms use, other than the study's."""
        return [name for name in columns_of(self.keep + self.remove) if name != self.study]


def assign(columns: pd.Index, annotations: pd.Index, covariates: Names, remove: Names, **named: Names) -> Roles:
    """Give each of the `columns` its role.

    `named` has the `study`, `id`, `weights`, `library_size`, `ignored` and `variable` columns.
    `annotations` are variables only if named so.
    """
    found = {role: find(columns, names, role) for role, names in named.items()}
    single = "study", "id", "weights", "library_size"
    for role in single:
        if len(found[role]) > 1:
            raise DataError(f"`{role}` takes one column, not {listing(found[role])}. Join them into one.")
    study = next(iter(found["study"]), None)

    kept = find_terms(columns, covariates)
    removed = [term for term in find_terms(columns, remove) if set(term) != {study}]  # studies are removed anyway
    spelled = [sorted(map(str, term)) for term in removed]
    if both := [term_name(term) for term in kept if sorted(map(str, term)) in spelled]:
        raise DataError(f"{listing(both)} can't be both kept and removed. List each once.")

    in_terms = [name for name in columns_of(kept + removed) if name != study or name in columns_of(kept)]
    taken = pd.Index([name for names in [*found.values(), in_terms] for name in names], tupleize_cols=False)
    if not taken.is_unique:
        raise DataError(f"Each column takes one role, but {listing(taken[taken.duplicated()])} got two.")
    others = columns[~columns.isin([*taken, *annotations])]
    variables = others if named["variable"] is None else pd.Index(found["variable"])
    if variables.empty:
        raise DataError(f"No column is left to model. The table has {listing(columns, 8)}.")
    one_each = {role: next(iter(found[role]), None) for role in single}
    return Roles(**one_each, keep=kept, remove=removed, variables=variables)
