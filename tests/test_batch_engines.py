"""The updates of the batch effects, against the program."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import Trace_ELBO
from numpyro.infer.util import compute_log_probs

from multistudy.inference.conjugate import Gamma
from multistudy.inference.factor import batch_updates, cavi, em, gibbs
from multistudy.inference.factor.average_study import for_average_study
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.backend.tiles import arrange
from multistudy.inference.factor.guide import Guide
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.search import rank_search
from multistudy.inference.factor.shrinkage import between_variance, shrunken
from multistudy.inference.factor.state import BLOCKS, Block, State, beside_identity
from multistudy.inference.options import Options
from multistudy.inference.random_pool import RandomPool
from multistudy.models.base import Observations
from multistudy.models.batch_effects import DEVIATIONS, BatchEffects, BatchPrior, balanced
from multistudy.models.factor import MultiStudyFactors
from multistudy.models.priors.normal import NormalPrior
from multistudy.models.structure import Structure

pytestmark = pytest.mark.usefixtures("x64")
long = pytest.mark.long


def scaled_studies(missing=0.0):
    """Three studies with gains, their own variances along two shared factors, a covariate and one specific factor."""
    rng = np.random.default_rng(0)
    study = np.repeat([0, 1, 2], [40, 25, 35])
    covariates = rng.normal(size=(100, 1))
    effects = rng.normal(size=(1, 30))
    scores = rng.normal(size=(100, 2)) * np.array([[1, 1], [2, 0.6], [0.7, 1.2]])[study]
    x = covariates @ effects + scores @ rng.normal(size=(2, 30)) + rng.normal(0, 0.7, (100, 30))
    x[:40] += rng.normal(size=(40, 1)) * rng.normal(size=30)
    x = x * rng.lognormal(0, 0.3, (3, 30))[study] - covariates @ effects
    x[rng.random(x.shape) < missing] = np.nan
    observations = Observations(x / 1.5, study, covariates)
    return observations, Source.of(observations)._replace(slope=effects / 1.5)


@pytest.mark.parametrize("missing", [0.0, pytest.param(0.1, marks=long)])
def test_the_elbo_never_falls_and_is_that_of_the_guide(missing):
    observations, source = scaled_studies(missing)
    model = MultiStudyFactors()
    posterior = cavi.fit(Problem(model, source, Options()))
    assert posterior.structure == Structure(30, 2, (1, 0, 0))
    assert posterior.batch_prior.log_gain == pytest.approx(0.3, abs=0.08)
    assert np.diff(posterior.stats.objective).min() > -1e-8

    arguments = observations.as_arguments() | {"structure": posterior.structure, "batch_prior": posterior.batch_prior}
    guide = Guide(model, posterior, observations)
    keys = jax.random.split(jax.random.key(0), 1000)
    draws = np.asarray(jax.lax.map(lambda key: -Trace_ELBO().loss(key, {}, model.program, guide, **arguments), keys))
    assert abs(draws.mean() - posterior.stats.objective[-1]) < 4 * draws.std() / len(draws) ** 0.5


@long
def test_the_objective_of_em_is_the_log_density_given_the_batch_effects(monkeypatch):
    monkeypatch.setattr(rank_search, "for_average_study", lambda _model, posterior: posterior)
    observations, source = scaled_studies()
    model = MultiStudyFactors(NormalPrior(1.0))
    posterior = em.fit(Problem(model, source, Options()))
    assert np.diff(posterior.stats.objective).min() > -1e-8

    arguments = observations.as_arguments() | {"structure": posterior.structure, "batch_prior": posterior.batch_prior}
    terms, _ = compute_log_probs(model.marginal_program, (), arguments, posterior.estimate)
    log_density = sum(terms[name] for name in (*BLOCKS, "variable_precision", "x"))
    jacobian = np.log(posterior.estimate["variable_precision"]).sum()
    assert log_density + jacobian == pytest.approx(posterior.stats.objective[-1], abs=1e-4)

    # Rescaling for the average study changes the covariances only by the rows that the means used up.
    rescaled = for_average_study(model, posterior)
    before, after = (
        fit.estimate["loadings"].T @ np.linalg.solve(fit.batch.score_precision, fit.estimate["loadings"][None])
        for fit in (posterior, rescaled)
    )
    np.testing.assert_allclose(after, before * 100 / 97, atol=1e-10)


STUDY = np.repeat([0, 1, 2], [4, 6, 3])
COVARIATES = np.random.default_rng(0).normal(size=(len(STUDY), 1))
STRUCTURE = Structure(3, 2, (1, 0, 1))
ACTIVE = np.ones((3, 1), bool), np.ones((1, 1), bool), np.array([[1, 1, 0]], bool), np.array([[1], [0], [1]], bool)
PRIOR = BatchPrior(0.4, 0.5, 0.3, 0.5, 0.6, 3.0, np.array([[0.3], [0.5], [0.2]]), np.array([[0.5, -1.0, 2.0]]))


class NarrowCoefficients(MultiStudyFactors):
    """Effects of 100 standard deviations would pin the gains, and leave nothing to test."""

    coefficient_prior = NormalPrior(1.0)


def geweke(chains, missing=0.0, rounds=6):
    """The largest z-score of a statistic's drift, in chains that alternate a sweep with new data from the program."""
    model = NarrowCoefficients()
    observed = np.random.default_rng(1).random((len(STUDY), 3)) >= missing
    observed[:, 0] = True
    numbered = np.where(observed, np.arange(len(STUDY))[:, None], np.nan)
    template = arrange(Source.of(Observations(numbered, STUDY, COVARIATES)), compress=False)
    order = template.rows.x[: len(STUDY), 0].astype(int)

    def simulate(key, known):
        program = handlers.substitute(handlers.seed(model.program, key), known)
        trace = handlers.trace(program).get_trace(STRUCTURE, STUDY, COVARIATES, batch_prior=PRIOR)
        return {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}

    def as_state(sites):
        def block(name, active):
            def placed(values, fill):
                return jnp.full(active.shape + values.shape[1:], fill).at[np.nonzero(active)].set(values)

            rates = {key: 1 / placed(sites[f"{name}_{key}"], 1.0) for key in hyperparameters * ("loadings" in name)}
            hyper = {key: Gamma(jnp.ones(active.shape + (1,) * (rate.ndim - 2)), rate) for key, rate in rates.items()}
            mean = placed(sites[name], 0.0)
            return Block(mean, 0 * mean, jnp.asarray(active), hyper)

        hyperparameters = ["delta", "local_shrinkage"]
        batch = BatchEffects.of(sites | {name: balanced(sites[name], PRIOR.shares) for name in DEVIATIONS})
        batch = batch._replace(factor_precision=beside_identity(batch.factor_precision, 3))
        return State(*map(block, BLOCKS, ACTIVE), batch.precision, batch, jax.tree.map(jnp.asarray, PRIOR))

    def as_sites(state):
        weights = {name: block.mean[active] for (name, block), active in zip(state.blocks.items(), ACTIVE, strict=True)}
        return weights | state.batch._asdict() | {"factor_precision": state.batch.factor_precision[:, :2, :2]}

    def statistics(state, x):
        """Functions of parameters and data, squashed so that their variances are finite."""
        sites = as_sites(state)
        batch = BatchEffects.of(sites)
        covariance = sites["loadings"].T @ jnp.linalg.solve(batch.score_precision, sites["loadings"][None])
        parts = [covariance, batch.factor_precision, sites["loadings"] ** 2, sites["specific_loadings"] ** 2]
        parts += [jnp.log(batch.variable_precision), sites["effects"] ** 2, sites["means"] ** 2]
        parts += [sites[name] ** power for name in DEVIATIONS for power in (1, 2)]
        for s in range(3):
            mean, _, precision, score_precision = state.of_study(s)
            own = np.equal(STUDY, s)
            residuals = observed[own] * (x[own] - mean[0] - COVARIATES[own] * mean[1])
            whole = mean[2:].T @ jnp.linalg.solve(score_precision, mean[2:]) + jnp.diag(1 / precision)
            parts += [residuals.T @ residuals * jnp.linalg.inv(whole), (COVARIATES[own].T @ residuals) ** 2 * precision]
        return jnp.concat([jnp.arcsinh(part).ravel() for part in parts])

    def advance(carried, key):
        state, x = carried
        x = x * observed
        rows = template.rows._replace(x=jnp.pad(x[order], [(0, template.height), (0, 0)]))
        totals = replace(template.totals, squares=jax.ops.segment_sum(x**2, STUDY, 3))
        tiles = jax.tree.map(jnp.asarray, replace(template, rows=rows, totals=totals))
        for_sweep, for_data = jax.random.split(key)
        after, _ = RandomPool.supply(for_sweep, lambda pool: gibbs.sweep(pool, model, tiles, state))
        return (after, simulate(for_data, as_sites(after))["x"]), (statistics(state, x), statistics(after, x))

    def run(key):
        keys = jax.random.split(key, rounds + 1)
        sites = simulate(keys[0], {})
        _, (before, after) = jax.lax.scan(advance, (as_state(sites), sites["x"]), keys[1:])
        return after.mean(0) - before[0]

    drift = np.asarray(jax.lax.map(run, jax.random.split(jax.random.key(0), chains)))
    return abs(drift.mean(0) / drift.std(0) * chains**0.5).max()


@long
@pytest.mark.parametrize("missing", [0.0, 0.25])
def test_the_sampler_keeps_the_joint_distribution(missing):
    assert geweke(6000, missing) < 4.3  # of 156 statistics: a false alarm in 400


@long
def test_a_wrong_prior_on_the_deviations_is_caught(monkeypatch):
    monkeypatch.setattr(batch_updates, "_log_prior", lambda deviations, width: -((deviations / width) ** 2) / 1.7)
    assert geweke(6000) > 5.5


def test_the_variance_between_studies_is_recovered_and_is_zero_by_chance_alone():
    rng = np.random.default_rng(0)
    information = rng.uniform(5, 200, (4, 3000))
    errors = rng.normal(size=3000) + rng.normal(size=information.shape) / np.sqrt(information)
    truth = rng.normal(0, 0.3, information.shape)
    assert between_variance(errors + truth, information) == pytest.approx(0.09, rel=0.06)
    assert between_variance(errors, information) < 5e-4
    assert abs(shrunken(errors, information)).max() < 0.03
