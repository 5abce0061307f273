"""Turning answers into numbers, and checking that items are binary."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from multistudy.data.columns import MISSING, find, is_text, refuse_cells, spelling
from multistudy.data.errors import DataError, listing
from multistudy.data.missing import MissingCodes

Codes = dict[str, float]  # from an answer's plain spelling to its number
WORDS: tuple[Codes, ...] = ({"no": 0, "yes": 1}, {"n": 0, "y": 1}, {"false": 0, "true": 1})
EMPTY = {spelling(word) for word in MISSING}
GIVE_CODING = "Say what each answer means, such as coding={1: 1, 2: 0, 9: None} (--coding 1=1,2=0,9=)."


def learn_codes(cells: pd.DataFrame, coding: Mapping[Any, Any] | None, missing: MissingCodes) -> dict[Hashable, Codes]:
    """The codes of each column that has any: those of `coding`, for all columns or by column, or else yes and no."""
    if coding and not _is_by_column(coding):
        coding = dict.fromkeys(cells.columns, coding)
    codes: dict[Hashable, Codes] = {}
    text = cells.loc[:, is_text(cells)]
    for (name, column), declared in zip(text.items(), missing.in_variables(text).T, strict=True):
        found = {spelling(answer) for answer in column[~declared].dropna().unique()[:20]} - EMPTY
        if words := next((words for words in WORDS if found and found <= words.keys()), None):
            codes[name] = words
    for name, given in zip(find(cells.columns, coding, "variable"), (coding or {}).values(), strict=True):
        try:
            codes[name] = {_plain(answer): np.nan if code is None else float(code) for answer, code in given.items()}
        except (TypeError, ValueError) as error:
            raise DataError(f"A coding maps each answer to a number or None, unlike {given!r}.") from error
    return codes


def answers_of(coding: Mapping[Any, Any]) -> set[str]:
    """Every answer that a `coding`, for all columns or by column, gives a meaning to."""
    parts = list(coding.values()) if _is_by_column(coding) else [coding]
    return {_plain(answer) for part in parts for answer in part}


def _is_by_column(coding: Mapping[Any, Any]) -> bool:
    return all(isinstance(value, Mapping) for value in coding.values())


def _plain(answer: Any) -> str:
    """An answer's plain spelling. None and NaN are the empty answer."""
    return "" if pd.isna(answer) else spelling(answer)


def apply_codes(cells: pd.DataFrame, codes: Mapping[Hashable, Codes], empty_too: bool) -> pd.DataFrame:
    """`cells` with the coded columns as numbers. With `empty_too`, an empty cell is the answer ""."""
    cells = cells.copy() if codes else cells
    for name in cells.columns.intersection(pd.Index(list(codes), tupleize_cols=False)):
        places, answers = pd.factorize(cells[name])  # an empty cell's place is −1
        known = dict.fromkeys(EMPTY, np.nan) | codes[name]
        spelled = [_known_spelling(answer, known) for answer in answers]
        unknown = np.array([*(answer not in known for answer in spelled), False])[places]
        refuse_cells(cells[[name]], unknown[:, None], f"not among the answers {listing(codes[name])}", GIVE_CODING)
        values = [known[answer] for answer in spelled]
        cells[name] = np.array([*values, known[""] if empty_too else np.nan], float)[places]
    return cells


def _known_spelling(answer: Any, known: Codes) -> str:
    """An answer's plain spelling; or, if that is not `known`, that of its number, so that "1E+00" and "01" are "1"."""
    text = spelling(answer)
    with suppress(ValueError):
        return text if text in known else spelling(float(text))
    return text


def binary(x: np.ndarray, items: pd.Index, signed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Items coded 0/1 or −1/+1, as 0/1; and which of them are `signed`, unless that is given."""
    signed = (x == -1).any(0) & ~(x == 0).any(0) if signed is None else signed
    if (wrong := ~(np.isnan(x) | (x == 1) | (x == np.where(signed, -1, 0))).all(0)).any():
        column = x[:, wrong.argmax()]
        values = ", ".join(f"{value:g}" for value in np.unique(column[~np.isnan(column)])[:6])
        raise DataError(
            f"These items aren't 0/1, yes/no or −1/+1: {listing(items[wrong])}. The first has {values}. {GIVE_CODING}"
        )
    return x.clip(0), signed
