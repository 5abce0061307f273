"""A fit of graphs in words."""

from collections import Counter
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from multistudy.data.errors import count, listing
from multistudy.diagnostics.graph.edges import selection, verdicts
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.summary import Description, by_study, engine_facts, engine_notes, short_list

RELATED = 0.9  # the probability from which a link is listed


def coding_table(result: GraphResult) -> pd.DataFrame:
    """Item × (0, 1): the answers that were read as each."""

    def read_as(item: Any, signed: bool, value: int) -> str:
        codes = result.data.codes.get(item, {"-1" if signed else "0": 0, "1": 1})
        return ", ".join(answer for answer, code in codes.items() if max(code, 0) == value)

    items = result.data.variables
    rows = [[read_as(*item, value) for value in (0, 1)] for item in zip(items, result.signed, strict=True)]
    return pd.DataFrame(rows, items.rename("item"))


def describe(result: GraphResult) -> Description:
    """What was fitted, what was found, and what to be careful of."""
    data = result.data
    power = result.responses.power
    codings = Counter(coding_table(result).itertuples(index=False, name=None))
    found = verdicts(result)
    facts = {
        "Data": f"{count(int(result.sizes.sum()), 'row')} × {count(len(data.variables), 'item')}",
        "Groups": by_study(data.studies, result.sizes, "row"),
        "Coding": short_list(
            f"{no or 'blank'} is no and {yes or 'blank'} is yes in {count(n, 'item')}"
            for (no, yes), n in codings.items()
        ),
        "Likelihood": "exact"
        if result.exact
        else f"pseudo, raised to the power {power.min():.2f} to {power.max():.2f}",
        **engine_facts(result),
        "Selected": by_study(data.studies, selection(result).sum(1), "edge"),
        "Evidence": ", ".join(f"{(found == name).sum():,} {name}" for name in ("present", "absent", "undecided")),
    }
    if "link" in result.draws:
        links = zip(combinations(data.studies, 2), result.posterior.estimate["linked"], strict=True)
        pairs = short_list(f"{a} and {b} ({probability:.2f})" for (a, b), probability in links if probability > RELATED)
        facts["Related"] = pairs or f"no pair with probability above {RELATED}"
    return Description("Multiple Ising graphs", facts, [*_notes(result), *_support_notes(result), *data.notes])


def _notes(result: GraphResult) -> list[str]:
    notes = engine_notes(result)
    if result.method == "vi":
        notes.append(
            "Variational intervals are too narrow, and probabilities too sure. Use 'gibbs' for those you report."
        )
    if result.missing:
        way = "summed out" if result.method == "nuts" else "imputed"
        notes.append(f"{count(result.missing, 'missing answer is', 'missing answers are')} {way}.")
    return notes


def _support_notes(result: GraphResult) -> list[str]:
    studies = result.data.studies
    support = result.support
    first, second = (result.data.variables[end] for end in np.triu_indices(len(result.data.variables), 1))
    notes = []
    if support.degenerate.any():
        likeliest = np.argsort(-result.probability[support.degenerate], kind="stable")
        names = (f"{first[e]} – {second[e]} in {studies[s]}" for s, e in np.argwhere(support.degenerate)[likeliest])
        notes.append(
            "These edges rest on the prior, as an item is unanswered, never varies or copies another: "
            f"{listing(names)}."
        )
    if support.ruled_out.any():
        cells = []
        for s, e in np.argwhere(support.ruled_out):
            a, b = divmod(support.empty_cell[s, e], 2)
            everywhere = (support.empty_cell[:, e] == support.empty_cell[s, e]).all()
            cells.append(f"{first[e]} = {a} with {second[e]} = {b}" + ("" if everywhere else f" in {studies[s]}"))
        notes.append(
            f"No row has {listing(dict.fromkeys(cells))}. Such an empty cell arises when one item is asked only after "
            "an answer to the other. It is no evidence of an edge, so those edges are not selected. Leave out the "
            "follow-up item, or fit only the rows that were asked it."
        )
    return notes
