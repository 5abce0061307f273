"""Working cells for a latent Normal value that is only known to lie in an interval, by expectation propagation.

Let the row's other cells say that η ~ N(m, v). The cell then has the probability

    Z = Φ((upper − m) / s) − Φ((lower − m) / s)      s² = v + 1/τ

Its stand-in is the Normal observation that has the same slope and curvature of log Z in m (Minka, 2001).
"""

import math
from abc import abstractmethod
from typing import NamedTuple, Self

import numpy as np
from scipy.special import log_ndtr

from multistudy.inference.factor.working.base import LEAST_WEIGHT, Beliefs, CellUpdates, WorkingCells
from multistudy.models.base import Observations
from multistudy.models.distributions.intervals import FAR

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Interval(NamedTuple):
    """The chance Z that Normal values lie between bounds. Each array has one entry for each value."""

    log_probability: np.ndarray
    lower: np.ndarray  # the bounds, in standard deviations from the mean
    upper: np.ndarray
    at_lower: np.ndarray  # the density at each bound, over Z
    at_upper: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, lower: np.ndarray, upper: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> Self:
        """For values with this `mean` and `variance`."""
        deviation = np.sqrt(variance)
        low = (lower - mean) / deviation
        high = (upper - mean) / deviation
        # The Normal's lower tail is computed the more precisely, so an interval in the upper one is mirrored.
        mirrored = low + high > 0
        larger = log_ndtr(np.where(mirrored, -low, high))
        smaller = log_ndtr(np.where(mirrored, -high, low))
        log_probability = larger + np.log1p(-np.exp(smaller - larger))
        at_lower, at_upper = (np.exp(-(z**2) / 2 - LOG_ROOT_TWO_PI - log_probability) / deviation for z in (low, high))
        return cls(log_probability, low, high, at_lower, at_upper, deviation)

    @property
    def slope(self) -> np.ndarray:
        """The derivative of log Z by the mean."""
        return self.at_lower - self.at_upper

    @property
    def curvature(self) -> np.ndarray:
        """Minus the second derivative of log Z by the mean."""
        return self.slope**2 + (self.upper * self.at_upper - self.lower * self.at_lower) / self.deviation


class IntervalUpdates(CellUpdates):
    """What censored cells and ordinal answers have in common."""

    @abstractmethod
    def bounds(self, rows: Observations) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which cells (n, p) show only an interval, and the lower and upper bound of each of those."""

    def interval(self, rows: Observations, others: Beliefs) -> tuple[np.ndarray, Interval]:
        """Those cells, and their chances given what the `others` in their rows say."""
        hidden, lower, upper = self.bounds(rows)
        return hidden, Interval.of(lower, upper, others.mean[hidden], (others.variance + 1 / others.precision)[hidden])

    def matching(self, rows: Observations, others: Beliefs) -> WorkingCells:
        """The working cells, given what the `others` in each row say. A measured value stands for itself."""
        hidden, interval = self.interval(rows, others)
        precision = others.precision[hidden]
        curvature = interval.curvature.clip(LEAST_WEIGHT * precision, interval.deviation**-2)
        response = np.nan_to_num(rows.x)
        response[hidden] = others.mean[hidden] + interval.slope / curvature
        weight = rows.mask * 1.0
        weight[hidden] = curvature / (1 - curvature * others.variance[hidden]) / precision
        return WorkingCells(response, weight, others.mean)

    def approximate(self, rows: Observations, beliefs: Beliefs, cells: WorkingCells) -> WorkingCells:
        """One parallel step of expectation propagation."""
        return self.matching(rows, beliefs.without(cells))

    def log_scale(self, rows: Observations, beliefs: Beliefs, cells: WorkingCells) -> np.ndarray:
        """What makes each stand-in as probable, given the row's other cells, as the cell itself."""
        others = beliefs.without(cells)
        hidden, interval = self.interval(rows, others)
        own = (beliefs.precision * cells.weight)[hidden]
        widening = 1 + own * others.variance[hidden]
        distance = own * (cells.response - others.mean)[hidden] ** 2 / widening
        result = rows.mask * (np.log(beliefs.precision) / 2 - LOG_ROOT_TWO_PI)
        result[hidden] = interval.log_probability + (distance + np.log(widening)) / 2
        return result


class CensoredUpdates(IntervalUpdates):
    """Normal cells, some of which lie below a limit. The engine learns their noise, and any batch effects."""

    def bounds(self, rows: Observations) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The censored cells, which hold their limits."""
        hidden = np.zeros(rows.x.shape, bool) if rows.censored is None else rows.censored & rows.mask
        return hidden, rows.x[hidden] - FAR, rows.x[hidden]

    def start(self, rows: Observations) -> WorkingCells:
        """A censored cell lies a little below its limit, and no higher than a typical low value."""
        hidden, _, limits = self.bounds(rows)
        response = np.nan_to_num(rows.x)
        response[hidden] = np.minimum(limits - 0.5, 0.0)
        return WorkingCells(response, np.where(hidden, 0.5, rows.mask), response)

    def worth(self, beliefs: Beliefs, cells: WorkingCells) -> np.ndarray:
        """What makes the engine's update of the noise stop where that of the censored likelihood would.

        With σ² = 1/τ, that update sets Σ worth · σ² to the stand-ins' expected squares, each of which is
        σ² + σ⁴ (slope² − curvature) / w. The likelihood is stationary where Σ (slope² − curvature) is zero.
        """
        others = beliefs.without(cells)
        noise = 1 / others.precision
        weight = cells.weight.clip(1e-300)
        relative_curvature = noise / (weight * others.variance + noise)  # σ² curvature / w
        curvature = weight * relative_curvature / noise
        excess = relative_curvature * (curvature * (cells.response - others.mean) ** 2 - 1)
        return 1 + (1 - weight) * excess
