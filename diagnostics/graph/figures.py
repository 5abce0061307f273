"""Figures of fitted graphs."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from multistudy.diagnostics.graph.differences import relatedness_table
from multistudy.diagnostics.graph.edges import edge_table, selection
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.plots.style import SIGNED, Canvas, short, styled

MOST_LABELS = 60
MOST_PAIRS = 6  # of groups whose differences are drawn
WIDEST = 5.0  # line, in points


def networks(result: GraphResult, fdr: float | None = None) -> Figure:
    """Each group's selected edges, on one layout."""
    edges = edge_table(result)[selection(result, fdr).ravel()]
    panels = {str(study): edges[edges["study"] == study] for study in result.data.studies}
    return _panels(panels, _layout(edges, result.data.variables), "coupling")


def differences(result: GraphResult, table: pd.DataFrame) -> Figure:
    """The rows of a `table` of differences, for the first few pairs of groups in it, on the layout of the networks."""
    pairs = list(table.groupby(["study", "other"], sort=False))[:MOST_PAIRS]
    panels = {f"{study} against {other}": rows for (study, other), rows in pairs}
    edges = edge_table(result)[selection(result).ravel()]
    return _panels(panels, _layout(edges, result.data.variables), "difference")


def _layout(edges: pd.DataFrame, items: pd.Index) -> pd.DataFrame:
    """Places (item × 2) that put strongly coupled items near each other, and keep all of them apart."""
    import networkx as nx  # slow to import, and the factor models' reports never need it

    graph = nx.complete_graph(len(items))
    nx.set_edge_attributes(graph, 3.0, "length")
    for a, b, size in edges["coupling"].abs().groupby([edges["a"], edges["b"]]).mean().reset_index().to_numpy():
        graph.edges[items.get_loc(a), items.get_loc(b)]["length"] = 0.7 + 1.5 * np.exp(-2 * size)
    places = nx.kamada_kawai_layout(graph, weight="length")
    return pd.DataFrame([places[i] for i in range(len(items))], items)


@styled
def _panels(graphs: Mapping[str, pd.DataFrame], places: pd.DataFrame, value: str) -> Figure:
    """One panel for each graph, on one layout and one scale for the column `value`."""
    columns = min(len(graphs), 3 if len(places) <= 13 and len(graphs) != 4 else 2)
    rows, side = -(-len(graphs) // columns), min(9.6 / columns, 6)
    figure = Canvas((side * columns, side * rows + 0.5))
    limit = max(*(np.abs(edges[value].to_numpy()).max(initial=0) for edges in graphs.values()), 1e-9)
    for number, (name, edges) in enumerate(graphs.items(), 1):
        ax, sizes = figure.add_subplot(rows, columns, number), edges[value].to_numpy() / limit
        ends = np.stack([places.loc[edges[end]].to_numpy() for end in "ab"], 1)
        colours = SIGNED(np.where(sizes > 0, 0.8, 0.2))
        ax.add_collection(LineCollection(list(ends), colors=colours, linewidths=WIDEST * abs(sizes), alpha=0.8))
        ax.scatter(places[0], places[1], 14, "0.2", zorder=3)
        if len(places) <= MOST_LABELS:
            box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "0.7", "linewidth": 0.5}
            for label, (x, y) in zip(short(places.index), places.to_numpy(), strict=True):
                ax.text(x, y, label, ha="center", va="center", fontsize=8 if len(places) <= 25 else 6, bbox=box)
        ax.set(xlim=(-1.2, 1.2), ylim=(-1.12, 1.12), aspect="equal", title=name[:60])
        ax.axis("off")
    if limit > 1e-9:
        marks = [limit, limit / 3, -limit / 3]
        keys = [Line2D([], [], color=SIGNED(0.8 if m > 0 else 0.2), linewidth=WIDEST * abs(m) / limit) for m in marks]
        figure.legend(keys, [f"{value} {m:.2f}" for m in marks], loc="outside lower center", ncols=3, frameon=False)
    return figure


@styled
def relatedness(result: GraphResult) -> Figure:
    """A heat map of link probabilities, with each written in its cell."""
    table = relatedness_table(result)
    size = len(table)
    figure = Canvas((2 + 0.55 * size, 1.3 + 0.55 * size))
    ax, values = figure.subplots(), np.where(np.eye(size), np.nan, table.to_numpy())
    ax.imshow(values, cmap="Blues", vmin=0, vmax=1)
    for i, j in np.argwhere(~np.isnan(values)).tolist():
        ax.text(j, i, f"{values[i, j]:.2f}", ha="center", va="center", color="white" if values[i, j] > 0.6 else "black")
    ax.set_xticks(range(size), short(table.columns), rotation=40, ha="right")
    ax.set_yticks(range(size), short(table.index))
    return figure
