"""A fit of graphs in words."""

from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd

from multistudy.data.errors import count, listing
from multistudy.diagnostics.graph.differences import network_table
from multistudy.diagnostics.graph.edges import selection, verdicts
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.summary import Description, by_study, engine_facts, engine_notes, short_list

RELATED = 0.9  # the probability from which a link is listed
DIFFERENT = 0.95  # the probability from which two networks are said to differ


def coding_table(result: GraphResult) -> pd.DataFrame:
    """Item × level: the answers that were read as each. Beyond an item's last level there are none."""
    signed, lowest, levels = result.preprocessing[:3]
    rows = []
    for place, item in enumerate(result.data.variables):
        values = [-1, 1] if signed[place] else range(lowest[place], lowest[place] + levels[place])
        codes = result.data.codes.get(item, {str(value): value for value in values})
        answers = [", ".join(answer for answer, code in codes.items() if code == value) for value in values]
        rows.append(answers + [""] * (levels.max() - len(answers)))
    return pd.DataFrame(rows, result.data.variables.rename("item"))


def _codings(result: GraphResult) -> str:
    answers = coding_table(result).to_numpy()
    found: Counter[str] = Counter()
    for own, levels in zip(answers, result.preprocessing.levels, strict=True):
        first = own[0] or "blank"
        last = own[levels - 1] or "blank"
        found[f"{first} is no and {last} is yes" if levels == 2 else f"{levels} levels from {first} to {last}"] += 1
    return short_list(f"{text} in {count(items, 'item')}" for text, items in found.items())


def describe(result: GraphResult) -> Description:
    """What was fitted, what was found, and what to be careful of."""
    data = result.data
    power = result.responses.power
    found = verdicts(result)
    facts = {
        "Data": f"{count(int(result.sizes.sum()), 'row')} × {count(len(data.variables), 'item')}",
        "Groups": by_study(data.studies, result.sizes, "row"),
        "Coding": _codings(result),
    }
    if result.effective_sizes is not None:
        facts["Weighted"] = f"worth {by_study(data.studies, result.effective_sizes.round(), 'row')}"
    if data.design.shape[1]:
        facts["Covariates"] = short_list(data.design.columns)
    if len(data.studies) > 1:
        facts["Couplings"] = "each group's own (plain)" if result.model.plain else "common, unless a group departs"
    facts |= {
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
    if len(data.studies) > 1 and not result.model.plain:
        facts["Different"] = _differing_networks(result)
    title = "Multiple ordinal graphs" if result.model.ordinal else "Multiple Ising graphs"
    return Description(title, facts, [*_notes(result), *_support_notes(result), *data.notes])


def _differing_networks(result: GraphResult) -> str:
    table = network_table(result)
    table = table[table["probability_differs"] > DIFFERENT].sort_values("distance", ascending=False)
    pairs = short_list(f"{row.study} and {row.other} (distance {row.distance:.2f})" for row in table.itertuples())
    return pairs or f"no pair with probability above {DIFFERENT}"


def _notes(result: GraphResult) -> list[str]:
    notes = engine_notes(result)
    if result.method == "vi":
        notes.append(
            "'vi' fits the plain model, in which groups don't share the sizes of their couplings. Its intervals are "
            "too narrow, and its probabilities too sure. Use 'gibbs' for those you report, and to compare groups."
        )
    if result.missing:
        way = "summed out" if result.method == "nuts" else "imputed"
        notes.append(f"{count(result.missing, 'missing answer is', 'missing answers are')} {way}.")
    return notes


def _support_notes(result: GraphResult) -> list[str]:
    studies = result.data.studies
    support = result.support
    items = result.data.variables
    ends = np.transpose(np.triu_indices(len(items), 1))
    first = items[ends[:, 0]]
    second = items[ends[:, 1]]

    def answer(item: int, value: int) -> str:
        if result.preprocessing.levels[item] == 2:
            return f"{items[item]} = {value}"
        return f"{items[item]} {'above' if value else 'at'} its lowest"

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
            a, b = map(answer, ends[e], divmod(support.empty_cell[s, e], 2))
            everywhere = (support.empty_cell[:, e] == support.empty_cell[s, e]).all()
            cells.append(f"{a} with {b}" + ("" if everywhere else f" in {studies[int(s)]}"))
        notes.append(
            f"No row has {listing(dict.fromkeys(cells))}. Such an empty cell arises when one item is asked only after "
            "an answer to the other. It is no evidence of an edge, so those edges are not selected. Leave out the "
            "follow-up item, or fit only the rows that were asked it."
        )
    return notes
