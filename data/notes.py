"""What a user should know about data that can be fitted, but not without remark."""

import numpy as np

from multistudy.data.errors import count, listing
from multistudy.data.scaling import Scaling
from multistudy.data.studies import Studies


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
    notes, (counts, _, constant, informative, negative) = dropped_notes(data), scaling.census
    cells = len(data.x) * len(data.variables)
    if missing := cells - int(counts.sum()):
        notes.append(f"{count(missing, 'empty cell')} ({missing / cells:.1%}) left out of the likelihood.")
    if len(empty := data.index[~informative]):
        notes.append(f"{count(len(empty), 'row')} with no data, and so scores of zero: {listing(empty)}.")
    if not scaling.modelled.all():
        names = listing(data.variables[~scaling.modelled])
        notes.append(f"Not modelled, being empty, or constant once studies and covariates are known: {names}.")

    if unknown := [
        f"{data.design.columns[c]} on {data.variables[j]}" for c, j in np.argwhere(~scaling.estimable).tolist()
    ]:
        notes.append(
            f"Effects that the observed cells can't show, left empty and not used to impute: {listing(unknown)}."
        )

    for flagged, state in (constant & (counts > 1), "Constant in"), (counts == 0, "Never measured, and so imputed, in"):
        places = [
            f"{data.variables[j]} in {data.studies[s]}" for s, j in np.argwhere(flagged & scaling.modelled).tolist()
        ]
        if places:
            notes.append(f"{state} a study: {listing(places)}.")

    if data.transform is None and not negative and scaling.skew > 1.5:
        notes.append("The values are skewed and never negative, so they look unlogged. Try transform='log1p'.")
    return notes
