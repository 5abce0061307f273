"""The wording that every family's summary shares."""

import math
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from multistudy.data import Studies
from multistudy.data.errors import count
from multistudy.data.sheets import is_default_index
from multistudy.diagnostics.result import Result
from multistudy.inference.base import TRUSTED
from multistudy.inference.options import SAMPLERS

MOST_LISTED = 12
ENGINES = {
    "vi": "variational inference",
    "svi": "stochastic variational inference",
    "em": "EM",
    "gibbs": "Gibbs sampling",
    "nuts": "NUTS",
}


class Description(NamedTuple):
    """The content of a summary, and of a report's head."""

    title: str
    facts: dict[str, str]
    notes: list[str]

    def __str__(self) -> str:
        entries = [*self.facts.items(), *(("Note", note) for note in self.notes)]
        lines = (f"{name:12}{text}" for name, text in entries)
        wrapped = (textwrap.fill(line, 100, initial_indent="  ", subsequent_indent=" " * 14) for line in lines)
        return "\n".join([self.title, *wrapped])


def data_facts(result: Result) -> dict[str, str]:
    """The lines on the rows, the variables, the studies and the covariates whose effects are kept."""
    data = result.data
    size = f"{count(int(result.sizes.sum()), 'row')} × {count(len(data.variables), 'variable')}"
    return {
        "Data": size + (f", as {data.transform.name}" if data.transform.name else ""),
        "Studies": by_study(data.studies, result.sizes, "row"),
        "Covariates": short_list(data.design.columns[~data.removed]) or "none",
    }


def engine_facts(result: Result) -> dict[str, str]:
    """The lines that name the engine and say whether it converged."""
    stats = result.posterior.stats
    facts = {"Method": f"{ENGINES[result.method]}, seed {result.options.seed}"}
    if result.method not in SAMPLERS:
        verdict = "yes, in" if stats.converged else "NO: stopped after"
        return facts | {"Converged": f"{verdict} {count(stats.iterations, 'iteration')}"}

    mixing = result.mixing
    parts = [f"{count(result.options.chains, 'chain')} of {stats.iterations:,} steps"]
    if not math.isnan(mixing.r_hat):
        parts.append(f"worst R-hat {mixing.r_hat:.3f}")
    parts.append(f"median effective size {mixing.effective_size:,.0f}")
    scope = "" if mixing.complete else " (over a spread of the parameters)"
    return facts | {"Converged": f"{'yes' if stats.converged else 'NO'}: {', '.join(parts)}{scope}"}


def what_to_raise(method: str) -> str:
    """The keyword of `fit` that gives an engine more time."""
    return "draws" if method in SAMPLERS else "max_iterations"


def engine_notes(result: Result) -> list[str]:
    """What went wrong in the engine's run, if anything, and what to try."""
    stats = result.posterior.stats
    if stats.diverging is not None and stats.diverging.any():
        divergences = count(int(stats.diverging.sum()), "draw")
        advice = "Use 'gibbs' with a built-in model and prior, or write your own in non-centred form."
        return [f"{divergences} diverged, so NUTS may have missed a region. {advice}"]
    if not stats.converged:
        return [f"The fit has not converged, and its results may change. Raise {what_to_raise(result.method)}."]
    if result.method in SAMPLERS and result.mixing.r_hat >= TRUSTED.r_hat:
        return [
            f"The chains agree on the quantities that were monitored, but some of `{result.mixing.worst}` have a high "
            "R-hat. Look at those in `idata` before you report them, or raise draws."
        ]
    return []


def short_list(names: Iterable[object]) -> str:
    """The first dozen `names`, and how many more there are."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - MOST_LISTED:,} more" if len(texts) > MOST_LISTED else ""
    return ", ".join(texts[:MOST_LISTED]) + rest


def by_study(studies: pd.Index, numbers: Iterable[int], unit: str) -> str:
    """A number of `unit`s for each study or, if the studies are many, the range."""
    numbers = [int(number) for number in numbers]
    if len(numbers) > MOST_LISTED:
        return f"{len(numbers):,} studies with {min(numbers):,} to {max(numbers):,} {unit}s each"
    return ", ".join(f"{study} ({count(n, unit)})" for study, n in zip(studies, numbers, strict=True))


def describe_rows(result: Result, title: str, rows: Studies) -> Description:
    """What applying a fit, whose summary has this `title`, to other `rows` involves."""
    known = len(result.data.studies)
    facts = {"Fit": f"{title} of {count(int(result.sizes.sum()), 'row')}", "Rows": f"{len(rows.index):,}"}
    for name, sizes in ("Known", rows.sizes.iloc[:known]), ("New", rows.sizes.iloc[known:]):
        if sizes.any():
            facts[name] = by_study(sizes.index[sizes > 0], sizes[sizes > 0], "row")

    notes = list(rows.notes)
    if is_default_index(rows.index):
        notes.append("The rows are numbered in the file's order. To keep their IDs, name that column with --id.")
    if "New" in facts:
        notes.append(
            "A new study's means and noise come from these rows alone. Any real difference between its samples "
            "and the training samples is removed too, unless a covariate accounts for it."
        )
    return Description("A saved fit, applied to new rows", facts, notes)
