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
MOST_JUDGED = 2000  # rows, and columns, from which to judge zeros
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
            return cls(by_column=dict(zip(names, map(as_codes, missing.values()), strict=True)))
        codes = as_codes(missing)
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
        found: dict[float, dict[int, int]] = {}  # for each code, its number of cells in each column
        extremes = np.array([np.fmin.reduce(x), np.fmax.reduce(x)])
        signed = len(np.unique(extremes[0][extremes[0] < 0])) > 4  # more negative minima than there would be codes
        for j in np.flatnonzero(_is_likely_code(extremes).any(0) & ~columns.isin(list(self.by_column))):
            for code, times in _outlying_codes(x[:, j], signed).items():
                found.setdefault(code, {})[int(j)] = times
        codes = [code for code, times in found.items() if _beyond_chance(code, [*times.values()], x.shape[1], signed)]
        if codes:
            names = columns[sorted({j for code in codes for j in found[code]})]
            cells = sum(sum(found[code].values()) for code in codes)
            text = ",".join(f"{code:.9g}" for code in [*sorted(codes), *self.everywhere] if not isinstance(code, str))
            raise DataError(
                f"{count(cells, 'cell')} of {listing(names)} hold "
                f"{' or '.join(f'{code:.9g}' for code in sorted(codes))}, far outside the other values. If that means "
                f"missing, set missing=[{text}] (--missing={text}), or give a dict of such lists by column. If the "
                "values are real, set missing=[] (--missing=none)."
            )

    def refuse_unmeasured_zeros(self, x: np.ndarray, columns: pd.Index) -> None:
        """Before a logarithm, refuse zeros if they lie far below the positive values in most columns that have any."""
        if not self.checked:
            return
        row_step, column_step = (1 + size // MOST_JUDGED for size in x.shape)
        x = x[::row_step, ::column_step]
        columns = columns[::column_step]
        zero = (x == 0) & (x > 0).any(1, keepdims=True)  # a row of zeros is a failed sample, and says nothing of this
        judged = zero.any(0) & ((x > 0).sum(0) >= 3) & ~columns.isin(list(self.by_column))
        if not judged.any() or _are_counts(x):
            return
        positive = np.where(x[:, judged] > 0, x[:, judged], np.nan)
        gapped = _has_gap_above_zero(positive)
        if gapped.mean() > 0.5 and gapped.sum() >= min(3, len(columns)):
            first = gapped.argmax()
            raise DataError(
                "In most variables that have zeros, the zeros lie far below every other value: "
                f"{str(columns[judged][first])!r} has nothing between 0 and {np.nanmin(positive[:, first]):.4g}. If a "
                'zero means "not measured", set missing=[0] (--missing=0). If the zeros are real, set missing=[] '
                "(--missing=none)."
            )


def as_codes(given: Any) -> list[Code]:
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


def _beyond_chance(code: float, times: list[int], columns: int, signed: bool) -> bool:
    """Whether a `code` lies far out too often for chance, given its `times` in some of so many `columns`.

    Among thousands of skewed counts, a few have a largest value of 99, and one may have it twice. So it is with −2 in a
    `signed` table of rounded logarithms.
    """
    if code < (-9 if signed else 0):
        return sum(times) >= 2
    return max(times) >= (2 if columns <= 200 else 3) or sum(times) >= 2 + columns / 100


def _outlying_codes(column: np.ndarray, signed: bool) -> dict[float, int]:
    """The likely codes that lie far outside all of a column's other values, and how often each occurs.

    In a `signed` table, where negative values are ordinary, a code from −9 to −1 stands out only among fractions.
    """
    values, times = np.unique(column[~np.isnan(column)], return_counts=True)
    likely = _is_likely_code(values)
    if np.isin(values, [-1, -2]).any() and np.isin(values, [0, 1, 2]).any():
        likely &= (values < -7) | (values > 0)  # a scale that runs through zero
    if times[~likely].sum() < FEWEST_VALUES or (~likely).sum() < 2:
        return {}
    low, high = values[~likely][[0, -1]]
    width = high - low
    below = values < min(low - width, 2 * low)
    if signed:
        below &= (values < -9) | (values[~likely] % 1 > 0).any()
    if low >= 0:  # amounts, counts and answers can't be negative, however wide their range is
        below |= (values < -9) | ((values < 0) & ((values <= -8) | (low > -10 * values)) & (not signed))
    above = values > np.maximum(high + width, np.where(values < 100, 3, 2) * max(high, 0))
    return {round(float(values[i]), 2): int(times[i]) for i in np.flatnonzero(likely & (below | above))}


def _are_counts(x: np.ndarray) -> bool:
    """Whether cells are whole numbers of which some are small, as hardly any intensity is."""
    return bool(((x > 0) & (x < 30)).sum() > (x > 0).sum() / 200) and not (x % 1 > 0).any()


def _has_gap_above_zero(positive: np.ndarray) -> np.ndarray:
    """Which columns of `positive` values, with NaN in other cells, stop far above zero."""
    ordered = np.sort(positive, axis=0)
    lowest = ordered[0]
    median = np.nanmedian(ordered, axis=0)

    # Amounts that are rounded, or come in portions, can't fall below one step of their own grid.
    steps = np.diff(ordered, axis=0)
    finest = np.fmin.reduce(np.where(steps > 1e-9 * lowest, steps, np.nan))
    leading = lowest / 10 ** np.floor(np.log10(lowest))
    has_many_digits = (lowest > 1000) & (abs(leading - leading.round(2)) > 1e-6)  # a few rows show no fine step
    is_off_the_grid = (lowest > 20 * finest) | has_many_digits

    # Under log1p, a zero lies several standard deviations below all the other values.
    is_far = (lowest > 20) & (np.log1p(lowest) > 3 * np.nanstd(np.log1p(ordered), axis=0))
    # Or, in any units: at the density of the values up to the median, many would lie between zero and the lowest.
    expected = (~np.isnan(ordered)).sum(0) / 2 * lowest / np.fmax(median - lowest, 1e-9 * lowest)
    is_empty = (expected > 10) & (lowest > median / 10)
    return is_off_the_grid & (is_far | is_empty)
