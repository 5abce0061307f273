"""Survey weights in the factor models."""

import cells
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import multistudy as ms
from multistudy.data.census import Shard
from multistudy.data.least_squares import learn_scaling
from multistudy.data.weights import effective_weights, for_population
from multistudy.diagnostics.factor.regression import Block, regression_errors
from multistudy.inference.factor.backend.padding import empty_state, with_loadings
from multistudy.inference.factor.backend.passes import draw_scores, e_step
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.backend.tiles import arrange
from multistudy.inference.random_pool import RandomPool
from multistudy.models import Observations

FRAME, TRUTH = cells.survey(0, rows=600, variables=9)
VARIABLES = list(FRAME.filter(like="x"))


def weighted(frame):
    return ms.Studies(frame, "study", "age", weights="weight")


@given(st.integers(0, 1000), st.floats(1e-200, 1e200))
def test_weights_sum_to_the_effective_size_whatever_their_scale(seed, scale):
    rng = np.random.default_rng(seed)
    weight, study, used = rng.lognormal(size=30), np.arange(30) % 3, np.arange(30) > 3
    found = effective_weights(scale * weight, study, used)
    for s in range(3):
        own = weight[used & (study == s)]
        np.testing.assert_allclose(found[used & (study == s)], own * own.sum() / (own @ own), atol=1e-9)


def test_the_scaling_has_the_weighted_means():
    data = weighted(FRAME)
    scaling = for_population(learn_scaling(data), data, Shard())
    for s, rows in FRAME.groupby("study"):
        np.testing.assert_allclose(scaling.centre[s], np.average(rows[VARIABLES], 0, rows["weight"]))
    np.testing.assert_allclose(scaling.covariate_mean, np.average(FRAME["age"], weights=FRAME["weight"]))


def test_a_study_that_one_row_dominates_is_refused():
    with pytest.raises(ms.DataError, match="worth fewer than two rows"):
        ms.fit(ms.FactorRegression(), weighted(FRAME.assign(weight=np.r_[1e6, np.ones(599)])))


def test_errors_of_effects_are_those_of_the_dense_sandwich():
    rng = np.random.default_rng(1)
    study, v, weight = np.arange(80) % 2, rng.normal(size=(80, 2)), rng.uniform(0.2, 1.5, 80)
    residuals = np.where(rng.random((80, 3)) < 0.1, np.nan, rng.normal(size=(80, 3)))
    blocks = [Block(s, residuals[study == s], v[study == s], weight[study == s]) for s in range(2)]
    errors = regression_errors(blocks, np.ones((2, 3)), np.ones((2, 3)), 2, surveyed=True)
    for j, seen in enumerate(~np.isnan(residuals.T)):
        design, w = np.c_[v, np.eye(2)[study]][seen], weight[seen]
        influence = np.linalg.solve(design.T * w @ design, design.T * w * residuals[seen, j])
        np.testing.assert_allclose(errors.covariance[j], (influence @ influence.T)[:2, :2] * w.sum() / (w.sum() - 4))


def test_drawn_scores_have_the_sums_that_the_weighted_e_step_expects(x64):
    rng = np.random.default_rng(2)
    study = np.zeros(40, int)
    weight = effective_weights(rng.lognormal(size=40), study, np.ones(40, bool))
    source = Source.of(Observations(rng.normal(size=(40, 3)), study, np.zeros((40, 0)), weight))
    tiles = arrange(source, compress=False)
    state = empty_state(tiles.totals, np.ones(3))
    state = with_loadings(ms.FactorRegression("mgp"), tiles.totals, state, "loadings", [np.full((1, 3), 0.5)])

    def draw(key, tiles, state):
        return RandomPool.supply(key, lambda pool: draw_scores(pool, tiles, state)).gram[0, 1, 1]

    drawn = jax.jit(jax.vmap(draw, (0, None, None)))(jax.random.split(jax.random.key(0), 2000), tiles, state)
    assert abs(drawn.mean() - e_step(tiles, state).gram[0, 1, 1]) < 4 * drawn.std() / 2000**0.5


@pytest.mark.ci
def test_a_weighted_fit_describes_the_population_and_survives_saving(tmp_path):
    fit = ms.fit(ms.FactorRegression(), weighted(FRAME))
    naive = FRAME.groupby("study")[VARIABLES].mean().to_numpy()
    assert abs(naive - TRUTH["means"]).max() > 0.3 > abs(fit.means.to_numpy().T - TRUTH["means"]).max()
    assert fit.loadings.shape[1] == 3 and "Weighted" in fit.summary() and not fit.check()["flagged"].any()
    population_mean = np.average(FRAME[VARIABLES], 0, FRAME["weight"])
    np.testing.assert_allclose(np.average(fit.corrected(), 0, FRAME["weight"]), population_mean, atol=0.01)

    again = ms.fit(fit.model, weighted(FRAME.assign(weight=1000 * FRAME["weight"])))
    pd.testing.assert_frame_equal(again.effects(), fit.effects(), atol=1e-6)
    pd.testing.assert_frame_equal(again.loadings, fit.loadings, atol=1e-6)

    fit.save(tmp_path / "fit.nc", draws=False)
    loaded = ms.load(tmp_path / "fit.nc")
    assert loaded.summary() == fit.summary()
    later = FRAME[FRAME["study"] == 0].assign(study=7)
    np.testing.assert_allclose(loaded.corrected(later).mean(), fit.corrected().loc[later.index].mean(), atol=0.03)


@pytest.mark.long
def test_maximum_likelihood_with_whole_weights_is_that_of_repeated_rows():
    frame = FRAME.assign(study=0, weight=FRAME["weight"].round())
    repeated = frame.loc[frame.index.repeat(frame["weight"])].reset_index(drop=True).assign(weight=1.0)
    first, second = (ms.fit(ms.FactorRegression("flat", 3), weighted(rows)) for rows in (frame, repeated))
    for name in "loadings", "noise", "coefficients", "means":
        pd.testing.assert_frame_equal(getattr(first, name), getattr(second, name), atol=3e-3)


@pytest.mark.long
@pytest.mark.parametrize("gaps", [0.0, 0.05])
def test_the_engines_agree_with_nuts_under_weights(gaps):
    data = weighted(cells.survey(1, rows=300, variables=9, gaps=gaps).frame)
    model = ms.FactorRegression("mgp", 3, plain=True)
    exact = ms.fit(model, data, "nuts", chains=2, draws=500).covariance(0)
    width = exact["upper"] - exact["lower"]
    for method in "vi", "svi", "gibbs":
        found = ms.fit(model, data, method).covariance(0)
        assert ((found["mean"] - exact["mean"]).abs() < 0.15 * width).all()
        assert ((found["upper"] - found["lower"]) / width).mean() == pytest.approx(1, abs=0.08)
