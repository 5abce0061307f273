"""The ordinal Markov random field, for use in any NumPyro model."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from multistudy.models.arrays import Array
from multistudy.models.distributions.pairwise import PairwiseMRF, coupling_matrix


class OrdinalMRF(PairwiseMRF):
    """A Markov random field on items with ordered levels 0, 1, …, as in the R package bgms.

        P(z) ∝ exp(Σ_r τ_{r, z_r} + Σ_{r<j} λ_rj z_r z_j),     τ_r0 = 0

    Given the others, each item follows an adjacent-category logit model. With two levels it is the Ising
    model. Up to 2²⁰ states, everything is exact. Beyond, each draw is the end of its own run of Gibbs
    sweeps, and only `pseudo_log_prob` scores it.

    Parameters
    ----------
    thresholds : array (…, p, L − 1)
        The τ_rk of the levels k = 1 … L − 1.
    coupling : array (…, p, p)
        The couplings λ_rj: symmetric or upper triangular, with a zero diagonal.
    levels : sequence of p ints, optional
        Each item's number of levels, if some have fewer than L. Their further thresholds are ignored.
    sweeps : int
        The Gibbs sweeps behind each draw, where the states are too many to list.

    Examples
    --------
    A binary item beside one with three levels:

    >>> import multistudy as ms
    >>> items = ms.OrdinalMRF([[0.0, 0.0], [0.0, 0.0]], [[0.0, 0.0], [0.0, 0.0]], levels=[2, 3])
    >>> print(f"{items.mean[0]:.1f} {items.mean[1]:.1f}")
    0.5 1.0
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"thresholds": constraints.real_matrix, "coupling": coupling_matrix}

    def __init__(
        self,
        thresholds: ArrayLike,
        coupling: ArrayLike,
        levels: Sequence[int] | None = None,
        *,
        sweeps: int = 200,
        validate_args: bool | None = None,
    ) -> None:
        self.thresholds = jnp.asarray(thresholds, float)
        *batch_shape, items, steps = self.thresholds.shape
        levels = (steps + 1,) * items if levels is None else tuple(map(int, levels))
        if len(levels) != items or not all(2 <= own <= steps + 1 for own in levels):
            raise ValueError(f"`levels` needs {items} numbers from 2 to {steps + 1}, not {levels}.")
        super().__init__(tuple(batch_shape), coupling, levels, sweeps, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> Any:
        """Vectors with each item at one of its levels."""
        return constraints.independent(constraints.integer_interval(0, np.array(self.levels) - 1), 1)

    @property
    def _values(self) -> np.ndarray:
        return np.arange(self.thresholds.shape[-1] + 1)

    @property
    def _own_log_weights(self) -> jax.Array:
        """τ_rk from level 0 on, and −∞ beyond an item's last level, (…, p, L)."""
        padded = jnp.concat([jnp.zeros_like(self.thresholds[..., :1]), self.thresholds], axis=-1)
        return jnp.where(self._values < np.array(self.levels)[:, None], padded, -jnp.inf)

    def _own_energy(self, value: Array, part: slice) -> jax.Array:
        is_level = (value[..., None] == self._values[1:]).astype(float)
        return jnp.einsum("...vrk,...rk->...v", is_level, self.thresholds[..., part, :])

    def log_weights(self, value: Array) -> jax.Array:
        """The log odds of each level against level 0, given the other items of `value`, (…, p, L)."""
        rest = jnp.einsum("...j,...jk->...k", value, self.coupling)
        return self._own_log_weights + rest[..., None] * self._values

    def conditional_log_prob(self, value: Array, given: Array) -> jax.Array:
        """The log probability of each item of `value` when the others are those of `given`, (…, p)."""
        log_probs = jax.nn.log_softmax(self.log_weights(given))
        return jnp.where(value[..., None] == self._values, log_probs, 0.0).sum(-1)

    def conditional_moments(self, value: Array) -> tuple[jax.Array, jax.Array]:
        """Each item's mean and variance given the other items of `value`, (…, p)."""
        probability = jax.nn.softmax(self.log_weights(value))
        mean = (probability * self._values).sum(-1)
        return mean, (probability * (self._values - mean[..., None]) ** 2).sum(-1)

    def redraw(self, key: jax.Array, value: Array, free: Array | bool = True) -> jax.Array:
        """`value` after one Gibbs sweep over its `free` cells."""
        uniform = jax.random.uniform(key, value.shape)
        free = jnp.broadcast_to(free, value.shape)
        own = self._own_log_weights
        at_most = self._values[:, None] <= self._values

        def update(item: Array, z: jax.Array) -> jax.Array:
            rest = (z * self.coupling[..., item]).sum(-1)
            totals = jax.nn.softmax(own[..., item, :] + rest[..., None] * self._values) @ at_most
            level = (totals < uniform[..., item, None] * totals[..., -1:]).sum(-1)
            return z.at[..., item].set(jnp.where(free[..., item], level, z[..., item]))

        return jax.lax.fori_loop(0, value.shape[-1], update, jnp.asarray(value, float))
