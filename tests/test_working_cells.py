"""The working cells of counts, ordinal answers and censored amounts, against quadrature and SciPy. No fit is needed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.special import logsumexp

from multistudy.inference.factor.e_step import Rows, infer_scores
from multistudy.inference.factor.state import StudyParameters
from multistudy.inference.factor.working.augmentation import truncated_normal
from multistudy.inference.factor.working.base import Beliefs
from multistudy.inference.factor.working.intervals import CensoredUpdates, Interval
from multistudy.inference.factor.working.ordinal import OrdinalUpdates
from multistudy.inference.factor.working.quantiles import matching_counts
from multistudy.inference.factor.working.settling import log_density, settle, updates_with
from multistudy.models import Observations
from multistudy.models.distributions.intervals import FAR, CensoredNormal
from multistudy.models.likelihoods import CountLikelihood, OrdinalLikelihood

GRID = np.linspace(-7, 7, 281)
LOG_GRID_WEIGHTS = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])
THRESHOLDS = np.array([[-0.5, 0.2, 1.0], [0.8, FAR, FAR], [-1.2, -0.3, FAR]] * 2)
KINDS = "counts", "ordinal", "censored"


def case(kind, seed, rows=40):
    """Rows of six variables and one factor; their parameters and constants; and each cell's log-likelihood in SciPy."""
    rng = np.random.default_rng(seed)
    weights = np.array([rng.normal(0, 0.3, 6), rng.uniform(0.4, 0.8, 6)])
    precision = rng.uniform(1.5, 3, 6)
    predictor = weights[0] + rng.standard_normal((rows, 1)) * weights[1]
    latent = rng.normal(predictor, precision**-0.5)
    constants = offset = censored = None
    if kind == "counts":
        constants = CountLikelihood.wide(1, rng.uniform(0.4, 1, 6))
        offset = rng.normal(1, 2, (rows, 6))
        size = precision / constants.scale**2

        def cells(eta):
            return stats.nbinom(size, size / (size + np.exp(constants.scale * (eta + offset))))

        x = cells(predictor).rvs(random_state=rng).astype(float)
    elif kind == "ordinal":
        constants = OrdinalLikelihood(THRESHOLDS, precision)
        x = (latent[..., None] > THRESHOLDS).sum(2).astype(float)
    else:
        censored = latent < -0.2
        x = np.maximum(latent, -0.2)
    complete = x.copy()
    x[rng.random(x.shape) < 0.1] = np.nan

    def exact(eta, precision=precision):
        if kind == "counts":
            return cells(eta).logpmf(complete) * ~np.isnan(x)
        noise = stats.norm(eta, precision**-0.5)
        if kind == "censored":
            return np.where(censored, noise.logcdf(complete), noise.logpdf(complete)) * ~np.isnan(x)
        bounds = np.pad(THRESHOLDS, [(0, 0), (1, 1)], constant_values=(-FAR, FAR))
        lower, upper = (bounds[np.arange(6), complete.astype(int) + step] for step in (0, 1))
        return np.log((noise.cdf(upper) - noise.cdf(lower)).clip(1e-300)) * ~np.isnan(x)

    observations = Observations(x, np.zeros(rows, int), np.zeros((rows, 0)), offset=offset, censored=censored)
    return observations, StudyParameters(weights, 0 * weights, precision), constants, exact


def on_the_grid(parameters, exact, **keywords):
    """The joint log density of each score in `GRID` and each row."""
    predictor = parameters.mean[0] + GRID[:, None, None] * parameters.mean[1]
    return exact(predictor, **keywords).sum(2) + LOG_GRID_WEIGHTS[:, None]


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 1000))
def test_densities_and_scores_are_those_of_quadrature(kind, seed):
    rows, parameters, constants, exact = case(kind, seed, rows=12)
    updates = updates_with(constants)
    settled = settle(updates, rows, parameters)
    joint = on_the_grid(parameters, exact)
    density = logsumexp(joint, 0)
    np.testing.assert_allclose(log_density(updates, rows, settled, parameters), density, atol=0.03)
    np.testing.assert_allclose(settled.scores.mean[:, 0], GRID @ np.exp(joint - density), atol=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_the_programs_cells_are_scipys(kind, x64):
    rows, parameters, constants, exact = case(kind, 0)
    predictor = np.random.default_rng(1).normal(size=rows.x.shape)
    if kind == "censored":
        cells = CensoredNormal(predictor, parameters.precision**-0.5, rows.censored)
    else:
        own = {"precision": parameters.precision[None], "thresholds": THRESHOLDS}
        cells = constants.distribution(predictor + (0 if rows.offset is None else rows.offset), own, rows.study)
    np.testing.assert_allclose(cells.log_prob(np.nan_to_num(rows.x)) * rows.mask, exact(predictor), atol=1e-5)


@given(st.floats(-30, 30), st.floats(0.01, 40), st.floats(0.1, 4))
def test_an_intervals_slope_and_curvature_give_the_truncated_normals_moments(lower, width, variance):
    deviation = variance**0.5
    cell = Interval.of(*(np.array([value]) for value in (lower * deviation, (lower + width) * deviation, 0, variance)))
    mean, spread = stats.truncnorm.stats(lower, lower + width, scale=deviation)
    assert variance * cell.slope[0] == pytest.approx(mean, abs=1e-6)
    assert variance - variance**2 * cell.curvature[0] == pytest.approx(spread, abs=1e-5)


@pytest.mark.parametrize("lower, upper", [(-FAR, -8.0), (-1.0, 0.5), (6.0, FAR), (2.0, 2.1)])
def test_truncated_draws_have_scipys_quantiles(lower, upper, x64):
    uniform = np.linspace(0.01, 0.99, 9)
    drawn = np.sort(truncated_normal(uniform, np.array(lower), np.array(upper)))
    np.testing.assert_allclose(drawn, stats.truncnorm.ppf(uniform, lower, upper), rtol=1e-7)


@given(st.integers(0, 1000))
def test_cell_weights_act_as_precisions_in_the_e_step(seed):
    rng = np.random.default_rng(seed)
    weights, precision, x = rng.normal(size=(3, 5)), rng.gamma(2, size=5), rng.normal(size=(1, 5))
    cells = rng.uniform(0, 2, (1, 5)) * (rng.random(5) > 0.2)
    scores = infer_scores(Rows(x, np.ones((1, 1)), cells), StudyParameters(weights, 0 * weights, precision))
    pull = weights[1:] * precision * cells
    covariance = np.linalg.inv(np.eye(2) + pull @ weights[1:].T)
    np.testing.assert_allclose(scores.covariance[0], covariance, atol=1e-10)
    np.testing.assert_allclose(scores.mean[0], covariance @ pull @ (x[0] - weights[0]), atol=1e-10)


def test_the_noises_update_follows_the_censored_likelihoods_gradient():
    rows, parameters, _, exact = case("censored", 3, rows=200)
    cells, beliefs, _ = settle(CensoredUpdates(), rows, parameters)
    squares = cells.weight * ((cells.response - beliefs.mean) ** 2 + beliefs.variance)
    found = (CensoredUpdates().worth(beliefs, cells) - parameters.precision * squares).sum(0) / 2

    def log_likelihood(change):
        return logsumexp(on_the_grid(parameters, exact, precision=parameters.precision * np.exp(change)), 0).sum()

    np.testing.assert_allclose(found, optimize.approx_fprime(np.zeros(6), log_likelihood, 1e-6), atol=0.1)


def test_newtons_steps_reach_the_thresholds_that_give_each_level_its_share():
    rows, *_ = case("ordinal", 4, rows=300)
    expected = OrdinalUpdates.for_rows(rows).likelihood.thresholds
    thresholds = np.where(THRESHOLDS < FAR, 3 * THRESHOLDS + 1, FAR)
    zeros = np.zeros(rows.x.shape)
    for _ in range(20):
        updates = OrdinalUpdates(OrdinalLikelihood(thresholds, np.ones(6)))
        thresholds = thresholds + updates._threshold_step(rows, Beliefs(zeros, zeros, zeros, zeros + 1))
    np.testing.assert_allclose(thresholds, expected, atol=1e-6)


def test_the_dispersions_score_is_the_negative_binomials():
    rows, parameters, constants, _ = case("counts", 5)
    zeros = np.zeros(rows.x.shape)
    beliefs = Beliefs(zeros, zeros, zeros, zeros + parameters.precision)
    score, _ = updates_with(constants)._dispersion_scores(rows, beliefs, zeros, 1)

    def log_likelihood(change):
        size = parameters.precision / constants.scale**2 / np.exp(change)
        return np.nansum(stats.nbinom.logpmf(rows.x, size, size / (size + np.exp(constants.scale * rows.offset))))

    np.testing.assert_allclose(score[0], optimize.approx_fprime(np.zeros(6), log_likelihood, 1e-6), atol=1e-3)


@given(st.integers(0, 1000), st.floats(20, 1e5), st.floats(0.3, 3))
def test_matched_counts_have_the_targets_mean_and_variance_and_keep_their_order(seed, mean, ratio):
    counts = np.sort(np.random.default_rng(seed).negative_binomial(5, 5 / (5 + mean), 500)).astype(float)
    own = np.full(500, mean), np.full(500, 0.2)
    np.testing.assert_array_equal(matching_counts(counts, *own, *own), counts)
    moved = matching_counts(counts, *own, ratio * own[0], own[1] / 4)
    assert (np.diff(moved) >= 0).all() and (moved % 1 == 0).all()
    assert moved.mean() == pytest.approx(ratio * mean, rel=0.1)
    assert moved.var() == pytest.approx(ratio * mean + 0.05 * (ratio * mean) ** 2, rel=0.3)
