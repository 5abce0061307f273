"""The prior on the edges and couplings of multiple graphs."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logit

from multistudy.models.arrays import Array
from multistudy.models.distributions.ising import symmetric
from multistudy.models.distributions.mrf import MRFEdgePrior


@dataclass(frozen=True)
class GraphPrior:
    """The prior of `MultiIsing`. For edge e in group s:

        λ_es = δ_es · N(±m, slab_variance)     m ~ N(0, lean_variance)
        δ_e ~ MRFEdgePrior(ν, Θ)               logistic(ν) ~ Beta(*sparsity)
        θ_sh = ε_sh · Exponential(link_rate)   ε_sh ~ Bernoulli(link_probability)

    Parameters
    ----------
    slab_variance : float
        The variance of a coupling whose edge is present.
    lean_variance : float
        The variance of the slab's mean m, which learns how far couplings lean one way, as those of a
        questionnaire's items do. Its sign is reversed between items that are keyed in opposite
        directions. Zero fixes m at 0.
    main_variance : float
        The variance of a main effect.
    sparsity : tuple of two floats
        The Beta prior on logistic(ν).
    link_probability : float
        The probability that two groups are linked.
    link_rate : float
        The rate of the Exponential prior on a link's strength.
    per_edge : bool
        Whether each edge has its own ν, which fixes the expected share of edges whatever the number of
        items. With one ν for all edges, the sparsity is learned.

    Examples
    --------
    >>> import multistudy as ms
    >>> model = ms.MultiIsing(prior=ms.GraphPrior(sparsity=(1.0, 10.0)))  # expect fewer edges
    """

    slab_variance: float = 2.0
    lean_variance: float = 1.0
    main_variance: float = 9.0
    sparsity: tuple[float, float] = (1.0, 3.0)
    link_probability: float = 0.6
    link_rate: float = 1.0
    per_edge: bool = False

    def __post_init__(self) -> None:
        positive = self.slab_variance, self.main_variance, *self.sparsity, self.link_rate
        if not (min(positive) > 0 and self.lean_variance >= 0 and 0 < self.link_probability < 1):
            raise ValueError("A graph prior needs positive constants, and a link probability between 0 and 1.")

    @classmethod
    def published(cls) -> Self:
        """The prior of Avalos-Pacheco, Lazzerini, Lupparelli and Stingo.

        Returns
        -------
        GraphPrior
            With a slab centred on zero, links of mean ½, and a ν for each edge.
        """
        return cls(lean_variance=0.0, link_rate=2.0, per_edge=True)

    def sample_graphs(self, groups: int, edges: int, linked: bool) -> jax.Array:
        """The NumPyro sites of ν, Θ and the indicators δ.

        Parameters
        ----------
        groups, edges : int
            How many there are.
        linked : bool
            Whether groups may be linked.

        Returns
        -------
        array (edge, group)
            The indicators.
        """
        beta = dist.Beta(*self.sparsity).expand([edges] if self.per_edge else [])
        sparsity = numpyro.deterministic("sparsity", logit(numpyro.sample("prior_probability", beta.to_event())))

        links = jnp.zeros(groups * (groups - 1) // 2)
        if linked and groups > 1:
            with numpyro.plate("pair", len(links)):
                is_linked = numpyro.sample("linked", dist.Bernoulli(self.link_probability))
                strength = numpyro.sample("strength", dist.Exponential(self.link_rate))
                links = numpyro.deterministic("link", is_linked * strength)

        with numpyro.plate("edge", edges):
            return numpyro.sample("included", MRFEdgePrior(sparsity, symmetric(links, groups)))

    def sample_slab(self, groups: int, signs: Array) -> jax.Array:
        """The NumPyro sites of m and of the value that each coupling takes if its edge is present.

        Parameters
        ----------
        groups : int
            How many there are.
        signs : array (edge,)
            1 where an edge's items are keyed alike, and −1 where they are not.

        Returns
        -------
        array (edge, group)
            The values.
        """
        lean = numpyro.sample("lean", dist.Normal(0.0, self.lean_variance**0.5)) if self.lean_variance else 0.0
        mean = lean * signs[:, None] * jnp.ones(groups)
        with numpyro.plate("edge", len(signs)):
            return numpyro.sample("slab", dist.Normal(mean, self.slab_variance**0.5).to_event(1))
