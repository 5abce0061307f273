"""Each hand-written engine, against the NumPyro program of the plain model. test_batch_engines.py has the rest."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from measures import fit
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import Predictive, Trace_ELBO
from numpyro.infer.util import log_density, potential_energy
from workloads import bands, scattered, studies

import multistudy as ms
from multistudy.diagnostics.factor.observations import standardised
from multistudy.inference.factor.backend import passes
from multistudy.inference.factor.backend.compression import sigma_points
from multistudy.inference.factor.backend.padding import to_state
from multistudy.inference.factor.backend.rows import local_backend
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.backend.tiles import arrange
from multistudy.inference.factor.cavi import CAVI
from multistudy.inference.factor.e_step import Rows, expected_statistics
from multistudy.inference.factor.state import StudyParameters
from multistudy.inference.optimize import Acceleration

PRIORS = ["mom", "normal", "laplace", "laplace-mom", "mgp"]
SMALL = studies(np.random.default_rng(0), [70, 110], variables=20, shared=2, specific=1, terms=1)
CASES = {
    **{prior: (ms.MultiStudyFactors(prior), SMALL) for prior in PRIORS},
    "published": (ms.FactorRegression(ms.SpikeSlabPrior.published("mom")), SMALL),
    "missing": (ms.MultiStudyFactors("mom"), SMALL.with_gaps(0.2, 0)),
    "wide, few gaps": (ms.FactorRegression(), scattered(np.random.default_rng(0), 50, 80, 2).with_gaps(0.005, 0)),
    "no factors": (ms.FactorRegression(factors=0), SMALL),
}
EM_CASES = CASES | {
    "flat": (ms.MultiStudyFactors("flat", shared=2, specific=1), SMALL),
    "flat, missing": (ms.FactorRegression("flat"), SMALL.with_gaps(0.2, 0)),
}


SLOW = {"normal", "laplace-mom", "published", "wide, few gaps"}


def cases(names, *more, slow=SLOW):
    return [pytest.param(name, *more, marks=[pytest.mark.long] * (name in slow)) for name in names]


@cache
def fitted(case, method):
    model, work = EM_CASES[case]
    return ms.fit(replace(model, plain=True), ms.Studies(work.frame, "study", work.terms), method, tolerance=1e-13)


@pytest.mark.parametrize(("case", "method"), cases(CASES, "vi") + cases(EM_CASES, "em"))
def test_objective_never_falls_and_converges(case, method):
    result = fitted(case, method)
    assert result.converged
    assert (np.diff(result.objective) > -1e-8).all()


@pytest.mark.parametrize("case", cases(CASES, slow={*SLOW, "laplace", "mom"}))
@pytest.mark.filterwarnings("ignore:.*discrete")
def test_closed_form_elbo_is_the_guides(case):
    result = fitted(case, "vi")
    arguments = result.arguments
    with jax.enable_x64(True):

        def estimate(key):
            return -Trace_ELBO().loss(key, {}, result.model.program, result.guide, **arguments)

        draws = np.asarray(jax.lax.map(estimate, jax.random.split(jax.random.key(0), 1000)))
    assert abs(draws.mean() - result.objective.iloc[-1]) < 4 * draws.std() / len(draws) ** 0.5 + 1e-6


def rows_of(fit):
    return standardised(fit.data, fit._result.scaling)


@pytest.mark.parametrize("case", cases(EM_CASES))
def test_em_stops_at_a_mode_of_the_programs_density(case):
    result = fitted(case, "em")
    program, sites = result.model.marginal_program, result._result.posterior.estimate
    arguments = result.arguments
    with jax.enable_x64(True):
        trace = handlers.trace(handlers.substitute(program, sites)).get_trace(**arguments)
        latent = [name for name, site in trace.items() if site["type"] == "sample" and name != "x"]
        point = {name: biject_to(trace[name]["fn"].support).inv(sites[name]) for name in latent}
        energy, gradient = jax.jit(jax.value_and_grad(lambda at: potential_energy(program, (), arguments, at)))(point)
        if result.model.flat:  # maximum likelihood has no Jacobian
            energy, gradient["precision"] = energy + point["precision"].sum(), gradient["precision"] + 1
        gradient = jax.tree.map(np.array, gradient)
    assert -float(energy) == pytest.approx(result.objective.iloc[-1], abs=1e-6)
    for name, slope in gradient.items():
        if "laplace" in case and name.endswith("loadings"):
            # At a kink the subgradient spans ±1/λ0, and automatic differentiation gives one of its ends.
            slope = np.where(
                abs(sites[name]) < 1e-12,
                (abs(slope) - 2 / result.model.loading_prior.spike_dispersion(20)).clip(0),
                slope,
            )
        assert abs(slope).max() < 5e-3, name


def test_guide_simulates_data_like_the_training_data():
    result = fitted("mom", "vi")
    arguments = result.arguments
    x = Predictive(result.model.program, guide=result.guide, num_samples=100)(
        jax.random.key(0), **arguments | {"x": None}
    )["x"]
    assert x.shape == (100, *SMALL.x.shape)
    assert np.corrcoef(x.mean(0).ravel(), arguments["x"].ravel())[0, 1] > 0.6
    assert float(x.var()) == pytest.approx(arguments["x"].var(), rel=0.1)


@pytest.mark.usefixtures("x64")
def test_the_sigma_points_for_nuts_have_the_likelihood_of_the_rows():
    result = fitted("mgp", "em")
    points = sigma_points(Source.of(rows_of(result)))
    assert len(points.x) < len(SMALL.x) / 2

    def density(arguments):
        at_estimate = jax.jit(lambda at: log_density(result.model.marginal_program, (), arguments, at)[0])
        return float(at_estimate(result._result.posterior.estimate))

    assert density(result.arguments | points.as_arguments()) == pytest.approx(density(result.arguments), abs=1e-7)


def assert_same_step(result, *backends):
    state = to_state(result._result.posterior)
    with jax.enable_x64(True):
        steps = [CAVI(result.model, make()).step(state, state, Acceleration()) for make in backends]
    for a, b in zip(*map(jax.tree.leaves, steps), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-6)


def test_compressed_rows_take_the_same_step():
    source = Source.of(rows_of(fitted("mgp", "vi")))
    assert arrange(source).bounds[-1] < len(SMALL.x) / 2 < arrange(source, compress=False).bounds[-1]
    assert_same_step(fitted("mgp", "vi"), lambda: local_backend(source), lambda: local_backend(source, compress=False))


@pytest.mark.parametrize("case", ["mgp", "missing"])
def test_a_weight_counts_as_so_many_rows_and_an_offset_is_known(case):
    rows, rng = rows_of(fitted(case, "vi")), np.random.default_rng(0)
    weight, offset = rng.integers(1, 4, len(rows.x)), rng.normal(size=(len(rows.x), 1))
    weighted = Source.of(rows._replace(x=rows.x + offset, weight=weight, offset=offset))
    repeated = Source.of(rows.take(np.arange(len(weight)).repeat(weight)))
    assert_same_step(fitted(case, "vi"), lambda: local_backend(weighted), lambda: local_backend(repeated))


@pytest.mark.usefixtures("x64")
def test_the_e_step_is_the_dense_normals_under_any_variances_of_the_scores():
    rng = np.random.default_rng(0)
    weights, precision, score_precision = rng.normal(size=(3, 4)), rng.gamma(2, size=4), np.array([0.5, 3.0])
    rows = Rows(rng.normal(size=(1, 4)), np.ones((1, 1)), None)
    parameters = StudyParameters(weights, 0 * weights, precision, np.diag(score_precision))
    found = jax.jit(expected_statistics)(rows, parameters, np.arange(0), np.ones((1, 1), bool))
    covariance = np.linalg.inv(np.diag(score_precision) + weights[1:] * precision @ weights[1:].T)
    mean = covariance @ (weights[1:] * precision) @ (rows.x[0] - weights[0])
    np.testing.assert_allclose(found.gram[1:, 1:], covariance + np.outer(mean, mean))
    prior = dist.MultivariateNormal(np.zeros(2), np.eye(2))  # the batch effects' own terms make up the difference
    assert found.kl_divergence == pytest.approx(dist.kl_divergence(dist.MultivariateNormal(mean, covariance), prior))


@pytest.mark.parametrize("gaps", [0, pytest.param(0.2, marks=pytest.mark.long)])
def test_svi_reaches_the_optimum_of_vi_in_fewer_passes(gaps):
    work = studies(np.random.default_rng(1), [300, 2500], variables=20, shared=2, specific=1, terms=1).with_gaps(
        gaps, 0
    )
    data = ms.Studies(work.frame, "study", work.terms)
    model = ms.MultiStudyFactors(plain=True)
    full, stochastic = (ms.fit(model, data, m, tolerance=1e-7, batch_size=200) for m in ("vi", "svi"))
    assert stochastic.converged
    assert stochastic.objective.iloc[-1] == pytest.approx(full.objective.iloc[-1], abs=0.05)
    np.testing.assert_allclose(stochastic.loadings, full.loadings, atol=0.005)
    assert stochastic.iterations < full.iterations


def test_other_study_sizes_compile_nothing_and_other_numbers_of_rows_only_the_pass(caplog):
    def compiled(seed, rows):
        caplog.clear()
        with jax.log_compiles():
            fit(ms.FactorRegression(), bands(np.random.default_rng(seed), rows, 200, batches=3)).corrected()
        return sum(record.message.startswith("Compiling") for record in caplog.records)

    assert [compiled(0, 120), compiled(1, 120), compiled(2, 130)] == [3, 0, 1]


@pytest.mark.parametrize("case", cases(["mom", "missing"], slow={"mom"}))
@pytest.mark.usefixtures("x64")
def test_a_pass_without_the_unused_columns_gives_the_same_statistics(case, monkeypatch):
    result = fitted(case, "vi")
    rows, state = arrange(Source.of(rows_of(result))), to_state(result._result.posterior)
    whole, widths = passes.e_step(rows, state), passes.widths_for(rows, state)
    monkeypatch.setattr(passes, "COSTLY", 0)
    assert passes.widths_for(rows, state) < widths
    for a, b in zip(*map(jax.tree.leaves, (passes.e_step(rows, state), whole)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-9)


def test_stopping_early_is_reported():
    with pytest.warns(ms.ConvergenceWarning, match="max_iterations"):
        result = ms.fit(ms.MultiStudyFactors(), ms.Studies(SMALL.frame, "study", SMALL.terms), max_iterations=3)
    assert not result.converged
    assert "NO: stopped" in result.summary()


@pytest.mark.parametrize(
    ("prior", "method", "message"), [("flat", "vi", "no proper posterior"), ("mom", "map", "'vi' or")]
)
def test_wrong_method_lists_the_right_ones(prior, method, message):
    with pytest.raises(ValueError, match=message):
        fit(ms.FactorRegression(prior), SMALL, method)
