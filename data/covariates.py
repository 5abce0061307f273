"""Coding covariates as numbers, in a way that can be repeated on new rows."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from multistudy.data.columns import Names, as_list, blank, encode, find, is_text, levels, loose, numbers, parse
from multistudy.data.errors import DataError

MEND = "If its values are categories, list it under `categorical`."
Term = tuple[Any, ...]  # one column, or those of an interaction


def find_terms(columns: pd.Index, names: Names) -> list[Term]:
    """The terms that `names` stand for. Each is a column, or a formula of columns such as "age + stage*sex"."""
    terms: list[Term] = []
    for name in as_list(names):
        formula = isinstance(name, str) and re.search(r"[+*:~(]", name) and loose(name) not in map(loose, columns)
        terms += [tuple(find(columns, term, "covariate")) for term in (_parse(name) if formula else [[name]])]
    return list(dict.fromkeys(terms))


def _parse(text: str) -> list[list[str]]:
    """A saved fit must hold no code, so a formula may not call functions."""
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    try:
        formula = Formula(text)
    except (FormulaicError, SyntaxError):
        formula = None
    terms = [term.factors for term in formula if term != "1"] if isinstance(formula, SimpleFormula) else []
    if not terms or any(factor.eval_method.value != "lookup" for term in terms for factor in term):
        raise DataError(
            f"The table has no covariate column {text!r}. A formula may join columns with +, : and *, with `backticks` "
            "around odd names. Give a logarithm, a square or a spline as columns of its own."
        )
    return [[factor.expr for factor in term] for term in terms]


def columns_of(terms: Sequence[Term]) -> list[Any]:
    return list(dict.fromkeys(name for term in terms for name in term))


def is_categorical(column: pd.Series) -> bool:
    """Whether a column holds categories. One that is mostly numbers is numeric, with mistakes in it."""
    if column.dtype.kind in "mM":
        raise DataError(f"Covariate {column.name!r} holds dates or times. Give it as a number, such as days. {MEND}")
    if isinstance(column.dtype, pd.CategoricalDtype) or not is_text(column.to_frame())[0]:
        return isinstance(column.dtype, pd.CategoricalDtype)
    values, stray = parse(column)
    return bool(stray.sum() > np.isfinite(values).sum())


@dataclass(frozen=True)
class Terms:
    """The terms whose effects correction keeps, and those whose effects it removes."""

    levels: Mapping[Any, pd.Index | None]  # of each column, or None for a number. The first is the reference.
    keep: Sequence[Term]
    remove: Sequence[Term]
    redundant: Sequence[str] = ()  # columns of `remove` that the studies and the earlier ones determine

    @classmethod
    def learn(
        cls, frame: pd.DataFrame, keep: list[Term], remove: list[Term], categorical: list[Any], literal: list[Hashable]
    ) -> "Terms":
        names = columns_of(keep + remove)
        coding = {name: levels(frame[name], name in literal) if name in categorical else None for name in names}
        for name, found in coding.items():
            if found is not None and not 1 < len(found) <= max(len(frame) // 2, 2):
                raise DataError(
                    f"Covariate {name!r} has {len(found):,} categories in {len(frame):,} rows, so its effect "
                    "can't be estimated. Leave it out, merge its categories, or give it as a plain number."
                )
        return cls(coding, keep, remove)

    def values(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Each covariate as a number, or as its position among its levels."""
        columns = {
            name: numbers(frame[[name]], MEND)[:, 0] if known is None else encode(frame[name], known)
            for name, known in self.levels.items()
        }
        return pd.DataFrame(columns, frame.index, dtype=float)

    def design(self, values: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        """A column for each number, and one like `stage[T.II]` for each later level; and which are to be removed."""
        if not self.levels:
            return values, np.zeros(0, bool)
        from formulaic import model_matrix

        # Formulaic sees only stand-ins, so no name or label can be taken for code.
        names, table = list(self.levels), {}
        for i, (name, known) in enumerate(self.levels.items()):
            column = values[name].to_numpy()
            table[f"c{i}"] = column if known is None else pd.Categorical(column.astype(int), range(len(known)))
        formulas = [":".join(f"c{names.index(name)}" for name in term) for term in [*self.keep, *self.remove]]
        matrix = model_matrix("+".join(formulas), pd.DataFrame(table), context={})

        def spell(match: re.Match[str]) -> str:
            name, known = list(self.levels.items())[int(match[1])]
            return str(name) if known is None else f"{name}[{match[2] or ''}{known[int(match[3])]}]"

        labels = pd.Index([re.sub(r"c(\d+)(?:\[(T\.)?(\d+)\])?", spell, column) for column in matrix.columns])
        removed = np.zeros(len(labels), bool)
        for term, places in matrix.model_spec.term_indices.items():
            removed[places] = any(term == formula for formula in formulas[len(self.keep) :])
        used = np.flatnonzero(~labels.isin(self.redundant))[1:]  # the first is the intercept
        return pd.DataFrame(np.asarray(matrix, float)[:, used], values.index, labels[used]), removed[used]

    def pruned(self, values: pd.DataFrame, study: np.ndarray) -> "Terms":
        """Plates that are nested in sites can't be told apart from them, and need not be, as both are removed."""
        if not self.remove:
            return self
        design, removed = self.design(values)
        columns, basis, redundant = design.loc[:, removed], np.zeros((len(design), 0)), []
        for name, column in (columns - columns.groupby(study).transform("mean")).items():
            left = column.to_numpy() - basis @ (basis.T @ column.to_numpy())
            if np.linalg.norm(left) <= 1e-9 * np.linalg.norm(columns[name]):
                redundant.append(str(name))
            else:
                basis = np.c_[basis, left / np.linalg.norm(left)]
        return replace(self, redundant=redundant)


def lacking(column: pd.Series, categorical: bool) -> np.ndarray:
    """The rows with no value in a covariate or a column of labels."""
    return blank(column) if categorical else np.isnan(numbers(column.to_frame(), MEND)[:, 0])
