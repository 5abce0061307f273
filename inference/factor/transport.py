"""Batch correction with gains: carrying rows from the scale of their own study to that of a target.

    corrected = target mean + stretch · (target gain · Φ M'f + noise ratio · residual − shift)

M maps the study's covariance of the shared scores to the target's. `shift` and `stretch` finish the job from the
corrected rows themselves, as ComBat would, wherever the model has left more than chance between the studies.
"""

from typing import NamedTuple, Self

import numpy as np

from multistudy.inference.factor.average_study import matrix_power
from multistudy.inference.factor.batch_prior import FEWEST_FACTOR_ROWS, worth_in_rows
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.shrinkage import shrunken, study_levels
from multistudy.inference.factor.state import SHARED
from multistudy.models.batch_effects import BatchEffects, BatchPrior

MOST_STRETCH = 4.0  # of a variable or along a factor, beyond the study's overall change of scale
FURTHEST = 4.0  # standard deviations, beyond which stretching carries no cell


class Scale(NamedTuple):
    """How a study scales the signal and the noise."""

    gain: np.ndarray  # (p,)
    effect_gain: np.ndarray  # (p,)
    noise: np.ndarray  # (p,): standard deviations
    noise_level: float  # their overall multiple of the average study's
    factor_level: float  # the same for the shared scores
    shape: np.ndarray  # (K, K): the scores' covariance beyond that

    @classmethod
    def of(cls, posterior: FactorPosterior, study: int | None) -> Self:
        """That of one study or, for None, of the average one."""
        batch = posterior.batch
        ones = np.ones(posterior.structure.variables)
        if batch is None or posterior.batch_prior is None:
            return cls(
                ones, ones, posterior.estimate["precision"][0] ** -0.5, 1.0, 1.0, np.eye(posterior.structure.shared)
            )
        shapes = _score_shapes(posterior, batch, posterior.batch_prior)
        if study is None:
            shape = _average_shape(shapes, posterior.batch_prior)
            return cls(ones, ones, np.asarray(batch.variable_precision) ** -0.5, 1.0, 1.0, shape)
        own = batch.of_study(study)
        return cls(
            gain=np.asarray(own.gain[0]),
            effect_gain=np.asarray(own.effect_gain[0]),
            noise=posterior.estimate["precision"][study] ** -0.5,
            noise_level=np.exp(own.noise_level.item() / 2),
            factor_level=np.exp(own.factor_level.item() / 2),
            shape=shapes[study],
        )

    def spread(self, loadings: np.ndarray) -> np.ndarray:
        """Each variable's standard deviation, from the shared `loadings` and the noise."""
        return np.sqrt((self.factor_level * self.gain) ** 2 * (self.shape @ loadings * loadings).sum(0) + self.noise**2)


def _score_shapes(posterior: FactorPosterior, batch: BatchEffects, prior: BatchPrior) -> np.ndarray:
    """Each study's covariance of the shared scores, beyond its level, (S, K, K).

    That is Ω⁻¹, unless the studies differ by more than a Wishart prior can allow: it is always worth as many rows as
    there are factors. The scores' own covariances are then shrunk only as far as empirical Bayes asks.
    """
    factors = posterior.structure.shared
    if not factors or prior.factor_rows > FEWEST_FACTOR_ROWS:
        return np.linalg.inv(batch.factor_precision)
    shared = slice(1 + len(prior.slope), 1 + len(prior.slope) + factors)
    rows = posterior.gram[:, :1, :1]
    covariance = posterior.gram[:, shared, shared] / (rows * np.exp(batch.factor_level)[..., None])
    prior_rows = np.clip(
        worth_in_rows(covariance, rows[:, 0], bool(prior.shares.any())), 1, factors + prior.factor_rows
    )
    return (rows * covariance + prior_rows * np.eye(factors)) / (rows + prior_rows)


def _average_shape(shapes: np.ndarray, prior: BatchPrior) -> np.ndarray:
    """The mean of the studies' `shapes` or, if they differ by more than the Wishart prior allows, their geometric mean.

    A study that lacks a direction can't be stretched up to the plain mean, but the others can be brought down.
    """
    shares = np.asarray(prior.shares)[..., None]
    if prior.factor_rows > FEWEST_FACTOR_ROWS:
        return (shares * shapes).sum(0)
    values, vectors = np.linalg.eigh(shapes)
    values, vectors = np.linalg.eigh((shares * vectors * np.log(values)[:, None] @ vectors.mT).sum(0))
    return vectors * np.exp(values) @ vectors.T


class Transport(NamedTuple):
    """The map from one study's scale to a target's."""

    score_map: np.ndarray  # (K, K): M, for scores in rows
    loadings: np.ndarray  # (K, p): the target's
    noise_ratio: np.ndarray  # (p,)
    change: np.ndarray  # (p,): what all that multiplies each variable's standard deviation by
    spread: np.ndarray  # (p,): the standard deviations that result

    @classmethod
    def between(cls, own: Scale, target: Scale, posterior: FactorPosterior, keep_variances: bool) -> Self:
        """The map from `own` to `target`. To `keep_variances`, the scores change only as the noise does."""
        loadings = posterior.selected(SHARED)
        score_map = np.eye(len(loadings)) * target.noise_level / own.noise_level
        if not keep_variances:
            root = matrix_power(target.shape, 0.5)
            values, vectors = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, own.shape).T))
            stretch = vectors * (values**-0.5).clip(1 / MOST_STRETCH, MOST_STRETCH) @ vectors.T
            score_map = np.linalg.solve(root, stretch @ root) * target.factor_level / own.factor_level
        arrived = target._replace(factor_level=own.factor_level, shape=score_map.T @ own.shape @ score_map)
        spread = arrived.spread(loadings)
        return cls(score_map, loadings * target.gain, target.noise / own.noise, spread / own.spread(loadings), spread)

    @property
    def level(self) -> float:
        """The typical variable's change of scale."""
        return float(np.exp(np.median(np.log(self.change))))

    def carry(self, scores: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """The distances from the target's means, for rows with these shared `scores` and `residuals`."""
        carried = scores @ self.score_map @ self.loadings
        carried += residuals * self.noise_ratio
        return carried

    def finish(self, carried: np.ndarray, before: np.ndarray, shift: np.ndarray, log_stretch: np.ndarray) -> np.ndarray:
        """Calibrate and bound `carried` distances, in place. `before` are the rows' distances from their own means."""
        whole = (self.change * np.exp(log_stretch - np.median(log_stretch)) / self.level).clip(
            1 / MOST_STRETCH, MOST_STRETCH
        )
        level = self.level * np.exp(np.median(log_stretch))
        carried -= shift
        carried *= whole * level / self.change
        # A lone count in a sparse gene, or a typo, is far out already.
        rows, columns = np.nonzero(abs(carried) > FURTHEST * self.spread)
        limit = np.maximum(FURTHEST * self.spread[columns], level * abs(before[rows, columns]))
        carried[rows, columns] = carried[rows, columns].clip(-limit, limit)
        return carried


class Calibration(NamedTuple):
    """What the carried rows still differ by between the studies."""

    shift: np.ndarray  # (S, p)
    log_stretch: np.ndarray  # (S, p)
    log_variance: np.ndarray  # (p,): the target's, for a further study to match


class CarriedSums:
    """Each study's sums over its carried cells, without the outliers."""

    def __init__(self, studies: int, variables: int) -> None:
        self.powers = np.zeros((4, studies, variables))  # the cells' number, sum, and sums of squares and of 4th powers
        self.weighted = np.zeros((2, studies, variables))  # their number and sum, weighted as they were in the fit
        self.rows = np.zeros((3, studies, 1))  # the rows' number, and sums of their mean squares and of those squared

    def add(
        self, study: int, carried: np.ndarray, precision: np.ndarray, worth: np.ndarray, spread: np.ndarray
    ) -> None:
        """Count some rows, with NaN in the cells to leave out. Each has a `precision`, and a `worth` in rows."""
        seen = ~np.isnan(carried)
        cells = np.where(seen, carried, 0.0)
        squares = cells**2
        self.powers[:, study] += worth @ seen, worth @ cells, worth @ squares, worth @ squares**2
        self.weighted[:, study] += worth * precision @ seen, worth * precision @ cells
        mean_squares = squares @ spread**-2 / seen.sum(1).clip(1)
        self.rows[:, study, 0] += worth @ seen.any(1), worth @ mean_squares, worth @ mean_squares**2

    def calibration(self, reference: int | None, known: Calibration | None = None) -> Calibration:
        """Shrink the studies' remaining differences in log variance by empirical Bayes: overall, and then by variable.

        They are measured from the studies' average or their `reference` or, for a further study, from what is `known`.
        """
        counts, sums, squares, fourths = self.powers
        means = sums / counts.clip(1)
        # The fit's means are weighted. Users expect the plain ones to agree.
        shift = means - self.weighted[1] / self.weighted[0].clip(1e-300)
        variance = (squares - sums * means) / (counts - 1).clip(1)
        measured = (counts > 1) & (variance > 1e-10)
        log_variance = np.log(np.where(measured, variance, 1.0))

        # A log variance has the sampling variance (kurtosis − 1) / n.
        kurtosis = (measured * counts**2 * fourths / (squares**2).clip(1e-300)).sum(0) / (measured * counts).sum(
            0
        ).clip(1)
        information = np.where(measured, (counts - 1) / (kurtosis.clip(3) - 1), 1e-9)
        centre = known is None
        typical = np.average(log_variance, 0, information) if known is None else known.log_variance
        levels = study_levels(log_variance - typical, information)

        rows, total, total_squares = self.rows
        relative_variance = (rows * total_squares / (total**2).clip(1e-300) - 1).clip(2 / counts.shape[1])
        relative_variance = np.maximum(relative_variance, np.average(relative_variance, weights=rows + 1e-9))
        excess = shrunken(levels, (rows - 1).clip(1e-9) / relative_variance, centre)
        excess = excess + shrunken(log_variance - typical - levels, information, centre)
        if reference is not None:
            typical = typical + excess[reference]
            excess = excess - excess[reference]
        return Calibration(shift, -excess / 2, typical)
