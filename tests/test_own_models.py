"""A user's own prior or NumPyro model needs only its sites."""

from dataclasses import dataclass

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import integrate, special, stats
from workloads import studies

import multistudy as ms
from multistudy.inference.row_likelihood import row_log_likelihood
from multistudy.inference.sites import BoundProgram, predict
from multistudy.models import Model, Prior

pytestmark = pytest.mark.filterwarnings("ignore::multistudy.ConvergenceWarning")
WORK = studies(np.random.default_rng(0), [60, 60], variables=5, shared=1, specific=0)
FRAME = WORK.frame.assign(**{f"x{j}": WORK.x[:, j] + np.random.default_rng(1).normal(size=120) for j in range(5)})
DATA = ms.Studies(FRAME, "study")
SHORT = {"chains": 2, "warmup": 100, "draws": 100}


@dataclass(frozen=True)
class StudentPrior(Prior):
    def sample(self, name, order, variables):
        return numpyro.sample(name, dist.StudentT(3, 0, 0.5).expand([variables]).to_event(1))


@dataclass(frozen=True)
class OneFactor(Model):
    scale: float = 2.0

    def program(self, x, study, studies):
        means = numpyro.sample("means", dist.Normal(0, 10).expand([studies, x.shape[1]]))
        loadings = numpyro.sample("loadings", dist.HalfNormal(self.scale).expand([x.shape[1]]))
        noise = numpyro.sample("noise", dist.HalfNormal(2).expand([x.shape[1]]))
        scores = numpyro.sample("scores", dist.Normal().expand([len(x), 1]))
        numpyro.sample("x", dist.Normal(means[study] + scores * loadings, noise), obs=x)


@pytest.mark.ci
def test_a_prior_with_only_its_sites_is_fitted_compared_and_saved(tmp_path):
    fit, built_in = (ms.fit(ms.FactorRegression(prior, 1), DATA, **SHORT) for prior in (StudentPrior(), "mgp"))
    assert fit.method == "nuts"
    np.testing.assert_allclose(fit.loadings, built_in.loadings, atol=0.15)
    assert fit.idata["posterior"]["loadings"].shape == (2, 100, 5, 1)
    table = ms.compare({"own": fit, "built in": built_in}, "loo")
    assert table["elpd_diff"].abs().max() < 5
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(ms.load(tmp_path / "fit.nc").corrected(), fit.corrected())


def test_a_non_centred_priors_loadings_are_taken_from_the_draws():
    class NonCentred(Prior):
        def sample(self, name, order, variables):
            z = numpyro.sample(f"{name}_z", dist.Normal().expand([variables]).to_event(1))
            return numpyro.deterministic(name, 10 * z)

    program = BoundProgram(lambda: NonCentred().sample_columns("loadings", np.arange(2), 3), {})
    given = np.arange(24.0).reshape(4, 2, 3)
    np.testing.assert_array_equal(predict(program, {"loadings": given}, 4, ["loadings"], 0)["loadings"], given)


def test_a_prior_of_the_wrong_shape_or_with_an_array_is_refused_in_words():
    @dataclass(frozen=True)
    class Scalar(Prior):
        scale: float = 1.0

        def sample(self, name, order, variables):
            return numpyro.sample(name, dist.Normal(0, self.scale))

    with pytest.raises(ValueError, match=r"Scalar.sample must return the shape .*to_event"):
        ms.fit(ms.FactorRegression(Scalar(), 1), DATA, **SHORT)
    with pytest.raises(ValueError, match="Give an array as a tuple"):
        ms.FactorRegression(Scalar(np.ones(5)))


def test_a_prior_with_other_sites_does_not_inherit_its_parents_updates():
    class Changed(ms.GammaProcessPrior):
        sample = StudentPrior.sample

    with pytest.raises(ValueError, match=r"no registered updates.*'nuts'"):
        ms.fit(ms.FactorRegression(Changed()), DATA, "vi")


@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_a_model_with_scores_for_each_row_is_fitted_checked_compared_and_saved(tmp_path):
    fit = ms.fit(OneFactor(), DATA, **SHORT)
    assert fit.idata["posterior"]["scores"].dims[2] == "row"
    draw = {name: values[1, 7] for name, values in fit.draws.items()}
    covariance = np.outer(draw["loadings"], draw["loadings"]) + np.diag(draw["noise"] ** 2)
    exact = stats.multivariate_normal(cov=covariance).logpdf(DATA.x - draw["means"][DATA.study])
    np.testing.assert_allclose(fit.idata["log_likelihood"]["x"][1, 7], exact, atol=1e-6)
    assert not fit.check()["flagged"].any()

    independent = ms.fit(ms.FactorRegression(factors=0), DATA, **SHORT)
    assert list(ms.compare({"own": fit, "independent": independent}, "loo").index) == ["own", "independent"]
    fit.save(tmp_path / "fit.nc")
    again = ms.load(tmp_path / "fit.nc")
    assert (again.model, again.summary()) == (OneFactor(), fit.summary())


@pytest.mark.usefixtures("x64")
def test_a_rows_positive_latent_variable_is_integrated_out_as_by_quadrature():
    def program(x):
        depth = numpyro.sample("depth", dist.Gamma(3, 2).expand([len(x), 1]))
        numpyro.sample("x", dist.Poisson(numpyro.sample("rate", dist.Exponential()) * depth), obs=x)

    x, grid = np.array([[0, 1], [9, 14], [3, 2]]), np.linspace(1e-9, 20, 20_001)
    found = row_log_likelihood(BoundProgram(program, {"x": x}), {"rate": np.array([4.0])}, 3, (("depth", (3, 1)),))
    joint = stats.poisson.pmf(x[..., None], 4 * grid).prod(1) * stats.gamma(3, scale=0.5).pdf(grid)
    np.testing.assert_allclose(found[0], np.log(integrate.simpson(joint, x=grid)), atol=0.05)


@pytest.mark.ci
def test_a_function_with_a_discrete_site_matches_enumeration():
    def shifted(x):
        which = numpyro.sample("which", dist.Categorical(np.full(3, 1 / 3)))
        numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal(which, 0.7)), 1), obs=x)

    x = np.array([0.3, 1.4, 0.9, 1.1])
    fit = ms.fit(shifted, ms.Studies(pd.DataFrame({"a": x})), chains=2, warmup=200, draws=2000)
    exact = special.softmax(stats.norm(np.arange(3), (0.49 + 1 / 4) ** 0.5).logpdf(x.mean()))
    found = jax.nn.one_hot(fit.draws["which"], 3)
    error = np.sqrt(exact * (1 - exact) / numpyro.diagnostics.effective_sample_size(np.asarray(found)))
    assert (abs(found.mean((0, 1)) - exact) < 4 * error).all()
    with pytest.raises(ValueError, match="holds no code"):
        fit.save("unused.nc")


def test_a_program_that_would_take_missing_cells_for_zeros_is_refused():
    with pytest.raises(ms.DataError, match="must take `observed`"):
        ms.fit(OneFactor(), ms.Studies(FRAME.assign(x0=FRAME["x0"].shift()), "study"))
