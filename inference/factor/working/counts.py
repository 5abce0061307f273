"""Negative binomial counts: their working cells, and their dispersions by empirical Bayes.

With the mean μ, the size k = 1/φ and π = μ / (μ + k), a count y has

    slope = y − (y + k) π      curvature = (y + k) π (1 − π)

as the first and minus the second derivative of its log-likelihood in log μ. The stand-in has their averages over what
the fit believes of log μ. Where that stops changing, the ELBO of the negative binomial model is stationary.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import digamma, gammaln

from multistudy.inference.factor.shrinkage import between_variance
from multistudy.inference.factor.state import State
from multistudy.inference.factor.working.base import (
    LEAST_WEIGHT,
    Beliefs,
    CellUpdates,
    WorkingCells,
    row_weights,
    sum_by_study,
)
from multistudy.models.base import Observations
from multistudy.models.likelihoods import LARGEST_LOG_MEAN, CountLikelihood

NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
LONGEST_STEP = 2.0  # in a log mean, between two refreshes
LOG_DISPERSIONS = math.log(1e-4), math.log(100.0)  # the least and the most
NARROWEST = 0.25  # of the dispersions' prior
FEWEST_FOR_TREND = 50  # variables


@dataclass(frozen=True)
class CountUpdates(CellUpdates):
    """The updates of the negative binomial. Its rows have the counts, and an offset for every cell."""

    likelihood: CountLikelihood

    @classmethod
    def for_rows(cls, rows: Observations, scale: np.ndarray) -> Self:
        """With about the dispersions' trend that the rows would have about their offsets, were there no factors."""
        studies = rows.study.max() + 1
        updates = cls(CountLikelihood.wide(studies, scale))
        precision = updates._precision_on_trend()
        zeros = np.zeros(rows.x.shape)
        leverage = zeros + (studies + rows.covariates.shape[1]) / len(rows.x)
        for _ in range(2):
            beliefs = Beliefs(zeros, zeros, zeros, precision[rows.study])
            updates, precision = updates._next_dispersions(rows, beliefs, leverage, precision, common=True)
        return updates

    @property
    def constants(self) -> CountLikelihood:
        """The scales, and the dispersions' prior."""
        return self.likelihood

    def start(self, rows: Observations) -> WorkingCells:
        """About the offset, with a response that follows a large count's logarithm and so never overshoots."""
        assert rows.offset is not None
        scale = np.asarray(self.likelihood.scale)
        mean = np.exp((scale * rows.offset).clip(-LARGEST_LOG_MEAN, LARGEST_LOG_MEAN))
        response = np.log((np.nan_to_num(rows.x) + 1) / (mean + 1)) * (1 + 1 / mean.clip(0.05))
        weight = mean / (mean + np.exp(-self.likelihood.trend))
        origin = response.clip(-1, None) * weight / scale
        return WorkingCells(response / scale, rows.mask * weight.clip(LEAST_WEIGHT), origin)

    def first_precision(self, state: State) -> np.ndarray:
        """That of the prior's trend."""
        return self._precision_on_trend()

    def _precision_on_trend(self) -> np.ndarray:
        return np.asarray(self.likelihood.scale**2 * np.exp(-self.likelihood.trend - self.likelihood.level))

    def _odds(self, rows: Observations, beliefs: Beliefs) -> Iterator[tuple[float, np.ndarray]]:
        """Each quadrature node's weight, and μ / k there."""
        scale = self.likelihood.scale
        centre = scale * (beliefs.mean + rows.offset) - np.log(self._size(beliefs))
        deviation = scale * np.sqrt(beliefs.variance)
        for node, weight in zip(NODES, NODE_WEIGHTS / NODE_WEIGHTS.sum(), strict=True):
            yield weight, np.exp((centre + node * deviation).clip(-600, 100))

    def _size(self, beliefs: Beliefs) -> np.ndarray:
        return beliefs.precision / self.likelihood.scale**2

    def _within_reach(self, beliefs: Beliefs, cells: WorkingCells) -> Beliefs:
        """The stand-ins are quadratic, and can send a fit far beyond where they hold."""
        reach = LONGEST_STEP / self.likelihood.scale
        return beliefs._replace(mean=beliefs.mean.clip(cells.origin - reach, cells.origin + reach))

    def approximate(self, rows: Observations, beliefs: Beliefs, cells: WorkingCells) -> WorkingCells:
        """Match the average slope and curvature."""
        beliefs = self._within_reach(beliefs, cells)
        share = np.zeros(rows.x.shape)
        spread = np.zeros(rows.x.shape)
        for weight, odds in self._odds(rows, beliefs):
            rest = 1 / (1 + odds)
            own = weight * odds * rest
            share += own
            spread += own * rest
        counts = np.nan_to_num(rows.x)
        size = self._size(beliefs)
        slope = counts - (counts + size) * share
        # Far above a count, the log-likelihood is nearly straight. More curvature there keeps Newton's steps short.
        curvature = np.maximum((counts + size) * spread, -slope / LONGEST_STEP).clip(LEAST_WEIGHT * size.clip(max=1))
        response = beliefs.mean + slope / curvature / self.likelihood.scale
        return WorkingCells(rows.mask * response, rows.mask * curvature / size, beliefs.mean)

    def log_scale(self, rows: Observations, beliefs: Beliefs, cells: WorkingCells) -> np.ndarray:
        """The expected log-likelihood, less that of the stand-in."""
        counts = np.nan_to_num(rows.x)
        size = self._size(beliefs)
        expected = gammaln(counts + size) - gammaln(size) - gammaln(counts + 1)
        expected += counts * (self.likelihood.scale * (beliefs.mean + rows.offset) - np.log(size))
        expected -= (counts + size) * sum(weight * np.log1p(odds) for weight, odds in self._odds(rows, beliefs))
        squares = (cells.response - beliefs.mean) ** 2 + beliefs.variance
        return rows.mask * (expected + beliefs.precision * cells.weight * squares / 2)

    def learn(
        self, rows: Observations, beliefs: Beliefs, cells: WorkingCells, state: State, common: bool
    ) -> tuple[Self, State, WorkingCells]:
        """Update the dispersions, and then the working cells."""
        leverage = beliefs.precision * cells.weight * beliefs.doubt
        near = self._within_reach(beliefs, cells)
        updates, precision = self._next_dispersions(rows, near, leverage, np.asarray(state.precision), common)
        cells = updates.approximate(rows, beliefs._replace(precision=precision[rows.study]), cells)
        return updates, state._replace(precision=precision), cells

    def dispersion_errors(self, rows: Observations, cells: WorkingCells, beliefs: Beliefs) -> np.ndarray:
        """About the posterior standard deviation of each variable's log dispersion, (p,)."""
        leverage = (beliefs.precision * cells.weight * beliefs.doubt).clip(max=1)
        _, information = self._dispersion_scores(rows, beliefs, leverage, len(self.likelihood.level))
        return np.asarray(information.sum(0) + self.likelihood.width**-2) ** -0.5

    def _next_dispersions(
        self, rows: Observations, beliefs: Beliefs, leverage: np.ndarray, precision: np.ndarray, common: bool
    ) -> tuple[Self, np.ndarray]:
        """A step of Fisher's scoring from the `precision` (S, p): in the studies' levels, and then by variable."""
        likelihood = self.likelihood
        own = (np.log(likelihood.scale**2 / precision) - likelihood.level)[0]
        score, information = self._dispersion_scores(rows, beliefs, leverage.clip(max=1), len(precision))

        # The levels have a standard Normal prior.
        step = (score.sum(1, keepdims=True) - likelihood.level) / (information.sum(1, keepdims=True) + 1)
        if common:
            step -= np.average(step, 0, information.sum(1) + 1)
        step = step.clip(-1, 1)
        likelihood = replace(likelihood, level=likelihood.level + step)
        if common:
            score = (score - information * step).sum(0)
            likelihood, own = _shrink(likelihood, own, score, information.sum(0), np.nanmean(rows.x, 0))
        return replace(self, likelihood=likelihood), np.asarray(likelihood.scale**2 * np.exp(-own - likelihood.level))

    def _dispersion_scores(
        self, rows: Observations, beliefs: Beliefs, leverage: np.ndarray, studies: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The derivative of the ELBO by each log dispersion, and about its Fisher information, both (S, p)."""
        counts = np.nan_to_num(rows.x)
        size = self._size(beliefs)
        share = np.zeros(rows.x.shape)
        log_growth = np.zeros(rows.x.shape)
        for weight, odds in self._odds(rows, beliefs):
            share += weight * odds / (1 + odds)
            log_growth += weight * np.log1p(odds)
        by_size = digamma(counts + size) - digamma(size) - log_growth + share - counts * (1 - share) / size
        # What the means, effects and loadings took from a cell is given back, as in Cox and Reid's adjustment.
        score = leverage * share / 2 - size * by_size
        information = (1 - leverage.clip(max=0.9)) * share**2 / 2 / (1 + (1 - share) / size)
        weights = row_weights(rows)
        return sum_by_study(weights * score, rows.study, studies), sum_by_study(
            weights * information, rows.study, studies
        )


def _shrink(
    likelihood: CountLikelihood, current: np.ndarray, score: np.ndarray, information: np.ndarray, abundance: np.ndarray
) -> tuple[CountLikelihood, np.ndarray]:
    """The trend and width that the variables' own estimates of their log dispersions suggest, and those shrunken.

    The trend is a parabola in the logarithm of the mean count, or a constant if the variables are few.
    """
    information = information.clip(1e-9)
    own = current + score / information
    size = np.log(abundance).clip(*np.quantile(np.log(abundance), [0.02, 0.98]))
    basis = np.vander(size - size.mean(), 3 if len(size) >= FEWEST_FOR_TREND else 1)
    # The last trend counts for a little, so that variables which say nothing leave it where it is.
    weights = information / (1 + information * likelihood.width**2)
    change = np.linalg.solve(
        basis.T * weights @ basis + np.eye(basis.shape[1]), basis.T * weights @ (own - likelihood.trend)
    )
    change = basis @ change

    variance = max(
        between_variance((own - likelihood.trend - change)[None], information[None], centre=False), NARROWEST**2
    )
    deviation = (own - likelihood.trend - change) * information / (information + 1 / variance)

    # A step of scoring is nearer the dispersion's relative change than its logarithm's.
    trend = (likelihood.trend + np.log1p(change.clip(-0.9, 9))).clip(*LOG_DISPERSIONS)
    before = current - likelihood.trend
    moved = (trend + before + (deviation - before).clip(-1, 1)).clip(*LOG_DISPERSIONS)
    return replace(likelihood, trend=trend, width=np.sqrt(np.array(variance))), moved
