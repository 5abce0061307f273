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
from multistudy.models.batch_effects import DEVIATIONS, BatchEffects, BatchPrior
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
    score_precision: Array | None = None  # (score, score): of the scores' Normal prior. None is the identity.

    def with_batch_effects(self, batch: BatchEffects, slope: Array) -> "StudyParameters":
        """The parameters as one study's rows meet them, given that study's `batch` effects and the prior's `slope`."""
        xp = self.precision.__array_namespace__()
        terms = len(slope)
        factors = batch.factor_precision.shape[-1]
        place = np.arange(self.mean.shape[-2])[:, None]
        gain = xp.where(place <= terms, batch.effect_gain, batch.gain)
        gain = xp.where((place > 0) & (place <= terms + factors), gain, 1.0)
        slope = np.eye(len(place), terms, -1) @ slope
        score_precision = beside_identity(batch.score_precision[..., 0, :, :], len(place) - 1 - terms)
        return StudyParameters(
            gain * (self.mean + slope) - slope, gain**2 * self.variance, self.precision, score_precision
        )


def beside_identity(matrices: Array, size: int) -> Array:
    """Square `matrices`, continued along the diagonal by ones to this `size`."""
    present = matrices.shape[-1]
    if present == size:
        return matrices
    embedding = np.eye(present, size)
    return embedding.T @ matrices @ embedding + np.diag(np.arange(size) >= present)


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
    batch: BatchEffects | None = None  # if there are any, `precision` follows from them
    batch_prior: BatchPrior | None = None

    @property
    def blocks(self) -> dict[str, Block]:
        """The four blocks by name, in the order of u."""
        return {name: getattr(self, name) for name in BLOCKS}

    def with_block(self, name: str, block: Block) -> "State":
        """The state with one block replaced."""
        changes: dict[str, Any] = {name: block}
        return self._replace(**changes)

    def with_batch(self, batch: BatchEffects) -> "State":
        """The state with other batch effects."""
        return self._replace(batch=batch, precision=batch.precision)

    def gain(self, name: str) -> Array | float:
        """What each study multiplies a block's weights by, (S, p)."""
        if self.batch is None or name not in COMMON:
            return 1.0
        return self.batch.gain if name == SHARED else self.batch.effect_gain

    def _in_use(self, batch: BatchEffects) -> BatchEffects:
        """Some of the `batch` effects, with no level on the unused columns, whose scores stay standard Normal."""
        xp = self.precision.__array_namespace__()
        (active,) = self.loadings.active
        precision = xp.where(active[:, None] & active, batch.score_precision, np.eye(len(active)))
        return batch._replace(factor_level=0 * batch.factor_level, factor_precision=precision)

    @property
    def score_precision(self) -> Array:
        """The precision of the scores' prior in each study, (S, score, score)."""
        size = self.loadings.width + self.specific_loadings.width
        if self.batch is None:
            return np.broadcast_to(np.eye(size), (len(self.precision), size, size))
        return beside_identity(self._in_use(self.batch).factor_precision, size)

    def score_precision_of(self, name: str) -> Array:
        """The part of `score_precision` that belongs to one block of loadings, (S, K, K)."""
        first = 0 if name == SHARED else self.loadings.width
        own = slice(first, first + self.blocks[name].width)
        return self.score_precision[:, own, own]

    def regressor_level(self, name: str) -> Array:
        """What each study multiplies a block's part of u by, beyond the gains, (S, 1)."""
        if self.batch is None or name != EFFECTS:
            return np.ones((len(self.precision), 1))
        return jnp.exp(self.batch.effect_level)

    def as_weights_of(self, name: str, source: str, loadings: Array) -> Array:
        """The `loadings` of the block `source`, on the scale of the block `name`. A study's own have no gain."""
        if self.batch is None or name in COMMON or source not in COMMON:
            return loadings
        return loadings * self.batch.gain[:, None]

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
        parameters = StudyParameters(mean, variance, self.precision[study])
        if self.batch is None or self.batch_prior is None:
            return parameters
        return parameters.with_batch_effects(self._in_use(self.batch.of_study(study)), self.batch_prior.slope)

    def exchangeable_with(self, name: str) -> list[str]:
        """The blocks of loadings that can be added to a block. A common one must stay alike in all studies."""
        allowed = (SHARED,) if name in COMMON else LOADINGS
        return [other for other in allowed if self.blocks[other].width]

    def narrowed(self, shared: int, specific: int) -> "State":
        """The state with room for at most so many columns of loadings."""
        batch = self.batch
        if batch is not None:
            batch = batch._replace(factor_precision=batch.factor_precision[:, :shared, :shared])
        return self._replace(
            batch=batch,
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
    if state.batch is None or previous.batch is None:
        return state._replace(precision=in_ratio(state.precision, previous.precision))
    further = {
        name: (1 + momentum) * getattr(state.batch, name) - momentum * getattr(previous.batch, name)
        for name in DEVIATIONS
    }
    variable_precision = in_ratio(state.batch.variable_precision, previous.batch.variable_precision)
    return state.with_batch(state.batch._replace(**further, variable_precision=variable_precision))
