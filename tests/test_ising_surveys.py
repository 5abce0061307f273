"""Networks of ordinal answers, with covariates and survey weights."""

from functools import cache
from itertools import product

import jax
import numpy as np
import pandas as pd
import pytest
from differences import answers, as_table, informative_sample
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import Predictive, Trace_ELBO

import multistudy as ms

ORDINAL = ms.MultiIsing(ordinal=True)


def survey(seed=0, rows=1500):
    """Only a and b have an edge. Sex moves both c and d, and a is never at its top level in group 1."""
    rng = np.random.default_rng(seed)
    frame = as_table([answers(rng, np.array([0.5]), rows, levels=4) for _ in range(2)]).set_axis(
        ["a", "b", "group"], axis=1
    )
    male = rng.random(len(frame)) < 0.4
    frame["c"] = rng.logistic(size=len(frame)) < 2 * male - 1
    frame["d"] = 1 + (np.outer(male - 0.5, [0, 1.5, 3]) + rng.gumbel(size=(len(frame), 3))).argmax(1)
    frame = frame.assign(sex=np.where(male, "male", "female"), w=rng.uniform(0.8, 1.2, len(frame)))
    frame.loc[::20, "b"] = np.nan
    return frame.query("group == 0 or a < 3")


@cache
def adjusted():
    return ms.fit(ORDINAL, ms.Studies(survey(), "group", "sex", weights="w"))


def test_ordinal_items_and_covariates():
    result = adjusted()
    assert result.converged
    assert result.selected()[["a", "b"]].to_numpy().tolist() == [["a", "b"]] * 2
    np.testing.assert_allclose(result.selected()["coupling"], 0.5, atol=0.07)
    assert result.different().empty
    assert "prior" not in set(result.evidence["verdict"])
    np.testing.assert_allclose(result.coefficients["estimate"], [0, 0, 2, 1.5] * 2, atol=0.4)
    assert set(result.coefficients["term"]) == {"sex[T.male]"}
    assert result.coding.loc["d"].tolist() == ["1", "2", "3", ""]
    assert "4 levels from 0 to 3 in 2 items" in " ".join(result.summary().split())
    assert not result.check()["flagged"].any()


def test_without_the_covariate_its_items_look_joined():
    result = ms.fit(ORDINAL, ms.Studies(survey(), "group", ignore=["sex", "w"]), "vi")
    assert result.likelihood == "exact"
    assert result.selected()[["a", "b"]].to_numpy().tolist() == [["a", "b"], ["c", "d"]] * 2
    states = pd.DataFrame(product(range(4), range(4), range(2), range(1, 4)), columns=list("abcd")).assign(group=1)
    assert np.exp(result.log_density(states)).sum() == pytest.approx(1)
    with pytest.warns(UserWarning, match="one level beyond"):
        assert result.log_density(states.tail(1).assign(d=4)).item() == result.log_density(states.tail(1)).item()
    with pytest.raises(ms.DataError, match="scales lack: 'd'"):
        result.log_density(states.assign(d=9))


@pytest.mark.parametrize("rows", [True, False])
def test_saved_fits_give_the_same_results(tmp_path, rows):
    adjusted().save(tmp_path / "fit.nc", rows=rows)
    loaded, new = ms.load(tmp_path / "fit.nc"), survey(1, 20).drop(columns="w")
    for name in "edges", "evidence", "differences", "network_differences", "coefficients", "coding":
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(adjusted(), name))
    pd.testing.assert_series_equal(loaded.log_density(new), adjusted().log_density(new))
    assert loaded.summary() == adjusted().summary()
    pd.testing.assert_frame_equal(loaded.centrality(), adjusted().centrality()[: 24 if rows else 16])


@pytest.mark.long
def test_numpyro_rebuilds_the_couplings_from_the_draws():
    result = adjusted()
    draws = {name: values[:, :20] for name, values in result.draws.items()}
    predictive = Predictive(result.model.program, draws, batch_ndims=2, return_sites=["coupling", "sparsity"])
    for name, values in predictive(jax.random.key(0), **result.arguments).items():
        np.testing.assert_allclose(values, draws[name], atol=1e-4)
    assert result.predictive(8, prior=True)["prior"]["coefficients"].shape == (1, 8, 2, 4, 1)


@pytest.mark.long
def test_weights_recover_the_population():
    frame = informative_sample(np.random.default_rng(0), np.array([0, 0.8, 0, 0, 0.8, 0]), 2000)
    weighted = ms.fit(ms.MultiIsing(), ms.Studies(frame, "group", weights="weight"))
    assert list(weighted.selected().index % 6) == [1, 4] * 2
    assert ms.fit(ms.MultiIsing(), ms.Studies(frame, "group", ignore="weight")).edges.at[0, "lower"] > 0.8


def test_intervals_follow_the_effective_size_and_not_the_weights_sum():
    frame = as_table([answers(np.random.default_rng(0), np.array([1.5, 0, 1.5]), 4000)])

    def width(weight):
        result = ms.fit(ms.MultiIsing(), ms.Studies(frame.assign(w=weight), "group", weights="w"), "vi")
        return result.selected().eval("upper - lower").mean()

    uneven = np.tile([1, 1, 1, 13], 1000)  # Kish's design effect is 43/16
    assert width(1000 * uneven) == pytest.approx(width(uneven))
    assert width(uneven) / width(7) == pytest.approx((43 / 16) ** 0.5, rel=0.1)


@pytest.mark.long
def test_weighted_fits_are_compared_by_their_weighted_densities():
    data = ms.Studies(survey(rows=300), "group", "sex", weights="w")
    model = ms.MultiIsing("pseudo", ordinal=True)
    fits = {"with": ms.fit(model, data, "vi")}
    fits["without"] = ms.fit(model, ms.Studies(survey(rows=300), "group", ignore="sex", weights="w"), "vi")
    assert ms.compare(fits, folds=3).index[0] == "with"
    fits["unweighted"] = ms.fit(model, ms.Studies(survey(rows=300), "group", ignore=["sex", "w"]), "vi")
    with pytest.raises(ms.DataError, match="survey weights"):
        ms.compare(fits)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::multistudy.ConvergenceWarning")
def test_gibbs_agrees_with_nuts_under_covariates_and_weights():
    data = ms.Studies(survey(rows=60).dropna().drop(columns="a"), "group", "sex", weights="w")
    means, errors = [], []
    for method, length in ("gibbs", 4000), ("nuts", 1000):
        draws = ms.fit(ORDINAL, data, method, chains=2, draws=length, warmup=300).draws
        draws = np.dstack([draws[name].reshape(2, length, -1) for name in ("coupling", "main", "effects")])
        means.append(draws.mean((0, 1)))
        errors.append(draws.var((0, 1)) / effective_sample_size(draws))
    assert (abs(means[0] - means[1]) < 4 * np.sqrt(sum(errors))).all()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*discrete")
@pytest.mark.usefixtures("x64")
def test_elbo_is_the_guides_under_covariates():
    result = ms.fit(ORDINAL, ms.Studies(survey().query("a < 3").dropna(), "group", "sex", weights="w"), "vi")

    def estimate(key):
        return -Trace_ELBO().loss(key, {}, ORDINAL.program, result.guide, **result.arguments)

    draws = np.asarray(jax.lax.map(estimate, jax.random.split(jax.random.key(0), 1000)))
    assert abs(draws.mean() - result.elbo) < 4 * draws.std() / len(draws) ** 0.5 + 0.5  # it is of second order


@pytest.mark.parametrize(
    ("change", "model", "message"),
    [
        ({}, ms.MultiIsing(), "ordinal=True"),
        ({"d": lambda frame: frame["d"] / 2}, ORDINAL, "consecutive whole numbers, but 'd' has the answers '0.5'"),
        ({"d": lambda frame: frame["d"] * 6}, ORDINAL, "up to 11 consecutive"),
        ({"d": lambda frame: frame["d"].replace(3, 9)}, ORDINAL, "look like codes"),
        ({"sex": lambda frame: frame["group"]}, ORDINAL, "determine 'sex'"),
        ({}, ms.MultiIsing("exact", ordinal=True), "takes no covariates"),
    ],
)
def test_faults_are_named(change, model, message):
    with pytest.raises(ms.DataError, match=message):
        ms.fit(model, ms.Studies(survey(rows=50).assign(**change), "group", "sex", ignore="w"))
