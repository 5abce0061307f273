"""The Ising engines, against the program, enumeration and a Geweke test."""

from functools import cache
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from graphs import trees
from hypothesis import given
from hypothesis import strategies as st
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, Predictive, Trace_ELBO
from scipy import optimize, special, stats

import multistudy as ms
from multistudy.inference.graph import gibbs
from multistudy.inference.graph.edge_prior import Hyperparameters
from multistudy.inference.graph.likelihoods import likelihood_of
from multistudy.inference.graph.responses import Responses
from multistudy.inference.graph.schedule import round_robin, schedule
from multistudy.inference.graph.vi import MeanField, Normals
from multistudy.models.graph import centred_ising

pytestmark = pytest.mark.usefixtures("x64")


@given(items=st.integers(2, 30), share=st.floats(0, 1), seed=st.integers(0, 1000))
def test_schedule_reaches_every_edge_in_rounds_that_share_no_item(items, share, seed):
    ends = np.transpose(np.triu_indices(items, 1))
    likely = np.random.default_rng(seed).random(len(ends)) < share**3
    plan = schedule(items, False, likely)
    assert sorted(plan.every.ravel()) == list(range(len(ends)))
    assert all(len(set(ends[edges].ravel())) == 2 * len(edges) for edges in np.vstack([plan.every, plan.likely]))
    assert plan.rounds > plan.likely_rounds
    assert plan.rounds == len(plan.every) or set(np.flatnonzero(likely)) <= set(
        plan.likely[: plan.likely_rounds].ravel()
    )


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("site", ["main", "coupling"])
def test_lines_follow_the_models_likelihood(exact, site):
    rng = np.random.default_rng(0)
    answers = Responses(
        rng.integers(2, size=(9, 2, 5)) * 1.0,
        None,
        rng.integers(3, size=(9, 2)) * 1.0,
        rng.random((2, 5)),
        None,
        rng.random(2),
    )
    at = {"main": jnp.asarray(rng.normal(size=(2, 5))), "coupling": jnp.asarray(rng.normal(size=(2, 10)))}
    which = np.array([3])

    def moved(t):
        return at | {site: at[site].at[:, which].add(t)}

    def graphs(t):
        return centred_ising(**moved(t), centre=answers.centre)

    def direct(t):
        rows = graphs(t).log_prob(answers.z) if exact else answers.power * graphs(t).pseudo_log_prob(answers.z)
        return (answers.counts * rows).sum()

    likelihood, t = likelihood_of(exact, answers), jnp.array([[0.7], [-1.1]])
    table, ends = likelihood.table(**at), np.array(np.triu_indices(5, 1))[:, which]
    line = likelihood.main_line(table, which) if site == "main" else likelihood.edge_line(table, *ends)
    assert (line.log_likelihood(t) - line.log_likelihood(0 * t)).sum() == pytest.approx(direct(t) - direct(0.0))
    np.testing.assert_allclose(line.derivatives(t)[0], jax.grad(direct)(t))
    np.testing.assert_allclose(line.derivatives(t)[1], -jax.grad(lambda t: jax.grad(direct)(t).sum())(t))
    np.testing.assert_allclose(line.table(t), likelihood.table(**moved(t)))


TINY = trees(np.random.default_rng(4), 3, 60, [0, 0])[0]
GAPPED = TINY.mask((np.random.default_rng(0).random(TINY.shape) < 0.2) & (TINY.columns != "group"))
STATES = np.array(list(product([0, 1], repeat=3)))  # of three items, and also the graphs on their three edges


LEANS = stats.norm.ppf((np.arange(60) + 0.5) / 60)


def log_evidence(z, centre, signs, graph, power):
    """A graph's marginal likelihood at each of `LEANS`, by importance sampling. The exact one has no `power`."""
    matches = ((z[:, None] == STATES) | np.isnan(z)[:, None]).all(2)
    matches, counts = np.unique(matches, axis=0, return_counts=True)
    features = np.c_[
        STATES,
        np.transpose([(STATES[:, a] - centre[a]) * (STATES[:, b] - centre[b]) for a, b in [(0, 1), (0, 2), (1, 2)]]),
    ]
    used = np.r_[True, True, True, graph == 1]

    def log_joint(theta):
        energy = theta @ features[:, used].T
        if power is None:
            rows = special.softmax(energy, -1)
        else:
            rows = np.prod([special.expit(energy - energy[..., np.arange(8) ^ bit]) for bit in (1, 2, 4)], 0) ** power
        return np.log(rows @ matches.T) @ counts + stats.norm.logpdf(theta, 0, np.sqrt(np.repeat([9, 2], 3)[used])).sum(
            -1
        )

    mode = optimize.minimize(lambda theta: -log_joint(theta), np.zeros(used.sum()))
    proposal = stats.multivariate_t(mode.x, mode.hess_inv, df=8, seed=0)
    draws = proposal.rvs(40_000)
    leaning = LEANS[:, None] * (draws[:, 3:] @ signs[graph == 1]) / 2 - LEANS[:, None] ** 2 * graph.sum() / 4
    return special.logsumexp(log_joint(draws) - proposal.logpdf(draws) + leaning, 1) - np.log(len(draws))


def enumerated(result):
    """Edge and link probabilities over all 64 pairs of graphs, with ν, θ and m integrated on a grid."""
    arguments, exact = result.arguments, result.likelihood == "exact"
    evidence = [
        [
            log_evidence(
                result.data.x[result.data.study == s],
                arguments["centre"][s],
                arguments["signs"],
                graph,
                None if exact else arguments["power"][s],
            )
            for graph in STATES
        ]
        for s in range(2)
    ]
    grid = (np.arange(300) + 0.5) / 300
    sparsity, link = special.logit(stats.beta(1, 3).ppf(grid))[:, None], np.r_[0, stats.expon.ppf(grid)]
    normaliser, mass = 1 + 2 * np.exp(sparsity) + np.exp(2 * sparsity + 2 * link), np.r_[0.4, np.full(300, 0.6 / 300)]
    weights = np.zeros((8, 8, 301))
    for (i, a), (j, b) in product(enumerate(STATES), repeat=2):
        prior = (np.exp(sparsity * (a + b).sum() + 2 * link * (a @ b)) / normaliser**3).mean(0)
        weights[i, j] = mass * prior * np.exp(evidence[0][i] + evidence[1][j] - np.max(evidence, (1, 2)).sum()).mean()
    weights /= weights.sum()
    return np.r_[weights.sum((1, 2)) @ STATES, weights.sum((0, 2)) @ STATES, weights[..., 1:].sum()]


@pytest.mark.parametrize(
    ("method", "likelihood", "frame"),
    [
        ("gibbs", "pseudo", TINY),
        ("gibbs", "exact", GAPPED),
        pytest.param("nuts", "exact", GAPPED, marks=pytest.mark.long),
    ],
)
def test_samplers_match_enumeration(method, likelihood, frame):
    result = ms.fit(
        ms.MultiIsing(likelihood),
        ms.Studies(frame, "group"),
        method,
        chains=2,
        draws=5000 if method == "gibbs" else 600,
        warmup=200,
    )
    posterior = result.idata.posterior
    draws = (
        np.concat([posterior["included"].to_numpy().reshape(2, -1, 6), posterior["link"].to_numpy() > 0], axis=2) * 1.0
    )
    exact = enumerated(result)
    error = np.sqrt(
        exact * (1 - exact) / effective_sample_size(draws + 1e-9 * np.random.default_rng(0).random(draws.shape))
    )
    assert (abs(draws.mean((0, 1)) - exact) < 4 * error + 0.003).all()  # the enumeration has its own small error


def test_vi_is_close_to_enumeration():
    result = ms.fit(ms.MultiIsing(), ms.Studies(TINY, "group"), "vi")
    assert abs(result.edges["probability"] - enumerated(result)[:6]).mean() < 0.08


@pytest.mark.parametrize("likelihood", [pytest.param("exact", marks=pytest.mark.long), "pseudo"])
@pytest.mark.filterwarnings("ignore:.*discrete")
def test_elbo_is_the_guides_to_second_order(likelihood):
    frame, _ = trees(np.random.default_rng(0), 6, 1000, [0, 0, 1])
    result = ms.fit(ms.MultiIsing(likelihood), ms.Studies(frame, "group"), "vi", tolerance=1e-6)

    def estimate(key):
        return -Trace_ELBO().loss(key, {}, result.model.program, result.guide, **result.arguments)

    draws = np.asarray(jax.lax.map(estimate, jax.random.split(jax.random.key(0), 4000)))
    assert abs(draws.mean() - result.elbo) < 4 * draws.std() / len(draws) ** 0.5


SHAPE = (4, 3, 3)  # rows, groups, items
SIGNS = np.array([1.0, -1, -1])


def kernel_arguments(z, missing=None):
    """The approximation only steers proposals, so any fixed one must leave the posterior invariant."""
    zeros = jnp.zeros((3, 3))
    q = MeanField(
        Normals(zeros, zeros + 1),
        Normals(zeros + 0.3, zeros + 1),
        Hyperparameters(jnp.zeros(1), jnp.zeros(3), jnp.zeros(())),
        zeros,
        zeros + 0.5,
        None,
        None,
    )
    return (
        Responses(z, missing, jnp.ones(SHAPE[:2]), zeros + 0.5, SIGNS, None),
        q,
        schedule(3, True, np.array([True, False, False])),
    )


def summaries(main, coupling, sparsity, links, lean):
    present = (coupling != 0) * 1.0
    parts = main[0, 0], main[1, 2] ** 2, coupling[0, 0], (coupling**2).mean(), present.mean(), present[0] @ present[1]
    return jnp.stack(
        [
            *parts,
            (lean + 1) ** 2,
            (lean + 1) * (coupling @ SIGNS).sum(),
            sparsity.mean(),
            (sparsity**2).mean(),
            (links > 0).mean(),
            links.mean(),
            links[0] * (present[0] @ present[1]),
        ]
    )


@cache
def prior_summaries(model):
    sites = Predictive(model.program, num_samples=15_000, parallel=True)(jax.random.key(0), shape=SHAPE, signs=SIGNS)
    parts = (
        sites["main"],
        (sites["included"] * sites["slab"]).mT,
        special.logit(sites["prior_probability"]),
        sites["link"],
    )
    return np.asarray(jax.vmap(summaries)(*parts, sites.get("lean", jnp.zeros(15_000))))


def geweke_scores(model):
    """z-scores between the program's prior and a chain that alternates the kernel with fresh data."""
    kernel, missing = gibbs.GraphGibbs(model), np.random.default_rng(0).random(SHAPE) < 0.2

    def step(state, key):
        z = centred_ising(state.parameters.main, state.parameters.coupling, 0.5).sample(key, SHAPE[:1]) * 1.0
        state = kernel.sample(state._replace(z=z), kernel_arguments(z, missing), {})
        return state, summaries(state.parameters.main, state.parameters.coupling, *state.parameters.hyper)

    state = kernel.init(jax.random.key(1), 0, None, kernel_arguments(jnp.zeros(SHAPE)), {})
    state = state._replace(
        parameters=state.parameters._replace(
            hyper=state.parameters.hyper._replace(sparsity=jnp.zeros(3 if model.prior.per_edge else 1))
        )
    )
    chain, prior = (
        np.asarray(jax.lax.scan(step, state, jax.random.split(jax.random.key(2), 15_000))[1][500:]),
        prior_summaries(model),
    )
    varying = prior.std(0) > 0
    chain, prior = chain[:, varying], prior[:, varying]
    return (chain.mean(0) - prior.mean(0)) / np.sqrt(
        chain.var(0) / effective_sample_size(chain[None]) + prior.var(0) / len(prior)
    )


@pytest.mark.parametrize("prior", [ms.GraphPrior(), pytest.param(ms.GraphPrior.published(), marks=pytest.mark.long)])
def test_geweke(prior):
    assert abs(geweke_scores(ms.MultiIsing(prior=prior))).max() < 4


@pytest.mark.long
def test_geweke_catches_a_wrong_conditional(monkeypatch):
    monkeypatch.setattr(
        gibbs, "pattern_scores", lambda prior, evidence, right=gibbs.pattern_scores: right(prior, evidence + 0.3)
    )
    assert abs(geweke_scores(ms.MultiIsing())).max() > 6


def test_kernel_runs_in_numpyros_mcmc():
    mcmc = MCMC(gibbs.GraphGibbs(ms.MultiIsing()), num_warmup=5, num_samples=20, progress_bar=False)
    mcmc.run(jax.random.key(0), *kernel_arguments(jnp.zeros(SHAPE)))
    assert mcmc.get_samples().main.mean() < -1  # nobody said yes


def test_the_seed_fixes_the_draws_whatever_the_rows_order():
    first, second, other = (
        ms.fit(ms.MultiIsing(), ms.Studies(frame, "group"), seed=seed).edges
        for frame, seed in [(TINY, 1), (TINY[::-1], 1), (TINY, 2)]
    )
    pd.testing.assert_frame_equal(first, second)
    assert not first.equals(other)


def test_a_short_run_is_reported():
    with pytest.warns(ms.ConvergenceWarning, match="draws"):
        assert not ms.fit(ms.MultiIsing(), ms.Studies(TINY, "group"), draws=10).converged


def test_round_robin_is_one_edge_at_a_time_for_the_exact_likelihood():
    assert round_robin(4, True).tolist() == [[0], [1], [2], [3], [4], [5]]
