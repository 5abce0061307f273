"""The wording that every family's summary shares."""

import textwrap
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from multistudy.data import Studies
from multistudy.data.errors import count
from multistudy.data.notes import dropped_notes

if TYPE_CHECKING:
    from multistudy.base import Fit
    from multistudy.inference.chains import Mixing

SAMPLERS = ("gibbs", "nuts")
ENGINES = {
    "vi": "variational inference",
    "svi": "stochastic variational inference",
    "em": "EM",
    "gibbs": "Gibbs sampling",
    "nuts": "NUTS",
}


class Description(NamedTuple):
    title: str
    facts: dict[str, str]
    notes: list[str]

    def __str__(self) -> str:
        lines = [f"{name:12}{text}" for name, text in [*self.facts.items(), *(("Note", note) for note in self.notes)]]
        wrapped = (textwrap.fill(line, 100, initial_indent="  ", subsequent_indent=" " * 14) for line in lines)
        return "\n".join([self.title, *wrapped])


def convergence(fit: "Fit", steps: int, mixing: "Mixing | None") -> str:
    if mixing is None:
        return f"{'yes, in' if fit.converged else 'NO: stopped after'} {count(steps, 'iteration')}"
    run = f"{count(fit.options.chains, 'chain')} of {steps:,} steps"
    return "{}: {}, worst R-hat {:.3f}, median effective size {:,.0f}".format(
        "yes" if fit.converged else "NO", run, *mixing
    )


def engine_notes(fit: "Fit", diverging: np.ndarray | None) -> list[str]:
    if diverging is not None and diverging.any():
        return [f"{count(int(diverging.sum()), 'draw')} diverged, so NUTS may have missed a region. Use 'gibbs'."]
    mend = "draws" if fit.method in SAMPLERS else "max_iterations"
    return [] if fit.converged else [f"The fit has not converged, and its results may change. Raise {mend}."]


def by_study(data: Studies, numbers: list[int], unit: str) -> str:
    """A number for each study or, if they are many, the range."""
    if len(numbers) > 12:
        return f"{len(numbers)} studies with {min(numbers):,} to {max(numbers):,} {unit}s each"
    return ", ".join(f"{study} ({count(n, unit)})" for study, n in zip(data.studies, numbers, strict=True))


def describe_rows(fit: "Fit", rows: Studies) -> Description:
    """What applying a fit to other rows involves."""
    sizes, known, notes = rows.sizes, len(fit.data.studies), dropped_notes(rows)
    facts = {"Fit": f"{fit.describe().title} of {count(len(fit.data.x), 'row')}", "Rows": f"{len(rows.x):,}"}
    for name, part in ("Known", sizes.iloc[:known]), ("New", sizes.iloc[known:]):
        if part.any():
            facts[name] = ", ".join(f"{study} ({count(n, 'row')})" for study, n in part.items() if n)
    if isinstance(rows.index, pd.RangeIndex):
        notes.append("The rows are numbered in the file's order. To keep their IDs, name that column with --id.")
    if "New" in facts:
        notes.append(
            "A new study's means and noise come from these rows alone. Any real difference between its samples "
            "and the training samples is removed too, unless a covariate accounts for it."
        )
    return Description("A saved fit, applied to new rows", facts, notes)
