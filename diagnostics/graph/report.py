"""What the report of graphs shows, and how it explains it."""

import pandas as pd

from multistudy.diagnostics.graph import figures
from multistudy.diagnostics.graph.differences import difference_table
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.report.page import Section

MOST_ROWS = 20


def sections(result: GraphResult) -> list[Section]:
    """The networks and, with several groups, how they differ."""
    text = (
        "Two items are joined if their answers go together (red) or against each other (blue), with all other answers "
        "held fixed. Thicker lines are stronger, on one scale for all groups. Edges with probability above a half are "
        "drawn. A missing line may mean no edge or too little evidence: edges.csv gives a verdict on each."
    )
    found = [Section("Networks", text, figures.networks(result))]
    if len(result.data.studies) > 1:
        found.append(_differences(result))
    if "link" in result.draws:
        chance = result.model.prior.link_probability
        text = f"The probability that two groups tend to have the same edges. Without data it is {chance:g}."
        found.append(Section("Relatedness", text, figures.relatedness(result)))
    return found


def _differences(result: GraphResult) -> Section:
    table = difference_table(result).query("probability > 0.5 or lower > 0 or upper < 0")
    if table.empty:
        return Section("Edges that differ", "No edge is likely to differ between two groups.")
    clarity = table["difference"].abs() / (table["upper"] - table["lower"])
    table = table.loc[clarity.sort_values(ascending=False).index]
    top = table.head(MOST_ROWS)
    shown = pd.DataFrame(
        {
            "Groups": [f"{a} against {b}" for a, b in zip(top["study"], top["other"], strict=True)],
            "Edge": [f"{a} – {b}" for a, b in zip(top["a"], top["b"], strict=True)],
            "Only one has it": top["probability"].map("{:.0%}".format),
            "Difference (90% interval)": [
                "{:.2f} ({:.2f} to {:.2f})".format(*row) for row in top[["difference", "lower", "upper"]].to_numpy()
            ],
        }
    )
    text = (
        f"In {len(table):,} cases an edge is probably in just one of two groups, or the 90% interval of the difference "
        "between its couplings leaves out zero. Among many comparisons, some do so by chance. The table has the "
        "clearest; red lines mean a higher coupling in the first group."
    )
    return Section("Edges that differ", text, figures.differences(result, table), shown)
