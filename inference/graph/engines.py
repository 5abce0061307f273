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
from multistudy.inference.graph.calibration import sandwich_power
from multistudy.inference.graph.draws import bound_program, from_sites, named
from multistudy.inference.graph.gibbs import GraphGibbs, dispersed_start
from multistudy.inference.graph.guide import sample_mean_field, variational_parameters
from multistudy.inference.graph.imputation import impute
from multistudy.inference.graph.responses import Responses
from multistudy.inference.graph.schedule import schedule
from multistudy.inference.mcmc import MONITORED, THINNING_BYTES, StoppingRule, diagnose, run_chains
from multistudy.inference.optimize import Budget
from multistudy.inference.options import Options
from multistudy.models.graph import MultiIsing

STOPPING_RULE = StoppingRule(warmup=50, fewest=200, most=3000, target=Convergence(r_hat=1.03, effective_size=500))
SETTLING = 8  # sweeps of VI after which the pseudo-likelihood is calibrated, and imputed answers stay as they are
LIKELY = 0.04  # the probability from which the sampler visits an edge in every sweep


def fit_vi(model: MultiIsing, data: Responses, options: Options) -> tuple[Posterior, Responses]:
    """Variational EM, and independent draws from its approximation."""
    budget = Budget(options.max_iterations, options.progress)
    q, data, converged = _optimise(model, data, budget, options.tolerance or 1e-3, options.seed)
    size = int(np.clip(THINNING_BYTES // (16 * q.probability.size), 100, 1000))
    draws = named(model, sample_mean_field(q, size, np.random.default_rng(options.seed)))
    estimate = {"included": np.asarray(q.probability).clip(0, 1), "linked": np.asarray(q.link_probability)}
    return Posterior(estimate, FitStats(converged, budget.used), variational_parameters(q), draws), data


def fit_gibbs(model: MultiIsing, data: Responses, options: Options) -> tuple[Posterior, Responses]:
    """Sample `options.draws` sweeps in each chain or, by default, until the chains agree."""
    q, data = _rough_fit(model, data, options)
    items = data.centre.shape[1]
    probability = np.asarray(q.probability)
    rounds = schedule(items, model.is_exact(items), probability.max(0) > LIKELY)
    monitor = _monitor(probability)
    rng = np.random.default_rng(options.seed)
    run = run_chains(
        GraphGibbs(model),
        (data, q, rounds),
        options,
        STOPPING_RULE,
        lambda block: monitor(block.coupling),
        _diagnose,
        [dispersed_start(q, rng) for _ in range(options.chains)],
        _extra_bytes(data),
    )
    stats = FitStats(run.convergence.meets(TRUSTED), run.sweeps, convergence=run.convergence)
    return _sampled(named(model, run.draws), stats), data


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
        if budget.used == SETTLING and not model.is_exact(data.centre.shape[1]):
            data = data._replace(power=sandwich_power(data, main, coupling))
    return q, data, False


def _rough_fit(model: MultiIsing, data: Responses, options: Options) -> tuple[vi.MeanField, Responses]:
    """Enough of VI to calibrate the pseudo-likelihood and to guide a sampler."""
    return _optimise(model, data, Budget(SETTLING + 4, options.progress), 0.02, options.seed)[:2]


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
