"""What every engine returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

Draws = dict[str, np.ndarray]  # by name, each (chain, draw, …)


class Convergence(NamedTuple):
    """How well chains have mixed, over the quantities that were monitored."""

    r_hat: float  # the worst split R-hat
    effective_size: float  # the median effective sample size

    def meets(self, standard: "Convergence") -> bool:
        """Whether both figures are as good as those of `standard`."""
        return self.r_hat < standard.r_hat and self.effective_size >= standard.effective_size


TRUSTED = Convergence(r_hat=1.05, effective_size=100)  # to call a run converged


@dataclass(frozen=True)
class FitStats:
    """How an engine's run went."""

    converged: bool
    iterations: int  # in all or, for a sampler, in each chain
    objective: np.ndarray = field(default_factory=lambda: np.zeros(0))  # an optimiser's, at each iteration
    convergence: Convergence | None = None  # a sampler's
    diverging: np.ndarray | None = None  # from NUTS, (chain, draw)


@dataclass(frozen=True)
class Posterior:
    """What is known of a model's parameters after a fit. Arrays have no padding, and go by the program's site names.

    Attributes
    ----------
    estimate
        The posterior means or, after EM, the mode.
    stats
        How the run went.
    variational
        The parameters of the variational factors, after VI.
    draws
        A sampler's draws.
    """

    estimate: dict[str, np.ndarray]
    stats: FitStats
    variational: dict[str, np.ndarray] | None = None
    draws: Draws | None = None


def pooled(draws: Any) -> Any:
    """Arrays (chain, draw, …) with those two axes merged into one."""
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:]), draws)
