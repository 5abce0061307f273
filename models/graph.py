"""Multiple Ising graphs: one network for each group, with a prior that ties related groups together."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array
from multistudy.models.base import Model
from multistudy.models.distributions.ising import Ising, symmetric
from multistudy.models.priors.edges import GraphPrior

MAX_GROUPS = 12  # the edge prior's normaliser sums over 2^groups patterns
AUTO_EXACT = 13  # items up to which "auto" takes the exact likelihood, whose cost doubles with each


def centred_ising(main: Array, coupling: Array, centre: Array | float) -> Ising:
    """The model whose items have log odds `main` (…, p) when the others are at `centre`.

    `coupling` is (…, edge). Centring leaves the main effects nearly independent of the couplings,
    and makes their prior indifferent to which answer counts as 1.
    """
    matrix = symmetric(coupling, main.shape[-1])
    shift = (matrix * (centre * jnp.ones(main.shape))[..., None, :]).sum(-1)
    return Ising(main - shift, matrix, validate_args=False)


@dataclass(frozen=True)
class MultiIsing(Model):
    """One Ising graph over binary items for each group, with edges shared among related groups.

    After Avalos-Pacheco, Lazzerini, Lupparelli and Stingo (arXiv 2410.02880).

    Parameters
    ----------
    likelihood : {"auto", "exact", "pseudo"}
        "exact" takes up to 20 items. "auto" is exact up to 13 items, and the pseudo-likelihood beyond.
    linked : bool
        Whether groups may be related. If not, they share only their sparsity.
    prior : GraphPrior
        The prior's constants.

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

    def __post_init__(self) -> None:
        if self.likelihood not in ("auto", "exact", "pseudo"):
            raise ValueError(f"likelihood must be 'auto', 'exact' or 'pseudo', not {self.likelihood!r}.")

    def is_exact(self, items: int) -> bool:
        """Whether the exact likelihood is used for this many `items`."""
        return items <= AUTO_EXACT if self.likelihood == "auto" else self.likelihood == "exact"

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
    ) -> None:
        """The NumPyro program. Edges, and pairs of groups, are in the order of `numpy.triu_indices`.

        Parameters
        ----------
        z : array (row, group, item), optional
            The answers. Leave it out to simulate them.
        shape : tuple of three ints, optional
            The shape of `z`, when it is left out.
        counts : array (row, group)
            How often each row occurs in each group; 0 pads a smaller group.
        observed : array like `z`, optional
            Which answers count. The exact likelihood sums the others out.
        centre : array (group, item)
            The answers at which `main` is each item's log odds.
        signs : array (edge,)
            1 where an edge's items are keyed alike, and −1 where they are not.
        power : array (group,)
            What each group's pseudo-likelihood is raised to, since it counts each edge twice.
        """
        shape = shape if z is None else z.shape
        if shape is None:
            raise ValueError("The program needs `z` or `shape`.")
        rows, groups, items = shape
        edges = items * (items - 1) // 2

        # Which edges each group has, and how strong they are.
        included = self.prior.sample_graphs(groups, edges, self.linked)
        slab = self.prior.sample_slab(groups, signs * jnp.ones(edges))
        coupling = numpyro.deterministic("coupling", (included * slab).T)

        with numpyro.plate("group", groups):
            # How readily each item is endorsed.
            main = numpyro.sample("main", dist.Normal(0.0, self.prior.main_variance**0.5).expand([items]).to_event())
            graphs = centred_ising(main, coupling, centre)

            # The answers.
            with numpyro.plate("row", rows):
                if z is None:
                    numpyro.sample("z", graphs)
                else:
                    numpyro.factor("z", counts * self._log_likelihood(graphs, z, observed, power))

    def _log_likelihood(self, graphs: Ising, z: Array, observed: Array | None, power: Array | float) -> Array:
        """Each row's term: exact, with missing answers summed out, or the tempered pseudo-likelihood."""
        if self.is_exact(z.shape[-1]):
            return graphs.log_prob(z) if observed is None else graphs.marginal_log_prob(z, observed)
        if observed is not None:
            raise ValueError("The pseudo-likelihood can't sum out missing answers. 'gibbs' imputes them.")
        return power * graphs.pseudo_log_prob(z)
