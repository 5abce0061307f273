"""Which columns of a table are the study, the IDs, the covariates and the variables."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import pandas as pd

from multistudy.data.columns import Names, find
from multistudy.data.covariates import Term, columns_of, find_terms
from multistudy.data.errors import DataError, listing


class Roles(NamedTuple):
    study: Hashable | None
    id: Hashable | None
    keep: list[Term]
    remove: list[Term]
    variables: pd.Index

    @property
    def covariates(self) -> list[Any]:
        return columns_of(self.keep + self.remove)


def assign(columns: pd.Index, annotations: pd.Index, covariates: Names, remove: Names, **named: Names) -> Roles:
    """`named` has the `study`, `id`, `ignored` and `variable` columns. `annotations` are variables only if named so."""
    kept, removed = find_terms(columns, covariates), find_terms(columns, remove)
    if both := [":".join(map(str, term)) for term in kept if set(term) in map(set, removed)]:
        raise DataError(f"{listing(both)} can't be both kept and removed. List each once.")
    found = {role: find(columns, names, role) for role, names in named.items()}
    for role in "study", "id":
        if len(found[role]) > 1:
            raise DataError(f"`{role}` takes one column, not {listing(found[role])}. Join them into one.")
    taken = pd.Index(
        [name for names in [*found.values(), columns_of(kept + removed)] for name in names], tupleize_cols=False
    )
    if not taken.is_unique:
        raise DataError(f"Each column takes one role, but {listing(taken[taken.duplicated()])} got two.")
    others = columns[~columns.isin([*taken, *annotations])]
    variables = others if named["variable"] is None else pd.Index(found["variable"])
    if variables.empty:
        raise DataError(f"No column is left to model. The table has {listing(columns, 8)}.")
    return Roles(next(iter(found["study"]), None), next(iter(found["id"]), None), kept, removed, variables)
