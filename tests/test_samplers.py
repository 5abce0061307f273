"""The factor samplers, against the program, each other and enumeration."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from joint import Design
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC
from scipy import special, stats
from workloads import studies

import multistudy as ms
from multistudy.inference.base import TRUSTED
from multistudy.inference.factor import updates
from multistudy.inference.factor.alignment import align, invariants
from multistudy.inference.factor.backend.padding import empty_state, with_loadings
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.backend.tiles import arrange
from multistudy.inference.factor.gibbs import FactorGibbs
from multistudy.inference.mcmc import diagnose
from multistudy.models import NormalPrior, Observations, Structure

long, ci = pytest.mark.long, pytest.mark.ci
WORK = studies(np.random.default_rng(2), [200, 300], variables=16, shared=2, specific=1, terms=1)
DATA = ms.Studies(WORK.frame, "study", WORK.terms)


class WrongProcess(ms.GammaProcessPrior):
    """Its loadings' conditional shrinks three times as hard as it should."""


class WrongSlab(ms.SpikeSlabPrior):
    """Its indicators' conditional has odds that are too high."""


@updates.register(WrongProcess)
class WrongProcessUpdates(updates.GammaProcessUpdates):
    def conditional(self, hyper, active):
        right = super().conditional(hyper, active)
        return right._replace(precision=3 * right.precision)


@updates.register(WrongSlab)
class WrongSlabUpdates(updates.SpikeSlabUpdates):
    def conditional(self, hyper, active):
        right = super().conditional(hyper, active)
        return replace(right, log_slab_weight=right.log_slab_weight + 0.7)


def geweke(design, chains, rounds=6):
    """The largest z-score of a statistic's drift, in independent chains that start from the joint distribution.

    Each alternates a sweep with new data from the program, which must leave that distribution as it is.
    """

    def run(key):
        first, own, *keys = jax.random.split(key, rounds + 2)
        sites = design.simulate(first)

        def advance(carried, key):
            chain, x = carried
            after = design.sweep(chain, x)
            both = design.statistics(chain, x), design.statistics(after, x)
            return (after, design.simulate(key, design.sites(after))["x"]), both

        _, (before, after) = jax.lax.scan(advance, (design.start(own, sites), sites["x"]), jax.numpy.stack(keys))
        return after.mean(0) - before[0]

    drift = np.asarray(jax.lax.map(run, jax.random.split(jax.random.key(0), chains)))
    return abs(drift.mean(0) / drift.std(0) * chains**0.5).max()


WIDE = ms.SpikeSlabPrior.published
GEWEKE = [
    Design("mgp", "compressed"),
    pytest.param(Design("mom", "missing"), marks=long),
    *(pytest.param(Design(prior), marks=long) for prior in ["mgp", "mom", "normal", "laplace", "laplace-mom"]),
    *(pytest.param(Design(WIDE(kind), "missing"), marks=long) for kind in ["normal", "laplace-mom"]),
    pytest.param(Design(WIDE("mom"), "compressed"), marks=long),
    pytest.param(Design(ms.GammaProcessPrior.published(), "missing"), marks=long),
    pytest.param(Design(NormalPrior()), marks=long),
]


@pytest.mark.parametrize("design", GEWEKE, ids=str)
def test_geweke(design, x64, request):
    assert geweke(design, 10_000 if request.node.get_closest_marker("long") else 1000) < 4.2


@ci
@pytest.mark.parametrize("design", [Design(WrongProcess(), "compressed"), Design(WrongSlab(), "missing")], ids=str)
def test_geweke_catches_a_wrong_conditional(design, x64):
    assert geweke(design, 1000) > 8


@long
@pytest.mark.parametrize("prior", ["mgp", "mom", "normal", "laplace", "laplace-mom"])
def test_simulation_based_calibration(prior, x64):
    """The truth's rank among 19 thinned draws is uniform.

    Chains start from least squares for the means and effects, as a fit does, and from the prior for all else.
    """
    design, thinning = Design(prior), 25

    def rank(key):
        first, other, own = jax.random.split(key, 3)
        truth = design.simulate(first)
        regression = np.linalg.pinv(np.c_[np.eye(2)[design.table.study], design.table.covariates]) @ truth["x"]
        known = {"means": regression[:2], "effects": regression[2:]}

        def thinned(chain, _):
            chain = jax.lax.fori_loop(0, thinning, lambda _, chain: design.sweep(chain, truth["x"]), chain)
            return chain, design.statistics(chain, truth["x"])

        _, drawn = jax.lax.scan(thinned, design.start(own, design.simulate(other, known)), length=29)
        return (drawn[10:] < design.statistics(design.start(own, truth), truth["x"])).sum(0)

    ranks = np.asarray(jax.lax.map(rank, jax.random.split(jax.random.key(1), 300)))
    p_values = [stats.chisquare(np.bincount(column // 2, minlength=10)).pvalue for column in ranks.T]
    assert min(p_values) > 0.002 / len(p_values)


def mean_and_error(draws):
    draws = draws.reshape(*draws.shape[:2], -1) * 1.0
    return draws.mean((0, 1)), draws.std((0, 1)) / np.sqrt(effective_sample_size(draws))


def disagreement(prior, wrong=None):
    """The largest z-score between the samplers' means of each study's covariances, of effects and of noise."""
    found = []
    for method, own, draws in ("gibbs", wrong or prior, 3000), ("nuts", prior, 1000):
        posterior = ms.fit(ms.MultiStudyFactors(own, 2, 1), DATA, method, draws=draws, chains=2)._result.parameter_draws
        shared, specific = (posterior[name] @ posterior[name].mT for name in ("loadings", "specific_loadings"))
        parts = shared, specific, posterior["coefficients"], posterior["means"], np.log(posterior["noise"])
        found.append(np.hstack([mean_and_error(part) for part in parts]))
    (first, first_error), (second, second_error) = found
    return (abs(first - second) / np.hypot(first_error, second_error)).max()


@ci
@pytest.mark.filterwarnings("ignore::multistudy.ConvergenceWarning")
@pytest.mark.parametrize(("prior", "wrong"), [(ms.GammaProcessPrior(), WrongProcess()), (WIDE("normal"), WrongSlab)])
def test_gibbs_agrees_with_nuts_unless_a_conditional_is_wrong(prior, wrong):
    wrong = wrong.published("normal") if wrong is WrongSlab else wrong
    assert disagreement(prior) < 4.5 < disagreement(prior, wrong)


@ci
@pytest.mark.filterwarnings("ignore::multistudy.ConvergenceWarning")
def test_nuts_says_when_it_cannot_cross_between_spike_and_slab():
    model = ms.FactorRegression(ms.SpikeSlabPrior(spike=1e-6), factors=3)
    result = ms.fit(model, DATA.subset(np.arange(170, 230)), "nuts", chains=2, draws=25, warmup=25)
    assert not result.converged
    assert "seldom crossed between the spike and the slab" in " ".join(result.summary().split())
    assert result.idata["sample_stats"]["diverging"].shape == (2, 25)


def enumerated(x, prior, size=100_000):
    """Each pattern's probability for one factor, and its error, with all else integrated over draws from the prior."""
    rng, (n, p), evidence = np.random.default_rng(0), x.shape, []
    centred, mean = x - x.mean(0), x.mean(0)
    for pattern in itertools.product([0, 1], repeat=p):
        width = stats.invgamma(1.5, scale=1.5 * prior.slab_dispersion).rvs((size, 1), rng)
        slab = np.sqrt(width * rng.chisquare(3, (size, p))) * rng.choice([-1, 1], (size, p))
        loadings = np.where(pattern, slab, rng.normal(0, prior.spike_dispersion(p) ** 0.5, (size, p)))
        covariance = loadings[:, None] * loadings[..., None] + np.eye(p) / rng.gamma(1, 1 / 0.3, (size, p, 1))
        of_mean = covariance / n + 100**2 * np.eye(p)
        log = (n - 1) * np.linalg.slogdet(covariance)[1] + (np.linalg.inv(covariance) * (centred.T @ centred)).sum(
            (1, 2)
        )
        log += np.linalg.slogdet(of_mean)[1] + np.linalg.inv(of_mean) @ mean @ mean
        weights = np.exp(-log / 2) * special.beta(1 + sum(pattern), 1 + p - sum(pattern))
        evidence.append((weights.mean(), weights.std() / size**0.5))
    return np.array(evidence).T / sum(value for value, _ in evidence)


@pytest.mark.parametrize("prior", [ms.SpikeSlabPrior(), pytest.param(WrongSlab(), marks=ci)], ids=["right", "wrong"])
def test_indicators_match_enumeration_in_numpyros_own_loop(prior, x64):
    rng, model = np.random.default_rng(1), ms.MultiStudyFactors(prior, plain=True)
    x = rng.normal(size=(9, 1)) * [1, 0.7, 0] + rng.normal(0, 0.6, (9, 3))
    rows = arrange(Source.of(Observations(x, np.zeros(9, int), np.zeros((9, 0)))), compress=False)
    start = with_loadings(model, rows.totals, empty_state(rows.totals, np.ones(3)), "loadings", [np.ones((1, 3))])
    mcmc = MCMC(FactorGibbs(model), num_warmup=100, num_samples=20_000, progress_bar=False)
    mcmc.run(jax.random.key(0), jax.device_put(rows), init_params=start)
    patterns = np.asarray(mcmc.get_samples()["loadings"]["loadings_included"])[:, 0, 0] @ [4, 2, 1]
    (sampled, error), (exact, exact_error) = mean_and_error(np.eye(8)[patterns][None]), enumerated(x, prior)
    assert ((abs(sampled - exact) / np.hypot(error, exact_error)).max() < 4) == (type(prior) is ms.SpikeSlabPrior)


@pytest.mark.parametrize("sparse", [False, True])
def test_alignment_undoes_order_sign_and_rotation_and_keeps_covariances(sparse):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(1, 3, 20)) * (rng.random((1, 3, 20)) < 0.5)
    turns = np.eye(3)[rng.permuted(np.tile(np.arange(3), (8, 1)), axis=1)] * rng.choice([-1, 1], (8, 3, 1))
    turns = turns if sparse else stats.ortho_group.rvs(3, 8, random_state=0)
    near = truth * rng.uniform(0.95, 1.05, (8, 3, 20))
    mixed = (turns @ near).reshape(2, 4, 3, 20)
    draws = {"loadings": mixed.copy()} | ({"loadings_included": mixed != 0} if sparse else {})
    estimate = {"loadings": truth[0], "specific_loadings": np.zeros((0, 20))}
    align(draws, SimpleNamespace(structure=Structure(20, 3, (0,)), estimate=estimate), sparse)
    loadings = draws["loadings"]
    np.testing.assert_allclose(loadings.mT @ loadings, mixed.mT @ mixed, atol=1e-12)
    np.testing.assert_allclose(loadings.reshape(near.shape), near, atol=1e-12 if sparse else 0.1)
    assert not sparse or (draws["loadings_included"] == (truth != 0)).all()


def test_invariants_see_chains_that_alignment_would_hide():
    loadings = np.random.default_rng(0).normal(1, 0.1, (200, 2, 10))
    others = dict.fromkeys(["means", "precision"], np.ones((200, 1, 10)))
    others |= dict.fromkeys(["effects", "specific_loadings"], np.zeros((200, 0, 10)))

    def monitored(loadings):
        return invariants(others | {"loadings": loadings}, Structure(10, 2, (0,)))

    rotated = stats.ortho_group.rvs(2, random_state=0) @ loadings
    np.testing.assert_allclose(monitored(rotated), monitored(loadings))
    assert not diagnose(np.stack([monitored(loadings), monitored(1.1 * rotated)])).meets(TRUSTED)


@pytest.mark.ci
def test_gibbs_fit_is_the_same_on_one_core_and_its_tables_are_its_draws(monkeypatch):
    lines = []
    result = ms.fit(ms.MultiStudyFactors(), DATA, "gibbs", progress=lines.append)
    assert result.converged
    assert "4 chains: step 475 of 500" in lines
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    again = ms.fit(ms.MultiStudyFactors(), DATA, "gibbs")
    np.testing.assert_array_equal(again.draws["loadings"], result.draws["loadings"])
    for name in "loadings", "coefficients", "means":
        table = getattr(result, name).stack()  # a mean is not quite linear in the gains
        pd.testing.assert_series_equal(result.intervals(name)["mean"], table, check_names=False, atol=1e-4)
    assert np.corrcoef(result.intervals("scores")["mean"], result.scores().stack())[0, 1] > 0.999

    # The corrected draws of vi have the sampler's spread, which its guide falls short of.
    quick = ms.fit(ms.MultiStudyFactors(), DATA)
    for table in (lambda fit: fit.intervals("coefficients")), (lambda fit: fit.covariance(1)):
        ours, exact = (table(fit).eval("upper - lower") for fit in (quick, result))
        assert (ours / exact).mean() == pytest.approx(1, abs=0.05)

    draws = {name: values.to_numpy() for name, values in result.idata["posterior"].items()}
    shared = draws["gains"][..., 1, None] * draws["loadings"]
    own = draws["specific_loadings"][:, :, 1]
    dense = shared @ draws["factor_covariance"][:, :, 1] @ shared.mT + own @ own.mT
    dense += draws["noise"][..., 1, None] * np.eye(16)
    table = result.covariance(1, ["x3", "x0"], probability=0.8)
    assert list(table.index) == [("x3", "x3"), ("x3", "x0"), ("x0", "x0")]
    expected = np.quantile(dense[:, :, [3, 3, 0], [3, 0, 0]], [0.1, 0.9], (0, 1))
    np.testing.assert_allclose(table[["lower", "upper"]].T, expected, atol=5e-3)

    row, draw = 200, {name: values[2, 7] for name, values in draws.items()}
    effects = draw["coefficients"] * draw["gains"][:, 1:] * draw["effect_scale"][1]
    mean = draw["means"][:, 1] + effects @ (WORK.covariates[row] - WORK.covariates.mean(0))
    expected = stats.multivariate_normal(mean, dense[2, 7]).logpdf(WORK.x[row])
    likelihood = result.idata["log_likelihood"]["x"].to_numpy()
    assert likelihood[2, 7, row] == pytest.approx(expected)
    np.testing.assert_allclose(
        result.log_density(), special.logsumexp(likelihood, (0, 1)) - np.log(likelihood[..., 0].size)
    )


def test_too_many_draws_are_refused():
    with pytest.raises(ValueError, match=r"would need \d+\.\d GB. Ask for at most"):
        ms.fit(ms.MultiStudyFactors(), DATA, "gibbs", draws=1_000_000)
