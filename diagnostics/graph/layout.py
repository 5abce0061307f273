"""Where to put the items of a network, so that no two labels overlap. Lengths are in inches."""

import textwrap
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextToPath

from multistudy.diagnostics.plots.style import short

MOST_LABELS = 80  # beyond which items are only points
SMALLEST_SIDE = 4.2  # of the area in which the items lie
PADDING = 0.14  # that a label needs beside its text
POINTS_PER_INCH = 72


class Layout(NamedTuple):
    """The places of the items in one panel."""

    places: pd.DataFrame  # item × (x, y), from the panel's lower left corner
    labels: list[str]  # none if the items are too many
    font_size: float
    size: np.ndarray  # of the panel


def lay_out(edges: pd.DataFrame, items: pd.Index) -> Layout:
    """Put strongly coupled items near each other. The panel grows until all the labels fit."""
    font_size = 10 if len(items) <= 25 else 8
    labels = [textwrap.fill(label, 14) for label in short(items)] if len(items) <= MOST_LABELS else []
    boxes = np.array([_text_size(label, font_size) + PADDING for label in labels] or [[0.1, 0.1]] * len(items))
    side = max(SMALLEST_SIDE, (4 * boxes.prod(1).sum()) ** 0.5) if labels else 2 * SMALLEST_SIDE
    places = _spring_places(edges, items)
    places *= side / np.ptp(places, axis=0).max()
    if labels:
        places = _separated(places, boxes)
    low = (places - boxes / 2).min(0)
    extent = (places + boxes / 2).max(0) - low
    size = extent.clip(SMALLEST_SIDE) + 2 * PADDING
    return Layout(pd.DataFrame(places - low + (size - extent) / 2, items), labels, font_size, size)


def _text_size(label: str, font_size: float) -> np.ndarray:
    lines = label.split("\n")
    font = FontProperties(size=font_size)
    width = max(TextToPath().get_text_width_height_descent(line, font, ismath=False)[0] for line in lines)
    return np.array([1.05 * width, 1.2 * font_size * len(lines)]) / POINTS_PER_INCH


def _spring_places(edges: pd.DataFrame, items: pd.Index) -> np.ndarray:
    """Kamada and Kawai's layout, with shorter springs for stronger couplings."""
    import networkx as nx  # slow to import, and the factor models' reports never need it

    strengths = edges["coupling"].abs().groupby([edges["a"], edges["b"]]).mean()
    graph = nx.complete_graph(len(items))
    nx.set_edge_attributes(graph, 3.0, "length")
    for a, b, strength in (strengths / strengths.median()).reset_index().to_numpy():
        graph.edges[items.get_loc(a), items.get_loc(b)]["length"] = 1.0 + 2.0 * np.exp(-strength)
    places = nx.kamada_kawai_layout(graph, weight="length")
    return np.array([places[item] for item in range(len(items))])


def _separated(places: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Push crowded `boxes` apart, and then enlarge the whole layout by whatever it takes to clear them all."""
    needed = (boxes[:, None] + boxes) / 2
    others = ~np.eye(len(places), dtype=bool)

    def clearance(places: np.ndarray) -> np.ndarray:
        """For each two boxes, their distance as a share of that at which they touch."""
        return np.where(others, (abs(places[:, None] - places) / needed).max(2).clip(1e-6), np.inf)

    for _ in range(200):
        crowding = (1.3 / clearance(places) - 1).clip(0, 3)  # the room to spare lets short lines be seen
        places = places + 0.2 * (crowding[..., None] * (places[:, None] - places)).sum(1)
    return places / min(clearance(places).min(), 1)
