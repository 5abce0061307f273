"""What every model is, and the data that every program and engine takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from inspect import signature
from typing import Any, NamedTuple

import numpy as np


class Observations(NamedTuple):
    """Rows of data, as arrays.

    Attributes
    ----------
    x : array (n, p)
        The variables, with NaN in missing cells.
    study : array (n,)
        Each row's study, numbered from 0.
    covariates : array (n, C)
        The design matrix, without a constant.
    weight : array (n,), optional
        How many rows each one stands for. None means one each.
    offset : array (n, 1) or (n, p), optional
        A known part of each cell's linear predictor. None means zero.
    censored : array (n, p), optional
        Which cells hold a detection limit, below which their values lie.
    precision : array (n, p), optional
        What each cell's noise precision is multiplied by. Only the Normal rows that stand in for other data have it.
    """

    x: np.ndarray
    study: np.ndarray
    covariates: np.ndarray
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    censored: np.ndarray | None = None
    precision: np.ndarray | None = None

    @property
    def mask(self) -> np.ndarray:
        """Which cells were observed, (n, p)."""
        return ~np.isnan(self.x)

    def take(self, rows: np.ndarray | slice) -> "Observations":
        """The observations of some `rows`."""
        fields: Any = (None if field is None else field[rows] for field in self)
        return Observations(*fields)

    @classmethod
    def joined(cls, parts: Iterable["Observations"]) -> "Observations":
        """The rows of all the `parts`, in turn."""
        fields: Any = (None if own[0] is None else np.concat(own) for own in zip(*parts, strict=True))
        return cls(*fields)

    def as_arguments(self) -> dict[str, Any]:
        """A program's keywords. Missing cells are zero in `x` and false in `observed`, which is None if all are there.

        A masked NaN would still spoil the gradients.
        """
        mask = self.mask
        arguments = self._asdict()
        del arguments["precision"]
        if self.censored is None:
            del arguments["censored"]
        return arguments | {"x": np.where(mask, self.x, 0.0), "observed": None if mask.all() else mask}


class Model(ABC):
    """A generative model. Subclass it as a frozen dataclass, and `multistudy.fit` samples it by NUTS.

    A plain NumPyro function can be fitted too. A class adds named settings, and its fits can be saved.
    """

    @abstractmethod
    def program(self, *args: Any, **kwargs: Any) -> None:
        """The NumPyro program.

        It is given whichever of the keywords `x`, `observed`, `study`, `covariates`, `weight` and `offset` it names.
        """

    def keywords(self) -> list[str]:
        """The names of the program's arguments."""
        return list(signature(self.program).parameters)


@dataclass(frozen=True, repr=False)
class Program(Model):
    """A NumPyro `function` as a model."""

    function: Callable[..., None]

    def program(self, *args: Any, **kwargs: Any) -> None:
        """Run the function."""
        self.function(*args, **kwargs)

    def keywords(self) -> list[str]:
        """The names of the function's arguments."""
        return list(signature(self.function).parameters)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "a NumPyro program")
