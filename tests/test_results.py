"""The results users see, against independent calculations from the other results."""

from functools import cache

import arviz_stats
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from workloads import bands, studies

import multistudy as ms
from multistudy.inference.factor.alignment import orientation

WORK = studies(np.random.default_rng(3), [150, 250], variables=24, shared=2, specific=1, terms=1)
VARIABLES = [f"x{j}" for j in range(24)]
EFFECTS = {"b": 1.5, "c": -2.0}


def table():
    """Interleaved studies with awkward labels, a far-off platform, and a covariate of each kind."""
    rng = np.random.default_rng(0)
    frame = WORK.frame.assign(stage=rng.choice(list("abc"), 400), id=[f"{i:03}" for i in range(400)])
    frame[VARIABLES] += (frame["stage"].map(EFFECTS).fillna(0) + 1000 * frame["study"]).to_numpy()[:, None]
    return frame.assign(study=frame["study"].map({0: "s10", 1: "NA"})).sample(frac=1, random_state=0)


FRAME = table()


def fit_frame(frame, prior="mom", method=None, **options):
    return ms.fit(ms.MultiStudyFactors(prior), ms.Studies(frame, "study", ["v0", "stage"], id="id", **options), method)


@cache
def fitted(prior="mom", method=None):
    return fit_frame(FRAME, prior, method)


def design(frame):
    return pd.DataFrame(
        {"v0": frame["v0"], "stage[T.b]": frame["stage"] == "b", "stage[T.c]": frame["stage"] == "c"}, dtype=float
    )


def regression(result, frame):
    return (
        result.means[frame["study"]].to_numpy().T
        + ((design(frame) - design(FRAME).mean()) @ result.coefficients.T).to_numpy()
    )


def test_labels_and_order_are_the_inputs():
    result = fitted()
    for rows in result.scores(), result.fitted(), result.corrected(), result.log_density():
        assert list(rows.index) == list(FRAME["id"])
    for columns in (
        result.loadings,
        result.inclusion,
        result.noise,
        result.coefficients,
        result.specific_loadings["NA"],
    ):
        assert list(columns.index) == VARIABLES
    assert list(result.noise.columns) == list(result.variance_explained.index) == ["NA", "s10"]
    assert list(result.specific_scores()["NA"].index) == list(FRAME.loc[FRAME["study"] == "NA", "id"])


def test_parameters_are_in_the_datas_units():
    result = fitted()
    assert result.coefficients[["stage[T.b]", "stage[T.c]"]].mean().to_numpy() == pytest.approx([1.5, -2], abs=0.1)
    assert (result.means["NA"] - result.means["s10"]).mean() == pytest.approx(1000, abs=0.1)
    assert np.median(result.noise[["s10", "NA"]].to_numpy().T / WORK.noise) == pytest.approx(1, abs=0.08)


def test_sparse_loadings_are_zero_where_not_selected_and_ordered():
    result = fitted()
    assert ((result.loadings != 0) == (result.inclusion > 0.5)).all(axis=None)
    assert ((result.specific_loadings["NA"] != 0) == (result.specific_inclusion["NA"] > 0.5)).all(axis=None)
    assert (result.loadings != 0).to_numpy().sum() == np.count_nonzero(WORK.shared)
    assert result.loadings.div(result._result.scaling.scale, axis=0).pow(2).sum().is_monotonic_decreasing
    with pytest.raises(AttributeError, match="spike-and-slab"):
        _ = fitted("mgp").inclusion


def test_dense_loadings_maximise_varimax_from_any_rotation():
    rng = np.random.default_rng(0)
    for size in 2, 5:
        loadings = rng.normal(size=(size, 30)) ** 3
        first, second = (
            orientation(a, True) @ a for a in (loadings, stats.ortho_group.rvs(size, random_state=1) @ loadings)
        )
        np.testing.assert_allclose(first, second, atol=1e-6)
        best = (first**2).var(1).sum()
        assert all(
            ((turn @ first) ** 2).var(1).sum() <= best for turn in stats.ortho_group.rvs(size, 300, random_state=0)
        )


@pytest.mark.parametrize("prior", ["mom", "mgp"])
def test_a_plain_fits_fitted_and_corrected_are_built_from_the_tables(prior):
    result = ms.fit(ms.MultiStudyFactors(prior, plain=True), fitted().data)
    study = FRAME["study"]
    own = pd.concat(scores @ result.specific_loadings[s].T for s, scores in result.specific_scores().items())
    common = (result.scores() @ result.loadings.T).to_numpy()
    mean = regression(result, FRAME) + common + own.loc[FRAME["id"]].to_numpy()
    np.testing.assert_allclose(result.fitted(), mean, atol=1e-8)

    noise = result.noise[study].to_numpy().T
    average = result.means[study].mean(axis=1).to_numpy() + (
        (design(FRAME) - design(FRAME).mean()) @ result.coefficients.T
    )
    expected = average + common + (FRAME[VARIABLES].to_numpy() - mean) * np.sqrt(noise.mean(0) / noise)
    np.testing.assert_allclose(result.corrected(), expected, atol=1e-8)


def test_point_density_and_scores_are_the_dense_normals():
    result, new = fitted("flat"), FRAME.head(6).copy()
    new.iloc[0, 5:9] = new.iloc[3, 10] = np.nan
    residuals = new[VARIABLES].to_numpy() - regression(result, new)
    for i, (study, residual) in enumerate(zip(new["study"], residuals, strict=True)):
        seen, both = ~np.isnan(residual), np.c_[result.loadings, result.specific_loadings[study]]
        dense = (both @ both.T + np.diag(result.noise[study]))[seen][:, seen]
        assert result.log_density(new).iloc[i] == pytest.approx(
            stats.multivariate_normal(cov=dense).logpdf(residual[seen])
        )
        np.testing.assert_allclose(
            result.scores(new).iloc[i], result.loadings[seen].T @ np.linalg.solve(dense, residual[seen])
        )


def test_predictive_density_is_near_the_truth_on_new_rows():
    work = bands(np.random.default_rng(0), 1200, 100, batches=2)
    result = ms.fit(ms.FactorRegression(), ms.Studies(work.frame[:400], "study", "v0"))
    mean = work.covariates * np.repeat([-2, 2], 50) + 2 * (work.study == 0)[:, None]
    normals = [stats.multivariate_normal(cov=work.shared.T @ work.shared + np.diag(noise)) for noise in work.noise]
    truth = np.choose(work.study, [normal.logpdf(work.x - mean) for normal in normals])[400:]
    # Estimating k parameters from n rows costs about k / 2n in each new row.
    expected_loss = (130 + 500) / (2 * 400)
    assert 0.5 < (truth - result.log_density(work.frame[400:])).mean() / expected_loss < 1.5


def test_density_of_a_logged_cell_integrates_to_one():
    frame = FRAME.copy()
    frame[VARIABLES] = np.exp((frame[VARIABLES] - frame[VARIABLES].groupby(frame["study"]).transform("min")) / 1.2) - 1
    assert "look unlogged" in fit_frame(frame).summary()
    result, grid = fit_frame(frame, transform="log1p"), np.expm1(np.linspace(0, 16, 4001))
    new = pd.DataFrame(np.nan, range(len(grid)), VARIABLES).assign(x0=grid, study="NA", stage="b", v0=0.5)
    with pytest.warns(UserWarning, match="don't fit"):  # a grid is no sample
        density = np.exp(result.log_density(new))
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    logged = fit_frame(frame.assign(**np.log1p(frame[VARIABLES])))
    np.testing.assert_allclose(np.log1p(result.corrected()), logged.corrected().clip(lower=0), atol=1e-6)


def test_a_row_gets_the_same_alone_as_among_others():
    result, alone = fitted(), FRAME.iloc[[7], ::-1].assign(extra="ignored")
    for method in result.scores, result.fitted, result.corrected, result.log_density:
        np.testing.assert_allclose(method(alone).iloc[0], method().iloc[7], atol=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.head(1).assign(study="new"), "never saw study 'new'.*at least two rows"),
        (lambda f: f.assign(stage="d"), "'d', which the fit never saw"),
        (lambda f: f.drop(columns="v0"), "column 'v0'"),
        (lambda f: f.assign(v0=np.nan), "'v0' is empty"),
    ],
)
def test_unusable_new_rows_are_refused(change, message):
    with pytest.raises(ms.DataError, match=message):
        fitted().scores(change(FRAME))


def test_variance_explained_matches_the_variances_of_the_parts():
    result = fitted("mgp")
    shares, spread = result.variance_explained, result._result.scaling.scale
    assert list(shares.columns) == ["covariates", "F1", "F2", "specific", "noise"]
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    for study, rows in FRAME.groupby("study"):
        total = (rows[VARIABLES] / spread).var(ddof=0).sum()
        assert shares.at[study, "noise"] == pytest.approx((result.noise[study] / spread**2).sum() / total, abs=0.02)
        effects = (design(rows) @ result.coefficients.T / spread).var(ddof=0).sum()
        assert shares.at[study, "covariates"] == pytest.approx(effects / total, abs=0.02)


@pytest.mark.parametrize("prior", ["mgp", "mom", "laplace-mom"])
@pytest.mark.long
def test_idata_draws_are_aligned_with_the_tables(prior):
    result = fitted(prior)
    posterior = result.idata.posterior
    assert posterior["loadings"].dims == ("chain", "draw", "feature", "factor")
    assert list(posterior["row"].values) == list(FRAME["id"])
    tables = {"loadings": result.loadings, "coefficients": result.coefficients, "means": result.means}
    tables |= {"scores": result.scores(), "specific_loadings": np.stack(list(result.specific_loadings.values()))}
    for name, values in tables.items():
        draws, values = posterior[name].to_numpy(), np.asarray(values)
        # The draws are exact, and the tables variational.
        assert (abs(draws.mean((0, 1)) - values) < draws.std((0, 1)))[values != 0].mean() > 0.97, name
    assert arviz_stats.summary(result.idata, var_names="noise", kind="stats").shape[0] == 48


def test_em_gives_one_draw_and_no_guide():
    result = fitted("flat")
    np.testing.assert_allclose(result.idata.posterior["loadings"][0, 0], result.loadings, atol=1e-10)
    with pytest.raises(AttributeError, match="point estimate"):
        _ = result.guide


@settings(max_examples=8)
@given(seed=st.integers(0, 2**16))
def test_order_labels_units_and_origins_change_nothing(seed):
    rng = np.random.default_rng(seed)
    unit, origin = 10 ** rng.uniform(-6, 6, 24), rng.normal(0, 100, 24)
    frame = FRAME.assign(v0=FRAME["v0"] * 1e4 - 7, study=FRAME["study"].map({"NA": "z", "s10": "a"}))
    frame[VARIABLES] = (frame[VARIABLES] + origin) * unit
    changed, result = fit_frame(frame.iloc[rng.permutation(400), rng.permutation(frame.shape[1])]), fitted()
    np.testing.assert_allclose(changed.loadings.loc[VARIABLES].div(unit, axis=0), result.loadings, atol=2e-3)
    np.testing.assert_allclose(
        changed.corrected().loc[FRAME["id"], VARIABLES] / unit - origin, result.corrected(), atol=5e-3
    )
    np.testing.assert_allclose(
        changed.log_density().loc[FRAME["id"]] + np.log(unit).sum(), result.log_density(), atol=0.1
    )


def test_constant_and_empty_variables_and_rows_leave_the_others_alone():
    empty_row = FRAME.head(1).assign(id="blank", **dict.fromkeys(VARIABLES, np.nan))
    result = fit_frame(pd.concat([FRAME, empty_row]).assign(same=0.1, nothing=np.nan))
    np.testing.assert_allclose(result.loadings.loc[VARIABLES], fitted().loadings, atol=1e-6)
    assert not result.loadings.loc[["same", "nothing"]].any(axis=None)
    np.testing.assert_allclose(result.corrected()["same"], 0.1)
    np.testing.assert_allclose(result.scores().loc["blank"], 0, atol=1e-12)
    assert np.isfinite(result.log_density()).all()
    assert "'same', 'nothing'" in " ".join(result.summary().split())


def test_an_effect_that_the_observed_cells_cannot_show_is_not_reported():
    result = fit_frame(FRAME.assign(x5=FRAME["x5"].where(FRAME["stage"] != "c")))
    assert list(result.coefficients.stack(future_stack=True)[lambda effects: effects.isna()].index) == [
        ("x5", "stage[T.c]")
    ]
    assert "stage[T.c] on x5" in " ".join(result.summary().split())


def test_editing_a_result_changes_no_other():
    shares = fitted().variance_explained
    shares["noise"] = 0.0
    assert (fitted().variance_explained["noise"] > 0).all()


def test_sums_of_variables_and_a_variable_constant_in_one_study_fit():
    frame = FRAME.assign(x0=FRAME["x1"] + FRAME["x2"], x3=FRAME["x3"].where(FRAME["study"] == "NA", 0.0))
    for prior in "mgp", "flat":
        result = fit_frame(frame, prior)
        assert result.converged
        assert np.isfinite(result.corrected().to_numpy()).all()
        assert "x3 in s10" in result.summary()
