"""The prior on the edges and couplings of multiple graphs."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logit

from multistudy.models.arrays import Array
from multistudy.models.distributions.mrf import MRFEdgePrior
from multistudy.models.distributions.pairwise import symmetric

SLAB_DEGREES = 4  # of freedom of the learned slab. Heavy tails let a few couplings lie far from the rest.
SCALE_DEVIATION = 0.75  # of the logarithm of the slab's scale
LEAST_VARIATION = 1 / 3  # the slab's least width, as a share of its centre
COHESION = 8  # the mean of one group's links in all, if it has every one and `link_rate` is 1


def edge_field(sparsity: Array, links: Array, offsets: Array | None, groups: int) -> MRFEdgePrior:
    """The prior on one edge's indicators, from ν, the links (pair of groups,) and the groups' offsets u.

    The plain model has no offsets, and its links reward two groups for both having the edge. With offsets,
    the links penalise the groups' disagreement, so that strong links don't mean more edges.
    """
    matrix = symmetric(links, groups)
    if offsets is None:
        return MRFEdgePrior(sparsity, matrix, validate_args=False)
    return MRFEdgePrior(sparsity, matrix, offsets - offsets.mean() - matrix.sum(-1), validate_args=False)


def block_size(links: Array, groups: int) -> Any:
    """About how many groups gain or lose an edge as one, k: from 1 with no `links` (…, pair) to all with strong ones.

    ν counts once for each of them, so it is k ν that gives the odds of an edge. NumPy arrays stay NumPy arrays.
    """
    return 1 + 2 / groups * links.__array_namespace__().tanh(links / 2).sum(-1)


def slab_width(lean: Any, scale: Any) -> Any:
    """The slab's width σ, from m and τ. NumPy arrays stay NumPy arrays.

    It is at least a share of m. The edges that the data show most clearly are alike, and a slab that fitted only
    them would pull the weakest and the strongest couplings out of their intervals.
    """
    return (scale**2 + (LEAST_VARIATION * lean) ** 2) ** 0.5


def two_sided_slab(centre: Array, scale: Array, agreement: Array | float) -> dist.Distribution:
    """Student's t around `centre` with probability `agreement`, and otherwise around −`centre`."""
    sides = dist.StudentT(SLAB_DEGREES, jnp.stack([centre, -centre], axis=-1), scale[..., None])
    return dist.MixtureSameFamily(dist.Categorical(jnp.array([agreement, 1 - agreement])), sides)


@dataclass(frozen=True)
class GraphPrior:
    """The prior of `MultiIsing`.

    Edge e has a common value μ_e. Group s has the edge if δ_es = 1, and a value of its own if γ_es = 1 too:

        λ_es = δ_es · (ω_es if γ_es else μ_e)     μ_e, ω_es ~ w StudentT(4, ±m, σ) + (1 − w) StudentT(4, ∓m, σ)
        γ_es ~ Bernoulli(π_s)                     π_s ~ Beta(*departure)
        P(δ_e) ∝ exp(Σ_s (ν + u_s − ū) δ_es − Σ_{s<h} θ_sh [δ_es ≠ δ_eh])
        logistic(k ν) ~ Beta(*sparsity)           u_s ~ N(0, 1)     k = 1 + (2/S) Σ_{s<h} tanh(θ_sh / 2)
        θ_sh = ε_sh · Exponential(link_rate (S − 1) / 8)     ε_sh ~ Bernoulli(link_probability)
        m ~ N(0, lean_variance)                   log τ ~ N(log(√slab_variance / 3), 0.75²)
        w ~ Uniform(½, 1)                         σ² = τ² + (m / 3)²

    Under `MultiIsing(plain=True)` the groups share only which edges they have:

        λ_es = δ_es · N(±m, slab_variance)        δ_e ~ MRFEdgePrior(ν, Θ)
        θ_sh = ε_sh · Exponential(link_rate)      logistic(ν) ~ Beta(*sparsity)

    Parameters
    ----------
    slab_variance : float
        The variance of a coupling whose edge is present, in the plain model. Otherwise it sets the
        prior of the slab's scale τ, which is learned.
    lean_variance : float
        The variance of the slab's mean m, which learns how far couplings lean one way, as those of a
        questionnaire's items do. Its sign is reversed between items that are keyed in opposite
        directions. Unless the model is plain, a share 1 − w of the couplings lean the other way.
        Zero fixes m at 0.
    main_variance : float
        The variance of a main effect.
    sparsity : tuple of two floats
        The Beta prior on the share of the edges that are present. In the plain model, links add to that.
    link_probability : float
        The probability that two groups are linked.
    link_rate : float
        The larger it is, the weaker the links.
    per_edge : bool
        Whether each edge has its own ν, which fixes the expected share of edges whatever the number of
        items. It implies the plain model. With one ν for all edges, the sparsity is learned.
    departure : tuple of two floats
        The Beta prior on π_s, the share of a group's edges that depart from their common values. The
        default gives about even odds that fewer than 1% do.
    effect_variance : float
        The variance of the effect of a standardised covariate on an item.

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
    departure: tuple[float, float] = (0.2, 3.0)
    effect_variance: float = 1.0

    def __post_init__(self) -> None:
        positive = self.slab_variance, self.main_variance, *self.sparsity, self.link_rate
        more = *self.departure, self.effect_variance
        if not (min(*positive, *more) > 0 and self.lean_variance >= 0 and 0 < self.link_probability < 1):
            raise ValueError("A graph prior needs positive constants, and a link probability between 0 and 1.")

    @classmethod
    def published(cls) -> Self:
        """The prior of Avalos-Pacheco, Lazzerini, Lupparelli and Stingo.

        Returns
        -------
        GraphPrior
            With a slab centred on zero, links of mean ½, and a ν for each edge. It implies the plain model.
        """
        return cls(lean_variance=0.0, link_rate=2.0, per_edge=True)

    def link_strength(self, groups: int, plain: bool) -> float:
        """The mean strength of a link between two of this many `groups`, in the `plain` model or the default one."""
        return (1 if plain else COHESION / (groups - 1)) / self.link_rate

    def slab_scale(self) -> dist.LogNormal:
        """The prior of τ, the scale of the learned slab."""
        return dist.LogNormal(math.log(self.slab_variance**0.5 / 3), SCALE_DEVIATION)

    def sample_graphs(self, groups: int, edges: int, linked: bool, plain: bool) -> jax.Array:
        """The NumPyro sites of ν, Θ, u and the indicators δ.

        Parameters
        ----------
        groups, edges : int
            How many there are.
        linked : bool
            Whether groups may be linked.
        plain : bool
            Whether the model is the plain one.

        Returns
        -------
        array (edge, group)
            The indicators.
        """
        beta = dist.Beta(*self.sparsity).expand([edges] if self.per_edge else [])
        sparsity = logit(numpyro.sample("prior_probability", beta.to_event()))

        links = jnp.zeros(groups * (groups - 1) // 2)
        offsets = None
        if linked and groups > 1:
            with numpyro.plate("pair", len(links)):
                is_linked = numpyro.sample("linked", dist.Bernoulli(self.link_probability))
                strength = numpyro.sample("strength", dist.Exponential(1 / self.link_strength(groups, plain)))
                links = numpyro.deterministic("link", is_linked * strength)
            if not plain:
                offsets = numpyro.sample("sparsity_offset", dist.Normal().expand([groups]).to_event())
                sparsity /= block_size(links, groups)
        numpyro.deterministic("sparsity", sparsity)

        with numpyro.plate("edge", edges):
            return numpyro.sample("included", edge_field(sparsity, links, offsets, groups))

    def sample_separate_values(self, groups: int, signs: Array) -> jax.Array:
        """The plain model's NumPyro sites for the value that each coupling takes if its edge is present.

        Parameters
        ----------
        groups : int
            How many there are.
        signs : array (edge,)
            Each edge's unit: positive where its items are keyed alike, and negative where they are not.

        Returns
        -------
        array (edge, group)
            The values.
        """
        mean = self._sample_lean() * signs[:, None] * jnp.ones(groups)
        with numpyro.plate("edge", len(signs)):
            return numpyro.sample(
                "slab", dist.Normal(mean, self.slab_variance**0.5 * jnp.abs(signs)[:, None]).to_event(1)
            )

    def sample_shared_values(self, groups: int, signs: Array) -> jax.Array:
        """The NumPyro sites for the value that each coupling takes if its edge is present: common, or its own.

        Parameters
        ----------
        groups : int
            How many there are.
        signs : array (edge,)
            Each edge's unit: positive where its items are keyed alike, and negative where they are not.

        Returns
        -------
        array (edge, group)
            The values.
        """
        lean = self._sample_lean()
        agreement = numpyro.sample("agreement", dist.Uniform(0.5, 1.0)) if self.lean_variance else 0.5
        centre = lean * signs
        scale = slab_width(lean, numpyro.sample("slab_scale", self.slab_scale())) * abs(signs)
        rate = numpyro.sample("departure_rate", dist.Beta(*self.departure).expand([groups]).to_event())
        with numpyro.plate("edge", len(signs)):
            common = numpyro.sample("common", two_sided_slab(centre, scale, agreement))
            own_prior = two_sided_slab(centre[:, None] * jnp.ones(groups), scale[:, None], agreement)
            own = numpyro.sample("slab", own_prior.to_event(1))
            departs = numpyro.sample("departs", dist.Bernoulli(rate).to_event(1))
        return jnp.where(departs, own, common[:, None])

    def _sample_lean(self) -> Array | float:
        return numpyro.sample("lean", dist.Normal(0.0, self.lean_variance**0.5)) if self.lean_variance else 0.0
