"""The Ising distribution over binary vectors, for use in any NumPyro model."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from multistudy.models.arrays import Array
from multistudy.models.distributions.pairwise import PairwiseMRF, coupling_matrix


class Ising(PairwiseMRF):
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
        The Gibbs sweeps behind each draw, where the states are too many to list.

    Examples
    --------
    >>> import multistudy as ms
    >>> pair = ms.Ising(main=[0.0, 0.0], coupling=[[0.0, 1.0], [1.0, 0.0]])
    >>> print(f"{pair.mean[0]:.3f}")  # (1 + e) / (3 + e)
    0.650
    """

    arg_constraints: ClassVar[dict[str, Any]] = {"main": constraints.real_vector, "coupling": coupling_matrix}
    support = constraints.independent(constraints.boolean, 1)

    def __init__(
        self, main: ArrayLike, coupling: ArrayLike, *, sweeps: int = 200, validate_args: bool | None = None
    ) -> None:
        self.main = jnp.asarray(main, float)
        super().__init__(self.main.shape[:-1], coupling, (2,) * self.main.shape[-1], sweeps, validate_args)

    def _own_energy(self, value: Array, part: slice) -> jax.Array:
        return (self.main[..., None, part] * value).sum(-1)

    def logits(self, value: Array) -> jax.Array:
        """Each item's log odds given the other items of `value`, (…, p)."""
        return self.main + jnp.einsum("...j,...jk->...k", value, self.coupling)

    def conditional_log_prob(self, value: Array, given: Array) -> jax.Array:
        """The log probability of each item of `value` when the others are those of `given`, (…, p)."""
        return jax.nn.log_sigmoid((2 * value - 1) * self.logits(given))

    def conditional_moments(self, value: Array) -> tuple[jax.Array, jax.Array]:
        """Each item's mean and variance given the other items of `value`, (…, p)."""
        mean = jax.nn.sigmoid(self.logits(value))
        return mean, mean * (1 - mean)

    def redraw(self, key: jax.Array, value: Array, free: Array | bool = True) -> jax.Array:
        """`value` after one Gibbs sweep over its `free` cells."""
        noise = jax.random.logistic(key, value.shape)
        free = jnp.broadcast_to(free, value.shape)

        def update(item: Array, z: jax.Array) -> jax.Array:
            log_odds = self.main[..., item] + (z * self.coupling[..., item]).sum(-1)
            return z.at[..., item].set(jnp.where(free[..., item], noise[..., item] < log_odds, z[..., item]))

        return jax.lax.fori_loop(0, value.shape[-1], update, jnp.asarray(value, float))
