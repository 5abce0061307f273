"""Columns that programs add to a table, and that measure nothing: row counters, and the tallies of read counters."""

import re

import numpy as np
import pandas as pd

from multistudy.data.columns import is_text, parse
from multistudy.data.errors import DataError, listing

# HTSeq's, with and without the underscores of its later releases, and STAR's.
HTSEQ = ["no_feature", "too_low_aqual", "not_aligned", "alignment_not_unique"]
STAR = ["n_unmapped", "n_multimapping", "n_nofeature", "n_ambiguous"]
TALLIES = {*HTSEQ, *(f"__{name}" for name in HTSEQ), "__ambiguous", *STAR}
# What R, pandas, readr and people call a column of row numbers.
COUNTER_NAMES = re.compile(
    r"x(\.\d)?|\.\.\.\d|unnamed: \d(\.\d)?|index|level_0|row( ?(names?|number|id))?|obs|id|no\.?|nr|#"
)
FEWEST_ROWS = 10  # in fewer, a measurement may count up by chance
MOST_COUNTERS = 3  # more are the table's content


def leave_out(frame: pd.DataFrame, study: pd.Series) -> tuple[pd.Index, list[str]]:
    """The columns of a `frame` of would-be variables that are real ones, and notes on the others."""
    names = [str(name).lower() for name in frame.columns.tolist()]
    tallies = np.array([name in TALLIES for name in names], bool)
    if tallies.any():
        tallies |= np.array(names) == "ambiguous"
    counters = _counters(frame, study, np.array([COUNTER_NAMES.fullmatch(name) is not None for name in names], bool))
    if (tallies | counters).all():
        raise DataError(f"No column is left to model: {listing(frame.columns)} only count rows or unassigned reads.")
    reasons = {"as it only numbers the rows": counters, "as tallies of reads that belong to no gene": tallies}
    notes = [
        f"Left out {listing(frame.columns[found])}, {reason}. To model such a column, list it under `variables`."
        for reason, found in reasons.items()
        if found.any()
    ]
    return frame.columns[~(tallies | counters)], notes


def _counters(frame: pd.DataFrame, study: pd.Series, named: np.ndarray) -> np.ndarray:
    """Which columns only number the rows, in the whole table or in each study.

    Those that are `named` like a counter may also have been filtered or shuffled.
    """
    found = np.zeros(frame.shape[1], bool)
    if len(frame) < FEWEST_ROWS:
        return found
    group = pd.factorize(study)[0]
    order = np.argsort(group, kind="stable")
    same_study = np.diff(group[order]) == 0

    # A cheap look at the first rows of one study leaves few columns to read in full.
    head = frame.iloc[order[:2]]
    text = is_text(head)
    start = np.empty(head.shape)
    start[:, ~text] = head.loc[:, ~text].to_numpy(float, na_value=np.nan)
    start[:, text] = parse(pd.Series(head.loc[:, text].to_numpy(object).ravel()))[0].reshape(2, -1)
    first = np.arange(frame.shape[1]) == 0
    for j in np.flatnonzero((start[1] == start[0] + 1) | ((named | first) & (start % 1 == 0).all(0))):
        column = frame.iloc[:, int(j)]
        values = parse(column)[0] if text[j] else column.to_numpy(float, na_value=np.nan)
        if not np.isfinite(values).all() or (values % 1).any():
            continue
        steps = np.diff(values[order])[same_study]
        consecutive = (np.diff(values) == 1).all() or (len(steps) >= FEWEST_ROWS - 1 and (steps == 1).all())
        filtered = len(steps) >= FEWEST_ROWS - 1 and (steps > 0).all() and (named[j] or np.median(steps) == 1)
        shuffled = named[j] and (np.diff(np.sort(values)) > 0).all() and np.ptp(values) < 2 * len(values)
        found[j] = consecutive or filtered or shuffled
    return found if found.sum() <= MOST_COUNTERS else np.zeros_like(found)
