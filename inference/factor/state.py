"""What the factor engines carry from step to step.

Each row is a regression on u = (1, v, f, l): a constant, the covariates, and the shared and the specific
scores. M is the length of u. The weights on those four parts are four blocks, which differ only in their
priors and in whether the studies share them: G is 1 if they do, and S if each has its own.
"""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.factor.updates import Hyperparameters, PriorUpdates, updates_for
from multistudy.models.arrays import Array
from multistudy.models.factor import FactorModel
from multistudy.models.structure import Structure

# Each block has the name of its site in the program.
MEANS, EFFECTS, SHARED, SPECIFIC = "means", "effects", "loadings", "specific_loadings"
BLOCKS = (MEANS, EFFECTS, SHARED, SPECIFIC)  # in the order of u
LOADINGS = (SHARED, SPECIFIC)
COMMON = (EFFECTS, SHARED)  # alike in all studies


class StudyParameters(NamedTuple):
    """All that one study's rows depend on. Draws add leading axes."""

    mean: Array  # (M, p): of the weights
    variance: Array  # (M, p)
    precision: Array  # (p,): of the noise
    score_precision: Array | float = 1.0  # (score,): of the scores' Normal prior


class Block(NamedTuple):
    """Columns of weights. There may be room for more: unused columns are zero, come last, and count for nothing."""

    mean: Array  # (G, K, p)
    variance: Array  # (G, K, p)
    active: Array  # (G, K): which columns are in use
    hyper: Hyperparameters

    @property
    def width(self) -> int:
        """K, the room for columns."""
        return self.mean.shape[1]

    def columns(self) -> list[np.ndarray]:
        """The means of the columns in use, for each of the G."""
        return [mean[active] for mean, active in zip(np.asarray(self.mean), np.asarray(self.active), strict=True)]


class State(NamedTuple):
    """The parameters: their values in EM and in the Gibbs sampler, and their means and variances in VI."""

    means: Block
    effects: Block
    loadings: Block
    specific_loadings: Block
    precision: Array  # (S, p): E τ

    @property
    def blocks(self) -> dict[str, Block]:
        """The four blocks by name, in the order of u."""
        return {name: getattr(self, name) for name in BLOCKS}

    def with_block(self, name: str, block: Block) -> "State":
        """The state with one block replaced."""
        changes: dict[str, Any] = {name: block}
        return self._replace(**changes)

    @property
    def structure(self) -> Structure:
        """The numbers of factors in use."""
        shared = int(np.asarray(self.loadings.active).sum())
        specific = np.asarray(self.specific_loadings.active).sum(1).tolist()
        return Structure(self.precision.shape[1], shared, tuple(specific))

    @property
    def spans(self) -> dict[str, slice]:
        """Where each block lies in u."""
        ends = np.cumsum([0, *(block.width for block in self.blocks.values())]).tolist()
        return {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(BLOCKS)}

    @property
    def score_span(self) -> slice:
        """Where the scores (f, l) lie in u. Its end is M."""
        return slice(self.spans[SHARED].start, self.spans[SPECIFIC].stop)

    def of_study(self, study: Any) -> StudyParameters:
        """One study's parameters, with the four blocks stacked."""
        xp = self.precision.__array_namespace__()
        own = [(block, 0 if len(block.mean) == 1 else study) for block in self.blocks.values()]
        mean = xp.concat([block.mean[g] for block, g in own])
        variance = xp.concat([block.variance[g] for block, g in own])
        return StudyParameters(mean, variance, self.precision[study])

    def exchangeable_with(self, name: str) -> list[str]:
        """The blocks of loadings that can be added to a block. A common one must stay alike in all studies."""
        allowed = (SHARED,) if name in COMMON else LOADINGS
        return [other for other in allowed if self.blocks[other].width]

    def narrowed(self, shared: int, specific: int) -> "State":
        """The state with room for at most so many columns of loadings."""
        return self._replace(
            loadings=jax.tree.map(itemgetter(np.s_[:, :shared]), self.loadings),
            specific_loadings=jax.tree.map(itemgetter(np.s_[:, :specific]), self.specific_loadings),
        )


def block_updates(model: FactorModel, name: str) -> PriorUpdates:
    """The updates of one block's prior."""
    return updates_for(model.loading_prior if name in LOADINGS else model.coefficient_prior)


def pool_studies(values: Array, groups: int) -> Array:
    """`values` (S, …) for a block with G = `groups`: summed over the studies, if they share it."""
    return values.sum(0, keepdims=True) if groups == 1 else values


def extrapolate(state: State, previous: State, momentum: Array | float) -> State:
    """Go on past `state`, away from `previous`: in a line for the weights, and in ratio for positive values."""

    def in_ratio(now: Array, before: Array) -> Array:
        change = momentum * jnp.clip((now - before) / (now + before), -1 / 3, 1 / 3)
        return now * (1 + change) / (1 - change)  # nearly (now / before) ** momentum, and far quicker

    for name, before in previous.blocks.items():
        now = state.blocks[name]
        mean = now.mean + momentum * (now.mean - before.mean)
        state = state.with_block(name, now._replace(mean=mean, hyper=jax.tree.map(in_ratio, now.hyper, before.hyper)))
    return state._replace(precision=in_ratio(state.precision, previous.precision))
