"""The engines of the Ising family, from arrays to a `Posterior`. They need a float64 scope."""

from typing import Any

import jax
import numpy as np

from ...models import MultiIsing
from ...models.binary import all_states
from ..chains import BLOCK, Chains, Sampling
from ..loop import Budget
from .answers import Answers, schedule
from .gibbs import Draw, IsingGibbs
from .nuts import run_nuts
from .posterior import Mixing, Posterior, program_arguments
from .vi import SETTLING, Approximation, approximate, pattern_scores

MOST_VALUES = 2**25  # couplings kept in all (256 MB); longer or larger runs are thinned
ENOUGH = Mixing(r_hat=1.03, effective=500)  # to stop sampling
TRUSTED = Mixing(r_hat=1.05, effective=100)  # to call a run converged
FIRST_CHECK, MOST_SWEEPS = 200, 3000


def fit_vi(model: MultiIsing, answers: Answers, budget: Budget, seed: int, tolerance: float | None) -> Posterior:
    q, answers, converged = approximate(model, answers, budget, tolerance or 1e-3, seed)
    groups, edges = q.evidence.shape
    size, rng = int(np.clip(MOST_VALUES // (groups * edges), 100, 1000)), np.random.default_rng(seed)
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


def _rough_fit(model: MultiIsing, answers: Answers, sampling: Sampling) -> tuple[Approximation, Answers]:
    """Enough of VI to calibrate the pseudo-likelihood and to guide a sampler."""
    return approximate(model, answers, Budget(SETTLING + 4, sampling.report), 0.02, sampling.seed)[:2]


def fit_gibbs(model: MultiIsing, answers: Answers, sampling: Sampling) -> Posterior:
    """Sample `draws` sweeps in each chain or, by default, until the chains agree."""
    seed, chains, draws, warmup, report = sampling
    q, answers = _rough_fit(model, answers, sampling)
    items, warmup = answers.centre.shape[1], 50 if warmup is None else warmup
    plan = schedule(items, model.is_exact(items), np.asarray(q.probability).max(0) > 0.04)
    runs = Chains(IsingGibbs(model), (answers, q, plan), chains, seed)
    for done in range(0, warmup, BLOCK):
        report(f"warm-up sweep {done:,} of {warmup:,}")
        runs.advance()

    kept: list[Draw] = []
    sweeps, target = 0, draws or FIRST_CHECK
    while True:
        while sweeps < target:
            report(f"sweep {sweeps:,} of {target:,} in {chains} chains")
            thinning = min(-(-target * chains * q.evidence.size // MOST_VALUES), BLOCK)
            chosen = slice(-sweeps % thinning, (draws or MOST_SWEEPS) - sweeps, thinning)
            kept.append(jax.tree.map(lambda leaf, chosen=chosen: leaf[:, chosen].copy(), runs.advance()))
            sweeps += BLOCK
        kept = [jax.tree.map(lambda *leaves: np.concat(leaves, axis=1), *kept)]
        mixing = Mixing.of(np.asarray(kept[0].coupling))
        if draws or sweeps >= MOST_SWEEPS or _meets(mixing, ENOUGH):
            return _sampled(model, answers, kept[0], draws or sweeps, mixing)
        target = min(sweeps * 3 // 2, MOST_SWEEPS)


def fit_nuts(model: MultiIsing, answers: Answers, sampling: Sampling) -> Posterior:
    seed, chains, draws, warmup, report = sampling
    if not model.is_exact(answers.centre.shape[1]):
        _, answers = _rough_fit(model, answers, sampling)
    draws, warmup = draws or 1000, 500 if warmup is None else warmup
    report(f"{warmup:,} warm-up steps and {draws:,} draws in {chains} chains")
    result, diverging = run_nuts(model, program_arguments(model, answers), chains, draws, warmup, seed)
    return _sampled(model, answers, result, draws, Mixing.of(np.asarray(result.coupling)), diverging)


def _meets(mixing: Mixing, bar: Mixing) -> bool:
    return mixing.r_hat < bar.r_hat and mixing.effective >= bar.effective


def _sampled(
    model: MultiIsing, answers: Answers, draws: Any, sweeps: int, mixing: Mixing, diverging: np.ndarray | None = None
) -> Posterior:
    probability, linked = (draws.coupling != 0).mean((0, 1)), (draws.field.links > 0).mean((0, 1))
    converged = _meets(mixing, TRUSTED) and not np.any(diverging)
    return Posterior(model, answers, draws, probability, linked, sweeps, converged, None, mixing, diverging)
