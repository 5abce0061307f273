"""Ordinal answers: their thresholds, and the scale of their latent values.

Answers show neither the origin nor the scale of the latent values. Results have the ones that the field uses: the
studies' means average zero, and the variance within studies, after covariates, averages one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtri

from multistudy.inference.base import Draws
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import BLOCKS, EFFECTS, MEANS, State, StudyParameters
from multistudy.inference.factor.working.base import Beliefs, WorkingCells, row_weights
from multistudy.inference.factor.working.intervals import IntervalUpdates
from multistudy.models.base import Observations
from multistudy.models.distributions.intervals import FAR
from multistudy.models.likelihoods import OrdinalLikelihood

LEAST_NOISE = 0.02  # of a latent variance. Items that always agree would have none.


@dataclass(frozen=True)
class OrdinalUpdates(IntervalUpdates):
    """The updates of the ordered probit. Its rows have each answer's level, numbered from 0."""

    likelihood: OrdinalLikelihood

    @classmethod
    def for_rows(cls, rows: Observations) -> Self:
        """With the thresholds that give standard Normal values the rows' shares of each level."""
        weights = row_weights(rows)
        highest = np.nanmax(rows.x, 0)
        levels = np.arange(highest.max())
        at_most = np.stack([(weights * (rows.x <= level)).sum(0) for level in levels], axis=1)
        shares = np.where(levels < highest[:, None], at_most / weights.sum(0)[:, None], 1.0)
        return cls(OrdinalLikelihood(ndtri(shares).clip(max=FAR), np.full(len(highest), 2.0)))

    @property
    def constants(self) -> OrdinalLikelihood:
        """The thresholds and the noise precisions."""
        return self.likelihood

    def bounds(self, rows: Observations) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every answer, and the thresholds below and above it."""
        bounds = np.pad(self.likelihood.thresholds, [(0, 0), (1, 1)], constant_values=(-FAR, FAR)).ravel()
        place = self._places(rows)
        return rows.mask, bounds[place], bounds[place + 1]

    def _places(self, rows: Observations) -> np.ndarray:
        """Where each answer's lower bound lies among all the items' bounds, of which each item has L + 1."""
        items, thresholds = self.likelihood.thresholds.shape
        return (rows.x + (thresholds + 2) * np.arange(items))[rows.mask].astype(int)

    def start(self, rows: Observations) -> WorkingCells:
        """As if each latent value were standard Normal."""
        precision = np.broadcast_to(self.likelihood.precision, rows.x.shape)
        zeros = np.zeros(rows.x.shape)
        return self.matching(rows, Beliefs(zeros, (1 - 1 / precision).clip(0), zeros, precision))

    def first_precision(self, state: State) -> np.ndarray:
        """The likelihood's own."""
        return np.tile(self.likelihood.precision, (len(state.precision), 1))

    def learn(
        self, rows: Observations, beliefs: Beliefs, cells: WorkingCells, state: State, common: bool
    ) -> tuple[Self, State, WorkingCells]:
        """Take a Newton step in the thresholds, and then restore the latent values' origin and scale."""
        if not common:
            return super().learn(rows, beliefs, cells, state, common)
        others = beliefs.without(cells)
        thresholds = self.likelihood.thresholds + self._threshold_step(rows, others)

        sizes = np.bincount(rows.study, row_weights(rows).max(1))
        origin = np.average(state.means.mean[:, 0], 0, sizes)
        studies = [state.of_study(study) for study in range(len(sizes))]
        stretch, precision = _to_unit_variance(studies, sizes, state.score_span.start)
        state = state.with_block(MEANS, state.means._replace(mean=state.means.mean - origin))
        for name, block in state.blocks.items():
            state = state.with_block(
                name, block._replace(mean=block.mean * stretch, variance=block.variance * stretch**2)
            )
        state = state._replace(precision=np.tile(precision, (len(sizes), 1)))

        updates = replace(
            self, likelihood=OrdinalLikelihood(_moved(np.asarray(thresholds), origin, stretch), precision)
        )
        others = others._replace(
            mean=(others.mean - origin) * stretch,
            variance=others.variance * stretch**2,
            precision=np.broadcast_to(precision, rows.x.shape),
        )
        return updates, state, updates.matching(rows, others)

    def _threshold_step(self, rows: Observations, others: Beliefs) -> np.ndarray:
        """Newton's step for Σ log Z, which is concave in an item's thresholds. No gap closes by more than half."""
        thresholds = np.asarray(self.likelihood.thresholds)
        items, size = thresholds.shape
        _, cell = self.interval(rows, others)
        place = self._places(rows)
        weight = row_weights(rows)[rows.mask]

        def sums(values: np.ndarray, above: int) -> np.ndarray:
            """For each threshold, the sum over the answers that it bounds from below, or from `above`."""
            return np.bincount(place + above, weight * values, items * (size + 2)).reshape(items, -1)[:, 1:-1]

        gradient = sums(cell.at_upper, 1) - sums(cell.at_lower, 0)
        diagonal = sums(cell.at_upper * (cell.at_upper + cell.upper / cell.deviation), 1)
        diagonal += sums(cell.at_lower * (cell.at_lower - cell.lower / cell.deviation), 0)
        with_next = sums(-cell.at_upper * cell.at_lower, 0)[..., None] * np.eye(size, k=1)
        information = (diagonal + 1e-3)[..., None] * np.eye(size) + with_next + with_next.mT
        step = np.linalg.solve(information, gradient[..., None])[..., 0]

        closing = -np.diff(step) / np.diff(thresholds).clip(1e-12) * (thresholds[:, 1:] < FAR)
        longest = np.maximum(2 * closing.max(1, initial=0.0), abs(step).max(1))
        return np.where(thresholds < FAR, step / longest.clip(1)[:, None], 0.0)


def _to_unit_variance(
    studies: Sequence[StudyParameters], sizes: np.ndarray, first_score: int
) -> tuple[np.ndarray, np.ndarray]:
    """What latent values must be multiplied by for a variance of one, and their noise precision then. Both (…, p)."""
    explained = np.zeros(())
    for share, (weights, _, _, score_precision) in zip(sizes / sizes.sum(), studies, strict=True):
        loadings = np.asarray(weights[..., first_score:, :])
        scaled = loadings if score_precision is None else np.linalg.solve(score_precision, loadings)
        explained = explained + share * (loadings * scaled).sum(-2)
    noise = np.maximum(1 / np.asarray(studies[0].precision), explained * LEAST_NOISE / (1 - LEAST_NOISE))
    return (explained + noise) ** -0.5, (explained + noise) / noise


def _moved(thresholds: np.ndarray, origin: np.ndarray, stretch: np.ndarray) -> np.ndarray:
    return np.where(thresholds < FAR, (thresholds - origin[..., None]) * stretch[..., None], FAR)


def on_the_usual_scale(draws: Draws, posterior: FactorPosterior) -> Draws:
    """`draws` of the sites, each moved to means that average zero and latent variances of one.

    Those without `thresholds` of their own had the `posterior`'s.
    """
    assert isinstance(posterior.cells, OrdinalLikelihood)
    sizes = posterior.gram[:, 0, 0]
    origin = np.average(draws[MEANS], -2, sizes)
    studies = [posterior.study_at(draws, study) for study in range(len(sizes))]
    stretch, precision = _to_unit_variance(studies, sizes, 1 + draws[EFFECTS].shape[-2])
    centred = draws | {MEANS: draws[MEANS] - origin[..., None, :]}
    moved = {name: centred[name] * stretch[..., None, :] for name in BLOCKS}
    moved["precision"] = np.repeat(precision[..., None, :], len(sizes), -2)
    moved["thresholds"] = _moved(draws.get("thresholds", np.asarray(posterior.cells.thresholds)), origin, stretch)
    return draws | moved
