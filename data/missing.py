"""Values that stand for "missing": those that the user declares, and the refusal of likely ones that are not."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from multistudy.data.columns import as_list, find, is_text, parse, spelling
from multistudy.data.errors import DataError, count, listing

Code = float | str
Missing = Code | Iterable[Code] | Mapping[Any, Code | Iterable[Code]] | None

# What surveys and instruments write: -1 to -9, and 99, 98, 97, 88, 77 and 99.9 at any length, with either sign.
_LONG_CODES = [float(head * length + tail) for head, tail in ("99", "98", "97", "88", "77") for length in range(1, 9)]
_LONG_CODES += [float("9" * length + tail) for length in range(1, 6) for tail in (".9", ".99")]
LIKELY_CODES = np.array([*range(-9, 0), *_LONG_CODES, *(-code for code in _LONG_CODES)])
FEWEST_VALUES = 8  # fewer say too little of where a column lies


@dataclass(frozen=True, eq=False)
class MissingCodes:
    """The values that mean missing, beside empty cells and words such as NA.

    Attributes
    ----------
    everywhere : list
        The codes of all variables.
    by_column : dict
        The codes of single variables or covariates.
    checked : bool
        Whether values that look like undeclared codes are refused. The columns of `by_column` are never checked.
    """

    everywhere: Sequence[Code] = ()
    by_column: Mapping[Hashable, Sequence[Code]] = field(default_factory=dict)
    checked: bool = True

    @classmethod
    def declared(cls, missing: Missing, variables: pd.Index, covariates: Sequence[Hashable]) -> Self:
        """The codes that the keyword `missing` of `Studies` declares."""
        if isinstance(missing, Mapping):
            names = find(pd.Index([*variables, *covariates], tupleize_cols=False), missing, "variable or covariate")
            return cls(by_column=dict(zip(names, map(_as_codes, missing.values()), strict=True)))
        codes = _as_codes(missing)
        # A zero that means "not detected", or a 9 that means "no answer", is an ordinary value in a covariate.
        unusual = [code for code in codes if code not in range(-1, 10)]
        return cls(codes, dict.fromkeys(covariates if unusual else (), unusual), missing is None or bool(codes))

    def in_variables(self, frame: pd.DataFrame) -> np.ndarray:
        """Which cells of a `frame` of variables hold a code."""
        found = _holds(frame, self.everywhere)
        for name in frame.columns.intersection(pd.Index(list(self.by_column), tupleize_cols=False)):
            found[:, frame.columns.get_loc(name)] |= _holds(frame[[name]], self.by_column[name])[:, 0]
        return found

    def emptied_in(self, frame: pd.DataFrame, covariates: Iterable[Hashable]) -> pd.DataFrame:
        """A `frame` in which the codes of its `covariates` have become empty cells."""
        frame = frame.copy(deep=False)
        for name in covariates:
            if self.by_column.get(name):
                frame[name] = frame[name].where(~_holds(frame[[name]], self.by_column[name])[:, 0])
        return frame

    def refuse_undeclared(self, x: np.ndarray, columns: pd.Index) -> None:
        """Refuse a value such as −99 or 999 that is repeated far outside the rest of its column of `x`."""
        if not self.checked or not x.size:
            return
        places: dict[float, list[int]] = {}
        cells: dict[float, int] = {}
        extremes = np.array([np.fmin.reduce(x), np.fmax.reduce(x)])
        for j in np.flatnonzero(_is_likely_code(extremes).any(0) & ~columns.isin(list(self.by_column))):
            for code, times in _outlying_codes(x[:, j]).items():
                places.setdefault(code, []).append(j)
                cells[code] = cells.get(code, 0) + times
        # Among thousands of skewed counts, a few have a lone largest value of 99 by chance.
        codes = [code for code, times in cells.items() if times > max(len(places[code]), 1) or _is_common(times, x)]
        if codes:
            names = columns[sorted({j for code in codes for j in places[code]})]
            text = ",".join(f"{code:.9g}" for code in [*sorted(codes), *self.everywhere] if not isinstance(code, str))
            raise DataError(
                f"{count(sum(cells[code] for code in codes), 'cell')} of {listing(names)} hold "
                f"{' or '.join(f'{code:.9g}' for code in sorted(codes))}, far outside the other values. If that means "
                f"missing, set missing=[{text}] (--missing={text}), or give a dict of such lists by column. If the "
                "values are real, set missing=[] (--missing=none)."
            )

    def refuse_unmeasured_zeros(self, x: np.ndarray, columns: pd.Index) -> None:
        """Before a logarithm, refuse zeros if they lie far below the positive values in most columns that have any."""
        if not self.checked:
            return
        judged = (x == 0).any(0) & ((x > 0).sum(0) >= 3) & ~columns.isin(list(self.by_column))
        if not judged.any():
            return
        positive = np.where(x[:, judged] > 0, x[:, judged], np.nan)
        gapped = _has_gap_above_zero(positive)
        if gapped.mean() > 0.5 and gapped.sum() >= min(3, len(columns)):
            first = gapped.argmax()
            raise DataError(
                f"In {count(int(gapped.sum()), 'variable')}, zeros lie far below every other value: "
                f"{str(columns[judged][first])!r} has nothing between 0 and {np.nanmin(positive[:, first]):.4g}. If a "
                'zero means "not measured", set missing=[0] (--missing=0). If the zeros are real, set missing=[] '
                "(--missing=none)."
            )


def _as_codes(given: Any) -> list[Code]:
    """Numbers as floats, even if they were given as text, and words in their plain spelling."""
    values, is_word = parse(pd.Series(as_list(given), dtype=object))
    codes = zip(as_list(given), values.tolist(), is_word, strict=True)
    return [spelling(code) if word else value for code, value, word in codes if word or not np.isnan(value)]


def _holds(frame: pd.DataFrame, codes: Sequence[Code]) -> np.ndarray:
    """Which cells of `frame` equal one of the `codes`."""
    found = np.zeros(frame.shape, bool)
    if not codes:
        return found
    text = is_text(frame)
    values = [code for code in codes if not isinstance(code, str)]
    values += [float(np.float32(code)) for code in values if code % 1]  # as a file in single precision has them
    found[:, ~text] = np.isin(frame.loc[:, ~text].to_numpy(float, na_value=np.nan), values)
    places, answers = pd.factorize(frame.loc[:, text].to_numpy(object).ravel())
    is_code = np.isin(parse(pd.Series(answers, dtype=object))[0], values)
    is_code |= np.array([spelling(answer) in codes for answer in answers], bool)
    found[:, text] = np.append(is_code, False)[places].reshape(len(frame), text.sum())
    return found


def _is_likely_code(values: np.ndarray) -> np.ndarray:
    return np.isin(values, LIKELY_CODES) | np.isin(values, LIKELY_CODES.astype(np.float32))


def _is_common(times: int, x: np.ndarray) -> bool:
    """Whether so many lone codes, each in another column of `x`, are more than chance gives."""
    return times >= 2 + x.shape[1] / 100


def _outlying_codes(column: np.ndarray) -> dict[float, int]:
    """The likely codes that lie far outside all of a column's other values, and how often each occurs."""
    values, times = np.unique(column[~np.isnan(column)], return_counts=True)
    likely = _is_likely_code(values)
    # The body runs from the lowest to the highest value that is no likely code.
    body = values[~likely]
    if len(body) < 2 or times[~likely].sum() < FEWEST_VALUES:
        return {}
    low, high = body[0], body[-1]
    width = high - low
    below = (values < low - 2 * width) & (values <= -9)
    # Amounts, counts and answers can't be negative, however wide their range is.
    below |= (values < 0) & (low >= 0) & ((values <= -9) | (values < low - width) | (low > -10 * values))
    above = values > high + 2 * width
    outlying = np.flatnonzero(likely & (below | above))
    return {round(float(values[i]), 2): int(times[i]) for i in outlying}


def _has_gap_above_zero(positive: np.ndarray) -> np.ndarray:
    """Which columns of `positive` values, with NaN in other cells, would plainly have reached lower if they could.

    Counts, and amounts that are rounded, come down to one step of their own grid. Intensities stop thousands of such
    steps above zero, and the values are also few just above their lowest.
    """
    ordered = np.sort(positive, axis=0)
    lowest = ordered[0]
    steps = np.diff(ordered, axis=0)
    finest = np.fmin.reduce(np.where(steps > 1e-9 * lowest, steps, np.nan))
    # Spread evenly as they are up to their median, so many values would have fallen between zero and the lowest.
    expected = (~np.isnan(ordered)).sum(0) / 2 * lowest / np.fmax(np.nanmedian(ordered, 0) - lowest, 1e-9 * lowest)
    # log1p itself measures the gap: it is wide if it exceeds the whole range of the positive values' logarithms.
    wide = np.log1p(lowest) > np.log1p(np.nanmax(ordered, 0)) - np.log1p(lowest)
    return (lowest > 10 * finest) & ((expected > 10) | (wide & (lowest > 100)))
