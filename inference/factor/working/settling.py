"""What given parameters say about rows that aren't Normal: their working cells, their scores and their densities."""

from typing import NamedTuple

import numpy as np

from multistudy.inference.factor.backend.sources import Source, split_by_study
from multistudy.inference.factor.e_step import Rows, Scores, infer_scores
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import StudyParameters
from multistudy.inference.factor.working.base import (
    Beliefs,
    Cells,
    CellUpdates,
    WorkingCells,
    row_weights,
    sum_by_study,
)
from multistudy.inference.factor.working.counts import CountUpdates
from multistudy.inference.factor.working.intervals import CensoredUpdates
from multistudy.inference.factor.working.ordinal import OrdinalUpdates
from multistudy.models.base import Observations
from multistudy.models.likelihoods import Constants, CountLikelihood

MOST_ROUNDS = 60
UNDAMPED_ROUNDS = 8
SETTLED = 1e-5  # the largest change in a score, in its prior's standard deviations


def updates_with(constants: Constants) -> CellUpdates:
    """The updates of the likelihood that has these `constants`. Censored Normal cells have none."""
    if constants is None:
        return CensoredUpdates()
    return CountUpdates(constants) if isinstance(constants, CountLikelihood) else OrdinalUpdates(constants)


def cells_of(rows: Observations, constants: Constants) -> Cells | None:
    """The `rows` with the updates of a likelihood with these `constants`, unless they are plain Normal rows."""
    if constants is None and (rows.censored is None or not (rows.censored & rows.mask).any()):
        return None
    return Cells(rows, updates_with(constants))


class Settled(NamedTuple):
    """Some rows of one study, under given parameters."""

    cells: WorkingCells
    beliefs: Beliefs
    scores: Scores


def infer(rows: Observations, cells: WorkingCells, parameters: StudyParameters) -> Settled:
    """The E-step for the working `cells` of one study's `rows`, and what it says of each cell."""
    design = np.c_[np.ones(len(rows.x)), rows.covariates]
    scores = infer_scores(Rows(cells.response, design, cells.weight), parameters)
    regressors = np.c_[design, scores.mean]
    loadings = np.asarray(parameters.mean[design.shape[1] :])
    k, m = np.tril_indices(len(loadings))
    variance = np.asarray(scores.covariance[:, k, m] * (2 - (k == m)) @ (loadings[k] * loadings[m]))
    precision = np.broadcast_to(parameters.precision, rows.x.shape)
    beliefs = Beliefs(regressors @ parameters.mean, variance.clip(0), regressors**2 @ parameters.variance, precision)
    return Settled(cells, beliefs, scores)


def settle(updates: CellUpdates, rows: Observations, parameters: StudyParameters) -> Settled:
    """Refresh the working cells of one study's `rows` until their scores stop changing."""
    current = infer(rows, updates.start(rows), parameters)
    cells = current.cells._replace(origin=current.beliefs.mean)
    for number in range(MOST_ROUNDS):
        better = updates.approximate(rows, current.beliefs, cells)
        # All of a row's cells move at once, and a few rows would swing to and fro.
        cells = better if number < UNDAMPED_ROUNDS else cells.towards(better, 0.5)
        before = current.scores.mean
        current = infer(rows, cells, parameters)
        if np.max(np.abs(current.scores.mean - before), initial=0.0) < SETTLED:
            break
    return current


def log_density(updates: CellUpdates, rows: Observations, settled: Settled, parameters: StudyParameters) -> np.ndarray:
    """Each row's log probability under `parameters` with no variances, with its scores integrated out.

    It is that of the working cells, which is exact, plus what each cell's likelihood differs from its stand-in's by.
    """
    cells, beliefs, scores = settled
    known = np.c_[np.ones(len(rows.x)), rows.covariates] @ parameters.mean[: 1 + rows.covariates.shape[1]]
    squares = (cells.weight * (cells.response - known) ** 2) @ parameters.precision
    log_determinant = scores.log_det_precision
    if parameters.score_precision is not None:
        log_determinant = log_determinant - np.linalg.slogdet(parameters.score_precision).logabsdet
    working = ((scores.information * scores.mean).sum(1) - squares - log_determinant) / 2
    return working + updates.log_scale(rows, beliefs, cells).sum(1)


def working_source(source: Source, rows: Observations, cells: WorkingCells, worth: np.ndarray) -> Source:
    """The `source` of some `rows`, with their working `cells`, each of this `worth`, in their place."""
    weights = row_weights(rows)
    # Summing what is lacking leaves a complete variable's count exactly as it was.
    lacking = sum_by_study(weights * (1 - worth), rows.study, len(source.sizes))
    return source.with_rows(cells.as_rows(rows))._replace(counts=(source.counts - lacking).clip(0))


def settled_cells(rows: Observations, posterior: FactorPosterior) -> tuple[WorkingCells, Beliefs]:
    """The working cells that suit a `posterior`, for `rows` of any of its studies; and what it believes of them."""
    updates = updates_with(posterior.cells)
    settled = [
        (own, settle(updates, rows.take(own), posterior.of_study(study)))
        for study, pieces in split_by_study(rows.study, rows.x.shape[1])
        for own in pieces
    ]
    cells = WorkingCells(*joined([(own, part.cells) for own, part in settled]))
    return cells, Beliefs(*joined([(own, part.beliefs) for own, part in settled]))


def settled_source(source: Source, rows: Observations, posterior: FactorPosterior) -> Source:
    """The `source` of some `rows`, with the working cells that suit a `posterior` in their place."""
    cells, beliefs = settled_cells(rows, posterior)
    return working_source(source, rows, cells, updates_with(posterior.cells).worth(beliefs, cells))


def joined(parts: list[tuple[np.ndarray, tuple[np.ndarray, ...]]]) -> list[np.ndarray]:
    """Arrays for all the rows, from `parts` that each have some rows' positions and their arrays."""
    order = np.argsort(np.concat([positions for positions, _ in parts]))
    return [np.concat(arrays)[order] for arrays in zip(*(arrays for _, arrays in parts), strict=True)]
