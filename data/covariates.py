"""Deciding whether each covariate is a number or a set of categories."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from multistudy.data.columns import Names, blank, find, is_text, levels, numbers, parse
from multistudy.data.errors import DataError, listing
from multistudy.data.formulas import columns_of
from multistudy.data.roles import Roles
from multistudy.data.terms import LIST_AS_CATEGORICAL

FEW = 12  # so many whole numbers may well be labels


def classify(
    frame: pd.DataFrame, study: pd.Series, roles: Roles, categorical: Names, numeric: Names
) -> tuple[dict[Any, bool], list[str]]:
    """Whether each covariate is categorical; and notes on those whole numbers that could be read either way."""
    names = pd.Index(roles.covariates, tupleize_cols=False)
    categorical = find(names, categorical, "covariate")
    raised = [name for term in roles.keep + roles.remove for name in term if term.count(name) > 1]
    numeric = find(names, numeric, "covariate") + raised
    if both := [name for name in categorical if name in numeric]:
        raise DataError(f"{listing(both)} can't be `categorical`, and also be `numeric` or have a power. Choose one.")

    kinds = {}
    notes = []
    for name in roles.covariates:
        kinds[name] = name in categorical or (name not in numeric and _holds_categories(frame[name]))
        if kinds[name] or name in numeric or frame[name].dtype.kind == "b":
            continue
        values = pd.Series(numbers(frame[[name]], LIST_AS_CATEGORICAL)[:, 0], study.index)
        distinct = values.nunique()
        if (values % 1 > 0).any() or not 1 < distinct <= values.count() / 2:
            continue
        removed = name not in columns_of(roles.keep)
        if removed and _are_labels(values, study):
            kinds[name] = True
            notes.append(f"Read {name!r} as {distinct:,} labels. For a slope, list it under `numeric`.")
        elif distinct > 2 and (distinct <= FEW or (removed and _counts_within_studies(values, study).mean() >= 2)):
            notes.append(
                f"Read {name!r} as a number, with one slope over its {distinct:,} values. {LIST_AS_CATEGORICAL}"
            )
    return kinds, notes


def _holds_categories(column: pd.Series) -> bool:
    """Whether a column's type or words make it categorical. One that is mostly numbers is numeric, with mistakes."""
    if column.dtype.kind in "mM":
        raise DataError(
            f"Covariate {column.name!r} holds dates or times. Give it as a number, such as days. {LIST_AS_CATEGORICAL}"
        )
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if not is_text(column.to_frame())[0]:
        return False
    values, stray = parse(column)
    return bool(stray.sum() > np.isfinite(values).sum())


def _counts_within_studies(values: pd.Series, study: pd.Series) -> pd.Series:
    """How many rows have each pair of a value and a study that occurs."""
    return pd.DataFrame({"value": values.to_numpy(), "study": pd.factorize(study)[0]}).dropna().value_counts()


def _are_labels(values: pd.Series, study: pd.Series) -> bool:
    """Whether whole numbers name things such as plates, unlike an order of injection or an age.

    They must repeat within studies. More than a few must also look like plates: numbered from 0 or 1, or each in one
    study, or mostly of one size, or large and not many.
    """
    cells = _counts_within_studies(values, study)
    sizes = values.value_counts()
    if len(sizes) <= FEW:
        return bool(cells.mean() > 1.2)
    numbered = values.min() in (0, 1) and values.max() <= 2 * len(sizes)
    nested = study.nunique() > 1 and len(cells) == len(sizes)
    alike = sizes.value_counts().max() > len(sizes) / 2
    full = len(sizes) <= 2 * FEW and cells.mean() >= 20  # then labels cost next to nothing, whatever they are
    return bool(cells.mean() >= 4 and (numbered or nested or alike or full))


def learn_levels(column: pd.Series, literal: bool) -> pd.Index:
    """A categorical covariate's levels. Those that differ only in spelling are refused, unless they are `literal`."""
    found = levels(column[~blank(column)], literal)
    if not 1 < len(found) <= max(len(column) // 2, 2):
        raise DataError(
            f"Covariate {column.name!r} has {len(found):,} categories in {len(column):,} rows, so its effect "
            "can't be estimated. Leave it out, merge its categories, or give it as a plain number."
        )
    return found


def empty_cells(frame: pd.DataFrame, name: Hashable, categorical: bool) -> np.ndarray:
    """Which rows have no value in the covariate `name`."""
    return blank(frame[name]) if categorical else np.isnan(numbers(frame[[name]], LIST_AS_CATEGORICAL)[:, 0])
