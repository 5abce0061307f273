"""Factor fits of counts, ordinal answers and censored amounts."""

from functools import cache

import cells
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from typer.testing import CliRunner

import multistudy as ms
from multistudy import cli
from multistudy.data import latent, saved
from multistudy.data.least_squares import learn_scaling
from multistudy.diagnostics.factor.cells.effects import robust_regression
from multistudy.diagnostics.factor.likelihood_summary import missing_where_low
from multistudy.models import Structure

KINDS = "counts", "ordinal", "censored"
THRESHOLDS = np.array([[-0.5, 0.3, 1.0], [0.6, np.inf, np.inf]] * 3)


def table(kind, seed=0):
    """A small table with the covariate `case`, and its true loadings."""
    if kind == "counts":
        frame, truth = cells.counts(seed, rows=150, variables=120, level=2.0)
    elif kind == "ordinal":
        frame, truth = cells.likert(seed, rows=450, scales=2, correlation=0.0)
        frame["x3"] = 10 * (frame["x3"] > 3)
    else:
        frame, truth = cells.censored(seed, rows=150, variables=20, factors=2, density=0.5)
    frame = frame.assign(case=frame.get("case", frame.index % 2))
    return frame.assign(x1=frame["x1"].mask(frame.index % 20 == 0)), truth["loadings"]


def fit_of(kind, frame, model=ms.FactorRegression, prior="mom", **keywords):
    data = ms.Studies(frame, "study", "case", below_limit=kind == "censored", **keywords)
    return ms.fit(model(prior, likelihood="normal" if kind == "censored" else kind), data)


@cache
def usual_fit(kind):
    return fit_of(kind, table(kind)[0])


# The data


def test_empty_cells_lie_below_their_studys_lowest_value_unless_nothing_was_measured():
    frame = pd.DataFrame(
        {"study": [0, 0, 0, 1, 1, 1], "a": [3, None, 5, 7, None, None], "b": [1, 2, None] + [None] * 3}
    )
    data = ms.Studies(frame, "study", below_limit=True)
    np.testing.assert_array_equal(data.schema.limits, [[3, 1], [7, np.nan]])
    assert np.argwhere(data.censored).tolist() == [[1, 0], [2, 1], [4, 0], [5, 0]]
    failed = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 10))).reindex(range(6))
    assert not ms.Studies(failed, below_limit=True).censored.any()
    given = ms.Studies(frame, "study", below_limit={"b": 0.5})
    np.testing.assert_array_equal(given.schema.limits, [[3, 0.5], [7, np.nan]])

    loaded = saved.from_groups(saved.to_groups(given), given.x)
    np.testing.assert_array_equal(loaded.censored, given.censored)
    new = loaded.like(pd.DataFrame({"study": [0, 2, 2], "a": [None, 9, None], "b": [4, 4, 6]}), new_studies=True)
    np.testing.assert_array_equal(latent.at_limits(new).x, [[3, 4], [9, 4], [9, 6]])


def test_a_variable_that_new_rows_lack_is_missing_and_not_censored():
    frame, _ = table("censored")
    with pytest.warns(UserWarning, match="lack 1 variable"):
        new = ms.Studies(frame, "study", "case", below_limit=True).like(frame.drop(columns="x0"))
    assert not new.censored[:, 0].any() and new.censored[:, 2].any()


def test_rough_imputations_have_the_censored_cells_true_mean():
    x = np.random.default_rng(0).normal(5, 2, (4000, 3))
    low = x < [3, 5, 6]
    imputed = latent.roughly_imputed(ms.Studies(pd.DataFrame(np.where(low, np.nan, x)), below_limit=True)).x
    np.testing.assert_allclose(imputed.mean(0, where=low), x.mean(0, where=low), atol=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_empty_cells_that_follow_low_values_are_noticed_and_random_ones_are_not(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(rng.normal(size=40), size=(150, 40))
    one_limit = pd.DataFrame(np.where(x < -1, np.nan, x))
    at_random = pd.DataFrame(np.where(rng.random(x.shape) < rng.uniform(0, 0.4, 40), np.nan, x))
    tables = cells.censored(seed, 150, 40).frame, one_limit.assign(study=0), at_random.assign(study=np.arange(150) % 3)
    assert [missing_where_low(learn_scaling(ms.Studies(frame, "study"))) for frame in tables] == [True, True, False]


@pytest.mark.parametrize(
    "likelihood, change, keywords, method, message",
    [
        ("counts", 0.5, {}, None, "not a whole number"),
        ("counts", -1, {}, None, "negative"),
        ("counts", 0, {"transform": "log1p"}, None, "can't go with a `transform`"),
        ("counts", 0, {}, "gibbs", "With likelihood='counts', method must be"),
        ("counts", 0, {"weights": "w", "ignore": None}, "nuts", "both `weights` and 'nuts'"),
        ("ordinal", 0, {}, None, "up to 15 levels"),
        ("ordinal", 0, {"below_limit": True}, None, "can't go with `below_limit`"),
        ("ordinal", 0, {"library_size": "w", "ignore": None}, None, "`library_size` needs"),
        ("normal", 0, {"below_limit": True}, "svi", "With below_limit, method must be"),
        ("normal", 0, {"below_limit": "low"}, None, "takes True, False, a number"),
        ("poisson", 0, {}, None, "likelihood must be"),
    ],
)
def test_what_is_not_built_is_refused_by_name(likelihood, change, keywords, method, message):
    frame, _ = table("counts")
    frame = frame.assign(x0=frame["x0"] * (change >= 0) + change, w=1.0 + frame.index % 2)
    with pytest.raises((ms.DataError, ValueError), match=message):
        data = ms.Studies(frame, "study", "case", missing=[], **{"ignore": "w"} | keywords)
        ms.fit(ms.FactorRegression(likelihood=likelihood), data, method)


def test_a_tenth_of_large_effects_leaves_the_robust_regression_at_the_truth():
    rng = np.random.default_rng(0)
    basis, truth = rng.normal(size=(2, 1000)), np.array([0.3, -0.2])
    values = truth @ basis + rng.normal(0, 0.2, 1000) + 3 * (np.arange(1000) < 100) * np.sign(basis[0])
    mean, covariance = robust_regression(values, np.full(1000, 0.04), basis, 1.0)
    assert (abs(mean - truth) < 4 * np.sqrt(covariance.diagonal())).all()


@pytest.mark.ci
@pytest.mark.parametrize("likelihood", ["counts", "ordinal"])
def test_the_program_simulates_whole_numbers(likelihood):
    program = handlers.seed(ms.FactorRegression("mgp", likelihood=likelihood).program, 0)
    x = handlers.trace(program).get_trace(Structure(5, 1, (0,)), np.zeros(30, int), np.zeros((30, 0)))["x"]["value"]
    assert x.shape == (30, 5) and x.dtype.kind == "i" and x.min() == 0 < x.max()


# Fits


@pytest.mark.ci
@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_finds_the_factors_and_gives_a_new_batch_its_results_once_saved(kind, tmp_path):
    frame, loadings = table(kind)
    fit = usual_fit(kind)
    assert fit.converged and fit.loadings.shape[1] == len(loadings) and "Likelihood" in fit.summary()
    assert ms.measures.rv(fit.loadings, loadings.T) > 0.9
    corrected = fit.corrected()
    assert corrected.isna().equals(frame[corrected.columns].isna()) and fit.fitted().notna().all(axis=None)

    fit.save(tmp_path / "model.nc", draws=False, rows=False)
    loaded = ms.load(tmp_path / "model.nc")
    pd.testing.assert_frame_equal(loaded.corrected(frame), corrected, atol=1e-4)
    again = frame[frame["study"] == 0].assign(study=9)
    gap = (loaded.corrected(again) - corrected.loc[again.index]).abs().mean() / corrected.std()
    assert gap.mean() < 0.06
    np.testing.assert_allclose(loaded.log_density(again).mean(), fit.log_density()[again.index].mean(), atol=0.3)


@pytest.mark.ci
def test_corrected_counts_are_whole_keep_their_depths_and_lose_their_batches():
    frame, _ = table("counts")
    fit = usual_fit("counts")
    x, corrected = frame.filter(like="x").drop(columns="x1"), fit.corrected().drop(columns="x1")
    assert (corrected % 1 == 0).all(axis=None) and (corrected.to_numpy()[x == 0] == 0).mean() > 0.8
    assert np.corrcoef(np.log(corrected.sum(axis=1)), fit.data.offset)[0, 1] > 0.98
    logged = (np.log1p(counts.div(np.exp(fit.data.offset), axis=0)) for counts in (x, corrected))
    before, after = (ms.measures.batch_signal(values, frame["study"], frame[["case"]]) for values in logged)
    assert after < 0.01 < 0.1 < before


@pytest.mark.ci
def test_expected_answers_lie_among_the_levels_and_unknown_ones_are_refused():
    frame, _ = table("ordinal")
    fit = usual_fit("ordinal")
    answers, fitted = frame.filter(like="x"), fit.fitted()
    assert (fitted.min() >= answers.min()).all() and (fitted.max() <= answers.max()).all()
    assert ((fitted.mean() - answers.mean()).abs() < 0.05 * answers.std()).all()
    assert fit.thresholds.notna().sum(axis=1).tolist() == (answers.nunique() - 1).tolist()
    with pytest.raises(ms.DataError, match="never saw"):
        fit.scores(frame.assign(x0=2.5))


@pytest.mark.long
def test_skewed_binary_items_give_their_scales_and_no_factor_of_difficulty():
    frame, loadings = table("ordinal", seed=1)
    answers = frame.filter(like="x")
    fit = fit_of("ordinal", frame.assign(**(answers > 2).astype(float).where(answers.notna())))
    assert fit.loadings.shape[1] == 2 and ms.measures.rv(fit.loadings, loadings.T) > 0.93


@pytest.mark.long
def test_a_fit_converges_to_the_true_noise_when_most_cells_are_censored():
    frame, _ = cells.censored(2, rows=150, variables=20, factors=2, density=0.5)
    values = frame.filter(like="x")
    limits = values.quantile(0.6)
    data = ms.Studies(frame.assign(**values.where(values > limits)), "study", below_limit=limits.to_dict())
    assert ms.fit(ms.FactorRegression(), data).noise.mean(axis=None) == pytest.approx(1, abs=0.12)


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_checks_pass_folds_prefer_the_factors_and_draws_survive_saving(kind, tmp_path):
    fit = usual_fit(kind)
    assert not fit.check()["flagged"].any()
    none = ms.fit(ms.FactorRegression(factors=0, likelihood=fit.model.likelihood), fit.data)
    assert ms.compare({"none": none, "factors": fit}, folds=2).index[0] == "factors"
    normal = ms.fit(ms.FactorRegression(), ms.Studies(table(kind)[0], "study", "case"))
    with pytest.raises(ms.DataError, match="can't be compared"):
        ms.compare({"normal": normal, "other": fit})

    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(ms.load(tmp_path / "fit.nc").intervals("loadings"), fit.intervals("loadings"))
    rows = fit.idata["log_likelihood"]["x"].mean(("chain", "draw")).to_numpy()
    assert np.corrcoef(rows, fit.log_density())[0, 1] > 0.99
    assert fit.predictive(8, prior=True)["posterior_predictive"]["x"].shape[2:] == fit.data.x.shape


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_vi_and_its_intervals_agree_with_nuts(kind):
    rng = np.random.default_rng(0)
    study, case = np.arange(200) % 2, np.arange(200) // 2 % 2
    signal = rng.normal(0, 0.3, (2, 6))[study] + 0.4 * case[:, None] * (np.arange(6) < 2)
    signal += rng.normal(size=(200, 1)) * rng.uniform(0.5, 0.8, 6)
    noisy = rng.normal(signal, 0.7)
    x = {
        "counts": rng.negative_binomial(5, 5 / (5 + np.exp(signal + np.linspace(0, 3, 6)))),
        "ordinal": (noisy[..., None] > THRESHOLDS).sum(2),
        "censored": np.where(noisy < np.linspace(-1, 0.2, 6), np.nan, noisy),
    }[kind]
    data = ms.Studies(pd.DataFrame(x).assign(study=study, case=case), "study", "case", below_limit=kind == "censored")
    model = ms.FactorRegression("mgp", 1, plain=True, likelihood="normal" if kind == "censored" else kind)
    sampled = ms.fit(model, data, "nuts", chains=2, draws=1000)
    fit = ms.fit(model, data)
    for name in "loadings", "coefficients", "means", "noise":
        exact, found = sampled.intervals(name), fit.intervals(name)
        width = exact["upper"] - exact["lower"]
        distance = abs(getattr(fit, name).to_numpy().ravel() - exact["mean"]) / width * 3.29
        ratio = ((found["upper"] - found["lower"]) / width).mean()
        assert distance.mean() < 0.4 and distance.max() < 1
        assert ratio == pytest.approx(1, abs=0.3 if (kind, name) == ("counts", "noise") else 0.12)


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prior", ["normal", "laplace-mom", "mgp", "flat"])
def test_the_multi_study_model_takes_each_prior_and_weights(kind, prior):
    frame, loadings = table(kind)
    frame["weight"] = 1 + frame.index % 2 / 4
    fit = fit_of(kind, frame, ms.MultiStudyFactors, prior, weights="weight")
    assert fit.converged and not any(own.shape[1] for own in fit.specific_loadings.values())
    assert np.isfinite(fit.log_density()).all() and fit.effects()["sd"].gt(0).all()
    assert ms.measures.rv(fit.loadings, loadings.T) > 0.6


@pytest.mark.long
def test_effects_of_counts_cover_hold_their_error_rate_and_find_a_gene_that_is_switched_off():
    frame, truth = cells.counts(7, rows=36, variables=2000, level=4.0)
    frame["x0"] = (1 - frame["case"]) * (frame["x0"] + 30)
    tests = fit_of("counts", frame).effects()
    assert tests["q_value"][0] < 1e-4
    tests, effects = tests[1:], truth["effects"][1:]
    found = tests["q_value"] < 0.05
    assert found[effects != 0].mean() > 0.75 and (effects[found] == 0).mean() < 0.09
    assert ((tests["lower"] < effects) & (effects < tests["upper"])).mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_the_command_fits_and_applies(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_use_cache", lambda: None)
    table(kind)[0].to_csv("table.csv", index=False)
    option = ["--below-limit"] if kind == "censored" else ["--likelihood", kind]
    roles = ["--study", "study", "--covariates", "case"]
    for arguments in ["fit", "factor-regression", "table.csv", *roles, *option], ["apply", "fit/model.nc", "table.csv"]:
        done = CliRunner().invoke(cli.app, [*arguments, "--out", arguments[0]])
        assert done.exit_code == 0, done.output
        found = pd.read_csv(f"{arguments[0]}/corrected.csv", index_col=0)
        np.testing.assert_allclose(found, usual_fit(kind).corrected(), rtol=1e-3, atol=1e-3)
