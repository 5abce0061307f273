"""Comparing and criticising fits through ArviZ."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import arviz_plots
import arviz_stats
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from graphs import trees
from numpyro.infer import Predictive
from scipy import stats
from workloads import studies

import multistudy as ms
from multistudy.diagnostics.compare import assign_folds

WORK = studies(np.random.default_rng(2), [200, 300], variables=16, shared=2, specific=1, terms=1)
FRAME = WORK.frame
SURVEY, _ = trees(np.random.default_rng(0), 5, 300, [0, 0])
VARIABLES = [f"x{j}" for j in range(16)]


def studied(frame, **options):
    return ms.Studies(frame, "study", "v0", **options)


@cache
def fitted(name):
    model, method = {
        "right": (ms.MultiStudyFactors(), "vi"),
        "none": (ms.FactorRegression(factors=0), "vi"),
        "point": (ms.FactorRegression("flat", factors=1), "em"),
        "graphs": (ms.MultiIsing(), "gibbs"),
    }[name]
    return ms.fit(model, ms.Studies(SURVEY, "group") if name == "graphs" else studied(FRAME), method)


@pytest.mark.parametrize(("name", "small"), [("right", "factor_variance"), ("graphs", "edge_count")])
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*looks? binary")
def test_arviz_takes_the_tree_as_it_is(name, small):
    result = fitted(name)
    tree = result.predictive(100, prior=True)
    groups = {"posterior", "log_likelihood", "log_prior", "sample_stats", "observed_data", "constant_data"}
    assert set(result.idata.children) == groups
    assert set(tree.children) == groups | {"posterior_predictive", "prior", "prior_predictive"}
    (site,) = tree["observed_data"].data_vars
    assert tree["prior_predictive"][site].shape == (1, 100, *result.data.x.shape)
    assert abs(tree["posterior_predictive"][site].mean(("chain", "draw", "row")) - result.data.x.mean(0)).max() < 0.1
    assert arviz_stats.summary(result.idata, var_names=small)["r_hat"].astype(float).max() < 1.06
    assert 0 < result.log_density().sum() - arviz_stats.loo(result.idata).elpd < 250
    for plot in arviz_plots.plot_trace, arviz_plots.plot_rank:
        assert plot(tree, var_names=[small]).viz["figure"].item().axes
    assert arviz_plots.plot_ppc_dist(tree, num_samples=5, kind="ecdf").viz["figure"].item().axes
    plt.close("all")


@pytest.mark.parametrize("name", [pytest.param("right", marks=pytest.mark.long), "graphs"])
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
def test_predictions_pair_with_their_draws_and_the_prior_can_be_scaled(name):
    tree = fitted(name).predictive(200, by_cell=True)
    (site,) = tree["observed_data"].data_vars
    assert (
        tree["posterior_predictive"][site].shape
        == tree["log_likelihood"][site].shape
        == (4, 50, fitted(name).data.x.size)
    )
    pit = arviz_stats.loo_pit(tree)[site]
    assert abs(float(pit.mean()) - 0.5) < 0.05
    assert 0 < arviz_stats.loo_metrics(tree).mean < 1.2 * np.nanstd(fitted(name).data.x)
    small = "factor_variance" if name == "right" else "edge_count"
    assert 0 <= arviz_stats.psense(fitted(name).idata, var_names=[small])[small].max() < 0.5


def test_the_log_prior_of_the_noise_is_its_gamma_density():
    result = fitted("right")
    expected = stats.gamma(1, scale=1 / 0.3).logpdf(result.draws["variable_precision"]).sum(2)
    np.testing.assert_allclose(result.idata["log_prior"]["variable_precision"], expected)
    assert {"means", "effects", "loadings_delta", "specific_loadings_delta"} < set(result.idata["log_prior"])


def test_numpyros_predictive_takes_the_draws():
    result = fitted("right")
    predictive = Predictive(result.model.program, {k: v[:, :25] for k, v in result.draws.items()}, batch_ndims=2)
    x = np.asarray(predictive(jax.random.key(0), **result.arguments | {"x": None})["x"])
    for study in 0, 1:
        own = WORK.study == study
        simulated = np.cov(x[:, :, own].reshape(-1, 16).T)
        assert abs(simulated - np.cov(result.arguments["x"][own].T)).max() < 5 / own.sum() ** 0.5


def test_the_draws_after_vi_are_labelled_as_gibbs_runs():
    attributes = fitted("right").idata.attrs
    assert (attributes["method"], attributes["draws_method"][:16]) == ("vi", "short Gibbs runs")
    assert 1 < attributes["draws_split_r_hat"] < 1.1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of constant indicators
def test_the_printed_r_hat_is_arvizs():
    r_hat = arviz_stats.rhat(fitted("graphs").idata["posterior"].to_dataset())
    assert f"worst R-hat {max(float(values.max()) for values in r_hat.values()):.3f}" in fitted("graphs").summary()


def test_loo_ranks_fits_and_pairs_their_rows_by_label():
    shuffled = ms.fit(ms.FactorRegression(factors=0), studied(FRAME.sample(frac=1, random_state=0).iloc[:, ::-1]))
    table = ms.compare({"none": fitted("none"), "right": fitted("right"), "shuffled": shuffled})
    assert (table.index[0], set(table["method"])) == ("right", {"loo"})
    assert table.at["right", "weight"] > 0.9
    assert table.at["shuffled", "dse"] == pytest.approx(table.at["none", "dse"], rel=0.06)


def test_loo_agrees_with_refitting_without_each_row():
    frame, model = FRAME.iloc[175:225, :4], ms.FactorRegression(factors=0)
    result = ms.fit(model, studied(frame), "gibbs", draws=500)
    loo = arviz_stats.loo(result.idata, pointwise=True)
    exact = [ms.fit(model, studied(frame.drop(i)), "gibbs", draws=500).log_density(frame.loc[[i]]) for i in frame.index]
    gaps = loo.elpd_i.to_numpy() - pd.concat(exact)
    assert abs(gaps.mean()) < 4 * gaps.sem()
    assert gaps.std() < 0.1 < (result.log_density() - pd.concat(exact)).mean()


def test_point_estimates_are_refitted_in_folds_and_weights_survive_tiny_densities():
    huge = FRAME.assign(**FRAME[VARIABLES] * 1e60)  # each row's density is about exp(−2200)
    fits = {count: ms.fit(ms.FactorRegression("flat", factors=count), studied(huge)) for count in (0, 3)}
    table = ms.compare(fits, folds=2)
    assert (list(table.index), set(table["method"])) == ([3, 0], {"2-fold"})
    assert "point estimate" in table.attrs["reason"]
    assert table.at[3, "weight"] > 0.9

    # With no factors, a fold's fit is least squares on its own rows alone.
    fold, total = assign_folds(fits[0].data, 2, 0), 0
    assert pd.crosstab(fold, WORK.study).to_numpy().tolist() == [[100, 150]] * 2
    for k in 0, 1:
        total += ms.fit(fits[0].model, studied(huge[fold != k])).log_density(huge[fold == k]).sum()
    assert table.at[0, "elpd"] == pytest.approx(total, abs=1e-3)


def test_fits_on_different_scales_are_compared_in_the_datas_units():
    counts = FRAME.assign(**np.expm1(FRAME[VARIABLES] - FRAME[VARIABLES].min()))
    model = ms.FactorRegression(factors=0)
    fits = {str(transform): ms.fit(model, studied(counts, transform=transform)) for transform in (None, "log1p")}
    table = ms.compare(fits, "kfold", folds=2)
    assert table.index[0] == "log1p"
    on_log_scale = ms.compare({"a": fitted("none"), "b": fitted("none")}, "kfold", folds=2).at["a", "elpd"]
    assert table.at["log1p", "elpd"] == pytest.approx(on_log_scale - np.log1p(counts[VARIABLES]).to_numpy().sum())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: ms.fit(ms.FactorRegression(factors=0), studied(FRAME.iloc[1:])), "different rows: '0'"),
        (lambda: ms.fit(ms.FactorRegression(factors=0), studied(FRAME.assign(x3=FRAME["x3"] * 2))), "different values"),
        (lambda: ms.fit(ms.FactorRegression(factors=0), studied(FRAME.assign(x3=1))), "different variables: 'x3'"),
        (lambda: fitted("graphs"), "continuous density, and the other the exact likelihood"),
    ],
)
def test_fits_of_other_data_are_refused(other, message):
    with pytest.raises(ms.DataError, match=message):
        ms.compare({"a": fitted("none"), "b": other()})


def test_pseudo_against_exact_is_refused():
    pseudo = ms.fit(ms.MultiIsing("pseudo"), ms.Studies(SURVEY, "group"), "vi")
    with pytest.raises(ms.DataError, match="exact likelihood, and the other the pseudo"):
        ms.compare({"a": fitted("graphs"), "b": pseudo})


def flags(result):
    return set(result.check().query("flagged").index.get_level_values("check"))


def test_each_factor_check_flags_its_own_fault_and_passes_the_right_model():
    assert flags(fitted("right")) == set()
    assert "correlations" in flags(fitted("none"))
    rng, model = np.random.default_rng(0), ms.FactorRegression(factors=0)
    noise = FRAME.assign(**pd.DataFrame(rng.normal(size=(500, 16)), columns=VARIABLES))
    assert flags(ms.fit(model, studied(noise))) == set()
    assert flags(ms.fit(model, studied(noise.assign(**np.exp(noise[VARIABLES] / 3))))) == {"shapes"}

    class Loud(ms.FactorRegression):
        noise_prior = (500.0, 1000.0)

    assert "variances" in flags(ms.fit(Loud(factors=0), studied(noise)))


def test_each_graph_check_flags_its_own_fault_and_passes_the_right_model():
    assert flags(fitted("graphs")) == set()
    # An even number of yeses in every row leaves all pairs independent.
    even = SURVEY.copy()
    even.iloc[:, :4] = np.random.default_rng(0).integers(2, size=(600, 4))
    even.iloc[:, 4] = even.iloc[:, :4].sum(axis=1) % 2
    assert flags(ms.fit(ms.MultiIsing(), ms.Studies(even, "group"), "vi")) == {"sum scores"}
    empty = ms.MultiIsing(prior=ms.GraphPrior(slab_variance=1e-4, lean_variance=0))
    assert "pairwise tables" in flags(ms.fit(empty, ms.Studies(SURVEY, "group"), "vi"))


def test_engines_are_set_against_gibbs():
    table = ms.compare_engines(ms.MultiStudyFactors(), studied(FRAME))
    assert list(table.index) == ["gibbs", "em", "vi"]
    assert table.loc["gibbs", ["distance", "spread"]].tolist() == pytest.approx([0, 1])
    assert table.at["em", "spread"] == 0
    assert 0.5 < table.at["vi", "spread"] < 0.95  # mean-field intervals are too narrow
    assert table.at["vi", "idata_spread"] == pytest.approx(1, abs=0.1)
    assert table["distance"].max() < 0.5


def test_plots_are_figures_of_the_fits_numbers():
    factors, graphs, before = fitted("right"), fitted("graphs"), plt.get_fignums()
    top = ms.plots.top_variables(factors, study=1, top=3).axes[0]
    expected = (factors.specific_loadings[1]["S1"] / factors._result.scaling.scale).abs().nlargest(3)
    assert [label.get_text() for label in top.get_yticklabels()] == list(expected.index)
    assert [abs(bar.get_width()) for bar in top.patches] == pytest.approx(list(expected))
    assert ms.plots.objective(factors).axes[0].lines[0].get_ydata() == pytest.approx(factors.objective)
    assert len(ms.plots.objective(graphs).axes[0].lines) == 4
    heat_map = ms.plots.loadings(factors).axes[0]
    shown = [label.get_text() for label in heat_map.get_yticklabels()]
    np.testing.assert_allclose(heat_map.images[0].get_array(), ms.plots.standard_loadings(factors).loc[shown])
    points = np.vstack([dots.get_offsets() for dots in ms.plots.scores(factors, colour="study").axes[0].collections])
    np.testing.assert_allclose(np.sort(points, 0), np.sort(factors.scores(), 0))
    widths = [bar.get_width() for bar in ms.plots.variance_explained(factors).axes[0].patches]
    np.testing.assert_allclose(widths, factors.variance_explained.T.to_numpy().ravel())
    assert [ax.get_title() for ax in ms.plots.checks(factors).axes] == ["correlations", "variances", "shapes"]
    assert [ax.get_title() for ax in ms.plots.priors().axes] == ["mom", "normal", "laplace", "laplace-mom"]
    assert ms.plots.relatedness(graphs).axes[0].images[0].get_array()[0, 1] == graphs.relatedness.iat[0, 1]
    assert [ax.get_title() for ax in ms.plots.networks(graphs).axes] == ["0", "1"]
    assert plt.get_fignums() == before


def test_figures_show_in_a_notebook_and_leave_the_users_settings_alone():
    frame = FRAME.rename(columns={"x0": "$\\x$"}).assign(study=FRAME["study"].map({0: "$a_$", 1: "b"}))
    result = ms.fit(ms.MultiStudyFactors(), studied(frame))
    with plt.rc_context({"axes.formatter.use_mathtext": True}), ThreadPoolExecutor(3) as threads:
        before = dict(plt.rcParams)
        draw = [ms.plots.loadings, ms.plots.scores, ms.plots.variance_explained, ms.plots.top_variables]
        figures = list(threads.map(lambda plot: plot(result), draw))
        assert all(figure._repr_png_().startswith(b"\x89PNG") for figure in figures)
        assert dict(plt.rcParams) == before
    assert not any("$" in label.get_text() for label in figures[1].axes[0].get_xticklabels())
