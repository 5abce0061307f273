"""The Ising engines, against the program and, for the plain model, enumeration."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from graphs import trees
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import Trace_ELBO
from numpyro.infer.util import compute_log_probs
from scipy import optimize, special, stats

import multistudy as ms
from multistudy.inference.graph.draws import bound_program, named_main
from multistudy.inference.graph.likelihoods import follow_edges, likelihood_of, main_after
from multistudy.inference.graph.responses import Responses, bundled
from multistudy.inference.graph.schedule import round_robin, schedule
from multistudy.models.graph import Levels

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


@given(rows=st.integers(1, 200), kinds=st.integers(1, 200), seed=st.integers(0, 1000))
def test_bundles_keep_every_row_once_and_share_a_count(rows, kinds, seed):
    counts = np.random.default_rng(seed).integers(kinds + 1, size=(rows, 2)) / 2
    counts[0] = 1
    names = np.arange(2.0 * rows).reshape(rows, 2, 1)
    data = bundled(Responses(names, None, counts, np.zeros((2, 1)), np.ones(0), np.ones(2), Levels([2])))
    kept = np.bincount(data.z.ravel().astype(int), data.counts.ravel(), 2 * rows)
    assert kept.tolist() == counts.ravel().tolist()
    members = data.counts.reshape(-1, *data.bundle_counts.shape)
    assert ((members == data.bundle_counts) | (members == 0)).all()


@pytest.mark.parametrize(
    ("likelihood", "levels", "terms"),
    [("exact", [3, 2, 2, 3], 0), ("pseudo", [2, 2, 2, 2], 0), ("pseudo", [4, 2, 3, 3], 2)],
)
def test_lines_follow_the_programs_density(likelihood, levels, terms):
    rng, model = np.random.default_rng(0), ms.MultiIsing(likelihood, ordinal=True, plain=True)
    data = Responses(
        z=rng.integers(levels, size=(9, 2, 4)) * 1.0,
        missing=None,
        counts=rng.integers(3, size=(9, 2)) * 1.0,
        centre=rng.random((2, 4)),
        signs=np.ones(6),
        power=rng.random(2),
        levels=Levels(levels),
        covariates=rng.normal(size=(9, 2, terms)) if terms else None,
        pivots=rng.random((2, 4, 4)),
    )
    main, coupling = rng.normal(size=(2, len(data.main_variances(model)))), rng.normal(size=(2, 6))

    def terms_at(main, coupling):
        sites = named_main(model, data, main) | {"slab": coupling.T, "included": np.ones((6, 2))}
        return compute_log_probs(handlers.seed(bound_program(model, data), 0), (), {}, sites)[0]

    @jax.jit
    def pairs(data, main, coupling, turn):
        """What each line says, beside what the program does."""
        own = likelihood_of(model, data)
        table, which = own.table(main, coupling), own.main_rounds[turn]
        odds = (lambda table: table) if likelihood == "exact" else (lambda table: table.normaliser())
        edge_line, moved_main = follow_edges(model, own, table, main, jnp.array([0]), jnp.array([2]))
        paths = [
            (own.main_line(table, which), lambda t: (main.at[:, which].add(t), coupling), ["z"], len(which)),
            (edge_line, lambda t: (moved_main(t), coupling.at[:, 1:2].add(t)), ["z", "main"], 1),
        ]
        result = []
        for line, moved, sites, width in paths:

            def direct(t, moved=moved, sites=sites):
                return sum(map(terms_at(*moved(t)).get, sites))

            t = jnp.array([[0.7], [-1.1]]) * jnp.ones(width)
            gradient, second = jax.jvp(jax.grad(direct), (t,), (jnp.ones_like(t),))
            found = line.log_likelihood(t).sum(), *line.derivatives(t), odds(line.table(t))
            expected = direct(t) - direct(0 * t), gradient, -second, odds(own.table(*moved(t)))
            result += zip(found, expected, strict=True)
        step = jnp.array([[0.7], [-1.1]])
        return [
            *result,
            (own.log_likelihood(main, coupling), terms_at(main, coupling)["z"]),
            (main_after(data, main, step * (jnp.arange(6) == 1)), moved_main(step)),
        ]

    for turn in range(len(likelihood_of(model, data).main_rounds)):
        for found, expected in pairs(bundled(data), main, coupling, turn):
            np.testing.assert_allclose(found, expected, atol=1e-9)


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
        pytest.param("gibbs", "pseudo", TINY, marks=pytest.mark.long),
        ("gibbs", "exact", GAPPED),
        pytest.param("nuts", "exact", GAPPED, marks=pytest.mark.long),
    ],
)
def test_samplers_match_enumeration(method, likelihood, frame):
    result = ms.fit(
        ms.MultiIsing(likelihood, plain=True),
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
        return -Trace_ELBO().loss(key, {}, ms.MultiIsing(likelihood).program, result.guide, **result.arguments)

    draws = np.asarray(jax.lax.map(estimate, jax.random.split(jax.random.key(0), 4000)))
    assert abs(draws.mean() - result.elbo) < 4 * draws.std() / len(draws) ** 0.5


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
