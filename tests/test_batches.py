"""Correction, outliers and tests of effects under the default model, on batches with known faults."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from faults import batches
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import multistudy as ms
from multistudy.data.ranges import Range

long = pytest.mark.long
SHAPE = {"rows": 150, "variables": 100, "factors": 3}  # one shape, so that little is compiled


@cache
def fitted(fault, **settings):
    truth = batches(fault, seed=0, **SHAPE)
    return truth, ms.fit(ms.FactorRegression(**settings), ms.Studies(truth.frame, "study"))


def by_location_and_scale(truth):
    """The simplest peer: each batch's variables standardised apart."""
    return pd.DataFrame(truth.x).groupby(truth.study).transform(lambda column: (column - column.mean()) / column.std())


@pytest.mark.parametrize("fault", ["none", "gains", "platforms", "bad rows", "uneven rows", "bad cells", "typo"])
def test_correction_beats_standardising_each_batch_and_finds_the_rank(fault):
    truth, fit = fitted(fault)
    assert fit.converged and fit.loadings.shape[1] == 3
    assert truth.error(fit.corrected()) < truth.error(by_location_and_scale(truth))


def test_gains_are_recovered():
    truth, fit = fitted("gains")
    expected = np.log(truth.gains) - np.log(truth.gains).mean(0)
    log_deviation = np.log(fit.noise.to_numpy().T) / 2
    error = log_deviation - log_deviation.mean(0) - expected
    assert error.std() < 1 / np.sqrt(2 * 50)  # the standard error of one batch's own estimate
    # Only variables that load tell a gain from a ratio of the noise, so the gains themselves are shrunk more.
    assert np.corrcoef(fit._result.posterior.batch.log_gain.ravel(), expected.ravel())[0, 1] > 0.9
    assert "gains vary by" in str(fit.summary())


def test_a_change_of_platform_is_reported():
    assert "differ in scale" in str(fitted("platforms")[1].summary())
    assert "Note" not in str(fitted("none")[1].summary())


def test_outliers_are_named():
    truth, fit = fitted("bad rows")
    assert set(fit.outliers["id"]) == set(np.flatnonzero(truth.spoiled.all(1)))
    assert fit.outliers["variable"].isna().all()
    assert "3 rows far noisier" in str(fit.summary())
    assert fitted("none")[1].outliers.empty

    truth, fit = fitted("bad cells")
    named = set(zip(fit.outliers["id"], fit.outliers["variable"], strict=True))
    spoiled = {(row, f"x{column}") for row, column in np.argwhere(truth.spoiled)}
    assert named <= spoiled and len(named) > 0.9 * len(spoiled)


def test_a_typo_stays_and_moves_nothing_else():
    truth, fit = fitted("typo")
    emptied = truth.frame.mask(np.c_[np.zeros(len(truth.x), bool), truth.spoiled])
    without = ms.fit(ms.FactorRegression(), ms.Studies(emptied, "study"))
    corrected = fit.corrected().to_numpy()
    np.testing.assert_allclose(corrected[~truth.spoiled], without.corrected().to_numpy()[~truth.spoiled], atol=1e-6)
    assert corrected[truth.spoiled] == pytest.approx(10_000, rel=0.1)
    assert abs(fit.fitted().to_numpy()[truth.spoiled]) < 10
    assert -100 < (fit.log_density() - without.log_density()).min() < -20


def test_a_plain_fit_has_no_extension():
    for model in ms.FactorRegression("flat"), ms.MultiStudyFactors(ms.GammaProcessPrior.published()):
        assert model.is_plain
    assert ms.FactorRegression(ms.SpikeSlabPrior.published("normal")).is_plain
    assert not ms.FactorRegression(ms.SpikeSlabPrior("normal")).is_plain
    with pytest.raises(ValueError, match="plain"):
        ms.FactorRegression(plain=True, composition="differs")
    with pytest.raises(ValueError, match="'same' or 'differs'"):
        ms.FactorRegression(composition="other")


def test_different_compositions_are_kept_on_request_and_else_remarked_on():
    truth, same = fitted("composition")
    _, differs = fitted("composition", composition="differs")
    assert "composition='differs'" in str(same.summary())
    assert truth.error(differs.corrected()) < 0.5 * truth.error(same.corrected())
    kept = differs.scores().groupby(truth.study).mean()
    np.testing.assert_allclose(kept, differs.factor_means, atol=0.02)
    assert not hasattr(same, "factor_means")


def two_types(seed, shares):
    """Batches with these `shares` of a second type. Each is moved along a further factor, by a technical shift."""
    rng = np.random.default_rng(seed)
    loadings = fitted("none")[0].loadings
    study = np.arange(SHAPE["rows"]) % len(shares)
    kind = rng.random(len(study)) < np.array(shares)[study]
    scores = rng.normal(size=(len(study), 3)) * [0.3, 1, 1] + np.outer(kind, [3, 0, 0])
    x = (scores + np.outer(np.array([-1, 0, 1.5])[study], [0, 1, 0])) @ loadings + rng.normal(size=(len(study), 100))
    return pd.DataFrame(x).add_prefix("x").assign(study=study), kind


def test_distinct_types_tell_a_technical_shift_from_a_different_mix(tmp_path):
    frame, kind = two_types(0, [0.5, 0.3, 0.8])
    fit = ms.fit(ms.FactorRegression(composition="differs"), ms.Studies(frame, "study"))
    assert "2 distinct types" in fit.summary()
    np.testing.assert_allclose(fit.scores().groupby(frame["study"]).mean(), fit.factor_means, atol=0.02)

    later, later_kind = two_types(1, [0.8])
    later["study"] = "new"
    to_scores = np.linalg.pinv(fitted("none")[0].loadings)
    for rows, types in (frame, kind), (later, later_kind):
        means = (fit.corrected(rows) @ to_scores).groupby([types, rows["study"]]).mean()
        assert (means.loc[True][0] - means.loc[False][0]).between(2.5, 3.5).all()
        assert (
            means.loc[True][1] - (fit.corrected()[kind] @ to_scores)[1].mean()
        ).abs().max() < 0.25  # the shifts were up to 1.5

    fit.save(tmp_path / "model.nc", draws=False, rows=False)
    pd.testing.assert_frame_equal(ms.load(tmp_path / "model.nc").corrected(later), fit.corrected(later))


@long
def test_intervals_of_factor_means_cover():
    covered = []
    for seed in range(12):
        truth = batches("composition", seed, **SHAPE)
        fit = ms.fit(ms.FactorRegression(composition="differs"), ms.Studies(truth.frame, "study"))
        products = truth.loadings @ fit.loadings.to_numpy()
        expected = truth.factor_means[:, abs(products).argmax(0)] * np.sign(products.sum(0))
        table = fit.intervals("factor_means")
        covered += list((table["lower"] < expected.ravel()) & (expected.ravel() < table["upper"]))
    assert np.mean(covered) > 0.9 - 3 * np.sqrt(0.09 / 72)  # each fit has six free values


def test_a_new_batch_is_rescaled_and_screened():
    _, fit = fitted("none")
    rng = np.random.default_rng(1)
    loadings = fitted("none")[0].loadings
    clean = rng.normal(size=(60, 3)) @ loadings + rng.normal(size=(60, 100))
    x = 5 + 3 * rng.lognormal(0, 0.4, 100) * clean
    x[7, 9] = 1e5
    corrected = fit.corrected(pd.DataFrame(x).add_prefix("x").assign(study="new")).to_numpy()
    assert corrected[7, 9] > 1e4
    corrected = np.delete(corrected, 7, 0)
    known = fit.corrected()
    assert abs(corrected.mean(0) - known.mean()).max() < 0.15
    assert np.log(corrected.std(0) / known.std()).std() < 0.12


@pytest.mark.parametrize(
    ("spoil", "label", "message"),
    [
        (np.exp, "new", "not logged"),
        (lambda x: x[:, ::-1], "new", "scrambled"),
        (lambda x: x + np.arange(100) % 7, 0, "new label"),
        (lambda x: 4 * x, 0, "another scale"),
    ],
)
def test_new_rows_that_do_not_fit_raise_a_warning(spoil, label, message):
    truth, fit = fitted("none")
    new = pd.DataFrame(spoil(truth.x[truth.study == 0])).add_prefix("x").assign(study=label)
    with pytest.warns(UserWarning, match=message):
        fit._result.read(new)


def test_rows_that_fit_raise_none_and_get_the_same_alone():
    truth, fit = fitted("bad cells")
    pd.testing.assert_frame_equal(fit.corrected(truth.frame[:1]), fit.corrected()[:1])
    pd.testing.assert_frame_equal(fit.scores(truth.frame[:9]), fit.scores()[:9])


@pytest.mark.parametrize("fault", ["bad cells", "uneven rows"])
@pytest.mark.parametrize("rows", [True, False])
def test_a_saved_fit_gives_the_same_results(tmp_path, fault, rows):
    truth, fit = fitted(fault)
    fit.save(tmp_path / "fit.nc", draws=False, rows=rows)
    loaded = ms.load(tmp_path / "fit.nc")
    for name in "corrected", "scores", "log_density":
        np.testing.assert_allclose(getattr(loaded, name)(truth.frame), getattr(fit, name)(), atol=1e-9)
    if rows:
        pd.testing.assert_frame_equal(loaded.outliers, fit.outliers)
    else:
        with pytest.raises(ms.DataError, match="without them"):
            _ = loaded.outliers


def test_uneven_rows_have_a_student_t_density_and_pass_the_checks():
    truth, fit = fitted("uneven rows")
    result = fit._result
    only_estimate = result.without_new_draws
    draws = {name: values[0, 0] for name, values in only_estimate.parameter_draws.items()}
    loadings = draws["loadings"] * draws["gains"][:, :1]
    covariance = loadings @ draws["factor_covariance"][0] @ loadings.T + np.diag(draws["noise"][:, 0])
    expected = stats.multivariate_t(draws["means"][:, 0], covariance, result.safeguards.rules.tail)
    own = truth.study == 0
    np.testing.assert_allclose(only_estimate.row_draws.log_likelihood[0, 0, own], expected.logpdf(truth.x[own]))
    assert not fit.check().xs("variances", level="check")["flagged"].any()


def test_results_keep_their_range():
    truth = batches("gains", seed=0, **SHAPE)
    x = np.c_[stats.norm.cdf(truth.x[:, :50] / 2), np.exp(truth.x[:, 50:] / 2)]
    x[:, -1] = np.where(truth.study == 0, 0, x[:, -1])
    x[np.flatnonzero(truth.study == 0)[0], -1] = 0.01
    fit = ms.fit(ms.FactorRegression(), ms.Studies(pd.DataFrame(x).assign(study=truth.study), "study"))
    for table in fit.corrected().to_numpy(), fit.fitted().to_numpy():
        assert table[:, :-1].min() > 0 and table[:, :50].max() < 1 and table.min() >= 0
    assert np.ptp(fit.corrected().to_numpy()[truth.study == 0, -1]) < 0.1


@given(st.lists(st.floats(-3, 3), min_size=2, max_size=9), st.floats(0, 0.4), st.floats(0.6, 1))
def test_confining_keeps_the_order_and_what_was_in_range(values, lowest, highest):
    values = np.sort(values)[:, None]
    confined = Range.of(np.array([lowest]), np.array([highest])).confine(values, np.full(values.shape, 0.5))
    assert (np.diff(confined, axis=0) >= -1e-15).all() and confined.min() >= 0 and confined.max() <= 1
    inside = (values >= lowest) & (values <= highest)
    np.testing.assert_array_equal(confined[inside], values[inside])


@long
def test_small_batches_do_not_shrink_the_loadings():
    rng = np.random.default_rng(0)
    loadings = 0.8 * np.kron(np.eye(2), np.ones(6))
    study = np.arange(1500) // 5
    x = rng.normal(size=(1500, 2)) @ loadings + rng.normal(0, 0.6, (1500, 12)) + rng.normal(size=(300, 12))[study]
    fit = ms.fit(ms.FactorRegression(), ms.Studies(pd.DataFrame(x).assign(study=study), "study"))
    assert (fit.loadings**2).to_numpy().sum() == pytest.approx((loadings**2).sum(), rel=0.1)


def unbalanced(seed, effect=0.0):
    """Noise in two batches, with 90% and 10% cases, and a third level in both. The first ten variables differ."""
    rng = np.random.default_rng(seed)
    study = np.repeat([0, 1], 40)
    group = np.where(np.arange(80) % 10 == 0, 1 - study, study) + 0
    group[[3, 4, 5, 43, 44, 45]] = 2
    x = rng.normal(size=(80, 100)) * (1 + study[:, None]) + rng.normal(size=(2, 100))[study]
    x[:, :10] += effect * (group == 1)[:, None] * (1 + study[:, None])
    return pd.DataFrame(x).add_prefix("x").assign(study=study, group=np.array(list("abc"))[group])


def test_effects_hold_their_false_discovery_rate_where_plain_tests_do_not():
    z, discoveries, plain_rejections = [], [], []
    for seed in range(20):
        frame = unbalanced(seed)
        fit = ms.fit(ms.FactorRegression(), ms.Studies(frame, "study", "group"))
        table = fit.effects().query("term == 'group[T.b]'")
        z += list(table["estimate"] / table["sd"])
        discoveries.append((table["q_value"] < 0.05).any())
        first, second = (fit.corrected()[frame["group"] == level] for level in "ab")
        plain_rejections += list(stats.ttest_ind(first, second).pvalue < 0.05)
    assert np.std(z) == pytest.approx(1.0, abs=4 / np.sqrt(2 * len(z)))
    assert sum(discoveries) <= 4  # of 20 tries at 5%
    assert np.mean(plain_rejections) > 0.1
    assert "unbalanced" in str(fit.summary()) and "effects()" in str(fit.summary())


def test_effects_are_the_coefficients_and_take_contrasts():
    fit = ms.fit(ms.FactorRegression(), ms.Studies(unbalanced(0, effect=3.0), "study", "group"))
    table = fit.effects()
    assert list(table) == ["variable", "term", "estimate", "sd", "lower", "upper", "q_value"]
    np.testing.assert_allclose(table["estimate"], fit.coefficients.to_numpy().T.ravel())
    assert (table["q_value"][:10] < 0.05).all()

    by_text = fit.effects("group[T.b] - group[T.c]")
    by_weights = fit.effects({"group[T.b]": 1, "group[T.c]": -1})
    pd.testing.assert_frame_equal(by_text.drop(columns="term"), by_weights.drop(columns="term"))
    relabelled = unbalanced(0, effect=3.0).replace({"group": {"c": "0"}})
    direct = ms.fit(ms.FactorRegression(), ms.Studies(relabelled, "study", "group")).effects("group[T.b]")
    np.testing.assert_allclose(by_text[["estimate", "sd"]], direct[["estimate", "sd"]], atol=0.02)
    for wrong in "group[T.z]", {"age": 1}, {"group[T.b]": 0}, "group[T.b] + 1":
        with pytest.raises(ms.DataError, match="contrast"):
            fit.effects(wrong)


def test_measures_of_variance_and_mixing():
    truth, fit = fitted("platforms")
    for measure in ms.measures.uneven_variances, ms.measures.batch_separation:
        assert measure(truth.x, truth.study) > 0.8
        assert abs(measure(truth.clean, truth.study)) < 0.06
        assert abs(measure(fit.corrected(), truth.study)) < 0.06
