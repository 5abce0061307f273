"""What the report of graphs shows, and how it explains it."""

import pandas as pd

from multistudy.data.errors import count
from multistudy.diagnostics.graph import figures
from multistudy.diagnostics.graph.differences import difference_table, established, network_table
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.graph.summary import DIFFERENT
from multistudy.diagnostics.report.page import Section

MOST_ROWS = 20
FDR = 0.05  # of the differences that are shown


def sections(result: GraphResult) -> list[Section]:
    """The networks and, with several groups, how they differ."""
    text = (
        "Two items are joined if their answers go together (red) or against each other (blue), with all other answers "
        "held fixed. Thicker lines are stronger, on one scale for all groups. Edges with probability above a half are "
        "drawn. A missing line may mean no edge or too little evidence: edges.csv gives a verdict on each."
    )
    found = [Section("Networks", text, figures.networks(result))]
    if len(result.data.studies) > 1:
        found += [_differences(result)] if result.model.plain else [_networks_apart(result), _differences(result)]
    if "link" in result.draws:
        chance = result.model.prior.link_probability
        text = (
            "The probability that two groups tend to have the same edges, whatever their signs and sizes. "
            f"Without data it is {chance:g}."
        )
        found.append(Section("Relatedness", text, figures.relatedness(result)))
    return found


def _networks_apart(result: GraphResult) -> Section:
    table = network_table(result).sort_values("distance", ascending=False).head(MOST_ROWS)
    shown = {
        "Groups": _against(table),
        "They differ": table["probability_differs"].map("{:.0%}".format),
        "Edges that do": table["edges_differing"].map("{:.1f}".format),
        "Distance (90% interval)": _with_interval(table, "distance"),
    }
    text = (
        "For each two groups: the probability that any coupling differs, the expected number that do, and the distance "
        "between the networks. That is 0 if they are the same, about 0.7 if they have no edge in common, and 1 if one "
        f"is the reverse of the other. Only a probability above {DIFFERENT:.0%} shows a difference, and a lower one "
        "doesn't show that there is none."
    )
    return Section("Do the networks differ?", text, table=pd.DataFrame(shown))


def _differences(result: GraphResult) -> Section:
    table = established(result, difference_table(result), FDR)
    if table.empty:
        return Section("Edges that differ", f"No difference is established at a false discovery rate of {FDR:.0%}.")
    table = table.sort_values(["probability_differs", "difference"], key=abs, ascending=False)
    top = table.head(MOST_ROWS)
    shown = {
        "Groups": _against(top),
        "Edge": [f"{a} – {b}" for a, b in zip(top["a"], top["b"], strict=True)],
        "It differs": top["probability_differs"].map("{:.0%}".format),
        "Only one has it": top["probability"].map("{:.0%}".format),
        "Difference (90% interval)": _with_interval(top, "difference"),
    }
    text = (
        f"{count(len(table), 'difference is', 'differences are')} established, at a false discovery rate of {FDR:.0%}. "
        "The table has the surest. Red lines mean a higher coupling in the first group."
    )
    return Section("Edges that differ", text, figures.differences(result, table), pd.DataFrame(shown))


def _against(table: pd.DataFrame) -> list[str]:
    return [f"{a} against {b}" for a, b in zip(table["study"], table["other"], strict=True)]


def _with_interval(table: pd.DataFrame, name: str) -> list[str]:
    return ["{:.2f} ({:.2f} to {:.2f})".format(*row) for row in table[[name, "lower", "upper"]].to_numpy()]
