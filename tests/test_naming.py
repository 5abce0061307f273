"""Named factors and the background, correlated factors, and specific factors that beat chance."""

import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from scipy.stats import ortho_group

import multistudy as ms
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.naming import chance
from multistudy.inference.factor.naming.replication import average_axes, congruence, match
from multistudy.inference.factor.naming.rows import SampledRows
from multistudy.inference.factor.naming.strength import Spectrum
from multistudy.inference.factor.rotation import correlations_after, geomin, varimax
from multistudy.models import Observations

ROWS, VARIABLES = 240, 90
STUDY = np.arange(ROWS) % 3
BLOCKS = np.kron(np.eye(3), np.ones(VARIABLES // 3))


def with_background(seed, rows=ROWS):
    """Three blocks of variables, and sixteen weak, dense factors."""
    rng = np.random.default_rng(seed)
    weak = np.random.default_rng(0).normal(0, 0.13, (16, VARIABLES))
    loadings = np.vstack([BLOCKS * [[1.1], [0.9], [0.8]], weak])
    return rng.normal(size=(rows, len(loadings))) @ loadings + rng.normal(0, 0.8, (rows, VARIABLES))


def correlated(seed, correlation, noise=0.8):
    rng = np.random.default_rng(seed)
    scores = rng.multivariate_normal(np.zeros(3), correlation + (1 - correlation) * np.eye(3), ROWS)
    return scores @ BLOCKS + rng.normal(0, noise, (ROWS, VARIABLES)), scores


def table(x, study=STUDY):
    return pd.DataFrame(x).add_prefix("x").assign(study=study)


def fit(x, model=None, **keywords):
    return ms.fit(model or ms.FactorRegression(), ms.Studies(table(x), "study"), **keywords)


def sampled(x, study=STUDY):
    centred = x - pd.DataFrame(x).groupby(study).transform("mean").to_numpy()
    return SampledRows.of(Source.of(Observations(centred / centred.std(0), study, np.zeros((len(x), 0)))))


def matches(first, second):
    return abs(match(np.asarray(first).T, np.asarray(second).T)[1])


@pytest.fixture(scope="module")
def tailing():
    return fit(with_background(1))


def test_only_the_strong_factors_are_named_and_the_rest_still_predicts(tailing):
    assert list(tailing.loadings) == list(tailing.reliability.index) == ["F1", "F2", "F3"]
    assert (matches(BLOCKS.T, tailing.loadings) > 0.95).all()
    assert (tailing.reliability > 0.9).all()
    assert ((tailing.loadings != 0) == (tailing.inclusion > 0.5)).all(axis=None)
    shares = tailing.variance_explained
    assert list(shares) == ["F1", "F2", "F3", "background", "noise"]
    assert shares["background"].between(0.07, 0.2).all()  # the truth is 0.15, some of which is lost in the noise
    assert "Background" in tailing.summary()

    new = table(with_background(2))
    hidden = (np.random.default_rng(0).random(new.shape) < 0.1) & (new.columns != "study")
    errors = (tailing.fitted(new.mask(hidden)) - new.iloc[:, :-1]).to_numpy()[hidden[:, :-1]]
    assert errors.std() < 0.95  # the named factors alone could not beat √(0.64 + 16 · 0.13²) = 0.954


def test_neither_the_seed_nor_the_order_changes_the_named_factors(tailing):
    rng = np.random.default_rng(0)
    shuffled = table(with_background(1)).sample(frac=1, random_state=rng).sample(frac=1, axis=1, random_state=rng)
    again = ms.fit(ms.FactorRegression(), ms.Studies(shuffled, "study"), seed=5)
    assert (
        congruence(tailing.loadings.T.values, again.loadings.loc[tailing.loadings.index].T.values).diagonal() > 0.99
    ).all()
    np.testing.assert_allclose(again.reliability, tailing.reliability, atol=0.01)


def test_the_scores_of_named_factors_and_the_background_give_the_fitted_values():
    result = ms.fit(ms.FactorRegression(), ms.Studies(table(with_background(1)).drop(columns="study")))
    scores = result.scores(background=True)
    assert list(scores.columns[2:5]) == ["F3", "B1", "B2"]
    pd.testing.assert_frame_equal(scores.iloc[:, :3], result.scores())
    factors = result._result.shared
    loadings = result._result.scaling.to_units(np.r_[factors.mean, factors.background])
    np.testing.assert_allclose(scores.values @ loadings + result.means.values.T, result.fitted(), atol=1e-8)


@pytest.mark.ci
def test_a_saved_fit_keeps_its_names_even_without_its_rows(tailing, tmp_path):
    tailing.save(tmp_path / "model.nc", draws=False, rows=False)
    loaded = ms.load(tmp_path / "model.nc")
    for name in "loadings", "inclusion", "reliability", "factor_correlations", "variance_explained":
        assert getattr(loaded, name).equals(getattr(tailing, name))
    new = table(with_background(2))[:9]
    pd.testing.assert_frame_equal(loaded.scores(new), tailing.scores(new))
    assert loaded.summary() == tailing.summary()


@pytest.mark.ci
def test_the_guide_has_the_sites_of_the_program_that_was_fitted(tailing):
    arguments = tailing.arguments
    sites = [handlers.trace(handlers.seed(f, 0)).get_trace(**arguments) for f in (tailing.model.program, tailing.guide)]
    program, guide = ({n for n, s in t.items() if s["type"] == "sample" and not s["is_observed"]} for t in sites)
    assert program == guide
    assert "loadings_delta" in program


@pytest.mark.ci
def test_draws_describe_the_named_factors_and_covariances_include_the_background(tailing, tmp_path):
    posterior = tailing.idata["posterior"]
    assert posterior["loadings"].shape[2:] == posterior["included"].shape[2:] == (VARIABLES, 3)
    assert posterior["scores"].shape[2:] == (ROWS, 3)
    bounds = tailing.intervals("loadings")
    selected = tailing.loadings.stack().loc[lambda values: values != 0]
    assert selected.between(bounds["lower"][selected.index], bounds["upper"][selected.index]).mean() > 0.98

    x = with_background(1)
    variances = tailing.covariance(0, [f"x{j}" for j in range(20)]).query("a == b")["mean"]
    assert variances.mean() == pytest.approx(x[:, :20].var(0).mean(), rel=0.1)
    tailing.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(ms.load(tmp_path / "fit.nc").intervals("loadings"), bounds)
    assert not tailing.check()["flagged"].any()


@pytest.mark.ci
def test_a_bound_names_the_broadest_patterns_and_gives_no_study_the_rest():
    result = fit(with_background(1), ms.MultiStudyFactors(shared=2))
    assert (matches(result.loadings, BLOCKS[:2].T) > 0.9).all()
    assert result.loadings.shape[1] == 2
    assert not any(own.shape[1] for own in result.specific_loadings.values())
    assert result.variance_explained["background"].min() > 0.16  # the weak factors alone have at most 0.15


@pytest.mark.parametrize(("correlation", "noise"), [(0.5, 0.8), (0.0, 0.05)])
def test_correlated_scores_give_no_false_loadings(correlation, noise):
    x, scores = correlated(0, correlation, noise)
    result = fit(x)
    assert ms.measures.support_recovery(result.loadings, BLOCKS.T)["mcc"] > 0.95
    pairs = np.triu_indices(3, 1)
    found = result.factor_correlations.to_numpy()[pairs]
    if correlation:
        np.testing.assert_allclose(np.sort(found), np.sort(np.corrcoef(scores.T)[pairs]), atol=0.06)
    else:
        assert not found.any()


def test_a_dense_prior_offers_an_oblique_rotation():
    x, _ = correlated(0, 0.5)
    upright, oblique = (fit(x, ms.FactorRegression("mgp", oblique=choice)) for choice in (False, True))
    np.testing.assert_array_equal(upright.factor_correlations, np.eye(3))
    assert (matches(BLOCKS.T, oblique.loadings) > 0.99).all()
    assert (matches(BLOCKS.T, upright.loadings) < 0.97).all()
    pd.testing.assert_frame_equal(oblique.fitted(), upright.fitted())
    with pytest.raises(ValueError, match="needs a dense prior"):
        ms.FactorRegression(oblique=True)


@pytest.mark.parametrize("seed", range(5))
def test_geomin_recovers_exact_simple_structure(seed):
    rng = np.random.default_rng(seed)
    truth = np.kron(np.eye(4), np.ones(10)) * rng.uniform(0.5, 1, 40)
    correlation = 0.6 * np.eye(4) + 0.4 * np.corrcoef(rng.normal(size=(4, 5)))
    mixed = ortho_group.rvs(4, random_state=rng) @ np.linalg.cholesky(correlation).T @ truth
    upright = varimax(mixed, 1e-8) @ mixed
    rotation = geomin(upright, 0.002)
    places, signs = match(truth, rotation @ upright)
    signs = np.sign(signs)
    np.testing.assert_allclose(signs[:, None] * (rotation @ upright)[places], truth, atol=0.01)
    found = correlations_after(rotation, np.eye(4))[np.ix_(places, places)] * np.outer(signs, signs)
    np.testing.assert_allclose(found, correlation, atol=0.01)


def test_reliability_predicts_the_congruence_between_samples():
    gaps = []
    for seed in range(6):
        tables = [sampled(with_background(2 * seed + side, 60), STUDY[:60]) for side in (0, 1)]
        first, second = (average_axes(rows, 3, Spectrum.of(rows).noise) for rows in tables)
        gaps.append((matches(first.loadings.T, second.loadings.T) - first.reliability).mean())
    assert abs(np.mean(gaps)) < 0.02 + 3 * np.std(gaps) / np.sqrt(len(gaps))


@pytest.mark.parametrize("seed", range(5))
def test_a_few_sparse_factors_are_no_background(seed):
    assert Spectrum.of(sampled(with_background(seed))).has_background
    assert not Spectrum.of(sampled(correlated(seed, 0.0)[0])).has_background
    rng = np.random.default_rng(seed)
    weak = np.kron(np.eye(5), np.ones(12)) @ np.eye(60, 300) * 0.7
    assert not Spectrum.of(sampled(rng.normal(size=(ROWS, 5)) @ weak + rng.normal(size=(ROWS, 300)))).has_background


def test_shuffled_labels_pass_the_test_of_specific_factors_no_more_often_than_they_should():
    passed = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        skewed = rng.lognormal(0, 1.2, (ROWS, 3)) @ BLOCKS / 3
        passed += chance.held_out_counts(sampled(with_background(seed) + skewed), 3).any()
    assert passed <= 3  # at a level of 1%, four or more have a chance of 0.3%


def test_a_studys_own_factors_pass_that_test():
    rng = np.random.default_rng(0)
    own = rng.normal(size=(ROWS, 2)) @ rng.normal(0, 0.5, (2, VARIABLES))
    counts = chance.held_out_counts(sampled(with_background(0) + own * (STUDY == 1)[:, None]), 3)
    assert counts[0] == counts[2] == 0
    assert counts[1] in (2, 3)


@pytest.mark.ci
@pytest.mark.parametrize("seed", range(3))
def test_skewed_scores_are_no_studys_own(seed):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(0, 1.2, (ROWS, 3)) @ BLOCKS / 3 + rng.normal(0, 0.7, (ROWS, VARIABLES))
    result = fit(x, ms.MultiStudyFactors())
    assert result.loadings.shape[1] == 3
    assert not any(own.shape[1] for own in result.specific_loadings.values())


def test_the_heat_map_takes_names_labels_and_values(tailing):
    top = tailing.standardised_loadings["F1"].idxmax()
    figure = ms.plots.loadings(tailing, names={"F1": "Growth"}, labels={top: "The first"}, values=True)
    ax = figure.axes[0]
    assert [label.get_text() for label in ax.get_xticklabels()[:3]] == ["Growth", "F2", "F3"]
    rows = [label.get_text() for label in ax.get_yticklabels()]
    cell = next(text for text in ax.texts if text.get_position() == (0, rows.index("The first")))
    assert float(cell.get_text()) == round(tailing.standardised_loadings.loc[top, "F1"], 2)
