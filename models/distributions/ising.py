"""The Ising distribution over binary vectors, for use in any NumPyro model."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from multistudy.models.arrays import Array

MAX_EXACT = 20  # items whose states can be listed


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


def mirror_upper(matrix: ArrayLike) -> jax.Array:
    """The symmetric matrices with a zero diagonal that have the upper triangle of `matrix`."""
    upper = jnp.triu(jnp.asarray(matrix, float), 1)
    return upper + upper.mT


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


class Ising(dist.Distribution):
    """The Ising model on 0/1 vectors.

        P(z) ∝ exp(Σ_r λ_rr z_r + Σ_{r<j} λ_rj z_r z_j)

    Up to 20 items, everything is exact. Beyond, each draw is the end of its own run of Gibbs sweeps,
    and only `pseudo_log_prob` scores it.

    As a latent site it works under `DiscreteHMCGibbs` and `MixedHMC`. They try 2^p values for each
    item, so keep p small there.

    Parameters
    ----------
    main : array (…, p)
        The main effects λ_rr.
    coupling : array (…, p, p)
        The couplings λ_rj: symmetric or upper triangular, with a zero diagonal.
    sweeps : int
        The Gibbs sweeps behind each draw of more than 20 items.

    Examples
    --------
    >>> import multistudy as ms
    >>> pair = ms.Ising(main=[0.0, 0.0], coupling=[[0.0, 1.0], [1.0, 0.0]])
    >>> print(f"{pair.mean[0]:.3f}")  # (1 + e) / (3 + e)
    0.650
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"main": constraints.real_vector, "coupling": coupling_matrix}
    pytree_aux_fields = ("sweeps",)
    support = constraints.independent(constraints.boolean, 1)
    has_enumerate_support = True

    def __init__(
        self, main: ArrayLike, coupling: ArrayLike, *, sweeps: int = 200, validate_args: bool | None = None
    ) -> None:
        self.main = jnp.asarray(main, float)
        self.coupling = jnp.asarray(coupling, float)
        self.sweeps = sweeps
        batch_shape = jnp.broadcast_shapes(self.main.shape[:-1], self.coupling.shape[:-2])
        super().__init__(batch_shape, self.main.shape[-1:], validate_args=validate_args)
        self.coupling = mirror_upper(self.coupling)

    def _halves(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The states of each half of the items, and the log probability of each pair of them."""
        (size,) = self.event_shape
        if size > MAX_EXACT:
            raise NotImplementedError(f"Exact probabilities need at most {MAX_EXACT} items. Use pseudo_log_prob.")
        cut = size // 2
        first = all_states(cut)
        second = all_states(size - cut)

        def within(states: jax.Array, part: slice) -> jax.Array:
            return ((self.main[..., None, part] + states @ self.coupling[..., part, part] / 2) * states).sum(-1)

        energy = within(first, slice(cut))[..., None] + within(second, slice(cut, size))[..., None, :]
        energy += first @ self.coupling[..., :cut, cut:] @ second.T
        return first, second, energy - logsumexp(energy, (-2, -1), keepdims=True)

    def log_table(self) -> jax.Array:
        """The log probability of every state in counting order, (…, 2^p)."""
        return self._halves()[2].reshape(*self.batch_shape, -1)

    def logits(self, value: Array) -> jax.Array:
        """Each item's log odds given the other items of `value`, (…, p)."""
        return self.main + jnp.einsum("...j,...jk->...k", value, self.coupling)

    @validate_sample
    def log_prob(self, value: Array) -> jax.Array:
        """The log probability of `value` (…, p), which is −∞ unless every item is 0 or 1."""
        # The state of all zeros has no energy, so its log probability is minus the log normaliser.
        log_prob = (value * (self.main + self.logits(value))).sum(-1) / 2 + self.log_table()[..., 0]
        return jnp.where(self.support(value), log_prob, -jnp.inf)

    def marginal_log_prob(self, value: Array, observed: Array) -> jax.Array:
        """The log probability of the `observed` items of `value`, with the others summed out."""
        first, second, table = self._halves()
        cut = first.shape[1]
        signs = jnp.where(observed, 2 * value - 1, 0)

        def matching(part: jax.Array, states: jax.Array) -> jax.Array:
            return (part @ (2 * states.T - 1) == abs(part).sum(-1, keepdims=True)).astype(float)

        left = jnp.einsum("...u,...uv->...v", matching(signs[..., :cut], first), jnp.exp(table))
        return jnp.log((left * matching(signs[..., cut:], second)).sum(-1))

    def pseudo_log_prob(self, value: Array) -> jax.Array:
        """The sum of each item's log probability given the other items of `value`."""
        return jax.nn.log_sigmoid((2 * value - 1) * self.logits(value)).sum(-1)

    def redraw(self, key: jax.Array, value: Array, free: Array | bool = True) -> jax.Array:
        """`value` after one Gibbs sweep over its `free` cells."""
        noise = jax.random.logistic(key, value.shape)
        free = jnp.broadcast_to(free, value.shape)

        def update(item: Array, z: jax.Array) -> jax.Array:
            log_odds = self.main[..., item] + (z * self.coupling[..., item]).sum(-1)
            return z.at[..., item].set(jnp.where(free[..., item], noise[..., item] < log_odds, z[..., item]))

        return jax.lax.fori_loop(0, value.shape[-1], update, jnp.asarray(value, float))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Integer draws, of shape `sample_shape + batch_shape + (p,)`."""
        shape = self.shape(sample_shape)
        (size,) = self.event_shape
        if size > MAX_EXACT:
            keys = jax.random.split(key, self.sweeps + 1)
            start = jax.random.bernoulli(keys[-1], 0.5, shape).astype(float)
            return jax.lax.fori_loop(0, self.sweeps, lambda i, z: self.redraw(keys[i], z), start).astype(int)
        totals = jnp.exp(self.log_table()).cumsum(-1).reshape(-1, 2**size)
        marks = jax.random.uniform(key, shape[:-1]).reshape(-1, len(totals)) * totals[:, -1]
        chosen = jax.vmap(jnp.searchsorted, (0, 1), 1)(totals, marks)
        return all_states(size)[chosen].reshape(shape).astype(int)

    def enumerate_support(self, expand: bool = True) -> jax.Array:
        """Every state, along a new first axis."""
        states = all_states(self.event_shape[0]).astype(int)
        states = jnp.expand_dims(states, range(1, 1 + len(self.batch_shape)))
        return jnp.broadcast_to(states, (len(states), *self.shape())) if expand else states

    @property
    def mean(self) -> jax.Array:
        """Each item's probability of being 1."""
        return jnp.exp(self.log_table()) @ all_states(self.event_shape[0])

    @property
    def variance(self) -> jax.Array:
        """Each item's variance."""
        return self.mean * (1 - self.mean)
