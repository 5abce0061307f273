"""A solution's factors, named and oriented for reading."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from multistudy.diagnostics.align import orientation
from multistudy.inference.factor import SHARED, Solution


class Factors(NamedTuple):
    """One copy of a block of loadings, on the standardised scale."""

    names: pd.Index
    turn: np.ndarray  # (factor, K): from the engine's columns to these
    mean: np.ndarray  # (factor, p): the posterior mean
    inclusion: np.ndarray  # (factor, p); all ones under a dense prior

    @property
    def selected(self) -> np.ndarray:
        return np.where(self.inclusion > 0.5, self.mean, 0.0)


def oriented(solution: Solution, index: int) -> list[Factors]:
    """The factors of each copy of a block."""
    block, sparse, result = solution.state.blocks[index], solution.model.loading_prior.sparse, []
    for mean, inclusion in zip(block.columns(), solution.inclusion(index), strict=True):
        turn = orientation(mean * (inclusion > 0.5), rotate=not sparse)
        names = [f"{'F' if index == SHARED else 'S'}{k + 1}" for k in range(len(mean))]
        result.append(
            Factors(
                pd.Index(names, dtype=str, name="factor"),
                turn @ np.eye(len(mean), block.mean.shape[1]),
                turn @ mean,
                abs(turn) @ inclusion if sparse else inclusion,
            )
        )
    return result
