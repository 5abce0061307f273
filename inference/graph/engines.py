"""Running the engines of the Ising family, from arrays to a `Posterior`. They need a float64 scope.

Each returns the responses too, with the pseudo-likelihood calibrated and the missing answers imputed.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from multistudy.inference import nuts
from multistudy.inference.base import TRUSTED, Convergence, Draws, FitStats, Posterior
from multistudy.inference.graph import vi
from multistudy.inference.graph.calibration import calibrate, with_pivots
from multistudy.inference.graph.collinear import find_twins
from multistudy.inference.graph.draws import bound_program, from_sites, named
from multistudy.inference.graph.gibbs import GraphGibbs
from multistudy.inference.graph.guide import sample_mean_field, variational_parameters
from multistudy.inference.graph.imputation import impute
from multistudy.inference.graph.responses import Responses, bundled
from multistudy.inference.graph.schedule import schedule
from multistudy.inference.graph.state import dispersed_start, pooled_estimate
from multistudy.inference.mcmc import MONITORED, THINNING_BYTES, StoppingRule, diagnose, run_chains
from multistudy.inference.optimize import Budget
from multistudy.inference.options import Options
from multistudy.models.graph import MultiIsing

STOPPING_RULE = StoppingRule(warmup=50, fewest=200, most=3000, target=Convergence(r_hat=1.03, effective_size=500))
SHARED_STOPPING_RULE = STOPPING_RULE._replace(warmup=75)  # its start comes from the plain model
SETTLING = 8  # sweeps of VI after which the pseudo-likelihood is calibrated, and imputed answers stay as they are
LIKELY = 0.04  # the probability from which the sampler visits an edge in every sweep
LIKELY_POOLED = 2.5  # or the z-score of the groups together, if they share the coupling
DENSE = 0.08  # or the share of all edges that are present


def fit_vi(model: MultiIsing, data: Responses, options: Options) -> tuple[Posterior, Responses]:
    """Variational EM for a plain `model`, and independent draws from its approximation."""
    budget = Budget(options.max_iterations, options.progress)
    q, data, converged = _optimise(model, data, budget, options.tolerance or 1e-3, options.seed)
    size = int(np.clip(THINNING_BYTES // (16 * q.probability.size), 100, 1000))
    draws = named(model, data, sample_mean_field(q, size, np.random.default_rng(options.seed)))
    estimate = {"included": np.asarray(q.probability).clip(0, 1), "linked": np.asarray(q.link_probability)}
    return Posterior(estimate, FitStats(converged, budget.used), variational_parameters(q), draws), data


def fit_gibbs(model: MultiIsing, data: Responses, options: Options) -> tuple[Posterior, Responses]:
    """Sample `options.draws` sweeps in each chain or, by default, until the chains agree."""
    q, data = _rough_fit(model, data, options)
    rounds = schedule(len(data.levels), data.is_exact(model), _likely_edges(model, q))
    monitor = _monitor(np.asarray(q.probability))
    prepared = data if data.is_exact(model) else bundled(data)
    twins = None
    if not model.plain:
        coupling = np.asarray(q.probability) * np.asarray(q.slab.mean)
        prepared = with_pivots(prepared, np.asarray(q.main.mean), coupling)
        twins = find_twins(data)
    rng = np.random.default_rng(options.seed)
    run = run_chains(
        GraphGibbs(model),
        (prepared, q, rounds, twins),
        options,
        STOPPING_RULE if model.plain else SHARED_STOPPING_RULE,
        lambda block: monitor(block.coupling),
        _diagnose,
        [dispersed_start(model, data.signs, q, rng) for _ in range(options.chains)],
        _extra_bytes(data),
    )
    stats = FitStats(run.convergence.meets(TRUSTED), run.sweeps, convergence=run.convergence)
    return _sampled(named(model, data, run.draws), stats), data


def fit_nuts(model: MultiIsing, data: Responses, options: Options) -> tuple[Posterior, Responses]:
    """NUTS on the program. VI only calibrates the pseudo-likelihood and says which couplings to monitor."""
    q, data = _rough_fit(model, data, options)
    monitor = _monitor(np.asarray(q.probability))
    program = bound_program(model, data)
    posterior = nuts.sample(program, options, lambda block: monitor(block["coupling"]), _diagnose)
    assert posterior.draws is not None
    return _sampled(from_sites(posterior.draws), posterior.stats), data


def _optimise(
    model: MultiIsing, data: Responses, budget: Budget, tolerance: float, seed: int
) -> tuple[vi.MeanField, Responses, bool]:
    """Sweep until no mean or probability moves by `tolerance`, and say whether that happened within the budget.

    Laplace's approximation gives no objective that must rise, so there is none to stop or accelerate by.
    """
    q = vi.init(model, data)
    before = np.zeros(())
    while not budget.spent:
        q = vi.step(model, data, q)
        budget.used += 1
        main = np.asarray(q.main.mean)
        probability = np.asarray(q.probability)
        coupling = probability * np.asarray(q.slab.mean)
        budget.report(f"iteration {budget.used}, {(probability > 0.5).sum():,} edges")

        now = np.c_[probability, coupling]
        if budget.used > SETTLING and abs(now - before).max() < tolerance:
            return q, data, True
        before = now
        if budget.used <= SETTLING and data.missing is not None:
            data = impute(jax.random.fold_in(jax.random.key(seed), budget.used), data, main, coupling)
        if budget.used == SETTLING and (data.squared_weights is not None or not data.is_exact(model)):
            data = calibrate(data, main, coupling)
    return q, data, False


def _rough_fit(model: MultiIsing, data: Responses, options: Options) -> tuple[vi.MeanField, Responses]:
    """Enough of VI, under the plain prior, to calibrate the likelihood and to guide a sampler."""
    return _optimise(model, data, Budget(SETTLING + 4, options.progress), 0.02, options.seed)[:2]


def _likely_edges(model: MultiIsing, q: vi.MeanField) -> np.ndarray:
    """The edges that are near enough to entering for a visit in every sweep."""
    probability = np.asarray(q.probability)
    likely = probability.max(0) > LIKELY
    if model.plain:
        return likely
    # Under a learned slab, no edge of a dense graph is very unlikely, and the doubtful ones set the pace of mixing.
    mean, error = pooled_estimate(q)
    return likely | (abs(mean) > LIKELY_POOLED * error) | (probability.mean() > DENSE)


def _extra_bytes(data: Responses) -> int:
    """What `idata` adds to a draw: each row's likelihood, and each indicator."""
    return 8 * int(data.counts.sum()) + len(data.centre) * len(data.signs)


def _monitor(probability: np.ndarray) -> Callable[[Any], np.ndarray]:
    """What decides convergence: the number of edges in each group, and then the couplings of its likeliest edges."""
    groups, edges = probability.shape
    likeliest = np.argsort(-probability)[:, : min(edges, MONITORED // groups)]

    def monitor(coupling: np.ndarray) -> np.ndarray:
        counts = (coupling != 0).sum(-1, keepdims=True)
        return np.concat([counts, coupling[..., np.arange(groups)[:, None], likeliest]], axis=-1)

    return monitor


def _diagnose(monitored: np.ndarray) -> Convergence:
    """The worst R-hat of the selected couplings and the edge counts, and those couplings' effective size."""
    of_counts = diagnose(monitored[..., 0])
    coupling = monitored[..., 1:]
    selected = coupling[:, :, (coupling != 0).mean((0, 1)) > 0.5]
    of_couplings = diagnose(selected) if selected.size else of_counts
    return Convergence(max(of_couplings.r_hat, of_counts.r_hat), of_couplings.effective_size)


def _sampled(draws: Draws, stats: FitStats) -> Posterior:
    groups = draws["coupling"].shape[2]
    linked = (draws["link"] > 0).mean((0, 1)) if "link" in draws else np.zeros(groups * (groups - 1) // 2)
    return Posterior({"included": (draws["coupling"] != 0).mean((0, 1)), "linked": linked}, stats, draws=draws)
