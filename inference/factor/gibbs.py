"""A blocked Gibbs sampler for the factor family, as a NumPyro kernel. Its conditionals are those of `vi`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.infer.mcmc import MCMCKernel

from multistudy.inference.factor.draws import Draw
from multistudy.inference.factor.orbits import exchange, rescale, rotate, shear
from multistudy.inference.factor.passes import Jitter, expect
from multistudy.inference.factor.rows import Rows
from multistudy.inference.factor.state import SHARED, State, priors_of
from multistudy.inference.factor.updates import residual_squares, sweep_block, update_noise
from multistudy.models import FactorModel
from multistudy.models.arrays import Array
from multistudy.models.beliefs import Gamma
from multistudy.models.variates import Variates

TRIES = 13  # at a Gamma variate, so that all fail with a chance below rounding


class Chain(NamedTuple):
    state: State  # with no variances
    included: tuple[Array, ...]
    key: jax.Array

    @property
    def draw(self) -> Draw:
        return Draw(tuple(block.mean for block in self.state.blocks), self.state.precision, self.included)


@dataclass(frozen=True)
class FactorGibbs(MCMCKernel):
    """Its model arguments are the `Rows`. Its `init_params` are a `State`, whose numbers of factors it keeps."""

    factors: FactorModel

    model = None
    sample_field = "draw"
    default_fields = ("draw",)

    def init(self, rng_key: jax.Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any) -> Chain:
        state: State = init_params
        blocks = tuple(block._replace(variance=jnp.zeros_like(block.mean)) for block in state.blocks)
        loadings = blocks[SHARED:] if self.factors.loading_prior.sparse else ()
        return Chain(State(blocks, state.precision), tuple(block.mean != 0 for block in loadings), rng_key)

    def sample(self, state: Chain, model_args: Any, model_kwargs: Any) -> Chain:
        return Variates.supply(state.key, lambda variates: sweep(variates, self.factors, model_args[0], state.state))


def sweep(variates: Variates, model: FactorModel, rows: Rows, state: State) -> Chain:
    """All the scores as one block; each weight with its indicator; hyperparameters; noise; and the expansion moves."""
    priors = {index: prior for index, prior in enumerate(priors_of(model)) if state.blocks[index].mean.size}
    moments = expect(rows, state, _jitter(variates, rows, state.spans[-1].stop - state.spans[SHARED].start))
    included: list[Array] = [jnp.zeros(block.mean.shape) for block in state.blocks]
    for index, prior in priors.items():
        block, columns = state.blocks[index], sweep_block(prior, rows, moments, state, index, True, variates).columns
        hyper, included[index] = prior.draw(variates, block.hyper, columns, block.active), columns.inclusion
        state = state.with_block(index, block._replace(mean=columns.mean, hyper=hyper))
    noise = update_noise(model, rows, residual_squares(rows, moments, state))
    state = state._replace(precision=noise.draw(variates, Gamma(state.precision, jnp.ones(()))).mean)

    loadings = [index for index in priors if index >= SHARED]
    for index in loadings:
        state, moments = rescale(variates, priors[index], rows, moments, state, index, included[index])
    gram: Array = moments.gram
    for index, prior in priors.items():
        state, gram = shear(variates, prior, gram, state, index, included[index])
    for index in loadings:
        block = rotate(variates, priors[index], state.blocks[index], included[index])
        block, included[index] = exchange(variates, priors[index], block, included[index])
        state = state.with_block(index, block)
    return Chain(state, tuple(part > 0 for part in included[SHARED:] if model.loading_prior.sparse), variates.key)


def _jitter(variates: Variates, rows: Rows, width: int) -> Jitter:
    """Rows that condensing removed have no data, and only add a Wishart draw to the scores' squares."""
    hidden = None
    if rows.condensed:
        freedom = (rows.sizes - jnp.diff(rows.bounds))[:, None] - jnp.arange(width)
        tries, valid = variates.gamma(freedom.clip(1) / 2, TRIES, *freedom.shape)
        squares = 2 * tries.sum(0, where=valid & (valid.cumsum(0) == 1))  # the first success
        below = jnp.tril(variates.normal(len(freedom), width, width), -1)
        hidden = (below + jnp.sqrt(squares)[:, None] * jnp.eye(width)) * (freedom > 0)[:, None]  # Bartlett's root
    # The padding takes no numbers, so that the draws don't depend on the tiles, which differ between devices.
    return Jitter(jnp.pad(variates.normal(len(rows.x) - rows.height, width), [(0, rows.height), (0, 0)]), hidden)
