"""The engines of the Ising family, from arrays to a `Posterior`. They need a float64 scope."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from multistudy.inference.chains import ROOM, TRUSTED, WATCHED, Mixing, Plan, Run, run_chains
from multistudy.inference.ising.answers import Answers, schedule
from multistudy.inference.ising.gibbs import Draw, IsingGibbs, dispersed
from multistudy.inference.ising.nuts import run_nuts
from multistudy.inference.ising.posterior import Posterior, program_arguments
from multistudy.inference.ising.vi import SETTLING, Approximation, approximate, pattern_scores
from multistudy.inference.loop import Budget
from multistudy.inference.options import Options
from multistudy.models import MultiIsing
from multistudy.models.binary import all_states

PLAN = Plan(warmup=50, first=200, most=3000, enough=Mixing(r_hat=1.03, effective=500))


def fit_vi(model: MultiIsing, answers: Answers, options: Options) -> Posterior:
    budget, seed = Budget(options.max_iterations, options.progress), options.seed
    q, answers, converged = approximate(model, answers, budget, options.tolerance or 1e-3, seed)
    groups, edges = q.evidence.shape
    size, rng = int(np.clip(ROOM // (16 * groups * edges), 100, 1000)), np.random.default_rng(seed)
    totals, states = map(np.asarray, _pattern_totals(q))
    q = jax.tree.map(np.asarray, q)
    patterns = np.array([np.searchsorted(row, rng.random(size) * row[-1]) for row in totals])
    main, coupling = (rng.normal(f.mean, f.precision**-0.5, (1, size, *f.mean.shape)) for f in (q.main, q.slab))
    coupling *= states.astype(bool)[patterns].transpose(1, 2, 0)
    field = jax.tree.map(lambda point: np.broadcast_to(point, (1, size, *point.shape)), q.field)
    draws: Any = (main, coupling, field)
    return Posterior(
        model,
        answers,
        Draw(*draws),
        np.asarray(q.probability).clip(0, 1),
        np.asarray(q.linked),
        budget.used,
        converged,
        q,
    )


@jax.jit
def _pattern_totals(q: Approximation) -> tuple[jax.Array, jax.Array]:
    groups = len(q.evidence)
    return jax.nn.softmax(pattern_scores(q.field.log_table(groups), q.evidence)).cumsum(1), all_states(groups)


def _rough_fit(model: MultiIsing, answers: Answers, options: Options) -> tuple[Approximation, Answers]:
    """Enough of VI to calibrate the pseudo-likelihood and to guide a sampler."""
    return approximate(model, answers, Budget(SETTLING + 4, options.progress), 0.02, options.seed)[:2]


def fit_gibbs(model: MultiIsing, answers: Answers, options: Options) -> Posterior:
    """Sample `draws` sweeps in each chain or, by default, until the chains agree."""
    q, answers = _rough_fit(model, answers, options)
    items = answers.centre.shape[1]
    rounds = schedule(items, model.is_exact(items), np.asarray(q.probability).max(0) > 0.04)
    later = 8 * int(answers.counts.sum()) + q.evidence.size  # each row's likelihood, and each indicator
    watch, rng = _watched(q.probability), np.random.default_rng(options.seed)
    starts = [dispersed(q, rng) for _ in range(options.chains)]
    run = run_chains(IsingGibbs(model), (answers, q, rounds), options, PLAN, watch, _mixing, starts, later)
    return _sampled(model, answers, run)


def fit_nuts(model: MultiIsing, answers: Answers, options: Options) -> Posterior:
    q, answers = _rough_fit(model, answers, options)
    run, diverging = run_nuts(model, program_arguments(model, answers), options, _watched(q.probability), _mixing)
    return _sampled(model, answers, run, diverging)


def _watched(probability: Any) -> Callable[[Draw], np.ndarray]:
    """What judges a run: the number of edges in each group, and then the couplings of its likeliest edges."""
    groups, edges = probability.shape
    likeliest = np.arange(groups)[:, None], np.argsort(-np.asarray(probability))[:, : min(edges, WATCHED // groups)]

    def watch(draws: Draw) -> np.ndarray:
        coupling = np.asarray(draws.coupling)
        return np.concat([(coupling != 0).sum(-1, keepdims=True), coupling[..., *likeliest]], axis=-1)

    return watch


def _mixing(watched: np.ndarray) -> Mixing:
    """The worst R-hat of the selected couplings and the edge counts, and those couplings' sample size."""
    counts, coupling = Mixing.of(watched[..., 0]), watched[..., 1:]
    selected = coupling[:, :, (coupling != 0).mean((0, 1)) > 0.5]
    r_hat, effective = Mixing.of(selected) if selected.size else counts
    return Mixing(max(r_hat, counts.r_hat), effective)


def _sampled(model: MultiIsing, answers: Answers, run: Run, diverging: np.ndarray | None = None) -> Posterior:
    draws, sweeps, mixing = run
    probability, linked = (draws.coupling != 0).mean((0, 1)), (draws.field.links > 0).mean((0, 1))
    converged = mixing.meets(TRUSTED) and not np.any(diverging)
    return Posterior(model, answers, draws, probability, linked, sweeps, converged, None, mixing, diverging)
