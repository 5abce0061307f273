"""A fitted factor model, on the standardised scale: what it says about rows, and its NumPyro guide."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from ...models import FactorModel
from .rows import Table
from .scores import Scores, infer_scores
from .state import SHARED, SITES, State, priors_of
from .steps import Step

CHUNK = 4096  # rows at a time, which bounds the per-row covariances of incomplete data


@dataclass(frozen=True)
class Solution:
    """Where an engine stopped. `point` says whether it is an estimate (EM) or a distribution (VI)."""

    model: FactorModel
    point: bool
    step: Step
    trace: np.ndarray  # the objective at each iteration since the ranks were settled
    iterations: int  # in all
    converged: bool
    parameters: int  # free parameters, as AIC and BIC count them
    full: tuple[int, ...]  # the blocks that have as many factors as were allowed

    @property
    def state(self) -> State:
        """The state whose objective ends the trace."""
        return self.step.origin if self.point else self.step.safe

    def inclusion(self, index: int) -> list[np.ndarray]:
        """The slab probabilities of the columns of a block, for each of its copies."""
        block = self.state.blocks[index]
        sweep = self.step.sweeps.get(index)
        return block._replace(mean=sweep.inclusion if sweep else block.mean).columns()

    def scores(self, table: Table) -> np.ndarray:
        """The posterior means of (f, l), with zeros in the columns that a study doesn't use."""
        result = np.zeros((len(table.x), self.state.spans[-1].stop - self.state.spans[SHARED].start))
        for s, rows, cells, design, observed in _pieces(table):
            result[rows] = infer_scores(cells, design, observed, *self.state.of_study(s)).mean
        return result

    def log_density(self, table: Table) -> np.ndarray:
        """The density of each row's observed cells, under the Normal with the predictive mean and covariance."""
        result, known = np.zeros(len(table.x)), self.state.spans[SHARED].start
        for s, rows, cells, design, observed in _pieces(table):
            mean, variance, precision = self.state.of_study(s)
            if not self.point:
                # Doubt about the weights and the noise adds to each variable's own variance.
                shape, rate = self.step.noise.shape[s], self.step.noise.rate[s]
                precision = 1 / (rate / (shape - 1).clip(0.5) + variance.sum(0))
            scores = infer_scores(cells, design, observed, mean, np.zeros_like(mean), precision)
            residual = cells - design @ mean[:known] - scores.mean @ mean[known:]
            terms = residual**2 * precision - np.log(precision / (2 * math.pi))
            terms = terms.sum(1, where=True if observed is None else observed)
            result[rows] = -(terms + (scores.mean**2).sum(1) + scores.log_precision) / 2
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
        origin = self.step.origin
        scores = _score_beliefs(origin, table)

        def guide(*_args: Any, **_keywords: Any) -> None:
            for index, prior in enumerate(priors_of(self.model)):
                block, name = origin.blocks[index], SITES[index]
                if block.active.any():
                    sweep, given = (self.step.sweeps[index], prior.conditional(block.hyper, block.active, False))
                    hyper, given, a, b = _in_use((block.hyper, given, sweep.a, sweep.b), block.active)
                    with numpyro.plate(f"{name}_column", len(a)):
                        prior.guide(name, hyper)
                        given.guide(name, a, b)
            with numpyro.plate("study", len(origin.precision)):
                numpyro.sample("precision", dist.Gamma(*self.step.noise).to_event(1))
            if scores.mean.size:
                with numpyro.plate("row", len(table.x)):
                    numpyro.sample("scores", dist.MultivariateNormal(scores.mean, scores.covariance))

        return guide


def _in_use(tree: Any, active: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[active], tree)


def _score_beliefs(state: State, table: Table) -> Scores:
    """Each row's belief about the scores that the program has: the shared ones, then the most specific ones."""
    shared, specific = state.ranks
    used = np.r_[:shared, state.blocks[SHARED].mean.shape[1] + np.arange(max(specific))]
    beliefs = Scores(
        np.zeros((len(table.x), len(used))), np.zeros((len(table.x), len(used), len(used))), np.zeros(len(table.x))
    )
    for s, rows, cells, design, observed in _pieces(table):
        scores = infer_scores(cells, design, observed, *state.of_study(s))
        beliefs.mean[rows], beliefs.covariance[rows] = (scores.mean[:, used], scores.covariance[:, used][..., used])
    return beliefs


def _pieces(table: Table) -> Iterator[tuple[Any, ...]]:
    """Rows of one study at a time: the study, their positions, and their x, design and observed cells."""
    x, study, covariates = table
    for s in np.unique(study):
        own = np.flatnonzero(study == s)
        for rows in np.array_split(own, -(-len(own) // CHUNK)):
            cells, design = x[rows], np.c_[np.ones(len(rows)), covariates[rows]]
            missing = np.isnan(cells)
            cells[missing] = 0
            yield s, rows, cells, design, ~missing if missing.any() else None
