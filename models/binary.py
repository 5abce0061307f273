"""Distributions over binary vectors, for use in any NumPyro model."""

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
    """Matrices with a zero diagonal, from `values` (…, pair). NumPy arrays stay NumPy arrays."""
    xp = values.__array_namespace__()
    return xp.concat([values, xp.zeros((*values.shape[:-1], 1))], axis=-1)[..., pair_numbers(size)]


class Ising(dist.Distribution):
    """The Ising model on 0/1 vectors.

        P(z) ∝ exp(Σ_r λ_rr z_r + Σ_{r<j} λ_rj z_r z_j)

    `main` (…, p) holds the λ_rr. `coupling` (…, p, p) holds the λ_rj, and is symmetric with a zero
    diagonal. Up to 20 items, everything is exact. Beyond, each draw is the end of its own run of
    `sweeps` Gibbs sweeps, and only `pseudo_log_prob` scores it.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"main": constraints.real_vector, "coupling": constraints.real_matrix}
    pytree_aux_fields = ("sweeps",)
    support = constraints.independent(constraints.boolean, 1)

    def __init__(
        self, main: ArrayLike, coupling: ArrayLike, *, sweeps: int = 200, validate_args: bool | None = None
    ) -> None:
        self.main, self.coupling, self.sweeps = jnp.asarray(main, float), jnp.asarray(coupling, float), sweeps
        batch = jnp.broadcast_shapes(self.main.shape[:-1], self.coupling.shape[:-2])
        super().__init__(batch, self.main.shape[-1:], validate_args=validate_args)

    def _halves(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The states of each half of the items, and the log probability of each pair of them."""
        (size,) = self.event_shape
        if size > MAX_EXACT:
            raise NotImplementedError(f"Exact probabilities need at most {MAX_EXACT} items. Use pseudo_log_prob.")
        cut = size // 2
        first, second = all_states(cut), all_states(size - cut)

        def within(states: jax.Array, part: slice) -> jax.Array:
            return ((self.main[..., None, part] + states @ self.coupling[..., part, part] / 2) * states).sum(-1)

        energy = within(first, slice(cut))[..., None] + within(second, slice(cut, size))[..., None, :]
        energy += first @ self.coupling[..., :cut, cut:] @ second.T
        return first, second, energy - logsumexp(energy, (-2, -1), keepdims=True)

    def log_table(self) -> jax.Array:
        """The log probability of each of `all_states`, (…, 2^p)."""
        return self._halves()[2].reshape(*self.batch_shape, -1)

    def logits(self, value: Array) -> jax.Array:
        """Each item's log odds given the others."""
        return self.main + jnp.einsum("...j,...jk->...k", value, self.coupling)

    @validate_sample
    def log_prob(self, value: Array) -> jax.Array:
        # The state of all zeros has no energy, so its log probability is minus the log normaliser.
        return (value * (self.main + self.logits(value))).sum(-1) / 2 + self.log_table()[..., 0]

    def marginal_log_prob(self, value: Array, observed: Array) -> jax.Array:
        """The log probability of the `observed` items, with the others summed out."""
        first, second, table = self._halves()
        signs, cut = jnp.where(observed, 2 * value - 1, 0), first.shape[1]

        def matching(part: jax.Array, states: jax.Array) -> jax.Array:
            return (part @ (2 * states.T - 1) == abs(part).sum(-1, keepdims=True)).astype(float)

        left = jnp.einsum("...u,...uv->...v", matching(signs[..., :cut], first), jnp.exp(table))
        return jnp.log((left * matching(signs[..., cut:], second)).sum(-1))

    def pseudo_log_prob(self, value: Array) -> jax.Array:
        """The sum of each item's log probability given the others."""
        return jax.nn.log_sigmoid((2 * value - 1) * self.logits(value)).sum(-1)

    def redraw(self, key: jax.Array, value: Array, free: Array | bool = True) -> jax.Array:
        """One Gibbs sweep over the `free` cells of `value`."""
        noise = jax.random.logistic(key, value.shape)
        free = jnp.broadcast_to(free, value.shape)

        def update(item: Array, z: jax.Array) -> jax.Array:
            odds = self.main[..., item] + (z * self.coupling[..., item]).sum(-1)
            return z.at[..., item].set(jnp.where(free[..., item], noise[..., item] < odds, z[..., item]))

        return jax.lax.fori_loop(0, value.shape[-1], update, jnp.asarray(value, float))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        shape, (size,) = self.shape(sample_shape), self.event_shape
        if size > MAX_EXACT:
            keys = jax.random.split(key, self.sweeps + 1)
            start = jax.random.bernoulli(keys[-1], 0.5, shape).astype(float)
            return jax.lax.fori_loop(0, self.sweeps, lambda i, z: self.redraw(keys[i], z), start).astype(int)
        totals = jnp.exp(self.log_table()).cumsum(-1).reshape(-1, 2**size)
        marks = jax.random.uniform(key, shape[:-1]).reshape(-1, len(totals)) * totals[:, -1]
        chosen = jax.vmap(jnp.searchsorted, (0, 1), 1)(totals, marks)
        return all_states(size)[chosen].reshape(shape).astype(int)

    @property
    def mean(self) -> jax.Array:
        return jnp.exp(self.log_table()) @ all_states(self.event_shape[0])

    @property
    def variance(self) -> jax.Array:
        return self.mean * (1 - self.mean)


class MRFEdgePrior(Ising):
    """A Markov random field on one edge's indicators in S groups (Peterson, Stingo and Vannucci 2015).

        P(δ) ∝ exp(ν 1'δ + δ'Θδ)

    `sparsity` (…) is ν. `links` (…, S, S) is Θ, symmetric with a zero diagonal: a positive entry
    makes two groups likelier to have the edge together.
    """

    def __init__(self, sparsity: ArrayLike, links: ArrayLike, *, validate_args: bool | None = None) -> None:
        main = jnp.asarray(sparsity)[..., None] * jnp.ones(jnp.shape(links)[-1])
        super().__init__(main, 2 * jnp.asarray(links), validate_args=validate_args)
