"""Finding a table's columns by name, and reading them as labels or as numbers."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from multistudy.data.errors import DataError, count, listing

Names = Hashable | Iterable[Hashable] | None
MISSING = ("", "NA", "N/A", "#N/A", "NaN", "NULL", "None", "<NA>", ".")  # in a column of numbers, in any case
LARGEST = 1e100  # squares and their sums must stay finite
NOT_A_VARIABLE = (
    "Name a column that isn't a variable as `study`, `id`, a covariate or under `ignore`; for answers, give a `coding`."
)


def as_list(names: Names) -> list[Any]:
    """Nothing, one name or several, as a list."""
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def loose(name: object) -> str:
    """A name without the differences of case and spacing that people don't intend."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def spelling(label: object) -> str:
    """A label's `loose` form, without the marks that a number or a last word may pick up: "+1.0" is "1"."""
    return re.sub(r"^\+(?=\d)|(?<=\d)\.0+$|(?<=\w)[.\x00]+$", "", loose(label).replace("−", "-"))


def match(columns: pd.Index, names: Names) -> np.ndarray:
    """Where each of the `names` is in `columns`: exactly, or else by the only loose match; or −1."""
    wanted = pd.Index(as_list(names), tupleize_cols=False)
    places = columns.get_indexer(wanted)
    if (places >= 0).all():
        return places
    spellings = defaultdict(list)
    for place, column in enumerate(columns):
        spellings[loose(column)].append(place)
    taken = set(places.tolist())  # "Aa" does not stand in for a lacking "AA" if it is wanted itself
    for i in np.flatnonzero(places < 0):
        found = spellings[loose(wanted[i])]
        if len(found) == 1 and found[0] not in taken:
            places[i] = found[0]
    return places


def find(columns: pd.Index, names: Names, role: str) -> list[Any]:
    """The `columns` that `names` refer to. A name that matches none is refused, as a column in that `role`."""
    wanted = as_list(names)
    places = match(columns, wanted)
    if absent := [name for name, place in zip(wanted, places, strict=True) if place < 0]:
        close = difflib.get_close_matches(str(absent[0]), [str(column) for column in columns])
        hint = f"Did you mean {listing(close)}?" if close else f"The columns are {listing(columns, 8)}."
        raise DataError(f"The table has no {role} column {listing(absent)}. {hint}")
    return columns[places].tolist()


def require_unique(labels: pd.Index, what: str) -> None:
    """Refuse `labels` that repeat. `what` says what they are, such as "IDs"."""
    if not labels.is_unique:
        repeated = labels[labels.duplicated()].unique()
        raise DataError(f"These {what} appear more than once: {listing(repeated)}. Rename or remove the copies.")


def blank(column: pd.Series) -> np.ndarray:
    """Where a column of labels has none. "NA" and "None" are labels like any other."""
    codes, found = pd.factorize(column)
    return np.array([*(not str(label).strip() for label in found), True])[codes]


def levels(column: pd.Series, literal: bool = False) -> pd.Index:
    """The labels in use: in a categorical's own order, or else in their `natural` one.

    Labels that differ only in spelling are taken for a slip, unless they are `literal`.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        found = list(column.cat.remove_unused_categories().cat.categories)
    else:
        found = sorted(column.unique(), key=natural)
    alike = defaultdict(list)
    for label in found:
        alike[str(label) if literal else spelling(label)].append(label)
    if twins := [" and ".join(map(repr, group)) for group in alike.values() if len(group) > 1]:
        raise DataError(
            f"Column {column.name!r} has labels that differ only in spelling: {'; '.join(twins[:5])}. "
            "Spell them alike, give them clearly different names, or list a covariate under `categorical`."
        )
    return pd.Index(found, tupleize_cols=False)


def natural(label: object) -> tuple[float, list[int | str], str]:
    """A key that sorts "s2" before "s10"."""
    text = str(label)
    number = float(text) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) else np.inf
    return number, [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", loose(text)))], text


def locate(column: pd.Series, known: pd.Index) -> np.ndarray:
    """Each label's position in `known`, or −1. A batch 1 from a frame matches a batch "1" from a file."""
    codes, found = pd.factorize(column)
    exact = {str(label): i for i, label in enumerate(known)}
    alike = {spelling(label): i for i, label in enumerate(known)}
    if len(alike) < len(exact):  # spelling tells some levels apart
        alike = {}
    return np.array([*(exact.get(str(label), alike.get(spelling(label), -1)) for label in found), -1], int)[codes]


def encode(column: pd.Series, known: pd.Index) -> np.ndarray:
    """Each label's position in `known`. Labels that are not there are refused."""
    if ((places := locate(column, known)) < 0).any():
        raise DataError(
            f"Column {column.name!r} has {listing(column[places < 0].unique())}, which the fit never saw; it knows "
            f"{listing(known)}. Leave those rows out, or fit again with them."
        )
    return places


def parse(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Cells of any type as floats, and which of them hold something that is not a number."""
    text = cells.astype(object).map(lambda cell: int(cell) if isinstance(cell, bool | np.bool_) else cell)
    text = text.astype(str).str.normalize("NFKC").str.strip().str.replace("−", "-")
    values = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)
    missing = cells.isna() | text.str.casefold().isin([word.casefold() for word in MISSING])
    return values, np.isnan(values) & ~missing.to_numpy()


def is_text(frame: pd.DataFrame) -> np.ndarray:
    """Which columns are not stored as real numbers."""
    return np.array([dtype.kind not in "fiub" for dtype in frame.dtypes], bool)


def numbers(frame: pd.DataFrame, fix: str) -> np.ndarray:
    """The frame as floats, with NaN in empty cells. `fix` says what to do about a column of words."""
    text = is_text(frame)
    if text.any():
        values, stray = np.empty(frame.shape), np.zeros(frame.shape, bool)
        values[:, ~text] = frame.loc[:, ~text].to_numpy(float, na_value=np.nan)
        parsed = parse(pd.Series(frame.loc[:, text].to_numpy(object).ravel(), dtype=object))
        values[:, text], stray[:, text] = (part.reshape(len(frame), -1) for part in parsed)
        if (words := stray.any(0) & np.isnan(values).all(0)).any():
            example = frame.iat[int(stray[:, words.argmax()].argmax()), int(words.argmax())]
            raise DataError(
                f"These columns hold text, not numbers: {listing(frame.columns[np.flatnonzero(words)])}. "
                f"The first has {str(example)[:100]!r}. {fix}"
            )
        refuse_cells(frame, stray, "not a number", f"Correct or empty each. {fix}")
    else:
        values = frame.to_numpy(float, na_value=np.nan)
    if values.size and max(np.fmax.reduce(values, None), -np.fmin.reduce(values, None)) > LARGEST:
        refuse_cells(frame, abs(values) > LARGEST, "infinite or too large", "Correct or empty each.")
    return values


def refuse_cells(frame: pd.DataFrame, bad: np.ndarray, fault: str, fix: str) -> None:
    """Raise an error that locates the first few `bad` cells, if there are any."""
    if bad.any():
        places = [
            f"{str(frame.iat[i, j])!r} in row {str(frame.index[i])!r}, column {str(frame.columns[j])!r}"
            for i, j in np.argwhere(bad)[:3].tolist()
        ]
        raise DataError(f"{count(int(bad.sum()), 'cell is', 'cells are')} {fault}: {'; '.join(places)}. {fix}")
