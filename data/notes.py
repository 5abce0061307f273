"""What a user should know about data that can be fitted, but not without remark."""

import numpy as np

from .errors import count, listing
from .scaling import Scaling
from .studies import Studies


def dropped_notes(data: Studies) -> list[str]:
    notes = []
    if len(data.dropped):
        notes.append(f"Dropped {count(len(data.dropped), 'row')} with no study or covariate: {listing(data.dropped)}.")
    if len(data.unmatched):
        notes.append(
            f"The sample sheet has {count(len(data.unmatched), 'ID')} with no data: {listing(data.unmatched)}."
        )
    return notes


def data_notes(data: Studies, scaling: Scaling) -> list[str]:
    """Sentences on dropped rows, missing cells, constant variables and skew."""
    notes, missing = dropped_notes(data), np.isnan(data.x)
    if missing.any():
        notes.append(f"{count(int(missing.sum()), 'empty cell')} ({missing.mean():.1%}) left out of the likelihood.")
    if (empty := missing.all(1)).any():
        notes.append(
            f"{count(int(empty.sum()), 'row')} with no data, and so scores of zero: {listing(data.index[empty])}."
        )
    if not scaling.modelled.all():
        names = listing(data.variables[~scaling.modelled])
        notes.append(f"Not modelled, being empty, or constant once studies and covariates are known: {names}.")

    if unknown := [
        f"{data.design.columns[c]} on {data.variables[j]}" for c, j in np.argwhere(~scaling.estimable).tolist()
    ]:
        notes.append(
            f"Effects that the observed cells can't show, left empty and not used to impute: {listing(unknown)}."
        )

    blocks = [data.x[data.study == study] for study in range(len(data.studies))]
    lowest = np.stack([np.fmin.reduce(block) for block in blocks])
    highest = np.stack([np.fmax.reduce(block) for block in blocks])
    several = np.stack([(~np.isnan(block)).sum(0) > 1 for block in blocks])
    for flagged, state in (
        (several & (lowest == highest), "Constant in"),
        (np.isnan(lowest), "Never measured, and so imputed, in"),
    ):
        places = [
            f"{data.variables[j]} in {data.studies[s]}" for s, j in np.argwhere(flagged & scaling.modelled).tolist()
        ]
        if places:
            notes.append(f"{state} a study: {listing(places)}.")

    if data.transform is None and not (lowest < 0).any():
        x = scaling.standardise(data)
        if np.median(np.nanmean(x * x * x, axis=0)) > 1.5:
            notes.append("The values are skewed and never negative, so they look unlogged. Try transform='log1p'.")
    return notes
