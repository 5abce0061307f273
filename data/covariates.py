"""Coding covariates as numbers, in a way that can be repeated on new rows."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .columns import blank, encode, is_text, levels, numbers, parse
from .errors import DataError

MEND = "If its values are categories, list it under `categorical`."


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
    """Each covariate's levels, or None for a numeric one. The first level is the reference."""

    levels: Mapping[Any, pd.Index | None]

    @classmethod
    def learn(cls, frame: pd.DataFrame, categorical: list[Hashable], literal: list[Hashable]) -> "Terms":
        coding = {name: levels(frame[name], name in literal) if name in categorical else None for name in frame.columns}
        for name, found in coding.items():
            if found is not None and not 1 < len(found) <= max(len(frame) // 2, 2):
                raise DataError(
                    f"Covariate {name!r} has {len(found):,} categories in {len(frame):,} rows, so its effect "
                    "can't be estimated. Leave it out, merge its categories, or give it as a plain number."
                )
        return cls(coding)

    def apply(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The design: a column for each number, and one like `stage[T.II]` for each later level."""
        terms = {}
        for name, known in self.levels.items():
            if known is None:
                terms[str(name)] = numbers(frame[[name]], MEND)[:, 0]
            else:
                names = [f"{name}[T.{level}]" for level in known[1:]]
                terms |= dict(zip(names, _contrasts(encode(frame[name], known), len(known)).T, strict=True))
        return pd.DataFrame(terms, index=frame.index, dtype=float)


def _contrasts(codes: np.ndarray, size: int) -> np.ndarray:
    from formulaic.transforms.contrasts import TreatmentContrasts

    return np.asarray(TreatmentContrasts().get_coding_matrix(list(range(size))), float)[codes]


def lacking(column: pd.Series, categorical: bool) -> np.ndarray:
    """The rows with no value in a covariate or a column of labels."""
    return blank(column) if categorical else np.isnan(numbers(column.to_frame(), MEND)[:, 0])
