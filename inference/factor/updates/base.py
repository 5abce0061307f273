"""What the hand-written engines ask of a prior on a block of weights.

A block's arrays start with the axes (G, K). It has K columns, and G is 1 if the studies share it, or S if
each has its own. The columns in use come first, and `active` (G, K) marks them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
from multistudy.models.priors.base import Prior

# A `Gamma` or `Beta` factor for each of a prior's other sites. The key "scale" stands for the site f"{name}_scale".
Hyperparameters = dict[str, Any]


class NaturalParameters(NamedTuple):
    """The likelihood of one weight φ given all else, which is ∝ exp(bφ − aφ²/2)."""

    precision: Array  # a
    information: Array  # b, so that the likelihood alone would put φ at b / a


class Column(NamedTuple):
    """One column of weights after its update. The last axis runs over the variables."""

    mean: Array
    variance: Array  # zero for a point estimate or a draw
    sensitivity: Array  # d mean / d b: about 1/a where the prior is weak, and 0 where it pins the weight
    inclusion: Array  # the probability of the slab; one under a dense prior
    statistic: Array  # the expected sufficient statistic for the hyperparameters
    kl_divergence: Array  # from the prior, summed over variables. In EM, −log prior of the value before the update.

    @classmethod
    def drawn(cls, value: Array, included: Array, statistic: Array) -> "Column":
        """The column after a Gibbs update."""
        zeros = jnp.zeros_like(value)
        return cls(value, zeros, zeros, included, statistic, jnp.zeros(value.shape[:-1]))


class Conditional(Protocol):
    """The prior of the weights given their hyperparameters, as a pytree, with one update for each engine."""

    def map_update(self, likelihood: NaturalParameters, previous: Array) -> Column:
        """EM's M-step, from the weights `previous`."""

    def cavi_update(self, likelihood: NaturalParameters) -> Column:
        """The optimal variational factor."""

    def gibbs_update(self, likelihood: NaturalParameters, normals: Array) -> Column:
        """A draw from the full conditional, made from standard `normals` that lie along the first axis."""

    @property
    def normals_needed(self) -> int:
        """How many standard Normal numbers `gibbs_update` takes for each weight."""

    def guide(self, name: str, likelihood: NaturalParameters) -> Array:
        """Declare the variational factor as NumPyro sites."""

    def log_prob(self, weights: Array, included: Array) -> Array:
        """The log density of a column's `weights`, given which are in the slab."""

    def normal_precision(self, included: Array) -> Array:
        """The precisions of the Normal that is most like `log_prob`."""


class PriorUpdates(ABC):
    """The coordinate updates of one class of priors. Subclass it, and `register` the subclass.

    `conditional` is all that a prior without hyperparameters needs. Others also define `init`, `update`
    and `kl_divergence`. With independent, conjugate hyperparameters, the Gibbs sampler then needs nothing more.

    Parameters
    ----------
    prior : Prior
        The prior, with its constants.
    """

    def __init__(self, prior: Any) -> None:
        self.prior = prior

    @abstractmethod
    def conditional(self, hyper: Hyperparameters, active: Array) -> Conditional:
        """The prior of the weights, averaged over `hyper`. Each of its arrays starts with the axes (G, K)."""

    def init(self, weights: Array, error: Array) -> Hyperparameters:
        """Starting factors for `weights` (G, K, p) that have the sampling variance `error`. It runs in NumPy."""
        return {}

    def update(self, hyper: Hyperparameters, columns: Column, active: Array) -> Hyperparameters:
        """The optimal factors of the hyperparameters, given the `columns` of weights."""
        return hyper

    def kl_divergence(self, hyper: Hyperparameters, active: Array) -> Array:
        """The divergence of each column's hyperparameters from their prior, (G, K)."""
        return jnp.zeros(active.shape)

    def gibbs_update(self, pool: RandomPool, hyper: Hyperparameters, columns: Column, active: Array) -> Hyperparameters:
        """Draw the hyperparameters. Given drawn `columns`, the optimal factors are their full conditionals."""
        conditionals = self.update(hyper, columns, active)
        return {key: conditionals[key].draw(pool, hyper[key]) for key in sorted(hyper)}

    def sites(self, name: str, hyper: Hyperparameters) -> Hyperparameters:
        """The factors under the names of the program's sites, for the weights' site `name`."""
        return {f"{name}_{key}": factor for key, factor in hyper.items()}

    # The rest is optional. It lets a column and its prior change scale together, which is far quicker than in turns.

    def scale_gradient_change(self, before: Hyperparameters, after: Hyperparameters, columns: Column) -> Array | None:
        """How `update` changed −d E log p(cφ) / d log c for each column, (G, K). None if no scale is learned."""
        return None

    def rescale(self, hyper: Hyperparameters, factor: Array) -> Hyperparameters:
        """`hyper` for columns that are `factor` (G, K) times as large."""
        return hyper

    def reorder(self, hyper: Hyperparameters, order: Array) -> Hyperparameters:
        """`hyper` for the columns in another `order` (G, K)."""
        return reordered(hyper, order)


def reordered(arrays: Any, order: Array) -> Any:
    """A pytree of arrays (G, K, …), with the columns of each of the G in their own `order` (G, K)."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[jnp.arange(len(order))[:, None], order], arrays)


def at_means(hyper: Hyperparameters) -> Hyperparameters:
    """Point masses at the factors' means: the values that EM and the Gibbs sampler work with."""
    return {key: factor.at_mean() for key, factor in hyper.items()}


Updates = TypeVar("Updates", bound=type[PriorUpdates])
_REGISTERED: dict[type, type[PriorUpdates]] = {}


def register(prior_class: type[Prior]) -> Callable[[Updates], Updates]:
    """A class decorator that gives a prior its updates, and so the engines "vi", "svi", "em" and "gibbs".

    Parameters
    ----------
    prior_class : type
        The subclass of `Prior`. Its own subclasses get the updates too, unless they declare other sites.

    Returns
    -------
    callable
        The decorator, for a subclass of `PriorUpdates`.
    """

    def decorate(updates_class: Updates) -> Updates:
        _REGISTERED[prior_class] = updates_class
        return updates_class

    return decorate


def _defining_class(prior: Prior) -> type:
    """The prior's nearest class that has updates, or sites of its own that a parent's updates would not fit."""
    return next(cls for cls in type(prior).__mro__ if cls in _REGISTERED or "sample" in vars(cls))


def has_updates(prior: Prior) -> bool:
    """Whether the hand-written engines can fit this prior."""
    return _defining_class(prior) in _REGISTERED


def updates_for(prior: Prior) -> PriorUpdates:
    """The updates that were registered for this prior."""
    if not has_updates(prior):
        raise ValueError(f"This needs the updates of {type(prior).__name__}, and none are registered.")
    return _REGISTERED[_defining_class(prior)](prior)
