"""Multiple Ising graphs: one network for each group, with a prior that ties related groups together."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logit

from multistudy.models.arrays import Array
from multistudy.models.binary import Ising, MRFEdgePrior, symmetric

MAX_GROUPS = 12  # the edge prior's normaliser sums over 2^groups patterns
AUTO_EXACT = 13  # items up to which "auto" takes the exact likelihood, whose cost doubles with each


@dataclass(frozen=True)
class GraphPrior:
    """The prior of `MultiIsing`. For edge e in group s:

        λ_es = δ_es · N(±m, slab_variance)     m ~ N(0, lean_variance)
        δ_e ~ MRFEdgePrior(ν, Θ)               logistic(ν) ~ Beta(*sparsity)
        θ_sh = ε_sh · Exponential(link_rate)   ε_sh ~ Bernoulli(link_probability)

    The lean m learns how far couplings tend one way, as those of a questionnaire's items do. Its sign
    is reversed between items that are keyed in opposite directions.

    All edges share one ν, so the sparsity is learned. With `per_edge` each has its own, which fixes
    the expected share of edges whatever the number of items.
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
        """The form of Avalos-Pacheco, Lazzerini, Lupparelli and Stingo."""
        return cls(lean_variance=0.0, link_rate=2.0, per_edge=True)


def centred_ising(main: Array, coupling: Array, centre: Array | float) -> Ising:
    """The model whose items have log odds `main` (…, p) when the others are at `centre`.

    `coupling` is (…, edge). Centring leaves the main effects nearly independent of the couplings,
    and makes their prior indifferent to which answer counts as 1.
    """
    matrix = symmetric(coupling, main.shape[-1])
    return Ising(main - (matrix * (centre * jnp.ones(main.shape))[..., None, :]).sum(-1), matrix)


@dataclass(frozen=True)
class MultiIsing:
    """One Ising graph over binary items for each group, with edges shared among related groups.

    After Avalos-Pacheco, Lazzerini, Lupparelli and Stingo (arXiv 2410.02880).

    Args:
        likelihood: "exact" (up to 20 items), "pseudo", or "auto": exact up to 13 items.
        linked: Whether groups may be related. If not, they share only their sparsity.
        prior: The prior's constants.
    """

    likelihood: str = "auto"
    linked: bool = True
    prior: GraphPrior = GraphPrior()

    def __post_init__(self) -> None:
        if self.likelihood not in ("auto", "exact", "pseudo"):
            raise ValueError(f"likelihood must be 'auto', 'exact' or 'pseudo', not {self.likelihood!r}.")

    def is_exact(self, items: int) -> bool:
        return items <= AUTO_EXACT if self.likelihood == "auto" else self.likelihood == "exact"

    def program(
        self,
        z: Array | None = None,
        *,
        shape: tuple[int, int, int] | None = None,
        counts: Array | float = 1.0,
        observed: Array | None = None,
        centre: Array | float = 0.5,
        signs: Array | float = 1.0,
        power: Array | float = 0.5,
    ) -> None:
        """The NumPyro program.

        The sites are `share` logistic(ν), `link` ε and `strength` (pair of groups), `lean` m, `included` δ
        and `slab` (edge, group), `main` (group, item) and `z`. Pairs and edges are in the order of
        `numpy.triu_indices`.

        Args:
            z: The answers, (row, group, item). Leave it out to simulate an array of `shape`.
            shape: That shape, when there is no `z`.
            counts: How often each row occurs in each group, (row, group); 0 pads a smaller group.
            observed: Which answers count. The exact likelihood sums the others out.
            centre: The answers at which `main` is each item's log odds, (group, item).
            signs: For each edge, 1 if its items are keyed alike and −1 if not.
            power: What each group's pseudo-likelihood is raised to, since it counts each edge twice.
        """
        if (shape := shape if z is None else (z.shape[0], z.shape[1], z.shape[2])) is None:
            raise ValueError("The program needs `z` or `shape`.")
        (rows, groups, items), prior = shape, self.prior
        edges, pairs = items * (items - 1) // 2, groups * (groups - 1) // 2

        share = numpyro.sample("share", dist.Beta(*prior.sparsity).expand([edges if prior.per_edge else 1]).to_event())
        links = jnp.zeros(pairs)
        if self.linked and pairs:
            with numpyro.plate("pair", pairs):
                link = numpyro.sample("link", dist.Bernoulli(prior.link_probability))
                links = link * numpyro.sample("strength", dist.Exponential(prior.link_rate))
        lean = numpyro.sample("lean", dist.Normal(0.0, prior.lean_variance**0.5)) if prior.lean_variance else 0.0
        typical = (lean * signs * jnp.ones((groups, edges))).T
        with numpyro.plate("edge", edges):
            included = numpyro.sample("included", MRFEdgePrior(logit(share), symmetric(links, groups)))
            slab = numpyro.sample("slab", dist.Normal(typical, prior.slab_variance**0.5).to_event(1))
        with numpyro.plate("group", groups):
            main = numpyro.sample("main", dist.Normal(0.0, prior.main_variance**0.5).expand([items]).to_event())
            graphs = centred_ising(main, (included * slab).T, centre)
            with numpyro.plate("row", rows):
                if z is None:
                    numpyro.sample("z", graphs)
                elif not self.is_exact(items):
                    if observed is not None:
                        raise ValueError("The pseudo-likelihood can't sum out missing answers. 'gibbs' imputes them.")
                    numpyro.factor("z", power * counts * graphs.pseudo_log_prob(z))
                else:
                    density = graphs.log_prob(z) if observed is None else graphs.marginal_log_prob(z, observed)
                    numpyro.factor("z", counts * density)
