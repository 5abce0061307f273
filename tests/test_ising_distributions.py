"""The distributions over binary vectors, against brute force."""

from itertools import product

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import HMC, MCMC, NUTS, DiscreteHMCGibbs, MixedHMC, Predictive
from scipy import special, stats

import multistudy as ms

pytestmark = pytest.mark.usefixtures("x64")


def random_model(size, seed=0):
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.normal(size=(size, size)), 1)
    return rng.normal(size=size), upper + upper.T


def brute_force(main, coupling):
    states = np.array(list(product([0, 1], repeat=len(main))))
    return states, special.softmax([z @ main + z @ np.triu(coupling) @ z for z in states])


def assert_frequencies(draws, probabilities):
    counts = np.bincount(np.asarray(draws) @ 2 ** np.arange(draws.shape[1])[::-1], minlength=len(probabilities))
    assert stats.chisquare(counts, probabilities * len(draws)).pvalue > 1e-4


@settings(max_examples=8)
@given(size=st.sampled_from([1, 2, 5]), seed=st.integers(0, 1000))
def test_exact_marginal_and_pseudo_probabilities(size, seed):
    model = ms.Ising(*random_model(size, seed))
    states, probabilities = brute_force(*random_model(size, seed))
    np.testing.assert_allclose(model.log_prob(states), np.log(probabilities))
    np.testing.assert_allclose(model.mean, probabilities @ states)

    def marginal(z, seen):
        return probabilities[(states == z)[:, seen].all(1)].sum()

    z, seen = states[seed % len(states)], np.random.default_rng(seed).random(size) < 0.5
    assert model.marginal_log_prob(z, seen) == pytest.approx(np.log(marginal(z, seen)))
    conditionals = [marginal(z, np.ones(size, bool)) / marginal(z, others) for others in ~np.eye(size, dtype=bool)]
    assert model.pseudo_log_prob(z) == pytest.approx(np.log(conditionals).sum())


def test_an_upper_triangle_stands_for_the_symmetric_matrix():
    main, coupling = random_model(5)
    states, probabilities = brute_force(main, coupling)
    np.testing.assert_allclose(ms.Ising(main, np.triu(coupling)).log_prob(states), np.log(probabilities))
    traced = jax.jit(lambda upper: ms.Ising(main, upper).log_prob(states))(np.triu(coupling))
    np.testing.assert_allclose(traced, np.log(probabilities))


@pytest.mark.parametrize("coupling", [[[0, 0], [1, 0]], [[0, 1], [2, 0]], [[1, 1], [1, 0]], [[0, np.nan], [0, 0]]])
def test_other_matrices_are_refused(coupling):
    with pytest.raises(ValueError, match="coupling"):
        ms.Ising([0, 0], coupling)


def test_exact_draws_in_a_batch():
    models = [random_model(3, seed) for seed in (0, 1)]
    batch = ms.Ising(*map(np.stack, zip(*models, strict=True)))
    draws = jax.jit(lambda d: d.sample(jax.random.key(0), (20_000,)))(batch)
    for i, model in enumerate(models):
        assert_frequencies(draws[:, i], brute_force(*model)[1])


def test_gibbs_draws_of_a_large_model_made_of_small_ones():
    main, coupling = random_model(3)
    large = ms.Ising(np.tile(main, 8), np.kron(np.eye(8), coupling), sweeps=30)
    assert_frequencies(large.sample(jax.random.key(0), (1500,)).reshape(-1, 3), brute_force(main, coupling)[1])
    with pytest.raises(NotImplementedError, match="pseudo_log_prob"):
        large.log_prob(np.zeros(24))


@settings(max_examples=4)
@given(seed=st.integers(0, 1000))
def test_ordinal_field_is_its_formula(seed):
    rng, levels = np.random.default_rng(seed), [3, 2, 4]
    thresholds, coupling = rng.normal(size=(3, 3)), random_model(3, seed)[1] / 3
    model = ms.OrdinalMRF(thresholds, coupling, levels)
    states = np.array(list(product(*map(range, levels))))
    own = np.c_[np.zeros(3), thresholds][np.arange(3), states].sum(1)
    probabilities = special.softmax(own + (states @ np.triu(coupling) * states).sum(1))
    z, seen = states[seed % len(states)], rng.random(3) < 0.5

    def marginal(seen):
        return probabilities[(states == z)[:, seen].all(1)].sum()

    @jax.jit
    def results(model):
        draws = model.sample(jax.random.key(seed), (5000,))
        swept = model.redraw(jax.random.key(seed + 1), draws).astype(int)
        return model.log_prob(states), model.marginal_log_prob(z, seen), model.pseudo_log_prob(z), draws, swept

    exact, summed_out, pseudo, *draws = results(model)
    np.testing.assert_allclose(exact, np.log(probabilities))
    assert summed_out == pytest.approx(np.log(marginal(seen)), abs=1e-9)
    assert pseudo == pytest.approx(
        sum(np.log(marginal([True] * 3) / marginal(rest)) for rest in ~np.eye(3, dtype=bool))
    )
    for own in draws:
        counts = np.bincount(np.ravel_multi_index(np.transpose(own), levels), minlength=len(states))
        assert stats.binom.cdf(counts, 5000, probabilities).min() > 1e-6
        assert stats.binom.sf(counts - 1, 5000, probabilities).min() > 1e-6


def test_edge_prior_is_its_formula():
    links, states = abs(random_model(3)[1]), np.array(list(product([0, 1], repeat=3)))
    energy = -1.5 * states.sum(1) + np.einsum("ia,ab,ib->i", states, links, states)
    np.testing.assert_allclose(ms.MRFEdgePrior(-1.5, links).log_prob(states), special.log_softmax(energy))


@pytest.mark.parametrize(
    "kernel",
    [
        lambda model: DiscreteHMCGibbs(NUTS(model)),
        pytest.param(lambda model: MixedHMC(HMC(model, trajectory_length=1.2)), marks=pytest.mark.long),
    ],
)
def test_edge_prior_can_be_latent(kernel):
    links, y = np.array([[0, 0.8], [0.8, 0]]), np.array([2.5, 0.5])

    def model():
        included = numpyro.sample("included", ms.MRFEdgePrior(-1.0, links))
        effect = numpyro.sample("effect", dist.Normal(1.0, 1.0))
        numpyro.sample("y", dist.Normal(included * effect, 1.0).to_event(1), obs=y)

    mcmc = MCMC(kernel(model), num_warmup=200, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = np.asarray(mcmc.get_samples()["included"], float)
    states, prior = brute_force(np.full(2, -1.0), 2 * links)
    posterior = prior * [
        stats.multivariate_normal.pdf(y, state, np.eye(2) + np.outer(state, state)) for state in states
    ]
    error = draws.std(0) / np.sqrt(effective_sample_size(draws[None]))
    assert (abs(draws.mean(0) - posterior @ states / posterior.sum()) < 4 * error).all()


def test_program_simulates():
    predictive = Predictive(ms.MultiIsing(linked=False).program, num_samples=2000)
    sites = jax.jit(lambda key: predictive(key, shape=(5, 2, 3)))(jax.random.key(0))
    assert sites["z"].shape == (2000, 5, 2, 3)
    assert float(sites["included"].mean()) == pytest.approx(0.25, abs=4 * 0.43 / 2000**0.5)  # the mean of Beta(1, 3)
