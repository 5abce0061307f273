"""The NumPyro program, against dense algebra and enumeration."""

from itertools import product

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import special, stats

import multistudy as ms
from multistudy.models import Structure
from multistudy.models.priors.spike_slab import SLABS

pytestmark = pytest.mark.usefixtures("x64")


def arguments(structure, study, terms=0):
    covariates = np.random.default_rng(0).normal(size=(len(study), terms))
    return {"structure": structure, "study": np.asarray(study), "covariates": covariates}


def draw(model, keywords):
    trace = handlers.trace(handlers.seed(model.program, 0)).get_trace(**keywords)
    return {name: np.asarray(site["value"]) for name, site in trace.items() if site["type"] == "sample"}


def covariance(sites, structure, study):
    loadings = np.vstack([sites["loadings"], sites["specific_loadings"]])[structure.membership[study]]
    return loadings.T @ loadings + np.diag(1 / sites["precision"][study])


def test_simulated_rows_have_the_models_mean_and_covariance():
    rows, structure = 20_000, Structure(4, 2, (2, 1))
    study = np.arange(2 * rows) % 2
    keywords = arguments(structure, study, terms=1) | {"offset": np.linspace(-5, 5, 2 * rows)[:, None]}
    sites = draw(ms.MultiStudyFactors(plain=True), keywords)
    residual = sites["x"] - sites["means"][study] - keywords["covariates"] @ sites["effects"] - keywords["offset"]
    for s in 0, 1:
        white = np.linalg.solve(np.linalg.cholesky(covariance(sites, structure, s)), residual[study == s].T)
        assert abs(white.mean(1)).max() < 4.5 / rows**0.5
        assert abs(np.cov(white) - np.eye(4)).max() < 4.5 * (2 / rows) ** 0.5


@pytest.mark.parametrize("share", [0.7, 1])
def test_the_marginal_program_has_the_dense_normal_of_the_observed_cells(share):
    model, structure, study = ms.MultiStudyFactors("mom", plain=True), Structure(5, 2, (0, 2)), [0, 1, 1, 0]
    sites, observed = draw(model, arguments(structure, study)), np.random.default_rng(0).random((4, 5)) < share
    x = sites.pop("x")
    keywords = arguments(structure, study) | {"x": x, "observed": None if observed.all() else observed}
    _, trace = log_density(model.marginal_program, (), keywords, sites)
    for row, s, seen, ours in zip(x, study, observed, trace["x"]["fn"].log_factor, strict=True):
        normal = stats.multivariate_normal(sites["means"][s, seen], covariance(sites, structure, s)[seen][:, seen])
        assert ours == pytest.approx(normal.logpdf(row[seen]))


@pytest.mark.parametrize("kind", SLABS)
def test_the_marginal_program_is_the_explicit_one_summed_over_indicators_and_scores(kind):
    model = ms.FactorRegression(ms.SpikeSlabPrior.published(kind))
    keywords = arguments(Structure(3, 1, (0,)), [0])
    sites = draw(model, keywords) | {"precision": np.ones((1, 3))}
    keywords |= {"x": sites.pop("x"), "observed": np.array([[True, False, True]])}

    def explicit(included, score):
        given = sites | {"loadings_included": included[None], "scores": score.reshape(1, 1)}
        return log_density(model.program, (), keywords, given)[0]

    scores, indicators = np.linspace(-12, 12, 2401), np.array(list(product([0, 1], repeat=3)))
    table = jax.vmap(jax.vmap(explicit, (None, 0)), (0, None))(indicators, scores)
    marginal = log_density(model.marginal_program, (), keywords, sites)[0]
    assert marginal == pytest.approx(special.logsumexp(table) + np.log(0.01))


def test_later_columns_are_sparser_as_in_the_indian_buffet():
    program = handlers.seed(ms.FactorRegression().program, 0)
    trace = handlers.trace(program).get_trace(**arguments(Structure(2, 4, (0,)), [0]))
    np.testing.assert_allclose(trace["loadings_inclusion_probability"]["fn"].mean, 1 / np.arange(2, 6))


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
