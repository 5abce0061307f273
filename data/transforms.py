"""The scale on which the variables are modelled: their own, or a logarithmic one."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from multistudy.data.errors import DataError

NAMES = (None, "log1p", "log")


@dataclass(frozen=True, eq=False)
class Transform:
    """A map from each cell's own value x to the value y that is modelled.

    Every method takes an array whose last axis runs over all the variables.

    Attributes
    ----------
    name : str or None
        None for y = x, "log1p" for y = log(1 + x), or "log" for y = log(x + offset).
    offset : ndarray of shape (variables,), or None
        For "log", what is added to each variable, in its own units.
    """

    name: str | None = None
    offset: np.ndarray | None = None

    def __post_init__(self) -> None:
        require_known(self.name)

    def forward(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The modelled values y of the cells `x`: `x` itself, or logarithms, which are put in `out` if it is given."""
        if self.name is None:
            return x
        if self.offset is None:
            return np.log1p(x, out=out)
        return np.log(np.add(x, self.offset, out=out), out=out)

    def inverse(self, y: np.ndarray) -> np.ndarray:
        """The cells x whose modelled values are `y`. After a logarithm they are never below zero."""
        if self.name is None:
            return y
        if self.offset is None:
            return np.expm1(np.maximum(y, 0))
        # In this form, a zero comes back as exactly zero.
        return self.offset * np.expm1(np.maximum(y - np.log(self.offset), 0))

    def log_derivative(self, y: np.ndarray) -> np.ndarray:
        """log(dy/dx) in each cell, from the modelled values `y`. Adding it turns a log density of y into one of x."""
        return np.zeros_like(y) if self.name is None else -y


def require_known(name: str | None) -> None:
    """Refuse the name of a transform that does not exist."""
    if name not in NAMES:
        raise DataError(f"transform must be 'log' (for amounts), 'log1p' (for counts) or left out, not {name!r}.")


def learn_transform(name: str | None, chunks: Iterable[np.ndarray]) -> Transform:
    """The transform called `name`, for variables whose cells come in `chunks` of rows. Only "log" reads them.

    Its offset is exp(m − 2s), where m and s are the mean and standard deviation of the logarithms of a variable's
    positive values. That is about their 2% quantile, so zeros land just below the other values, and a change of
    units only shifts y.
    """
    if name != "log":
        return Transform(name)
    sums = np.zeros((3, 1))
    for x in chunks:
        positive = x > 0
        logs = np.log(x, where=positive, out=np.zeros_like(x))
        sums = sums + np.array([positive.sum(0), logs.sum(0), (logs**2).sum(0)])
    mean, mean_square = sums[1:] / sums[0].clip(1)
    deviation = np.sqrt((mean_square - mean**2).clip(0))
    return Transform(name, np.exp(mean - 2 * deviation))
