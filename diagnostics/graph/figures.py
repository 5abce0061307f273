"""Figures of fitted graphs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from multistudy.diagnostics.graph.differences import relatedness_table
from multistudy.diagnostics.graph.edges import edge_table, selection
from multistudy.diagnostics.graph.layout import Layout, lay_out
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.plots.style import SIGNED, Canvas, short, styled

MOST_PAIRS = 6  # of groups whose differences are drawn
WIDEST = 5.0  # line, in points
GUTTER = 0.3  # between panels, in inches
TITLE_HEIGHT = 0.45
LEGEND_HEIGHT = 0.45


def networks(result: GraphResult, fdr: float | None = None) -> Figure:
    """Each group's selected edges, on one layout."""
    edges = edge_table(result)[selection(result, fdr).ravel()]
    panels = {str(study): edges[edges["study"] == study] for study in result.data.studies}
    return _panels(panels, lay_out(edges, result.data.variables), "coupling")


def differences(result: GraphResult, table: pd.DataFrame) -> Figure:
    """The rows of a `table` of differences, for the first few pairs of groups in it, on the layout of the networks."""
    pairs = list(table.groupby(["study", "other"], sort=False))[:MOST_PAIRS]
    panels = {f"{study} against {other}": rows for (study, other), rows in pairs}
    edges = edge_table(result)[selection(result).ravel()]
    return _panels(panels, lay_out(edges, result.data.variables), "difference")


@styled
def _panels(graphs: Mapping[str, pd.DataFrame], layout: Layout, value: str) -> Figure:
    """One panel for each graph, on one layout and one scale for the column `value`.

    Panels are placed by hand, as the layout keeps labels apart only at its own size.
    """
    columns = min(len(graphs), 2 if len(graphs) <= 6 else 3)
    rows = math.ceil(len(graphs) / columns)
    cell = layout.size + np.array([GUTTER, TITLE_HEIGHT])
    width, height = cell * [columns, rows] + [0, LEGEND_HEIGHT]
    figure = Canvas((width, height))
    figure.set_layout_engine("none")
    limit = max(np.abs(edges[value].to_numpy()).max(initial=0) for edges in graphs.values())
    for number, (name, edges) in enumerate(graphs.items()):
        row, column = divmod(number, columns)
        left = column * cell[0] + GUTTER / 2
        bottom = height - (row + 1) * cell[1]
        ax = figure.add_axes((left / width, bottom / height, layout.size[0] / width, layout.size[1] / height))
        _draw_graph(ax, edges.sort_values(value, key=abs), layout, value, limit)
        ax.set_title(name[:60], fontweight="bold")
    if limit:
        marks = [limit, limit / 3, -limit / 3]
        keys = [Line2D([], [], color=_colours(mark), linewidth=WIDEST * abs(mark) / limit) for mark in marks]
        figure.legend(keys, [f"{value} {mark:.2f}" for mark in marks], loc="lower center", ncols=3, frameon=False)
    return figure


def _colours(values: Any) -> Any:
    return SIGNED(np.where(values > 0, 0.8, 0.2))


def _draw_graph(ax: Axes, edges: pd.DataFrame, layout: Layout, value: str, limit: float) -> None:
    """Lines of a width in proportion to the column `value`, which is widest at `limit`, and then the items."""
    places = layout.places
    values = edges[value].to_numpy()
    ends = np.stack([places.loc[edges[end]].to_numpy() for end in "ab"], 1)
    sizes = abs(values) / (limit or 1)
    colours = _colours(values)
    colours[:, 3] = (0.1 + 1.5 * sizes).clip(max=0.9)  # a dense network's many weak lines would hide the rest
    ax.add_collection(LineCollection(list(ends), colors=colours, linewidths=WIDEST * sizes))
    if not layout.labels:
        ax.scatter(places[0], places[1], 14, "0.2", zorder=3)
    box = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": "0.45", "linewidth": 0.6}
    for label, (x, y) in zip(layout.labels, places.to_numpy(), strict=False):
        ax.text(x, y, label, ha="center", va="center", fontsize=layout.font_size, bbox=box)
    ax.set(xlim=(0, layout.size[0]), ylim=(0, layout.size[1]))
    ax.axis("off")


@styled
def relatedness(result: GraphResult) -> Figure:
    """A heat map of link probabilities, with each written in its cell."""
    table = relatedness_table(result)
    size = len(table)
    figure = Canvas((2 + 0.55 * size, 1.3 + 0.55 * size))
    ax = figure.subplots()
    values = np.where(np.eye(size), np.nan, table.to_numpy())
    ax.imshow(values, cmap="Blues", vmin=0, vmax=1)
    for i, j in np.argwhere(~np.isnan(values)).tolist():
        ax.text(j, i, f"{values[i, j]:.2f}", ha="center", va="center", color="white" if values[i, j] > 0.6 else "black")
    ax.set_xticks(range(size), short(table.columns), rotation=40, ha="right")
    ax.set_yticks(range(size), short(table.index))
    return figure
