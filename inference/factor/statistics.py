"""The sums over rows that every update of the weights and the noise reads. u = (1, v, f, l) has length M."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.factor.backend.linalg import gather, packed_places
from multistudy.models.arrays import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Totals:
    """The sums that depend on the data alone. Code that is compiled for them serves any number of rows."""

    sizes: Array  # (S,): rows with data, or the sum of their weights
    counts: Array  # (S, p): observed cells, or (S, 1) when none is missing
    squares: Array  # (S, p): Σ_i x²
    incomplete: Array  # (J,), rising: the variables with missing cells, and others to round their number up
    terms: int = field(metadata={"static": True})  # C
    working: bool = field(default=False, metadata={"static": True})  # whether each cell has a weight of its own

    @property
    def variables(self) -> int:
        """p."""
        return self.squares.shape[1]

    @cached_property
    def incomplete_share(self) -> float:
        """At most this share of the rows have missing cells."""
        sizes = np.asarray(self.sizes)
        return min((sizes[:, None] - np.asarray(self.counts)).sum() / sizes.sum(), 1.0)

    def per_row(self, precision: Array, values: Array) -> Array:
        """Σ_j τ_sj values_skj over the cells that an average row of each study has, (S, K)."""
        weights = precision * self.counts / self.sizes[:, None]
        return weights @ values[0].T if len(values) == 1 else (values * weights[:, None]).sum(2)

    def scatter(self, whole: Array, part: Array) -> Array:
        """`whole` (…, p or 1), with `part` (…, J) in place of the incomplete variables."""
        if len(self.incomplete) == self.variables:
            return part
        xp = part.__array_namespace__()
        every = xp.arange(self.variables)
        place = xp.searchsorted(self.incomplete, every).clip(max=len(self.incomplete) - 1)
        return xp.where(self.incomplete[place] == every, part[..., place], whole)


class SufficientStats(NamedTuple):
    """Each study's expected sufficient statistics: what the E-step hands to the M-step.

    An incomplete variable has a Gram matrix of its own, over the rows in which it was observed.
    """

    gram: jax.Array  # (S, M, M): Σ_i E uu'
    variable_gram: jax.Array | None  # (S, entry of the lower triangle, J)
    cross: jax.Array  # (S, M, p): Σ_i E u x'
    kl_divergence: Array  # of all the scores from N(0, I)

    @property
    def _places(self) -> np.ndarray:
        return packed_places(self.gram.shape[1])

    def second_moments(self, totals: Totals) -> Array:
        """Σ_i E u_k² over each variable's observed rows, (S, M, p or 1)."""
        whole = self.gram.diagonal(0, 1, 2)[..., None]
        if self.variable_gram is None:
            return whole
        return totals.scatter(whole, self.variable_gram[:, self._places.diagonal()])

    def residual_cross(self, totals: Totals, study: Any, weights: Array) -> Array:
        """Σ_i E u (x − u'w) in one study, (M, p), for its `weights` w (M, p)."""
        fitted: Array = self.gram[study] @ weights
        if self.variable_gram is not None:
            part = (self.variable_gram[study, self._places] * gather(weights, totals.incomplete)).sum(1)
            fitted = totals.scatter(fitted, part)
        return self.cross[study] - fitted

    def fitted_cross(self, totals: Totals, column: Array, span: slice, weights: Array) -> Array:
        """Σ_i E u_column u'w in every study, (S, p), for the `weights` w (G, K, p) of the block at `span`."""
        gram = self.gram[:, column][:, span]
        whole = gram @ weights[0] if len(weights) == 1 else (gram[:, None] @ weights)[:, 0]
        if self.variable_gram is None:
            return whole
        variable_gram = self.variable_gram[:, jnp.asarray(self._places[:, span])[column]]
        return totals.scatter(whole, (variable_gram * gather(weights, totals.incomplete)).sum(1))

    def fitted_products(self, totals: Totals, study: Any, span: slice, weights: Array) -> Array:
        """Σ_ij u_k w_kj u_m w_mj in one study, (K, K), for the `weights` w (K, p) of the scores at `span`."""
        gram = self.gram[study, span, span]
        whole = gram * (weights @ weights.T)
        if self.variable_gram is None:
            return whole
        part = gather(weights, totals.incomplete)
        lacking = self.variable_gram[study, self._places[span, span]] - gram[..., None]
        return whole + (lacking * part * part[:, None]).sum(2)

    def rescaled(self, span: slice, factor: Array) -> "SufficientStats":
        """The statistics for scores at `span` that are `factor` (G, K) times as large."""
        each = jnp.ones(self.gram.shape[:2]).at[:, span].set(factor)[..., None]
        pairs = each * each.mT
        lower = np.tril_indices(pairs.shape[1])
        variable_gram = None if self.variable_gram is None else self.variable_gram * pairs[:, *lower, None]
        return SufficientStats(self.gram * pairs, variable_gram, self.cross * each, self.kl_divergence)
