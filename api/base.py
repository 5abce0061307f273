"""What every fit offers, whatever its model."""

import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from .data import Studies
from .data.errors import count

if TYPE_CHECKING:
    from .diagnostics.page import Section

NewRows = pd.DataFrame | None
ENGINES = {
    "vi": "variational inference",
    "svi": "stochastic variational inference",
    "em": "EM",
    "gibbs": "Gibbs sampling",
    "nuts": "NUTS",
}


@dataclass(frozen=True)
class Options:
    """The keywords of `fit`."""

    seed: int
    max_iterations: int
    tolerance: float | None
    batch_size: int
    chains: int
    draws: int | None
    warmup: int | None
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        least = {"seed": 0, "max_iterations": 1, "batch_size": 1, "chains": 1, "draws": 4, "warmup": 0}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and value < bound:
                raise ValueError(f"{name} must be at least {bound}, not {value}.")
        if not (self.tolerance is None or self.tolerance > 0):
            raise ValueError(f"tolerance must be positive, not {self.tolerance}.")


class cached_table(cached_property[pd.DataFrame]):
    """A table that is built once. Each caller gets a copy, so that editing it changes no other result."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else super().__get__(instance, owner).copy(deep=False)

    def __set__(self, instance: Any, value: pd.DataFrame) -> None:
        # Having this method is what sends later reads through `__get__`, and not straight to the cache.
        raise AttributeError("Results can't be replaced.")


class Description(NamedTuple):
    title: str
    facts: dict[str, str]
    notes: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class Fit(ABC):
    """A fitted model. Its tables keep the labels, row order and units of the data."""

    data: Studies
    method: str
    seed: int

    @property
    @abstractmethod
    def converged(self) -> bool:
        """Whether the engine's own check was met."""

    @abstractmethod
    def describe(self) -> Description:
        """The content of the summary, and of the report's head."""

    @abstractmethod
    def sections(self) -> list["Section"]:
        """The figures and tables of the report."""

    @abstractmethod
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables that the command line writes, by name."""

    def summary(self) -> str:
        """What was fitted, to what, whether to trust it, and what to try next."""
        title, facts, notes = self.describe()
        lines = [f"{name:12}{text}" for name, text in [*facts.items(), *(("Note", note) for note in notes)]]
        wrapped = (textwrap.fill(line, 100, initial_indent="  ", subsequent_indent=" " * 14) for line in lines)
        return "\n".join([title, *wrapped])

    def __repr__(self) -> str:
        return self.summary()

    def report(self, path: str | os.PathLike[str], credit: str = "") -> None:
        """Write one self-contained HTML page, with `credit` for the data at its foot."""
        from .diagnostics.page import render
        from .output import staged

        with staged(Path(path).parent) as scratch:
            (scratch / Path(path).name).write_text(render(*self.describe(), self.sections(), credit), encoding="utf-8")


def by_study(data: Studies, numbers: list[int], unit: str) -> str:
    """A number for each study or, if they are many, the range."""
    if len(numbers) > 12:
        return f"{len(numbers)} studies with {min(numbers):,} to {max(numbers):,} {unit}s each"
    return ", ".join(f"{study} ({count(n, unit)})" for study, n in zip(data.studies, numbers, strict=True))
