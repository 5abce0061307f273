"""Draws of a factor model's parameters, and what each says about rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from multistudy.inference.chains import WATCHED
from multistudy.inference.factor.scores import Scores, log_density
from multistudy.inference.factor.sources import Table, pieces
from multistudy.inference.factor.state import SHARED, SITES, SPECIFIC, State

BATCH = 2**20  # numbers in the largest array of one batch of draws


def laid_out(sites: dict[str, Any], state: State, axes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """The program's columns of weights, with leading `axes`, in the places that they have in `state`."""
    result = tuple(np.zeros((*axes, *block.mean.shape)) for block in state.blocks)
    for name, block, whole in zip(SITES, state.blocks, result, strict=True):
        whole[..., block.active, :] = sites.get(name, 0.0)
    return result


class Draw(NamedTuple):
    """One value of the parameters, or many along leading axes."""

    weights: tuple[Any, ...]  # (G, K, p) for each block, zero in unused columns
    precision: Any  # (S, p)
    included: tuple[Any, ...] = ()  # like the two blocks of loadings, under a spike-and-slab prior

    def trimmed(self, shared: int, specific: int) -> "Draw":
        """With no more columns than those in use."""

        def cut(blocks: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(block[..., :rank, :] for block, rank in zip(blocks, (shared, specific), strict=False))

        return Draw(self.weights[:SHARED] + cut(self.weights[SHARED:]), self.precision, cut(self.included))

    def invariants(self) -> np.ndarray:
        """Quantities (draw, …) that no rotation, order or sign of the factors changes, for a spread of variables.

        They are means, effects and noise, and the variances and some covariances that each block of loadings gives.
        """
        studies, variables = self.precision.shape[1:]
        some = slice(None, None, 1 + variables * (3 + 4 * min(studies, 8)) // WATCHED)
        own = slice(None, None, 1 + studies // 9)
        parts = [np.log(self.precision[:, own, some]), *(block[:, own, :, some] for block in self.weights[:SHARED])]
        for block in self.weights[SHARED : SPECIFIC + 1]:
            chosen = block[:, own, :, some]
            parts += [(chosen**2).sum(2), (chosen * np.roll(chosen, 1, 3)).sum(2), (block[:, own] ** 2).sum((2, 3))]
        return np.concat([part.reshape(len(part), -1) for part in parts], axis=1)

    def rowwise(self, table: Table) -> Iterator[tuple[slice, np.ndarray, Any, Scores]]:
        """For batches of draws and rows: which they are, the rows' log densities, and their scores."""
        width = sum(block.shape[2] for block in self.weights)
        for s, rows, x, design, observed in pieces(table):
            each = width * max(x.shape[1], len(x)) * (design.shape[1] if observed is None else width)
            for start in range(0, len(self.precision), size := 1 + BATCH // each):
                batch = slice(start, start + size)
                weights = np.concat([block[batch, s % block.shape[1]] for block in self.weights], axis=1)
                yield batch, rows, *log_density(x, design, observed, weights, self.precision[batch, s])

    def log_likelihood(self, table: Table) -> np.ndarray:
        """(draw, row), with the scores integrated out."""
        result = np.empty((len(self.precision), len(table.x)))
        for batch, rows, density, _ in self.rowwise(table):
            result[batch, rows] = density
        return result
