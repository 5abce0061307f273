"""The NumPyro program, against dense algebra and enumeration."""

from itertools import product

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import special, stats

import multistudy as ms
from multistudy.models.priors import SLABS

pytestmark = pytest.mark.usefixtures("x64")


def draw(model, **arguments):
    trace = handlers.trace(handlers.seed(model.program, 0)).get_trace(**arguments)
    return {name: np.asarray(site["value"]) for name, site in trace.items() if site["type"] == "sample"}


def covariance(sites, own):
    loadings = np.vstack([sites["loadings"], sites["specific_loadings"][own]])
    return loadings.T @ loadings


@pytest.mark.parametrize("integrate", [False, True])
def test_simulated_rows_have_the_models_mean_and_covariance(integrate):
    rows, rng = 20_000, np.random.default_rng(0)
    study, covariates = np.arange(2 * rows) % 2, rng.normal(size=(2 * rows, 1))
    model = ms.MultiStudyFactors(shared=2)
    sites = draw(model, study=study, covariates=covariates, variables=4, specific=[2, 1], integrate=integrate)
    residual = sites["x"] - sites["means"][study] - covariates @ sites["effects"]
    for s, own in enumerate([slice(0, 2), slice(2, 3)]):
        root = np.linalg.cholesky(covariance(sites, own) + np.diag(1 / sites["precision"][s]))
        white = np.linalg.solve(root, residual[study == s].T)
        assert abs(white.mean(1)).max() < 4.5 / rows**0.5
        assert abs(np.cov(white) - np.eye(4)).max() < 4.5 * (2 / rows) ** 0.5


def test_integrated_scores_and_missing_cells_give_the_dense_normal():
    model, study = ms.MultiStudyFactors("mom", shared=2), np.array([0, 1, 1, 0])
    arguments = {"study": study, "variables": 5, "specific": [0, 2], "integrate": True}
    sites, observed = draw(model, **arguments), np.random.default_rng(0).random((4, 5)) < 0.7
    _, trace = log_density(model.program, (), arguments | {"x": sites["x"], "observed": observed}, sites)
    for row, s, seen, ours in zip(sites["x"], study, observed, trace["x"]["fn"].log_prob(sites["x"]), strict=True):
        dense = covariance(sites, slice(2 * s)) + np.diag(1 / sites["precision"][s])
        assert ours == pytest.approx(
            stats.multivariate_normal(sites["means"][s, seen], dense[seen][:, seen]).logpdf(row[seen])
        )


@pytest.mark.parametrize("kind", SLABS)
def test_integrated_form_is_the_explicit_form_summed_over_indicators_and_scores(kind):
    model = ms.FactorRegression(ms.SpikeSlabPrior.published(kind), factors=1)
    arguments = {"study": np.zeros(1, int), "variables": 3}
    sites = draw(model, **arguments) | {"precision": np.ones((1, 3))}
    arguments["x"] = sites.pop("x")

    def explicit(included, score):
        given = sites | {"loadings_included": included[None], "scores": score.reshape(1, 1)}
        return log_density(model.program, (), arguments, given)[0]

    scores, indicators = np.linspace(-12, 12, 2401), np.array(list(product([0, 1], repeat=3)))
    table = jax.vmap(jax.vmap(explicit, (None, 0)), (0, None))(indicators, scores)
    integrated = log_density(model.program, (), arguments | {"integrate": True}, sites)[0]
    assert integrated == pytest.approx(special.logsumexp(table) + np.log(0.01))


def test_later_columns_are_sparser_as_in_the_indian_buffet():
    trace = handlers.trace(handlers.seed(ms.FactorRegression().program, 0)).get_trace(
        np.zeros(1, int), variables=2, shared=4
    )
    np.testing.assert_allclose(trace["loadings_share"]["fn"].mean, 1 / np.arange(2, 6))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ms.FactorRegression("horseshoe"),
        lambda: ms.FactorRegression(factors=-1),
        lambda: ms.MultiStudyFactors(specific=2.5),
        lambda: ms.SpikeSlabPrior(spike=1.0, slab=0.5),
        lambda: ms.SpikeSlabPrior.published("mgp"),
        lambda: ms.FlatPrior("dic"),
        lambda: ms.GammaProcessPrior(nu=0),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match=r"must be|needs|factor count"):
        make()
