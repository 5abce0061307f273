"""One self-contained HTML page. Every piece of text in it is escaped."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files
from typing import NamedTuple

import pandas as pd
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

DPI = 144


class Section(NamedTuple):
    """A heading and a paragraph, with a figure or a table."""

    heading: str
    text: str
    figure: Figure | None = None
    table: pd.DataFrame | None = None


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the page's text still has those labels
        figure.savefig(buffer, format="png", dpi=DPI, pil_kwargs={"compress_level": 3})
    return base64.b64encode(buffer.getvalue()).decode()


def render(title: str, facts: Mapping[str, str], notes: Sequence[str], sections: Sequence[Section], credit: str) -> str:
    """The page, with the `facts` and `notes` at its head and the `credit` at its foot."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["png"] = _png
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    versions = ", ".join(f"{name} {version(name)}" for name in ("multistudy", "numpyro", "jax", "numpy", "pandas"))
    return template.render(title=title, facts=facts, notes=notes, sections=sections, credit=credit, versions=versions)
