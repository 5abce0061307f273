"""Keeping results within a variable's natural range: never negative, or within 0 and 1."""

from typing import NamedTuple, Self

import numpy as np


class Range(NamedTuple):
    """For each variable, the distances from 0 and from 1 within which values bend; NaN where that is no limit."""

    margin_of_zero: np.ndarray  # (p,)
    margin_of_one: np.ndarray

    @classmethod
    def of(cls, lowest: np.ndarray, highest: np.ndarray) -> Self:
        """The range of variables with these extremes. Margins are powers of two, so that they give no value away."""

        def margin(gap: np.ndarray) -> np.ndarray:
            return np.where(gap > 0, np.ldexp(0.25, np.frexp(gap)[1]), np.where(gap == 0, 0.0, np.nan))

        return cls(margin(lowest), margin(np.where(lowest >= 0, 1 - highest, np.nan)))

    def confine(self, values: np.ndarray, original: np.ndarray) -> np.ndarray:
        """`values` (n, p), within the limits. A cell whose `original` lay beyond one, as a new row's may, is free."""
        below = (values < self.margin_of_zero) & ~(original < 0)
        above = (values > 1 - self.margin_of_one) & ~(original > 1)
        if not (below.any() or above.any()):
            return values
        result = values.copy()
        result[below] = _bent(values[below], self.margin_of_zero[below.nonzero()[1]])
        result[above] = 1 - _bent(1 - values[above], self.margin_of_one[above.nonzero()[1]])
        return result


def _bent(values: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """`values` below the `margin`, bent to approach zero in their order. With no margin they are cut off there.

    So a variable that had no zero gets none, and its logarithm stays finite.
    """
    return margin**2 / (2 * margin - values)
