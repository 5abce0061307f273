"""Tests of the covariates' effects on counts, ordinal answers and censored amounts.

An estimate is off for two reasons: the cells' noise, and the factors, whose scores go with a covariate by chance. The
first part comes from the working cells' information. The second is the same few numbers for all the variables, times
their loadings. For many variables of counts those numbers are estimated and taken out, as surrogate variable analysis
does, on the assumption that most variables have no effect.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, expit

from multistudy.diagnostics.factor.cells.counts import CountResult
from multistudy.diagnostics.factor.cells.result import WorkingResult
from multistudy.diagnostics.factor.regression import Errors, Moments, t_tests
from multistudy.inference.factor.backend.sources import split_by_study
from multistudy.inference.factor.state import SHARED
from multistudy.inference.factor.transport import Scale
from multistudy.inference.factor.working.base import row_weights, sum_by_study
from multistudy.models.likelihoods import CountLikelihood

FEWEST_TO_ADJUST = 100  # variables
BEYOND_CHANCE = 1e-3  # the p-value below which a covariate is taken to act on the factors
EFFECT_FREEDOM = 3.0  # of the Student-t that true effects are outliers of
ROUNDS = 20


class _Adjustment(NamedTuple):
    """What chance gave each variable's estimate, and the variance that is left of that."""

    shift: np.ndarray
    variance: np.ndarray


class WorkingTests:
    """The errors of a fit's effects, on the standardised scale."""

    def __init__(self, result: WorkingResult) -> None:
        self.result = result
        posterior = result.posterior
        rows, cells, beliefs = result.working
        studies = posterior.structure.studies
        first_score = 1 + rows.covariates.shape[1]
        weights = row_weights(rows)
        information = Moments(studies, rows.x.shape[1], first_score - 1)
        design = Moments(studies, rows.x.shape[1], first_score - 1)
        explained = np.zeros((2, studies, rows.x.shape[1]))
        for study, pieces in split_by_study(rows.study, rows.x.shape[1]):
            gain = Scale.of(posterior, study).effect_gain
            for own in pieces:
                precision = weights[own] * cells.weight[own] * beliefs.precision[own]
                information.add(study, precision * gain**2, rows.covariates[own])
                design.add(study, weights[own], rows.covariates[own])
            parameters = posterior.of_study(study)
            loadings = np.asarray(parameters.mean[first_score:] / gain)
            precision_of_scores = parameters.score_precision
            parts = loadings * (
                loadings if precision_of_scores is None else np.linalg.solve(precision_of_scores, loadings)
            )
            explained[:, study] = [part.sum(0) for part in np.split(parts, [posterior.structure.shared])]

        self.of_noise, _, _ = information.inverse()
        self.of_design, known, self.unknown = design.inverse()
        self.shared, self.specific = (explained * design.totals).sum(1) / design.totals.sum(0).clip(1e-300)
        self.freedom = (design.totals.sum(0) - (design.totals > 0).sum(0) - known).clip(1)

    def __call__(self, estimate: np.ndarray, contrast: np.ndarray, probability: float) -> dict[str, np.ndarray]:
        """The `estimate`, `sd`, `lower`, `upper` and `q_value` of one `contrast` (C,), which the fit puts at (p,)."""
        of_noise = self.of_noise @ contrast @ contrast
        chance = self.of_design @ contrast @ contrast
        is_shown = self.unknown @ contrast @ contrast < 1e-10 * (contrast @ contrast)
        variance = of_noise + chance * self.specific
        freedom = self.freedom
        statistic = None
        if isinstance(self.result, CountResult):
            likelihood = self.result.posterior.cells
            assert isinstance(likelihood, CountLikelihood)
            adjustment = self._adjustment(estimate, np.where(is_shown, variance, np.inf), chance)
            estimate = estimate - adjustment.shift
            variance = variance + adjustment.variance
            freedom = freedom + 2 / likelihood.width**2  # what the dispersions' prior is worth
            statistic = np.sqrt(self._deviance(estimate, contrast) * of_noise / variance.clip(1e-300))
        else:
            variance = variance + chance * self.shared
        errors = Errors(variance[:, None, None], freedom, 1.0 - is_shown[:, None, None])
        return t_tests(estimate, errors, np.ones(1), probability, statistic)

    def _adjustment(self, estimate: np.ndarray, variance: np.ndarray, chance: np.ndarray) -> _Adjustment:
        """Regress the estimates on the loadings and, if the depths were estimated, on what an error in those adds."""
        unadjusted = _Adjustment(np.zeros(len(estimate)), chance * self.shared)
        if len(estimate) < FEWEST_TO_ADJUST:
            return unadjusted
        result = self.result
        loadings = result.posterior.estimate[SHARED]
        depths = result.data.schema.depths
        of_depth = np.zeros((0, len(estimate)))
        if depths is not None and depths.profile is not None:
            of_depth = result.scaling.to_standard(np.ones((1, len(result.modelled))))
        typical_chance = max(float(np.median(chance)), 1e-300)

        basis = np.vstack([loadings, of_depth])
        mean, covariance = robust_regression(estimate, variance, basis, typical_chance)
        of_factors = mean[: len(loadings)]
        if len(loadings) and of_factors @ of_factors / typical_chance > chdtri(len(loadings), BEYOND_CHANCE):
            mean, covariance = robust_regression(estimate, variance + unadjusted.variance, of_depth, typical_chance)
            return _Adjustment(mean @ of_depth, unadjusted.variance + (covariance @ of_depth * of_depth).sum(0))
        of_loadings = of_factors**2 @ result.posterior.variance[SHARED]
        return _Adjustment(mean @ basis, (covariance @ basis * basis).sum(0) + of_loadings)

    def _deviance(self, estimate: np.ndarray, contrast: np.ndarray) -> np.ndarray:
        """Twice the log-likelihood that each variable loses without its effect, once its means are refitted.

        Wald's statistic would miss the clearest effects: where one group has no reads, the standard error is huge.
        """
        rows, _, beliefs = self.result.working
        scale = self.result.scaling.scale[self.result.modelled]
        counts = np.nan_to_num(rows.x)
        weights = row_weights(rows)
        size = beliefs.precision / scale**2
        studies = self.result.posterior.structure.studies

        def log_likelihood(log_odds: np.ndarray) -> np.ndarray:
            """Its maximum over each study's mean, by Fisher's scoring with short steps."""
            for _ in range(6):
                share = expit(log_odds)
                slope = sum_by_study(weights * (counts - (counts + size) * share), rows.study, studies)
                curvature = sum_by_study(weights * (counts + size) * share * (1 - share), rows.study, studies)
                log_odds = log_odds + (slope / (curvature + 1e-3 + abs(slope) / 3))[rows.study]
            return (weights * (counts * log_odds - (counts + size) * np.logaddexp(0, log_odds))).sum(0)

        # The other effects give way as the design says that they can.
        direction = self.of_design @ contrast
        direction *= (estimate / (direction @ contrast).clip(1e-300))[:, None]
        fitted = scale * (beliefs.mean + rows.offset) - np.log(size)
        without = fitted - scale * (rows.covariates @ direction.T)
        return 2 * (log_likelihood(fitted) - log_likelihood(without)).clip(0)


def robust_regression(
    values: np.ndarray, variance: np.ndarray, basis: np.ndarray, prior_variance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of Normal coefficients on a `basis` (K, p), if most `values` have only this `variance`.

    The errors are Student-t. Their scale grows if the typical value is off by more than its variance allows.
    """
    mean = np.zeros(len(basis))
    usable = np.isfinite(variance) & (variance > 0)
    precision = np.divide(1, variance, out=np.zeros(len(values)), where=usable)
    for _ in range(ROUNDS):
        squares = precision * (values - mean @ basis) ** 2
        excess = max(np.median(squares[usable]) / chdtri(1, 0.5), 1.0) if usable.any() else 1.0
        weights = precision / (excess + squares / EFFECT_FREEDOM)
        covariance = np.linalg.inv(basis * weights @ basis.T + np.eye(len(basis)) / prior_variance)
        mean = covariance @ basis @ (weights * values)
    return mean, covariance
