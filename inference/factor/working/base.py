"""What a likelihood that isn't Normal supplies: its Normal stand-in for each cell, and its own parameters' update."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from multistudy.inference.factor.state import State
from multistudy.models.base import Observations
from multistudy.models.likelihoods import Constants

LEAST_WEIGHT = 1e-6  # of a cell that is not missing


class WorkingCells(NamedTuple):
    """The Normal observations that stand in for some cells, each (n, p). All are finite."""

    response: np.ndarray  # r
    weight: np.ndarray  # w, which is zero in a missing cell
    origin: np.ndarray  # the value of η near which they stand in well

    def take(self, rows: np.ndarray) -> "WorkingCells":
        """Those of some `rows`."""
        return WorkingCells(*(part[rows] for part in self))

    def towards(self, other: "WorkingCells", share: float) -> "WorkingCells":
        """The stand-ins whose log densities lie this `share` of the way to the `other`'s."""
        if share == 1:
            return other
        kept = (1 - share) * self.weight
        taken = share * other.weight
        response = (kept * self.response + taken * other.response) / (kept + taken).clip(1e-300)
        return WorkingCells(response, kept + taken, other.origin)

    def as_rows(self, rows: Observations) -> Observations:
        """The `rows` that they stand in for, as the engines take them."""
        x = np.where(rows.mask, self.response, np.nan)
        return Observations(x, rows.study, rows.covariates, rows.weight, precision=self.weight)


class Beliefs(NamedTuple):
    """What a fit says of each cell's linear predictor, and of its noise. All are (n, p)."""

    mean: np.ndarray
    variance: np.ndarray  # from the row's scores
    doubt: np.ndarray  # the further variance from the means, the effects and the loadings
    precision: np.ndarray  # τ

    def without(self, cells: WorkingCells) -> "Beliefs":
        """What the row's other cells say of each one: the cavity of expectation propagation."""
        own = self.precision * cells.weight
        variance = self.variance / (1 - own * self.variance).clip(1e-9)
        return self._replace(mean=self.mean - variance * own * (cells.response - self.mean), variance=variance)


class CellUpdates(ABC):
    """The updates of one likelihood. Its `rows` have the data as the program takes them."""

    @property
    def constants(self) -> Constants:
        """What the program needs as its `likelihood`."""
        return None

    @abstractmethod
    def start(self, rows: Observations) -> WorkingCells:
        """Working cells that need no fit."""

    @abstractmethod
    def approximate(self, rows: Observations, beliefs: Beliefs, cells: WorkingCells) -> WorkingCells:
        """Better working cells, given the `beliefs` that the present `cells` led to."""

    @abstractmethod
    def log_scale(self, rows: Observations, beliefs: Beliefs, cells: WorkingCells) -> np.ndarray:
        """What each cell's log-likelihood exceeds −τ w (r − η)² / 2 by, on average over the `beliefs`."""

    def first_precision(self, state: State) -> np.ndarray:
        """The noise precisions (S, p) to start a fit with, given its `state` from the spectrum."""
        return np.asarray(state.precision)

    def learn(
        self, rows: Observations, beliefs: Beliefs, cells: WorkingCells, state: State, common: bool
    ) -> tuple[Self, State, WorkingCells]:
        """Update the likelihood's own parameters, and then the working cells.

        Unless `common`, what all the studies share stays as it is.
        """
        return self, state, self.approximate(rows, beliefs, cells)

    def worth(self, beliefs: Beliefs, cells: WorkingCells) -> np.ndarray:
        """How many Normal cells each stand-in counts as, (n, p)."""
        return cells.weight


class Cells(NamedTuple):
    """Data that aren't Normal: the `rows` as the program takes them, and their likelihood's `updates`."""

    rows: Observations
    updates: CellUpdates


def row_weights(rows: Observations) -> np.ndarray:
    """What each cell counts for, (n, p): its row's weight, or zero if it is missing."""
    return rows.mask * (1.0 if rows.weight is None else rows.weight[:, None])


def sum_by_study(values: np.ndarray, study: np.ndarray, studies: int) -> np.ndarray:
    """Each study's sum of `values` (n, p)."""
    return csr_array((np.ones(len(study)), (study, np.arange(len(study)))), shape=(studies, len(study))) @ values
