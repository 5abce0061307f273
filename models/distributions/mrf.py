"""The Markov random field that ties one edge's indicators together over the groups."""

import jax.numpy as jnp
from jax.typing import ArrayLike

from multistudy.models.distributions.ising import Ising


class MRFEdgePrior(Ising):
    """A Markov random field on one edge's indicators in S groups (Peterson, Stingo and Vannucci 2015).

        P(δ) ∝ exp(ν 1'δ + u'δ + δ'Θδ)

    As a latent site it works under NumPyro's `DiscreteHMCGibbs` and `MixedHMC`.

    Parameters
    ----------
    sparsity : array (…)
        ν: the log odds of the edge in a group, if no linked group has it.
    links : array (…, S, S)
        Θ, symmetric with a zero diagonal; its upper triangle alone stands for the same matrix. A positive
        entry makes two groups likelier to have the edge together.
    offsets : array (…, S)
        u: what each group adds to ν. By default, nothing.

    Examples
    --------
    >>> import multistudy as ms
    >>> unlinked = ms.MRFEdgePrior(sparsity=0.0, links=[[0.0, 0.0], [0.0, 0.0]])
    >>> linked = ms.MRFEdgePrior(sparsity=0.0, links=[[0.0, 1.0], [1.0, 0.0]])
    >>> print(f"{unlinked.mean[0]:.2f} {linked.mean[0]:.2f}")
    0.50 0.81
    """

    def __init__(
        self, sparsity: ArrayLike, links: ArrayLike, offsets: ArrayLike = 0.0, *, validate_args: bool | None = None
    ) -> None:
        links = jnp.asarray(links)
        main = jnp.asarray(sparsity)[..., None] * jnp.ones(links.shape[-1]) + offsets
        super().__init__(main, 2 * links, validate_args=validate_args)
