"""What the report of Ising graphs shows, and how it explains it."""

import pandas as pd

from multistudy import plots
from multistudy.diagnostics import networks
from multistudy.diagnostics.page import Section
from multistudy.ising.results import GraphFit

MOST_ROWS = 20


def sections(fit: GraphFit) -> list[Section]:
    text = (
        "Two items are joined if their answers go together (red) or against each other (blue), with all other answers "
        "held fixed. Thicker lines are stronger, on one scale for all groups. Edges with probability above a half are "
        "drawn. A missing line may mean no edge or too little evidence: edges.csv gives a verdict on each."
    )
    result = [Section("Networks", text, plots.networks(fit))]
    if len(fit.data.studies) > 1:
        result.append(_differences(fit))
        if fit.model.linked:
            chance = fit.model.prior.link_probability
            text = f"The probability that two groups tend to have the same edges. Without data it is {chance:g}."
            result.append(Section("Relatedness", text, plots.relatedness(fit)))
    return result


def _differences(fit: GraphFit) -> Section:
    table = fit.differences
    table = table[(table["probability"] > 0.5) | (table["lower"] > 0) | (table["upper"] < 0)]
    if table.empty:
        return Section("Edges that differ", "No edge is likely to differ between two groups.")
    table = table.loc[
        (table["difference"].abs() / (table["upper"] - table["lower"])).sort_values(ascending=False).index
    ]
    pairs = table.groupby(["study", "other"], sort=False)
    graphs = {f"{study} against {other}": rows for (study, other), rows in list(pairs)[:6]}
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
    places = networks.layout(fit.selected(), fit.data.variables)
    return Section("Edges that differ", text, networks.networks(graphs, places, "difference"), shown)
