"""What a user should know about data that can be fitted, but not without remark."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from multistudy.data.errors import count, listing
from multistudy.data.scaling import Scaling
from multistudy.data.studies import Studies


def scaling_notes(data: Studies, scaling: Scaling, rows: int) -> Iterator[str]:
    """Sentences on missing cells, constant variables and skew, in training data that had so many `rows`."""
    cells = rows * len(data.variables)
    missing = cells - int(scaling.counts.sum())
    if missing:
        yield f"{count(missing, 'empty cell')} ({missing / cells:.1%}) left out of the likelihood."
    empty = data.index[~scaling.informative]
    if len(empty):
        yield f"{count(len(empty), 'row')} with no data, and so scores of zero: {listing(empty)}."
    if not scaling.modelled.all():
        names = listing(data.variables[~scaling.modelled])
        yield f"Not modelled, being empty, or constant once studies and covariates are known: {names}."

    if not scaling.estimable.all():
        effects = _pairs("{0} on {1}", ~scaling.estimable, data.design.columns, data.variables)
        yield f"Effects that the observed cells can't show, left empty and not used to impute: {effects}."
    states = {
        "Constant in": scaling.constant & (scaling.counts > 1),
        "Never measured, and so imputed, in": scaling.counts == 0,
    }
    for state, flagged in states.items():
        if (flagged & scaling.modelled).any():
            yield f"{state} a study: {_pairs('{1} in {0}', flagged & scaling.modelled, data.studies, data.variables)}."

    if scaling.looks_unlogged:
        yield (
            "The values are skewed and never negative, so they look unlogged. "
            "Try transform='log' for amounts, and for counts 'log1p' or likelihood='counts'."
        )


def _pairs(form: str, flagged: np.ndarray, rows: pd.Index, columns: pd.Index) -> str:
    """The first few pairs of labels that are `flagged`, in words."""
    i, j = np.nonzero(flagged)
    return listing(map(form.format, rows[i], columns[j]))
