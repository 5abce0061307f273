"""What the samplers of the factor models share: their starts, and the summary of their draws."""

from dataclasses import replace

import jax
import numpy as np

from multistudy.inference.base import TRUSTED, Draws, FitStats, pooled
from multistudy.inference.factor.alignment import align, r_hat_of_largest_loadings
from multistudy.inference.factor.average_study import PARAMETERS
from multistudy.inference.factor.backend.padding import to_state, unpadded_gram
from multistudy.inference.factor.backend.passes import e_step
from multistudy.inference.factor.backend.tiles import Tiles
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.state import BLOCKS, EFFECTS, LOADINGS, MEANS, State
from multistudy.models.batch_effects import balanced


def row_bytes(guide: FactorPosterior, rows: int) -> int:
    """The memory that the rows' likelihoods and shared scores will add to each draw."""
    return 8 * rows * (1 + guide.structure.shared)


def dispersed_starts(guide: FactorPosterior, problem: Problem) -> list[State]:
    """A start for each chain, with twice the spread of the variational fit `guide`."""
    rng = np.random.default_rng(problem.options.seed)
    state = to_state(guide)
    return [_dispersed(state, problem.source.sizes, rng) for _ in range(problem.options.chains)]


def _dispersed(state: State, sizes: np.ndarray, rng: np.random.Generator) -> State:
    """Each loading gets twice its standard deviation. Scales, means, effects and noise get two standard errors."""
    two_errors = 2 / np.sqrt(sizes + 8)[:, None]
    for name, block in state.blocks.items():
        own = two_errors.min() if len(block.mean) == 1 else two_errors
        mean = block.mean * np.exp(rng.normal(0, own, block.active.shape))[..., None]
        deviation = 2 * np.sqrt(block.variance.clip(max=1)) if name in LOADINGS else np.reshape(own, (-1, 1, 1))
        state = state.with_block(name, block._replace(mean=rng.normal(mean, deviation)))
    if state.batch is None or state.batch_prior is None:
        return state._replace(precision=state.precision * np.exp(rng.normal(0, two_errors, state.precision.shape)))
    moved = {}
    for name in "log_gain", "log_noise":
        deviation = np.minimum(two_errors / 2, getattr(state.batch_prior, name))
        moved[name] = balanced(rng.normal(getattr(state.batch, name), deviation), state.batch_prior.shares)
    noise_change = np.exp(rng.normal(0, two_errors.min(), state.precision.shape[1]))
    moved["variable_precision"] = state.batch.variable_precision * noise_change
    return state.with_batch(state.batch._replace(**moved))


def summarise(problem: Problem, rows: Tiles, guide: FactorPosterior, draws: Draws, stats: FitStats) -> FactorPosterior:
    """The posterior that `draws` describe, once they are aligned with the variational fit `guide`."""
    align(draws, guide, problem.model.loading_prior.sparse)
    flat = pooled(draws)
    estimate = {name: flat[name].mean(0) for name in PARAMETERS if name in flat}
    # A mean or effect with no data roams over a wide prior, and its average is only Monte Carlo error.
    for name in MEANS, EFFECTS:
        estimate[name] = np.where(problem.source.identified, estimate[name], guide.estimate[name])
    variance = {name: flat[name].var(0) for name in BLOCKS}
    inclusion = {name: flat.get(f"{name}_included", np.ones((1, *estimate[name].shape))).mean(0) for name in LOADINGS}

    # Alignment can hide chains that disagree, and invariants can't see sparse factors that are rotated differently.
    assert stats.convergence is not None
    r_hat = max(stats.convergence.r_hat, r_hat_of_largest_loadings(draws, guide))
    converged = stats.converged and guide.stats.converged and r_hat < TRUSTED.r_hat
    convergence = stats.convergence._replace(r_hat=r_hat)
    stats = replace(stats, converged=converged, convergence=convergence, objective=guide.stats.objective)

    posterior = replace(
        guide, estimate=estimate, variance=variance, inclusion=inclusion, stats=stats, variational=None, draws=draws
    )
    state = to_state(posterior)
    return replace(posterior, gram=unpadded_gram(e_step(jax.device_put(rows), state).gram, state))
