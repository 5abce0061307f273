"""What the program and the engines ask of a prior on a block of weights."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array, reordered
from multistudy.models.beliefs import Beta, Gamma
from multistudy.models.variates import Variates


class Column(NamedTuple):
    """One column of weights after its coordinate update. The last axis runs over variables."""

    mean: Array
    variance: Array  # zero for a point estimate
    response: Array  # d mean / d b: about 1/a where the prior is weak, and 0 where it pins the weight
    inclusion: Array  # the probability of the slab; one under a dense prior
    statistic: Array  # what `Prior.learn` needs
    cost: Array  # summed over variables: KL from the prior (VI), or −log prior of the previous value (EM)

    @classmethod
    def drawn(cls, value: Array, included: Array, statistic: Array) -> "Column":
        zeros = jnp.zeros_like(value)
        return cls(value, zeros, zeros, included, statistic, jnp.zeros(value.shape[:-1]))


class Conditional(Protocol):
    """A prior with its hyperparameters averaged out, as a pytree. It meets exp(bφ − aφ²/2)."""

    def posterior(self, a: Array, b: Array) -> Column:
        """The variational update."""

    def mode(self, a: Array, b: Array, previous: Array) -> Column:
        """The EM update, from the weights `previous`."""

    def guide(self, name: str, a: Array, b: Array) -> Array:
        """The variational factor as NumPyro sites."""

    @property
    def normals(self) -> int:
        """How many standard Normal draws `draw` needs for each weight."""

    def draw(self, a: Array, b: Array, normals: Array) -> Column:
        """The Gibbs update, from `normals` that lie along the first axis."""

    def log_prob(self, weights: Array, included: Array) -> Array:
        """The log density of a column's `weights`, given which are in the slab."""

    def stiffness(self, included: Array) -> Array:
        """The precisions of the Normal that is most like `log_prob`."""


class Prior(ABC):
    """A prior on columns of weights: its NumPyro sites, and its coordinate updates.

    `hyper` holds the beliefs about the hyperparameters, as a pytree of positive arrays that start
    with the axes (G, K). Columns in use come first, and `active` (G, K) marks them. The two methods
    that make sites run inside a plate over just the columns in use. A prior must be hashable.
    """

    sparse: ClassVar[bool] = False  # whether it selects loadings, and so fixes their rotation

    @abstractmethod
    def sample(self, name: str, rank: Array, variables: int, integrate: bool) -> Array:
        """Declare the sites, and return the weights (column, p).

        `rank` is each column's place, from 0, among those of its study. With `integrate`, discrete
        sites are summed out.
        """

    @abstractmethod
    def conditional(self, hyper: Any, active: Array, point: bool) -> Conditional:
        """The prior of the weights given `hyper`; every leaf starts with the axes (G, K)."""

    def start(self, weights: Array, error: Array) -> Any:
        """A first `hyper` for `weights` (G, K, p) with sampling variance `error`, in NumPy."""
        return ()

    def learn(self, hyper: Any, columns: Column, active: Array) -> Any:
        """The coordinate update of `hyper`."""
        return hyper

    def draw(self, variates: Variates, hyper: Any, columns: Column, active: Array) -> Any:
        """The Gibbs update of `hyper`. This one serves where `learn` gives independent `Gamma`s and `Beta`s."""
        return jax.tree.map(
            lambda belief, current: belief.draw(variates, current),
            self.learn(hyper, columns, active),
            hyper,
            is_leaf=lambda node: isinstance(node, Gamma | Beta),
        )

    def easing(self, before: Any, after: Any, columns: Column) -> Array | None:
        """How `learn` changed the prior's push on each column's scale, −d E log p(cφ) / d log c, (G, K).

        With `rescale`, this lets a column and its prior change scale together, which is far quicker
        than in turns. A prior that learns no scale gives None.
        """
        return None

    def rescale(self, hyper: Any, factor: Array) -> Any:
        """`hyper` for columns that are `factor` (G, K) times as large."""
        return hyper

    def reorder(self, hyper: Any, order: Array) -> Any:
        """`hyper` for the columns in another `order` (G, K)."""
        return reordered(hyper, order)

    def cost(self, hyper: Any, active: Array, point: bool) -> Array:
        """What each column's hyperparameters take from the objective, (G, K)."""
        return jnp.zeros(active.shape)

    def guide(self, name: str, hyper: Any) -> None:
        """Declare the variational factors of the hyperparameters as sites."""
        return


class Gaussian(NamedTuple):
    """The conditional N(0, 1/t), given E t and E log t."""

    precision: Array
    log_precision: Array

    def _solve(self, a: Array, b: Array) -> tuple[Array, Array]:
        total = a + self.precision
        variance = jnp.where(total > 0, 1 / total, 0.0)  # no data and a flat prior: stay at zero
        return b * variance, variance

    def posterior(self, a: Array, b: Array) -> Column:
        mean, variance = self._solve(a, b)
        second = mean**2 + variance
        cost = (self.precision * second - 1 - jnp.log(variance) - self.log_precision).sum(-1) / 2
        return Column(mean, variance, variance, jnp.ones_like(mean), second, cost)

    def mode(self, a: Array, b: Array, previous: Array) -> Column:
        mean, response = self._solve(a, b)
        included = jnp.ones_like(mean)
        return Column(mean, jnp.zeros_like(mean), response, included, mean**2, -self.log_prob(previous, included))

    def guide(self, name: str, a: Array, b: Array) -> Array:
        mean, variance = self._solve(a, b)
        return numpyro.sample(name, dist.Normal(mean, jnp.sqrt(variance)).to_event(1))

    @property
    def normals(self) -> int:
        return 1

    def draw(self, a: Array, b: Array, normals: Array) -> Column:
        mean, variance = self._solve(a, b)
        value = mean + jnp.sqrt(variance) * normals[0]
        return Column.drawn(value, jnp.ones_like(value), value**2)

    def log_prob(self, weights: Array, included: Array) -> Array:
        return (self.log_precision - self.precision * weights**2 - math.log(2 * math.pi)).sum(-1) / 2

    def stiffness(self, included: Array) -> Array:
        return jnp.broadcast_to(self.precision, included.shape)
