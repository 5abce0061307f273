"""The colours and the canvas that all figures share.

Nothing here touches matplotlib's `rcParams`, which belong to the user and to all threads at once.
"""

import io
from collections.abc import Callable, Hashable, Iterable
from functools import wraps
from typing import ParamSpec

from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, ScalarFormatter

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442")
SIGNED = LinearSegmentedColormap.from_list("signed", ["#053061", "#4393C3", "white", "#D6604D", "#67001F"], 255)
MARKERS = "os^DvPX"
FONT_SIZE = 9

P = ParamSpec("P")


class Canvas(Figure):
    """A figure of `size` inches that a notebook shows even if pyplot was never imported."""

    def __init__(self, size: tuple[float, float]) -> None:
        super().__init__(size, layout="constrained")

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Decorate a function that draws a figure, so that the figure gets the common style."""

    @wraps(draw)
    def draw_styled(*args: P.args, **kwargs: P.kwargs) -> Figure:
        figure = draw(*args, **kwargs)
        texts: list[Text] = [*figure.texts, *(text for legend in figure.legends for text in legend.findobj(Text))]
        for ax in figure.axes:
            if not ax.images:
                ax.spines[["top", "right"]].set_visible(False)
            legend = ax.get_legend()
            texts += [ax.title, ax.xaxis.label, ax.yaxis.label, *ax.texts, *(legend.findobj(Text) if legend else [])]
            for axis in ax.xaxis, ax.yaxis:
                formatter = axis.get_major_formatter()
                if isinstance(formatter, FuncFormatter):  # labels that were set, and so may be the user's
                    texts += axis.get_ticklabels()
                else:
                    axis.set_tick_params(labelsize=FONT_SIZE)
                if isinstance(formatter, ScalarFormatter):
                    formatter.set_useMathText(False)
        for text in texts:
            text.set_parse_math(False)  # users' labels are text, even with dollar signs in them
            text.set_fontsize(min(float(text.get_fontsize()), FONT_SIZE + 1))
        return figure

    return draw_styled


def short(labels: Iterable[Hashable]) -> list[str]:
    """Labels as text, with the middle cut out of long ones."""
    texts = map(str, labels)
    return [text if len(text) <= 28 else f"{text[:13]}…{text[-14:]}" for text in texts]
