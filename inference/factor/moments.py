"""The sums over rows that every update of the weights and the noise reads."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.factor.rows import Rows, among
from multistudy.models.arrays import Array


def slots(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix lies, if only those of `numpy.tril_indices` are kept."""
    index = np.arange(size)
    later = np.maximum.outer(index, index)
    return later * (later + 1) // 2 + np.minimum.outer(index, index)


class Moments(NamedTuple):
    """Expected sufficient statistics of each study."""

    gram: jax.Array  # (S, M, M): Σ_i E uu'
    cell_gram: jax.Array | None  # (S, slot, J): the same over the observed rows of each variable in `Rows.gapped`
    cross: jax.Array  # (S, M, p): Σ_i E u x'
    cost: Array  # KL of all the scores from their prior

    @property
    def _slots(self) -> np.ndarray:
        return slots(self.gram.shape[1])

    def energy(self, rows: Rows) -> Array:
        """Σ_i E u_k², (S, M, p or 1)."""
        whole = self.gram.diagonal(0, 1, 2)[..., None]
        return whole if self.cell_gram is None else rows.patch(whole, self.cell_gram[:, self._slots.diagonal()])

    def unexplained(self, rows: Rows, study: Any, weights: Array) -> Array:
        """Σ_i E u (x − u'w) in one study, for its `weights` (M, p)."""
        whole: Array = self.gram[study] @ weights
        if self.cell_gram is not None:
            whole = rows.patch(whole, (self.cell_gram[study, self._slots] * among(weights, rows.gapped)).sum(1))
        return self.cross[study] - whole

    def overlap(self, rows: Rows, study: Any, span: slice, weights: Array) -> Array:
        """Σ_ij u_k w_kj u_m w_mj in one study, (K, K), for the `weights` (K, p) of the scores at `span`."""
        gram = self.gram[study, span, span]
        whole = gram * (weights @ weights.T)
        if self.cell_gram is None:
            return whole
        part, cell_gram = among(weights, rows.gapped), self.cell_gram[study, self._slots[span, span]]
        return whole + ((cell_gram - gram[..., None]) * part * part[:, None]).sum(2)

    def explained(self, rows: Rows, column: Array, span: slice, weights: Array) -> Array:
        """Σ_i E u_column u'w in every study (S, p), for one block's `weights` (G, K, p) at `span`."""
        gram = self.gram[:, column][:, span]
        whole = gram @ weights[0] if len(weights) == 1 else (gram[:, None] @ weights)[:, 0]
        if self.cell_gram is None:
            return whole
        cell_gram = self.cell_gram[:, jnp.asarray(self._slots[:, span])[column]]
        return rows.patch(whole, (cell_gram * among(weights, rows.gapped)).sum(1))

    def rescaled(self, span: slice, factor: Array) -> "Moments":
        """For scores at `span` that are `factor` (G, K) times as large."""
        each = jnp.ones(self.gram.shape[:2]).at[:, span].set(factor)[..., None]
        pairs = each * each.mT
        lower = np.tril_indices(pairs.shape[1])
        cell_gram = None if self.cell_gram is None else self.cell_gram * pairs[:, *lower, None]
        return Moments(self.gram * pairs, cell_gram, self.cross * each, self.cost)

    def widened(self, present: np.ndarray) -> "Moments":
        """With further scores, where `present` (M,) is false, that have no loadings and so keep their prior."""
        take, nowhere = partial(jnp.take, axis=1, mode="fill", fill_value=0), len(present) ** 2
        source = present.cumsum() - 1
        # Such a score's square sums to the number of rows, as the constant's does.
        slot = np.where(np.outer(present, present), self._slots[source][:, source], nowhere * ~np.diag(~present))
        return Moments(
            take(self.gram[:, *np.tril_indices(present.sum())], slot),
            None if self.cell_gram is None else take(self.cell_gram, slot[np.tril_indices(len(present))]),
            take(self.cross, np.where(present, source, nowhere)),
            self.cost,
        )
