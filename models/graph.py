"""Multiple Ising graphs: one network for each group, with a prior that ties related groups together."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array
from multistudy.models.base import Model
from multistudy.models.distributions.ising import Ising
from multistudy.models.distributions.ordinal import OrdinalMRF
from multistudy.models.distributions.pairwise import PairwiseMRF, symmetric
from multistudy.models.priors.edges import GraphPrior

MAX_GROUPS = 12  # the edge prior's normaliser sums over 2^groups patterns
AUTO_EXACT = 2**13  # states up to which "auto" takes the exact likelihood, whose cost grows with them


@jax.tree_util.register_static
class Levels(tuple[int, ...]):
    """Each item's number of levels. JAX takes it as a constant, as it sets the shapes of arrays."""

    @property
    def units(self) -> np.ndarray:
        """For each item, a binary item's standard deviation over its own, if all levels are as likely."""
        return np.sqrt(3 / (np.array(self) ** 2 - 1))


def centred_field(
    main: Array, coupling: Array, centre: Array | float, levels: Levels, shift: Array | float = 0.0
) -> PairwiseMRF:
    """The distribution of the answers, from parameters that describe each item when the others are at `centre`.

    `main` (…, p, L − 1) is the log odds of each level against the one below, and `shift` (…, p) adds to all
    of those. `coupling` is (…, edge). Centring leaves the main effects nearly independent of the couplings,
    and makes their prior indifferent to the direction in which an item is coded.
    """
    matrix = symmetric(coupling, len(levels))
    shift = shift - (matrix * (centre * jnp.ones(main.shape[:-1]))[..., None, :]).sum(-1)
    if max(levels) == 2:
        return Ising(main[..., 0] + shift, matrix, validate_args=False)
    up_to = np.triu(np.ones((main.shape[-1],) * 2))
    return OrdinalMRF((main + shift[..., None]) @ up_to, matrix, levels, validate_args=False)


@dataclass(frozen=True)
class MultiIsing(Model):
    """One network of items for each group, with edges and their sizes shared among the groups.

    It extends the multiple Ising model of Avalos-Pacheco, Lazzerini, Lupparelli and Stingo (arXiv 2410.02880).

    Parameters
    ----------
    likelihood : {"auto", "exact", "pseudo"}
        "exact" takes up to 2²⁰ states, as of 20 binary items, and no covariates. "auto" is exact up to 2¹³
        states without covariates, and the pseudo-likelihood otherwise.
    linked : bool
        Whether groups may be related. If not, they share only their sparsity, which implies `plain`.
    prior : GraphPrior
        The prior's constants.
    ordinal : bool
        Whether items may have more than two ordered levels, coded as consecutive whole numbers.
    plain : bool
        Whether to give each group's couplings their own sizes, under a slab of fixed width, as the
        paper does. `GraphPrior.published()` implies it.

    Examples
    --------
    Simulate 100 rows of 5 items in each of 2 groups from the prior:

    >>> import multistudy as ms
    >>> from numpyro import handlers
    >>> sites = handlers.trace(handlers.seed(ms.MultiIsing().program, 0)).get_trace(shape=(100, 2, 5))
    >>> sites["z"]["value"].shape
    (100, 2, 5)
    """

    likelihood: str = "auto"
    linked: bool = True
    prior: GraphPrior = field(default_factory=GraphPrior)
    ordinal: bool = False
    plain: bool = False

    def __post_init__(self) -> None:
        if self.likelihood not in ("auto", "exact", "pseudo"):
            raise ValueError(f"likelihood must be 'auto', 'exact' or 'pseudo', not {self.likelihood!r}.")
        if self.prior.per_edge or not self.linked:
            object.__setattr__(self, "plain", True)

    def is_exact(self, levels: tuple[int, ...], has_covariates: bool = False) -> bool:
        """Whether the exact likelihood is used for items with these numbers of `levels`."""
        if self.likelihood == "auto":
            return math.prod(levels) <= AUTO_EXACT and not has_covariates
        return self.likelihood == "exact"

    def program(
        self,
        z: Array | None = None,
        *,
        shape: tuple[int, ...] | None = None,
        counts: Array | float = 1.0,
        observed: Array | None = None,
        centre: Array | float = 0.5,
        signs: Array | float = 1.0,
        power: Array | float = 0.5,
        levels: tuple[int, ...] | None = None,
        covariates: Array | None = None,
        plain: bool = False,
    ) -> None:
        """The NumPyro program. Edges, and pairs of groups, are in the order of `numpy.triu_indices`.

        Parameters
        ----------
        z : array (row, group, item), optional
            The answers. Leave it out to simulate them.
        shape : tuple of three ints, optional
            The shape of `z`, when it is left out.
        counts : array (row, group)
            The weight of each row in each group; 0 pads a smaller group.
        observed : array like `z`, optional
            Which answers count. The exact likelihood sums the others out.
        centre : array (group, item)
            The answers at which `main` is each item's log odds.
        signs : array (edge,)
            Each edge's unit: positive where its items are keyed alike, and negative where they are not.
        power : array (group,)
            What each group's pseudo-likelihood is raised to, since it counts each edge twice.
        levels : tuple of ints, optional
            Each item's number of levels. By default, two.
        covariates : array (row, group, covariate), optional
            Standardised covariates, which shift the main effects.
        plain : bool
            Whether to take the plain model in any case, as "vi" does.
        """
        shape = shape if z is None else z.shape
        if shape is None:
            raise ValueError("The program needs `z` or `shape`.")
        rows, groups, items = shape
        edges = items * (items - 1) // 2
        levels = Levels(levels or (2,) * items)
        prior = self.prior
        plain = plain or self.plain

        # Which edges each group has, and how strong they are.
        included = prior.sample_graphs(groups, edges, self.linked, plain)
        sample_values = prior.sample_separate_values if plain else prior.sample_shared_values
        coupling = numpyro.deterministic("coupling", (included * sample_values(groups, signs * jnp.ones(edges))).T)

        with numpyro.plate("group", groups):
            # How readily each item is endorsed or, if it is ordinal, each of its steps is taken.
            main_shape = (items, max(levels) - 1) if self.ordinal else (items,)
            main = numpyro.sample("main", dist.Normal(0.0, prior.main_variance**0.5).expand(main_shape).to_event())
            shift: Array | float = 0.0
            if covariates is not None:
                scale = prior.effect_variance**0.5 * levels.units[:, None] * jnp.ones(covariates.shape[-1])
                effects = numpyro.sample("effects", dist.Normal(0.0, scale).to_event())
                shift = jnp.einsum("nsc,spc->nsp", covariates, effects)
            graphs = centred_field(main.reshape(groups, items, -1), coupling, centre, levels, shift)

            # The answers.
            with numpyro.plate("row", rows):
                if z is None:
                    numpyro.sample("z", graphs)
                else:
                    exact = self.is_exact(levels, covariates is not None)
                    numpyro.factor("z", counts * row_log_likelihood(graphs, z, observed, exact, power))


def row_log_likelihood(
    graphs: PairwiseMRF, z: Array, observed: Array | None, exact: bool, power: Array | float
) -> Array:
    """Each row's term: `exact`, with missing answers summed out, or the tempered pseudo-likelihood."""
    if exact:
        return graphs.log_prob(z) if observed is None else graphs.marginal_log_prob(z, observed)
    if observed is not None:
        raise ValueError("The pseudo-likelihood can't sum out missing answers. 'gibbs' imputes them.")
    return power * graphs.pseudo_log_prob(z)
