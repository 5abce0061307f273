"""A fitted factor model, on the standardised scale: what it says about rows, and its NumPyro guide."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.inference.chains import Mixing
from multistudy.inference.factor.scores import infer_scores, log_density
from multistudy.inference.factor.sources import Source, Table, pieces
from multistudy.inference.factor.state import SHARED, SITES, State, priors_of
from multistudy.models import FactorModel
from multistudy.models.arrays import Array
from multistudy.models.beliefs import Gamma


class Approximation(NamedTuple):
    """What the variational factors are made from."""

    origin: State  # what the scores were updated from, with the hyperparameters that the weights met
    evidence: dict[int, tuple[Array, Array]]  # for each block with columns, the likelihood's a and b
    noise: Gamma


class Sampled(NamedTuple):
    """How a sampler's run went."""

    mixing: Mixing
    diverging: np.ndarray | None = None  # from NUTS, (chain, draw)
    stuck: bool = False  # whether NUTS failed to cross between spike and slab


@dataclass(frozen=True)
class Solution:
    """Where an engine stopped: an estimate (EM), an `approximation` (VI), or the moments of what was `sampled`."""

    model: FactorModel
    state: State
    included: dict[int, Array]  # for each block with columns, the slab probabilities
    gram: Array  # (S, M, M): Σ_i E uu'
    trace: np.ndarray  # the objective at each iteration since the ranks were settled
    iterations: int  # in all or, for a sampler, in each chain
    converged: bool
    parameters: int  # free parameters, as AIC and BIC count them
    full: tuple[int, ...]  # the blocks that have as many factors as were allowed
    approximation: Approximation | None = None
    sampled: Sampled | None = None

    @property
    def point(self) -> bool:
        return self.approximation is None and self.sampled is None

    def inclusion(self, index: int) -> list[np.ndarray]:
        """The slab probabilities of the columns of a block, for each of its copies."""
        block = self.state.blocks[index]
        return block._replace(mean=self.included.get(index, block.mean)).columns()

    def row_bytes(self, source: Source) -> int:
        """The memory that the rows' likelihoods and shared scores add to a draw."""
        return 8 * len(source.study) * (1 + self.state.ranks[0])

    def scores(self, table: Table) -> np.ndarray:
        """The posterior means of (f, l), with zeros in the columns that a study doesn't use."""
        result = np.zeros((len(table.x), self.state.spans[-1].stop - self.state.spans[SHARED].start))
        for s, rows, x, design, observed in pieces(table):
            result[rows] = infer_scores(x, design, observed, *self.state.of_study(s)).mean
        return result

    def log_density(self, table: Table) -> np.ndarray:
        """The density of each row's observed cells, under the Normal with the predictive mean and covariance."""
        result = np.zeros(len(table.x))
        for s, rows, x, design, observed in pieces(table):
            mean, variance, precision = self.state.of_study(s)
            # Doubt about the weights and the noise adds to each variable's own variance.
            shape = self.approximation.noise.shape[s] if self.approximation else np.inf
            precision = 1 / (1 / precision / np.maximum(1 - 1 / shape, 0.5 / shape) + variance.sum(0))
            result[rows] = log_density(x, design, observed, mean, precision)[0]
        return result

    def arguments(self, table: Table) -> dict[str, Any]:
        """The keywords with which the model's program, and `guide`, describe these data."""
        shared, specific = self.state.ranks
        x, study, covariates = table
        missing = np.isnan(x)
        return {
            "study": study,
            "covariates": covariates,
            "x": np.where(missing, 0.0, x),
            "observed": ~missing if missing.any() else None,
            "variables": x.shape[1],
            "shared": shared,
            "specific": specific,
        }

    def guide(self, table: Table) -> Any:
        """The variational approximation as a NumPyro guide for the explicit program on these data."""
        assert self.approximation is not None
        origin, evidence, noise = self.approximation
        means, covariances = _score_beliefs(origin, table)

        def guide(*_args: Any, **_keywords: Any) -> None:
            for index, prior in enumerate(priors_of(self.model)):
                block, name = origin.blocks[index], SITES[index]
                if block.active.any():
                    given = prior.conditional(block.hyper, block.active, False)
                    hyper, given, (a, b) = _in_use((block.hyper, given, evidence[index]), block.active)
                    with numpyro.plate(f"{name}_column", len(a)):
                        prior.guide(name, hyper)
                        given.guide(name, a, b)
            with numpyro.plate("study", len(origin.precision)):
                numpyro.sample("precision", dist.Gamma(*noise).to_event(1))
            if means.size:
                with numpyro.plate("row", len(table.x)):
                    numpyro.sample("scores", dist.MultivariateNormal(means, covariances))

        return guide


def _in_use(tree: Any, active: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[active], tree)


def _score_beliefs(state: State, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Each row's belief about the scores that the program has: the shared ones, then the most specific ones."""
    shared, specific = state.ranks
    used = np.r_[:shared, state.blocks[SHARED].mean.shape[1] + np.arange(max(specific))]
    means, covariances = np.zeros((len(table.x), len(used))), np.zeros((len(table.x), len(used), len(used)))
    for s, rows, x, design, observed in pieces(table):
        scores = infer_scores(x, design, observed, *state.of_study(s))
        means[rows], covariances[rows] = scores.mean[:, used], scores.covariance[:, used][..., used]
    return means, covariances
