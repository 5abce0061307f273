"""A fitted model as arrays in the data's units. Every diagnostic is a function of such a result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from multistudy.data import DataError, Studies
from multistudy.diagnostics.convergence import Mixing, arviz_mixing
from multistudy.inference.base import Draws, Posterior
from multistudy.inference.options import Options

FEATURE = "feature"  # the variables' dimension: ArviZ's summary fails on one called "variable"
CONTINUOUS_DENSITY = "a continuous density"
Statistic = Callable[[np.ndarray], np.ndarray]  # from a table, with NaN where missing, to a vector


class RowDraws(NamedTuple):
    """What each draw says about each training row."""

    log_likelihood: np.ndarray  # (chain, draw, row)
    latent: Draws  # (chain, draw, row, …), such as factor scores


class CheckPlan(NamedTuple):
    """What the predictive checks look at."""

    statistics: Mapping[str, Statistic]
    columns: np.ndarray
    most_rows: int = 1000  # of each study
    eligible: np.ndarray | None = None  # which rows may be taken, if not all


@dataclass(frozen=True, eq=False, repr=False)
class Result(ABC):
    """A model, its data and its posterior. Each family of models has a subclass.

    Attributes
    ----------
    data
        The training data. They have no rows in a fit that was saved with `rows=False`.
    sizes
        The number of training rows in each study, which such a fit still knows.
    """

    model: Any
    method: str
    options: Options
    data: Studies
    sizes: np.ndarray
    posterior: Posterior

    site: ClassVar[str] = "x"  # the name of the observed variable

    # The draws

    @property
    @abstractmethod
    def parameter_draws(self) -> Draws:
        """The draws in `idata.posterior` that don't belong to a row."""

    @property
    @abstractmethod
    def site_draws(self) -> Draws:
        """The draws under the program's site names and on its scale, as NumPyro's `Predictive` takes them."""

    @property
    @abstractmethod
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """The axes of each variable of `idata.posterior`, after chain and draw."""

    @property
    def coords(self) -> dict[str, pd.Index]:
        """The labels along those axes."""
        data = self.data
        return {"row": data.index, FEATURE: data.variables, "study": data.studies, "covariate": data.design.columns}

    @property
    def draws_method(self) -> str:
        """How the draws were made, in words."""
        return self.method

    @property
    def draws_attributes(self) -> dict[str, Any]:
        """What `idata` records about the draws."""
        return {"draws_method": self.draws_method}

    @property
    def can_draw(self) -> bool:
        """Whether the draws are there, or can be made."""
        return True

    @property
    def without_new_draws(self) -> Self:
        """This result or, where its draws would cost more than the fit did, one whose only draw is the estimate."""
        return self

    @abstractmethod
    def _row_draws(self) -> RowDraws:
        """Compute `row_draws`."""

    @cached_property
    def row_draws(self) -> RowDraws:
        """Each draw's log-likelihood and latent variables for the training rows."""
        self.require_rows("`idata`")
        return self._row_draws()

    @abstractmethod
    def _log_prior(self) -> Draws:
        """Compute `log_prior`."""

    @cached_property
    def log_prior(self) -> Draws:
        """The log prior (chain, draw) of each top-level site, for sensitivity analysis. A point estimate has none."""
        return self._log_prior()

    @cached_property
    def mixing(self) -> Mixing:
        """ArviZ's R-hat and effective sample size of the `parameter_draws`."""
        return arviz_mixing(self.parameter_draws)

    # Prediction

    def prepare_prediction(self) -> None:  # noqa: B027
        """Fit now whatever `log_density` would fit on first use. It traces no program, so any thread may call it."""

    @abstractmethod
    def log_density(self, rows: Studies) -> np.ndarray:
        """The log predictive density of each of the `rows`, which were read like the training data."""

    @abstractmethod
    def prior_draws(self, size: int) -> Draws:
        """One chain of `size` independent draws from the prior, laid out as the `parameter_draws`."""

    @abstractmethod
    def simulate(self, draws: Draws, rows: np.ndarray, columns: np.ndarray, seed: int) -> Iterator[np.ndarray]:
        """A table like `observed[rows][:, columns]` for each of the `draws`, which have one leading axis."""

    # Checks and comparisons

    @abstractmethod
    def check_plan(self, rng: np.random.Generator) -> CheckPlan:
        """What the predictive checks look at."""

    @property
    @abstractmethod
    def density_kind(self) -> str:
        """The kind of `log_density`, in words. Only fits of one kind can be compared."""

    @property
    def loo_obstacle(self) -> str | None:
        """Why LOO can't use the draws, if they aren't from the posterior of exactly this likelihood."""
        return None

    # The data

    @property
    def modelled(self) -> np.ndarray:
        """Which variables the model describes."""
        return np.ones(len(self.data.variables), bool)

    @property
    def population(self) -> np.ndarray:
        """What each study counts for in an average over them: its rows, unless survey weights say otherwise."""
        return self.sizes

    @property
    def observed(self) -> np.ndarray:
        """The training cells, as the model describes them."""
        return self.data.x

    @property
    def sound(self) -> np.ndarray:
        """The `observed` cells without any that the fit set aside as outliers. The checks look at these."""
        return self.observed

    @property
    def has_rows(self) -> bool:
        """Whether the training rows are in memory."""
        return self.data.in_memory and len(self.data.index) > 0

    def require_rows(self, purpose: str) -> None:
        """Raise a `DataError` that names the `purpose`, unless the training rows are in memory."""
        if not len(self.data.index):
            raise DataError(f"For {purpose} you need the training rows, and this fit was saved without them.")
        if not self.data.in_memory:
            raise DataError(f"For {purpose} you need the rows in memory, and these are on disk. Fit a sample.")

    def read(self, new: Any) -> Studies:
        """The table `new`, read like the training data; or, if it is None, the training data."""
        if new is not None:
            return self.data.like(new, new_studies=True)
        if not len(self.data.index):
            raise DataError("This fit was saved without its rows. Pass the rows as `new`.")
        return self.data


def interval(draws: np.ndarray, name: str, probability: float = 0.9) -> dict[str, np.ndarray]:
    """The mean of `draws` (draw, …) under `name`, and their equal-tailed interval as "lower" and "upper", flattened."""
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie between 0 and 1, not {probability}.")
    # The ends are the order statistics that cut off this probability on average, however few the draws are.
    ordered = np.sort(draws.reshape(len(draws), -1).T.copy())
    tail = max(round((1 - probability) / 2 * (len(draws) + 1)) - 1, 0)
    return {name: ordered.mean(1), "lower": ordered[:, tail], "upper": ordered[:, -1 - tail]}


def spaced(draws: Draws, size: int) -> Draws:
    """`size` of the `draws`, spread evenly over the chains, along one axis. They repeat if there are fewer."""
    chains, length = next(iter(draws.values())).shape[:2]
    chain, draw = np.divmod(np.linspace(0, chains * length - 1, size).astype(int), length)
    if chains * length == 1:
        return {name: np.broadcast_to(values[0], (size, *values.shape[2:])) for name, values in draws.items()}
    return {name: values[chain, draw] for name, values in draws.items()}
