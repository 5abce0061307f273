"""The part of the studies' mean differences that lies along the shared factors.

If studies sample different mixes of one population, their scores have different means m_s, and

    mean_sj = baseline_j + g_sj Φ_j m_s + shift_sj

The technical shifts have nothing to do with the loadings, so m_s is the slope of a regression over the variables.
The shifts are taken as Student-t, so that a few large ones don't pass for a factor, and m_s as Normal, with a learned
variance. This regression follows the fit and does not feed back: loadings are learned only within the studies.
"""

from typing import NamedTuple

import numpy as np

from multistudy.data.scaling import Scaling
from multistudy.diagnostics.factor.rows import study_means
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import SHARED

SHIFT_FREEDOM = 4.0  # of the Student-t
ROUNDS = 12


class Composition(NamedTuple):
    """The regression of each study's mean differences on its loadings."""

    factor_means: np.ndarray  # (S, K)
    weights: np.ndarray  # (S, p): the precision of each shift
    prior_precision: float  # of each factor mean

    def centred(self, sizes: np.ndarray) -> np.ndarray:
        """The factor means, less their average over the rows of studies of these `sizes`."""
        return self.factor_means - np.average(self.factor_means, 0, sizes)

    def conditional(self, differences: np.ndarray, loadings: np.ndarray, gains: np.ndarray) -> tuple[np.ndarray, ...]:
        """The mean (S, K) and covariance (S, K, K) of the factor means, given other values of the terms."""
        precision = np.stack([(loadings * weights) @ loadings.T for weights in self.weights * gains**2])
        covariance = np.linalg.inv(precision + self.prior_precision * np.eye(len(loadings)))
        return np.einsum("skm,sm->sk", covariance, (self.weights * gains * differences) @ loadings.T), covariance


def mean_differences(posterior: FactorPosterior, scaling: Scaling, sizes: np.ndarray) -> np.ndarray:
    """Each study's means less their average over the studies, (S, p), on the standardised scale."""
    means = scaling.to_standard(study_means(posterior, scaling))
    return means - np.average(means, 0, sizes)


def _whole_gains(posterior: FactorPosterior) -> np.ndarray:
    """Each study's gains with its overall scale. Only the noise can tell that, as the factors' variances differ."""
    batch = posterior.batch
    if batch is None:
        return np.ones((1, posterior.structure.variables))
    return np.exp(batch.log_gain + batch.noise_level / 2)


def composition_of(posterior: FactorPosterior, scaling: Scaling, sizes: np.ndarray) -> Composition:
    """The regression for a fit's studies, in the engine's orientation of the factors."""
    differences = mean_differences(posterior, scaling, sizes)
    measured = scaling.counts[:, scaling.modelled] > 0
    return regress_on_loadings(differences, posterior.selected(SHARED), _whole_gains(posterior), measured)


def draw_factor_means(
    posterior: FactorPosterior, scaling: Scaling, sizes: np.ndarray, means: np.ndarray, loadings: np.ndarray, seed: int
) -> np.ndarray:
    """A draw of the factor means (draw, S, K) for each draw of the standardised `means` and the `loadings`."""
    regression = composition_of(posterior, scaling, sizes)
    gains = _whole_gains(posterior)
    rng = np.random.default_rng(seed)
    draws = np.empty((len(means), len(sizes), loadings.shape[1]))
    for draw, own_means, own_loadings in zip(draws, means, loadings, strict=True):
        mean, covariance = regression.conditional(own_means - np.average(own_means, 0, sizes), own_loadings, gains)
        # The differences are from an average that includes each study, which took that share of its shifts.
        spread = np.linalg.cholesky(covariance) / np.sqrt(1 - sizes / sizes.sum()).clip(1e-3)[:, None, None]
        draw[:] = mean + np.einsum("skm,sm->sk", spread, rng.standard_normal(mean.shape))
    return draws - np.average(draws, 1, sizes)[:, None]


def regress_on_loadings(
    differences: np.ndarray, loadings: np.ndarray, gains: np.ndarray, measured: np.ndarray
) -> Composition:
    """Fit the regression by EM.

    Parameters
    ----------
    differences : array (S, p)
        Each study's means less their average over the studies, on the standardised scale.
    loadings, gains : arrays (K, p) and (S, p)
        The shared loadings, and what each study multiplies them by.
    measured : array (S, p)
        Which differences are known.
    """
    counts = measured.sum(1, keepdims=True).clip(1)
    scale = ((differences**2 * measured).sum(1, keepdims=True) / counts).clip(1e-12)
    fit = Composition(np.zeros((len(gains), len(loadings))), measured / scale, 1.0)
    for _ in range(ROUNDS if len(loadings) else 0):
        means, covariance = fit.conditional(differences, loadings, gains)
        doubt = np.stack([(own @ loadings * loadings).sum(0) for own in covariance])
        squares = (differences - gains * (means @ loadings)) ** 2 + gains**2 * doubt
        trust = measured * (SHIFT_FREEDOM + 1) / (SHIFT_FREEDOM + squares / scale)
        scale = ((trust * squares).sum(1, keepdims=True) / counts).clip(1e-12)
        prior_variance = (means**2 + covariance.diagonal(0, 1, 2)).mean()
        fit = Composition(means, trust / scale, 1 / max(prior_variance, 1e-12))
    return fit


def share_along_factors(differences: np.ndarray, loadings: np.ndarray, sizes: np.ndarray) -> float:
    """The share of the mean `differences` (S, p) that lies in the span of the `loadings`, beyond chance.

    Chance is twofold. Any direction lies partly in the span, and the mean scores of a few rows are never quite zero.
    The result is zero unless the part along the factors is several times what both would give.
    """
    factors, variables = loadings.shape
    if not 0 < factors < variables:
        return 0.0
    basis = np.linalg.qr(loadings.T)[0]
    total = sizes @ (differences**2).sum(1)
    along = sizes @ ((differences @ basis) ** 2).sum(1)
    chance = (total - along) * factors / (variables - factors) + (len(sizes) - 1) * (loadings**2).sum()
    return float((along - chance) / total) if along > 3 * chance else 0.0
