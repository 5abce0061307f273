"""The graph sampler against the program's joint distribution, and the default prior against enumeration."""

from functools import cache
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, Predictive
from scipy import special, stats

import multistudy as ms
from multistudy.inference.graph import gibbs, shared_edges
from multistudy.inference.graph.collinear import Twins
from multistudy.inference.graph.draws import from_sites, named
from multistudy.inference.graph.edge_prior import Hyperparameters
from multistudy.inference.graph.responses import Responses
from multistudy.inference.graph.schedule import schedule
from multistudy.inference.graph.state import dispersed_start
from multistudy.inference.graph.vi import MeanField, Normals
from multistudy.models.graph import Levels

pytestmark = pytest.mark.usefixtures("x64")

SHAPE = (4, 3, 3)  # rows, groups, items
SWEEPS = 15_000
# Departures and weak links are rare under the default constants, and a test should see many.
BUSY = ms.GraphPrior(departure=(1.0, 2.0), link_rate=3.0, sparsity=(2.0, 2.0), main_variance=2.0)


def responses(model):
    levels, rng = Levels([3, 2, 3] if model.ordinal else [2, 2, 2]), np.random.default_rng(0)
    signs = np.array([1.0, -1, -1]) * np.outer(levels.units, levels.units)[np.triu_indices(3, 1)]
    pivots = None if model.plain else jnp.asarray(rng.random((3, 3, 3)))
    missing, centre = rng.random(SHAPE) < 0.2, jnp.full((3, 3), 0.5)
    return Responses(jnp.zeros(SHAPE), missing, jnp.ones(SHAPE[:2]), centre, signs, 1.0, levels, pivots=pivots)


def kernel_arguments(model, data):
    """The approximation, the pivots and the twins only steer moves, so any fixed ones must keep the posterior."""
    main, edges = jnp.zeros((3, 3 * data.steps)), jnp.zeros((3, 3))
    hyper = Hyperparameters(jnp.zeros(3 if model.prior.per_edge else 1), jnp.zeros(3), jnp.zeros(()))
    q = MeanField(Normals(main, main + 1), Normals(edges + 0.3, edges + 1), hyper, edges, edges + 0.5, None, None)
    twins = Twins(np.array([[0, 1], [0, 2], [0, 1]]), np.array([0, 0, 1])) if model.ordinal else None
    return data, q, schedule(3, True, np.array([True, False, False])), twins


def start(model, data):
    return dispersed_start(model, data.signs, kernel_arguments(model, data)[1], np.random.default_rng(0))


def summaries(draw, signs):
    """Functions of one draw, squashed where the slab's tails are heavy."""
    main, coupling, links = draw["main"].ravel(), jnp.arcsinh(draw["coupling"] / signs), draw["link"]
    present, lean, sparsity = (coupling != 0) * 1.0, draw.get("lean", 0.0), draw["sparsity"]
    parts = [main[0], main[5] ** 2, coupling[0, 0], (coupling**2).mean(), present.mean(), present[0] @ present[1]]
    parts += [
        (lean + 1) ** 2,
        (lean + 1) * coupling.sum(),
        sparsity.mean(),
        (sparsity**2).mean(),
        main[0] * coupling[0, 0],
    ]
    parts += [(links > 0).mean(), links.mean(), links[0] * (present[0] @ present[1]), links.sum() * sparsity.mean()]
    if "departure" in draw:
        rate, departs, offsets = draw["departure_rate"], draw["departure"], draw["sparsity_offset"]
        scale = jnp.log(draw["slab_scale"])
        parts += [rate.mean(), departs.mean(), departs[0].mean(), rate[2] * departs[2].mean(), (offsets**2).mean()]
        parts += [(coupling[0] != coupling[2]).mean(), offsets[0] * (present[0] - present[1]).sum(), scale, scale**2]
        parts += [scale * (present * (coupling - jnp.arcsinh(lean)) ** 2).mean(), (coupling[0] * coupling[1]).mean()]
        parts += [draw["agreement"], (draw["agreement"] - 0.75) * lean * coupling.sum()]
    return jnp.stack(parts)


@cache
def prior_summaries(model):
    data = responses(model)
    predictive = Predictive(model.program, num_samples=SWEEPS, parallel=True)
    sites = jax.jit(lambda key: predictive(key, shape=SHAPE, signs=data.signs, levels=data.levels))(jax.random.key(0))
    return np.asarray(jax.jit(jax.vmap(lambda draw: summaries(draw, data.signs)))(from_sites(sites)))


def geweke_scores(model):
    """z-scores between the program's prior and a chain that alternates the kernel with fresh data."""
    kernel, data = gibbs.GraphGibbs(model), responses(model)

    def step(state, key):
        z = data.field(state.parameters.main, state.parameters.coupling).sample(key, SHAPE[:1]) * 1.0
        state = kernel.sample(state._replace(z=z), kernel_arguments(model, data._replace(z=z)), {})
        return state, summaries(named(model, data, state.parameters), data.signs)

    state = kernel.init(jax.random.key(1), 0, start(model, data), kernel_arguments(model, data), {})
    chain = np.asarray(jax.lax.scan(step, state, jax.random.split(jax.random.key(2), SWEEPS))[1][500:])
    prior = prior_summaries(model)
    chain, prior = chain[:, prior.std(0) > 0], prior[:, prior.std(0) > 0]
    variance = chain.var(0) / effective_sample_size(chain[None]) + prior.var(0) / len(prior)
    return (chain.mean(0) - prior.mean(0)) / np.sqrt(variance)


@pytest.mark.parametrize(
    "model",
    [
        ms.MultiIsing(prior=BUSY, ordinal=True),  # with the moves for twins
        pytest.param(ms.MultiIsing(), marks=pytest.mark.long),
        pytest.param(ms.MultiIsing(plain=True), marks=pytest.mark.long),
        pytest.param(ms.MultiIsing(prior=ms.GraphPrior.published()), marks=pytest.mark.long),
    ],
)
def test_geweke(model):
    assert abs(geweke_scores(model)).max() < 4


@pytest.mark.long
@pytest.mark.parametrize(
    ("module", "model"), [(gibbs, ms.MultiIsing(plain=True)), (shared_edges, ms.MultiIsing(prior=BUSY))]
)
def test_geweke_catches_a_wrong_conditional(monkeypatch, module, model):
    right = module.pattern_scores
    monkeypatch.setattr(module, "pattern_scores", lambda prior, evidence: right(prior, evidence + 0.3))
    assert abs(geweke_scores(model)).max() > 6


@pytest.mark.long
def test_kernel_runs_in_numpyros_mcmc():
    model = ms.MultiIsing()
    data = responses(model)
    mcmc = MCMC(gibbs.GraphGibbs(model), num_warmup=5, num_samples=20, progress_bar=False)
    mcmc.run(jax.random.key(0), *kernel_arguments(model, data), init_params=start(model, data))
    assert mcmc.get_samples().main.mean() < -1  # nobody said yes


# One edge between an item with three levels and a binary one, in two groups: each group's table of counts.
TABLES = np.array([[[12, 5], [10, 9], [4, 11]], [[9, 8], [12, 9], [7, 8]]])
GRID = np.linspace(-3, 3, 121)  # of the coupling


def likelihood_on_grid(table, centre, power):
    """At each coupling of the grid, with the three main effects integrated out. The exact one has no `power`."""
    a, b = np.arange(3)[:, None], np.arange(2)
    first, second, third = np.array(list(product(np.linspace(-2.5, 2.5, 21), repeat=3))).T[..., None, None]
    log_prior = stats.norm.logpdf([first, second, third], 0, BUSY.main_variance**0.5).sum(0)[:, 0, 0]
    result = []
    for coupling in GRID:
        energy = first * (a > 0) + second * (a > 1) + third * b + coupling * (a - centre[0]) * (b - centre[1])
        if power is None:
            cells = special.log_softmax(energy, (1, 2))
        else:
            cells = power * (special.log_softmax(energy, 1) + special.log_softmax(energy, 2))
        result.append(special.logsumexp((table * cells).sum((1, 2)) + log_prior))
    return np.exp(result - result[len(GRID) // 2])


def enumerated(arguments, exact):
    """The probabilities that each group has the edge, and that the couplings differ."""
    rng, size = np.random.default_rng(0), 20_000
    first, second = (
        likelihood_on_grid(TABLES[s], arguments["centre"][s], None if exact else arguments["power"][s]) for s in (0, 1)
    )
    unit = np.sqrt(3 / 8)
    mean, scale = unit * rng.normal(size=(size, 1)), unit * rng.lognormal(np.log(2**0.5 / 3), 0.75, (size, 1))
    scale = np.hypot(scale, mean / 3)
    sides = [np.diff(stats.t.cdf(np.r_[GRID - 0.025, 3.025], 4, centre, scale)) for centre in (mean, -mean)]
    agreement = rng.uniform(0.5, 1, (size, 1))
    slab = agreement * sides[0] + (1 - agreement) * sides[1]
    link = (rng.random(10 * size) < 0.6) * rng.exponential(8 / 3, 10 * size)
    sparsity = special.logit(rng.beta(2, 2, 10 * size)) / (1 + np.tanh(link / 2))
    offset = rng.normal(0, 0.5**0.5, 10 * size)
    energies = [0 * link, sparsity + offset - link, sparsity - offset - link, 2 * sparsity]
    neither, only_first, only_second, both = special.softmax(energies, 0).mean(1)
    no_departure = (2 / 3) ** 2
    weights = np.array(
        [
            neither,
            only_first * (slab @ first).mean(),
            only_second * (slab @ second).mean(),
            both * no_departure * (slab @ (first * second)).mean(),
            both * (1 - no_departure) * ((slab @ first) * (slab @ second)).mean(),
        ]
    )
    return np.array([[0, 1, 0, 1, 1], [0, 0, 1, 1, 1], [0, 1, 1, 0, 1]]) @ weights / weights.sum()


@pytest.mark.parametrize(
    ("method", "likelihood"),
    [
        pytest.param("gibbs", "pseudo", marks=pytest.mark.ci),
        pytest.param("gibbs", "exact", marks=pytest.mark.long),
        pytest.param("nuts", "exact", marks=pytest.mark.long),
    ],
)
@pytest.mark.filterwarnings("ignore::multistudy.ConvergenceWarning")
def test_samplers_match_enumeration_for_an_ordinal_edge(method, likelihood):
    frame = pd.DataFrame(np.argwhere(TABLES).repeat(TABLES.ravel(), 0), columns=["group", "a", "b"])
    model = ms.MultiIsing(likelihood, prior=BUSY, ordinal=True)
    result = ms.fit(model, ms.Studies(frame, "group"), method, chains=2, draws=6000 if method == "gibbs" else 2000)
    coupling = result.draws["coupling"][..., 0]
    draws = np.dstack([coupling != 0, coupling[..., 0] != coupling[..., 1]]) * 1.0
    found = [*result.edges["probability"], *result.differences["probability_differs"]]
    error = draws.std((0, 1)) / np.sqrt(effective_sample_size(draws))
    # The enumeration has its own small error.
    assert (abs(found - enumerated(result.arguments, likelihood == "exact")) < 4 * error + 0.004).all()
