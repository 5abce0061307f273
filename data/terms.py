"""The design matrix: covariates coded as numbers, in a way that can be repeated on new rows."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from multistudy.data.columns import blank, encode, numbers
from multistudy.data.formulas import Term

LIST_AS_CATEGORICAL = "If its values are categories, list it under `categorical`."
Levels = Mapping[Any, pd.Index | None]


class Multiplicand(NamedTuple):
    """A covariate's part in a column of the design: the indicator of one of its levels, or else a power of it."""

    covariate: Hashable
    level: int | None = None
    power: int = 1


class DesignColumn(NamedTuple):
    """A column of the design matrix: a product of covariates, in all studies or centred within one."""

    name: str
    product: tuple[Multiplicand, ...]
    removed: bool
    study: int | None = None  # the only study in which it is not zero
    center: float = 0.0  # its mean in that study


@dataclass(frozen=True, eq=False)
class Terms:
    """The covariates, and the columns of the design matrix that they make.

    Attributes
    ----------
    levels : dict
        Each covariate's categories, of which the first is the baseline; or None for a number.
    keep, remove : list of tuple
        The terms whose effects correction keeps, and those whose effects it removes. Each is a tuple of columns,
        which `term_name` spells. A term to remove may include the study column, and then has an effect in each study.
    columns : list of DesignColumn
        The columns of the design matrix.
    averages : dict
        Each covariate's level frequencies, or the means of its first, second, … powers. They stand in for it in a
        study that never recorded it.
    unrecorded : dict
        For such covariates, the positions of those studies.
    """

    levels: Levels
    keep: Sequence[Term]
    remove: Sequence[Term]
    columns: Sequence[DesignColumn] = ()
    averages: Mapping[Any, Sequence[float]] = field(default_factory=dict)
    unrecorded: Mapping[Any, Sequence[int]] = field(default_factory=dict)

    @property
    def removed(self) -> np.ndarray:
        """Which columns of the design matrix come from the terms to remove."""
        return np.array([column.removed for column in self.columns], bool)

    @property
    def within_studies(self) -> list[Term]:
        """The terms to remove that have an effect of their own in each study."""
        return [term for term in self.remove if any(name not in self.levels for name in term)]

    def values(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Each covariate of `frame` as a number, or as its position among its levels; NaN where it is empty."""
        columns = {}
        for name, known in self.levels.items():
            if known is None:
                columns[name] = numbers(frame[[name]], LIST_AS_CATEGORICAL)[:, 0]
            else:
                labels: Any = frame[name]
                recorded = ~blank(labels)
                columns[name] = np.full(len(frame), np.nan)
                columns[name][recorded] = encode(labels[recorded], known)
        return pd.DataFrame(columns, frame.index, dtype=float)

    def design(self, values: pd.DataFrame, study: np.ndarray) -> pd.DataFrame:
        """The design matrix of rows with these covariate `values`, whose studies have the positions `study`."""
        covariates = {name: values[name].to_numpy() for name in self.levels}
        matrix = np.ones((len(values), len(self.columns)), order="F")
        for column, cells in zip(self.columns, matrix.T, strict=True):
            for part in column.product:
                cells *= self._evaluate(part, covariates[part.covariate])
            if column.study is not None:
                cells[:] = np.where(study == column.study, cells - column.center, 0)
        return pd.DataFrame(matrix, values.index, [column.name for column in self.columns], copy=False)

    def _evaluate(self, part: Multiplicand, values: np.ndarray) -> np.ndarray:
        cells = values**part.power if part.level is None else values == part.level
        empty = np.isnan(values)
        if not empty.any():
            return cells
        average = self.averages[part.covariate][part.power - 1 if part.level is None else part.level]
        return np.where(empty, average, cells)

    def fitted_to(self, values: pd.DataFrame, study: np.ndarray, studies: pd.Series) -> Self:
        """These terms with their columns, averages and unrecorded covariates, learnt from the training rows.

        `values` are the rows' covariates and `study` their positions in `studies`, which is named after its column.
        """
        within = self.within_studies
        terms = replace(
            self,
            columns=lay_out(self.levels, self.keep, [term for term in self.remove if term not in within]),
            averages={name: self._averages(name, values[name].dropna().to_numpy()) for name in self.levels},
            unrecorded={
                name: np.unique(study[column.isna()]).tolist() for name, column in values.items() if column.hasnans
            },
        )
        columns = [*terms.columns, *terms._columns_within_studies(values, study, studies)]
        return replace(terms, columns=columns)._without_redundant(values, study)

    def _averages(self, name: Hashable, values: np.ndarray) -> list[float]:
        known = self.levels[name]
        if known is not None:
            return (np.bincount(values.astype(int), minlength=len(known)) / len(values)).tolist()
        highest = max(term.count(name) for term in [*self.keep, *self.remove])
        return [float(np.mean(values**power)) for power in range(1, highest + 1)]

    def _columns_within_studies(
        self, values: pd.DataFrame, study: np.ndarray, studies: pd.Series
    ) -> list[DesignColumn]:
        """A copy of a term's columns for each study. Each is centred there, so it leaves the study's mean alone."""
        bare = [tuple(name for name in term if name in self.levels) for term in self.within_studies]
        columns = lay_out(self.levels, [], bare)
        centers = replace(self, columns=columns).design(values, study).groupby(study).mean().to_numpy()
        return [
            column._replace(name=f"{column.name}:{studies.name}[{label}]", study=s, center=float(centers[s, c]))
            for c, column in enumerate(columns)
            for s, label in enumerate(studies)
        ]

    def _without_redundant(self, values: pd.DataFrame, study: np.ndarray) -> Self:
        """Leave out the columns to remove that the studies and earlier such columns determine.

        Plates that are nested in sites can't be told apart from them, and need not be, as both are removed.
        """
        if not self.remove:
            return self
        candidates = [column for column in self.columns if column.removed]
        design = replace(self, columns=candidates).design(values, study)
        centered = (design - design.groupby(study).transform("mean")).to_numpy()
        sizes = np.linalg.norm(design, axis=0) + np.abs([column.center for column in candidates])
        basis = np.zeros(centered.T.shape)  # orthonormal, by Gram–Schmidt
        rank = 0
        redundant = set()
        for column, cells, size in zip(candidates, centered.T, sizes, strict=True):
            residual = cells - basis[:rank].T @ (basis[:rank] @ cells)
            if np.linalg.norm(residual) <= 1e-9 * size:
                redundant.add(column)
            else:
                basis[rank] = residual / np.linalg.norm(residual)
                rank += 1
        return replace(self, columns=[column for column in self.columns if column not in redundant])


def lay_out(levels: Levels, keep: Sequence[Term], remove: Sequence[Term]) -> list[DesignColumn]:
    """The columns that the terms need beside an intercept, with names like `age`, `age^2` and `stage[T.II]`."""
    if not keep and not remove:
        return []
    from formulaic import model_matrix

    # Formulaic sees only stand-ins, so no name or label can be taken for code. c3p2 is covariate 3 to the power 2.
    names = list(levels)
    table: dict[str, Any] = {}
    formulas = []
    for term in [*keep, *remove]:
        stand_ins = {f"c{names.index(name)}p{power}": levels[name] for name, power in Counter(term).items()}
        formulas.append(":".join(stand_ins))
        for stand_in, known in stand_ins.items():
            table[stand_in] = [1.0] if known is None else pd.Categorical([0], range(len(known)))
    layout = model_matrix("+".join(formulas), pd.DataFrame(table), context={}).model_spec

    columns = []
    for term, places in layout.term_indices.items():
        removed = any(term == formula for formula in formulas[len(keep) :])
        for place in places if term != "1" else ():
            parts = [_read_stand_in(text, names, levels) for text in layout.column_names[place].split(":")]
            labels, product = zip(*parts, strict=True)
            columns.append(DesignColumn(":".join(labels), product, removed))
    return columns


def _read_stand_in(text: str, names: list[Any], levels: Levels) -> tuple[str, Multiplicand]:
    """The label and the meaning of one part of a column name from Formulaic, such as c0p1[T.2]."""
    place, power, *level = map(int, re.findall(r"\d+", text))
    name = names[place]
    known = levels[name]
    if known is None:
        return str(name) if power == 1 else f"{name}^{power}", Multiplicand(name, power=power)
    return f"{name}[{'T.' if '[T.' in text else ''}{known[level[0]]}]", Multiplicand(name, level[0])
