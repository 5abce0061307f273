"""What every fit offers, whatever its model."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from multistudy.data import Studies
from multistudy.describing import Description
from multistudy.inference.options import Options

if TYPE_CHECKING:
    from xarray import DataTree

    from multistudy.diagnostics.checks import CheckPlan, Checks
    from multistudy.diagnostics.idata import Contents
    from multistudy.diagnostics.page import Section

NewRows = Any  # None, or whatever `Studies` takes or is


class cached_table(cached_property[pd.DataFrame]):
    """A table that is built once. Each caller gets a copy, so that editing it changes no other result."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else super().__get__(instance, owner).copy(deep=False)

    def __set__(self, instance: Any, value: pd.DataFrame) -> None:
        # Having this method is what sends later reads through `__get__`, and not straight to the cache.
        raise AttributeError("Results can't be replaced.")


@dataclass(frozen=True, eq=False, repr=False)
class Fit(ABC):
    """A fitted model. Its tables keep the labels, row order and units of the data."""

    data: Studies
    method: str
    options: Options
    model: Any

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

    def row_tables(self, new: NewRows) -> dict[str, pd.DataFrame]:
        """Those of them that describe rows."""
        return {}

    @abstractmethod
    def log_density(self, new: NewRows = None) -> pd.Series:
        """The log predictive density of each row."""

    @property
    @abstractmethod
    def draws(self) -> dict[str, np.ndarray]:
        """The parameters' draws, (chain, draw, …)."""

    @abstractmethod
    def prior_draws(self, size: int) -> dict[str, np.ndarray]:
        """The same, from the prior."""

    @abstractmethod
    def simulate(
        self, draw: dict[str, np.ndarray], rows: np.ndarray, columns: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """New values like `observed[rows][:, columns]`, from one of the draws."""

    @abstractmethod
    def contents(self) -> "Contents":
        """What goes into `idata`."""

    @abstractmethod
    def check_plan(self, rng: np.random.Generator) -> "CheckPlan":
        """What the predictive checks look at."""

    @property
    @abstractmethod
    def density(self) -> str:
        """The kind of `log_density`, in words. Only fits of one kind can be compared."""

    @property
    @abstractmethod
    def against_loo(self) -> str | None:
        """Why importance sampling can't use the draws, if they aren't from the posterior of exactly this likelihood."""

    @property
    def modelled(self) -> np.ndarray:
        """Which variables the model describes."""
        return np.ones(len(self.data.variables), bool)

    @property
    def observed(self) -> np.ndarray:
        """The training cells, as the model describes them."""
        return self.data.x

    @property
    def at_hand(self) -> "Fit":
        """This fit or, where its draws would cost more than it did, one that has its estimate as the only draw."""
        return self

    @cached_property
    def idata(self) -> "DataTree":
        """For ArviZ: the posterior, each row's log-likelihood, the sampler's statistics and the data."""
        from multistudy.trees import to_idata

        return to_idata(self)

    def predictive(self, draws: int = 100, prior: bool = False) -> "DataTree":
        """`idata` with `draws` simulated tables in `posterior_predictive` and, with `prior`, in `prior_predictive`."""
        from multistudy.trees import with_predictions

        return with_predictions(self, draws, prior)

    def check(self) -> pd.DataFrame:
        """Posterior predictive checks: for each study and feature of the data, whether the model reproduces it."""
        return self.checks.table.copy()

    @cached_property
    def checks(self) -> "Checks":
        from multistudy.checking import run_checks

        return run_checks(self)

    def save(self, path: str | os.PathLike[str], draws: bool = True) -> None:
        """Write one netCDF file, with the training data, that `load` and ArviZ open. It is replaced only once whole.

        Without `draws`, a variational factor fit shows ArviZ only its estimate, which is quicker and far
        smaller. Once loaded, it makes its draws when they are needed.
        """
        from multistudy.storage import save

        save(self, Path(path), draws)

    def summary(self) -> str:
        """What was fitted, to what, whether to trust it, and what to try next."""
        return str(self.describe())

    def __repr__(self) -> str:
        return self.summary()

    def report(self, path: str | os.PathLike[str], credit: str = "") -> None:
        """Write one self-contained HTML page, with `credit` for the data at its foot."""
        from multistudy.output import staged
        from multistudy.report import page

        text = page(self, credit)
        with staged(Path(path).parent) as scratch:
            (scratch / Path(path).name).write_text(text, encoding="utf-8")


def interval(draws: np.ndarray, name: str, probability: float = 0.9) -> dict[str, np.ndarray]:
    """The mean and the equal-tailed interval of `draws` (draw, …), flattened."""
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie between 0 and 1, not {probability}.")
    ordered = np.sort(draws.reshape(len(draws), -1).T.copy())
    tail = max(round((1 - probability) / 2 * (len(draws) + 1)) - 1, 0)
    return {name: ordered.mean(1), "lower": ordered[:, tail], "upper": ordered[:, -1 - tail]}


def spaced(draws: dict[str, np.ndarray], size: int) -> Iterator[dict[str, np.ndarray]]:
    """`size` of the `draws`, spread evenly over the chains. They repeat if there are fewer."""
    axes = next(iter(draws.values())).shape[:2]
    for place in np.linspace(0, axes[0] * axes[1] - 1, size).astype(int):
        yield {name: values[divmod(place, axes[1])] for name, values in draws.items()}
