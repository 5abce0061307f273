"""What the Ising model and the ordinal Markov random field share: sums over all states, and Gibbs draws."""

import math
from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from multistudy.models.arrays import Array

MAX_STATES = 2**20  # that can be listed
MAX_TABLE = 2**24  # states over a whole batch, up to which draws are exact


def states_of(levels: tuple[int, ...]) -> jax.Array:
    """Every vector of items with these numbers of `levels`, (state, item), in counting order."""
    strides = np.array([math.prod(levels[item + 1 :]) for item in range(len(levels))], int)
    return (jnp.arange(math.prod(levels))[:, None] // strides % np.array(levels, int)).astype(float)


def all_states(size: int) -> jax.Array:
    """Every binary vector, (2^size, size), in counting order."""
    return (jnp.arange(2**size)[:, None] >> jnp.arange(size)[::-1] & 1).astype(float)


def pair_numbers(size: int) -> np.ndarray:
    """Each pair's place in the order of `numpy.triu_indices`, as a symmetric matrix with −1 on the diagonal."""
    places = np.zeros((size, size), int)
    places[np.triu_indices(size, 1)] = np.arange(1, size * (size - 1) // 2 + 1)
    return places + places.T - 1


def symmetric(values: Array, size: int) -> Any:
    """Symmetric matrices with a zero diagonal, from `values` (…, pair). NumPy arrays stay NumPy arrays."""
    xp = values.__array_namespace__()
    return xp.concat([values, xp.zeros((*values.shape[:-1], 1))], axis=-1)[..., pair_numbers(size)]


class _CouplingMatrix(constraints.ParameterFreeConstraint):
    """Finite matrices with a zero diagonal that are symmetric or upper triangular."""

    event_dim = 2

    def __call__(self, x: Any) -> Any:
        xp = jnp if isinstance(x, jax.Array) else np
        is_upper = (xp.tril(x) == 0).all((-2, -1))
        is_symmetric = xp.isclose(xp.tril(x), xp.triu(x, 1).mT).all((-2, -1))
        return xp.isfinite(x).all((-2, -1)) & (is_upper | is_symmetric)

    def feasible_like(self, prototype: Any) -> jax.Array:
        return jnp.zeros_like(prototype)


coupling_matrix = _CouplingMatrix()


class PairwiseMRF(dist.Distribution):
    """A Markov random field on items with the levels 0, 1, …

        P(z) ∝ exp(Σ_r f_r(z_r) + Σ_{r<j} λ_rj z_r z_j),     f_r(0) = 0

    A subclass gives the f_r, and each item's conditional distribution.
    """

    pytree_aux_fields = ("levels", "sweeps")
    has_enumerate_support = True

    def __init__(
        self,
        batch_shape: tuple[int, ...],
        coupling: ArrayLike,
        levels: tuple[int, ...],
        sweeps: int,
        validate_args: bool | None,
    ) -> None:
        self.coupling = jnp.asarray(coupling, float)
        self.levels = levels
        self.sweeps = sweeps
        batch_shape = jnp.broadcast_shapes(batch_shape, self.coupling.shape[:-2])
        super().__init__(batch_shape, (len(levels),), validate_args=validate_args)
        upper = jnp.triu(self.coupling, 1)
        self.coupling = upper + upper.mT

    @abstractmethod
    def _own_energy(self, value: Array, part: slice) -> jax.Array:
        """Σ_r f_r(z_r) over a `part` of the items, for several values (…, value, item of the part)."""

    @abstractmethod
    def conditional_log_prob(self, value: Array, given: Array) -> jax.Array:
        """The log probability of each item of `value` when the others are those of `given`, (…, p)."""

    @abstractmethod
    def conditional_moments(self, value: Array) -> tuple[jax.Array, jax.Array]:
        """Each item's mean and variance given the other items of `value`, (…, p)."""

    @abstractmethod
    def redraw(self, key: jax.Array, value: Array, free: Array | bool = True) -> jax.Array:
        """`value` after one Gibbs sweep over its `free` cells."""

    def _energy(self, value: Array, part: slice = slice(None)) -> jax.Array:
        """The exponent, over a `part` of the items, for several values (…, value, item of the part)."""
        return self._own_energy(value, part) + (value @ self.coupling[..., part, part] * value).sum(-1) / 2

    def _halves(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The states of each half of the items, and the log probability of each pair of them."""
        if math.prod(self.levels) > MAX_STATES:
            raise NotImplementedError(
                f"Exact probabilities need at most {MAX_STATES:,} states, as of 20 binary items. Use pseudo_log_prob."
            )
        cut = len(self.levels) // 2
        first = states_of(self.levels[:cut])
        second = states_of(self.levels[cut:])
        energy = self._energy(first, slice(cut))[..., None] + self._energy(second, slice(cut, None))[..., None, :]
        energy += first @ self.coupling[..., :cut, cut:] @ second.T
        return first, second, energy - logsumexp(energy, (-2, -1), keepdims=True)

    def log_table(self) -> jax.Array:
        """The log probability of every state in counting order, (…, state)."""
        return self._halves()[2].reshape(*self.batch_shape, -1)

    def unnormalised_log_prob(self, value: Array) -> jax.Array:
        """The exponent at `value` (…, p). It needs no sum over the states."""
        return self._energy(jnp.asarray(value, float)[..., None, :])[..., 0]

    @validate_sample
    def log_prob(self, value: Array) -> jax.Array:
        """The log probability of `value` (…, p), which is −∞ unless every item is at one of its levels."""
        # The state of all zeros has no energy, so its log probability is minus the log normaliser.
        log_prob = self.unnormalised_log_prob(value) + self.log_table()[..., 0]
        return jnp.where(self.support(value), log_prob, -jnp.inf)

    def marginal_log_prob(self, value: Array, observed: Array) -> jax.Array:
        """The log probability of the `observed` items of `value`, with the others summed out."""
        first, second, table = self._halves()
        seen = observed * jnp.ones(jnp.shape(value))
        known = jnp.where(observed, value, 0.0)

        def matching(states: jax.Array, part: slice) -> jax.Array:
            """Which `states` are at a squared distance of zero from the observed items."""
            own = known[..., part]
            distance = (own**2).sum(-1, keepdims=True) - 2 * own @ states.T + seen[..., part] @ states.T**2
            return (distance == 0).astype(float)

        cut = first.shape[1]
        left = jnp.einsum("...u,...uv->...v", matching(first, slice(cut)), jnp.exp(table))
        return jnp.log((left * matching(second, slice(cut, None))).sum(-1))

    def pseudo_log_prob(self, value: Array) -> jax.Array:
        """The sum of each item's log probability given the other items of `value`."""
        return self.conditional_log_prob(value, value).sum(-1)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Integer draws, of shape `sample_shape + batch_shape + (p,)`."""
        shape = self.shape(sample_shape)
        states = math.prod(self.levels)
        if states > MAX_STATES or states * math.prod(self.batch_shape) > MAX_TABLE:
            keys = jax.random.split(key, self.sweeps + 1)
            start = jnp.floor(jax.random.uniform(keys[-1], shape) * np.broadcast_to(self.levels, shape))
            return jax.lax.fori_loop(0, self.sweeps, lambda i, z: self.redraw(keys[i], z), start).astype(int)
        totals = jnp.exp(self.log_table()).cumsum(-1).reshape(-1, states)
        marks = jax.random.uniform(key, shape[:-1]).reshape(-1, len(totals)) * totals[:, -1]
        chosen = jax.vmap(jnp.searchsorted, (0, 1), 1)(totals, marks)
        return states_of(self.levels)[chosen].reshape(shape).astype(int)

    def enumerate_support(self, expand: bool = True) -> jax.Array:
        """Every state, along a new first axis."""
        states = jnp.expand_dims(states_of(self.levels).astype(int), range(1, 1 + len(self.batch_shape)))
        return jnp.broadcast_to(states, (len(states), *self.shape())) if expand else states

    @property
    def mean(self) -> jax.Array:
        """Each item's mean."""
        return jnp.exp(self.log_table()) @ states_of(self.levels)

    @property
    def variance(self) -> jax.Array:
        """Each item's variance."""
        return jnp.exp(self.log_table()) @ states_of(self.levels) ** 2 - self.mean**2
