"""The distributions over binary vectors, against brute force."""

from itertools import product

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer import Predictive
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


def test_edge_prior_is_its_formula():
    links, states = abs(random_model(3)[1]), np.array(list(product([0, 1], repeat=3)))
    energy = -1.5 * states.sum(1) + np.einsum("ia,ab,ib->i", states, links, states)
    np.testing.assert_allclose(ms.MRFEdgePrior(-1.5, links).log_prob(states), special.log_softmax(energy))


def test_program_simulates():
    sites = Predictive(ms.MultiIsing(linked=False).program, num_samples=2000)(jax.random.key(0), shape=(5, 2, 3))
    assert sites["z"].shape == (2000, 5, 2, 3)
    assert float(sites["included"].mean()) == pytest.approx(0.25, abs=4 * 0.43 / 2000**0.5)  # the mean of Beta(1, 3)
