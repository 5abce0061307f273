"""Figures of loadings, scores, shares of variance, traces and checks."""

import math
from collections.abc import Mapping
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from multistudy.diagnostics.plots.style import COLOURS, MARKERS, SIGNED, Canvas, short, styled

MOST_POINTS, MOST_LEGEND, MOST_BARS = 3000, 12, 30


def leading_variables(loadings: pd.DataFrame, most: int) -> np.ndarray:
    """The places of at most `most` variables, taking each factor's strongest in turn, grouped by their main factor."""
    size = loadings.abs().to_numpy()
    turns = np.argsort(-size, axis=0, kind="stable")
    chosen = np.arange(len(size)) if len(size) <= most else pd.unique(turns[np.sort(size, 0)[::-1] > 0])[:most]
    peak = size[chosen].max(1)
    return chosen[np.lexsort((-peak, size[chosen].argmax(1), peak == 0))]


@styled
def loadings_map(panels: Mapping[str, pd.DataFrame], most: int = 70, values: bool = False) -> Figure:
    """Heat maps of standardised loadings (variable × factor), side by side on one scale and one list of variables.

    With `values`, each cell that isn't zero also has its number.
    """
    together = pd.concat(list(panels.values()), axis=1)
    shown = leading_variables(together, most)
    limit = abs(together.to_numpy()).max()
    widths = [max(panel.shape[1], 2) for panel in panels.values()]
    size = (
        min(2.6 + (0.46 if values else 0.36) * sum(widths) + 0.5 * len(widths), 12),
        1.2 + 0.15 * max(len(shown), 10),
    )
    figure = Canvas(size)
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=widths)[0]
    for ax, (name, panel) in zip(axes, panels.items(), strict=True):
        image = ax.imshow(panel.iloc[shown], cmap=SIGNED, vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
        names = short(panel.columns)
        ax.set_xticks(range(panel.shape[1]), names, fontsize=8, rotation=90 if max(map(len, names)) > 4 else 0)
        if values:
            _write_values(ax, panel.iloc[shown].to_numpy(), limit)
        ax.tick_params(top=False, labeltop=True, length=0)
        ax.set_title(short([name])[0], fontsize=9)
        ax.spines[:].set(visible=True, color="0.7")
    axes[0].set_yticks(range(len(shown)), short(together.index[shown]), fontsize=8)
    figure.colorbar(image, ax=axes, shrink=min(1, 2.5 / size[1]), label="loading (standard deviations)")
    return figure


def _write_values(ax: Axes, cells: np.ndarray, limit: float) -> None:
    for row, column in np.argwhere(cells).tolist():
        value = cells[row, column]
        colour = "white" if abs(value) > 0.6 * limit else "black"
        ax.text(column, row, f"{value:.2f}".replace("-", "−"), ha="center", va="center", fontsize=6.5, color=colour)


def _scatter(ax: Axes, points: pd.DataFrame, groups: pd.Series, legend: bool) -> None:
    keep = np.random.default_rng(0).permutation(len(points))[:MOST_POINTS]
    xy = points.to_numpy()[keep]
    groups = groups.iloc[keep]
    area = float(np.clip(3000 / len(keep), 5, 36))
    name = short([groups.name])[0]
    if not isinstance(groups.dtype, pd.CategoricalDtype):
        dots = ax.scatter(xy[:, 0], xy[:, 1], s=area, c=groups.to_numpy(), cmap="viridis", linewidths=0)
        if legend:
            ax.figure.colorbar(dots, ax=ax, label=name)
    else:
        labels = groups.cat.categories
        codes = groups.cat.codes.to_numpy()
        handles = [
            ax.scatter(xy[codes == code, 0], xy[codes == code, 1], area, colour, marker=marker, alpha=0.75, lw=0)
            for code, colour, marker in zip(range(len(labels)), cycle(COLOURS), cycle(MARKERS))
        ]
        if legend and len(labels) <= MOST_LEGEND:
            place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False, "markerscale": 6 / area**0.5}
            ax.legend(handles, short(labels), title=name, alignment="left", **place)
    ax.set(xlabel=points.columns[0], ylabel=points.columns[1])


@styled
def score_panels(views: Mapping[str, pd.DataFrame], colourings: list[pd.Series]) -> Figure:
    """Two-column tables of scores side by side, once for each way to colour the rows."""
    figure = Canvas((1.4 + 4 * len(views), 3.4 * len(colourings)))
    grid = figure.subplots(len(colourings), len(views), squeeze=False)
    for axes, groups in zip(grid, colourings, strict=True):
        for ax, (name, points) in zip(axes, views.items(), strict=True):
            _scatter(ax, points, groups, legend=ax is axes[-1])
            ax.set_title(name)
    return figure


@styled
def variance_bars(shares: pd.DataFrame, factors: pd.Index) -> Figure:
    """One stacked bar for each study. Of the `factors`, those after the fifth are drawn as one."""
    if len(factors) > 6:
        rest = f"{factors[5]} to {factors[-1]}"
        shares = shares.T.groupby(lambda name: rest if name in factors[5:] else name, sort=False).sum().T
    shares = shares.iloc[:MOST_BARS]
    figure = Canvas((9.4, 1.3 + 0.32 * len(shares)))
    ax = figure.subplots()
    left = np.zeros(len(shares))
    fixed = {"covariates": "0.3", "background": "0.62", "specific": "#882255", "noise": "0.87"}
    others = cycle(COLOURS)
    for name, share in shares.items():
        colour = fixed.get(str(name)) or next(others)
        ax.barh(range(len(shares)), share, left=left, color=colour, edgecolor="white", label=name)
        left += share.to_numpy()
    ax.set_yticks(range(len(shares)), short(shares.index))
    ax.set(xlim=(0, 1), ylim=(len(shares) - 0.5, -0.5), xlabel="share of the variance within the study")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=9, frameon=False, columnspacing=1.2, handlelength=1.2)
    return figure


@styled
def top_bars(loadings: pd.DataFrame, top: int) -> Figure:
    """For each factor, its `top` largest loadings."""
    columns = min(loadings.shape[1], 3)
    rows = math.ceil(loadings.shape[1] / columns)
    figure = Canvas((3.3 * columns, rows * (0.8 + 0.17 * top)))
    for number, (name, column) in enumerate(loadings.items(), 1):
        largest = column[column.abs().nlargest(top).index].loc[lambda values: values != 0]
        ax = figure.add_subplot(rows, columns, number, title=str(name), ylim=(top - 0.4, -0.6))
        ax.barh(range(len(largest)), largest, color=SIGNED(np.where(largest > 0, 0.8, 0.2)))
        ax.set_yticks(range(len(largest)), short(largest.index), fontsize=8)
        ax.axvline(0, color="0.3", linewidth=0.8)
    figure.supxlabel("loading (standard deviations)", fontsize=9)
    return figure


@styled
def lines(table: pd.DataFrame, name: str) -> Figure:
    """Each column against the index."""
    figure = Canvas((7, 2.4))
    several = table.shape[1] > 1
    ax = figure.add_subplot(xlabel=table.index.name, ylabel=name)
    for (label, column), colour in zip(table.items(), cycle(COLOURS)):
        ax.plot(column, color=colour, label=label, **({"lw": 0.5, "alpha": 0.7} if several else {"marker": "."}))
    ax.ticklabel_format(axis="y", useOffset=False, style="plain")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if several and table.shape[1] <= MOST_LEGEND:
        figure.legend(loc="outside right upper", frameon=False)
    return figure


@styled
def agreement_panels(points: pd.DataFrame) -> Figure:
    """For each `check`, the `observed` values against the `predicted` ones, coloured by `study`."""
    panels = points.groupby("check", sort=False)
    figure = Canvas((1.3 + 2.9 * len(panels), 3))
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for ax, (name, part) in zip(axes, panels, strict=True):
        _scatter(ax, part[["predicted", "observed"]], part["study"], legend=ax is axes[-1])
        ax.axline((part["predicted"].mean(),) * 2, slope=1, color="0.3", linewidth=0.8)
        ax.set_title(str(name))
    return figure


@styled
def prior_panels(curves: Mapping[str, pd.DataFrame]) -> Figure:
    """For each prior, its columns against the loading."""
    figure = Canvas((0.6 + 2.3 * len(curves), 2.9))
    axes = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for ax, (name, table) in zip(axes, curves.items(), strict=True):
        for (label, column), colour, style in zip(table.items(), COLOURS, ("--", "-", ":"), strict=False):
            ax.plot(column, style, color=colour, label=label if ax is axes[0] else None)
        ax.set(title=name, xlabel="loading", ylim=(0, 1.6))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
