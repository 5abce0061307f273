"""Standardised Normal rows that resemble other data, for the methods that know only Normal rows.

Starting values come from their spectrum, and factors are named by resampling them. They depend on no fit, so a factor
that a fit has invented doesn't show in them. But skewed items make factors of their own there, so for naming the
factors of ordinal answers, draws of the latent values take their place.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import stats

from multistudy.inference.factor.backend.sources import Source, split_by_study
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import EFFECTS, LOADINGS, MEANS, SHARED, SPECIFIC, StudyParameters
from multistudy.inference.factor.working.base import Cells, row_weights, sum_by_study
from multistudy.inference.factor.working.ordinal import OrdinalUpdates
from multistudy.inference.factor.working.settling import settle, settled_cells
from multistudy.models.base import Observations
from multistudy.models.likelihoods import OrdinalLikelihood

SEED = 0  # of the latent values' draws. It is not the user's, which must not change the named factors.


def on_gaussian_scale(cells: Cells) -> Observations:
    """The rows of some `cells`, as standardised Normal data would look.

    They are the first working responses, each times the root of its weight, less the studies' means and the
    covariates' effects, and over their standard deviations.
    """
    rows, updates = cells
    first = updates.start(rows)
    weights = row_weights(rows)
    studies = rows.study.max() + 1
    evening = first.weight if rows.censored is None else rows.mask  # a censored cell's response is no noisier
    information = weights * evening
    means = sum_by_study(information * first.response, rows.study, studies)
    means /= sum_by_study(information, rows.study, studies).clip(1e-300)
    x = (first.response - means[rows.study]) * np.sqrt(evening)
    x -= rows.mask * (rows.covariates @ np.linalg.lstsq(rows.covariates, x)[0])
    x /= np.sqrt((weights * x**2).sum(0) / weights.sum(0).clip(1e-300)).clip(1e-12)
    return Observations(np.where(rows.mask, x, np.nan), rows.study, rows.covariates, rows.weight)


def resembling(source: Source, cells: Cells | None) -> Source:
    """The `source` of some `cells`, with their rows `on_gaussian_scale`."""
    return source if cells is None else source.with_rows(on_gaussian_scale(cells))


def as_of_those_rows(posterior: FactorPosterior, cells: Cells | None) -> FactorPosterior:
    """A `posterior` of counts or ordinal answers, as it describes their rows `on_gaussian_scale`. Others stay."""
    if cells is None or posterior.cells is None:
        return posterior
    working, beliefs = settled_cells(cells.rows, posterior)
    weights = row_weights(cells.rows)
    noise = weights.sum(0) / (weights * working.weight * beliefs.precision).sum(0)
    estimate = posterior.estimate
    sizes = posterior.gram[:, 0, 0]
    of_specific = sizes[posterior.structure.owner] @ estimate[SPECIFIC] ** 2 / sizes.sum()
    variance = noise + (estimate[SHARED] ** 2).sum(0) + of_specific

    changed = {name: estimate[name] / np.sqrt(variance) for name in LOADINGS}
    changed |= {name: np.zeros(estimate[name].shape) for name in (MEANS, EFFECTS)}
    changed["precision"] = np.tile(variance / noise, (len(sizes), 1))
    doubt = {name: values / variance for name, values in posterior.variance.items()}
    return replace(posterior, estimate=estimate | changed, variance=doubt, cells=None)


def for_naming(posterior: FactorPosterior, source: Source, cells: Cells | None) -> tuple[FactorPosterior, Source]:
    """A `posterior` and Normal rows that go with it, given the `source` that resembles its `cells`.

    An answer tells only a share of what its latent value would. So only that share of the rows is drawn, and resampling
    them varies about as much as resampling all the answers would.
    """
    if cells is None or not isinstance(posterior.cells, OrdinalLikelihood):
        return as_of_those_rows(posterior, cells), source
    updates = OrdinalUpdates(posterior.cells)
    rng = np.random.default_rng(SEED)
    # Sorting makes the draws independent of the rows' order.
    rows = cells.rows.take(np.argsort(np.nansum(source.whole().x ** 2, 1), kind="stable"))
    rows = rows.take(np.flatnonzero(rows.mask.any(1)))
    parts = [
        _drawn_share(updates, rows.take(own), posterior.of_study(study), rng)
        for study, pieces in split_by_study(rows.study, rows.x.shape[1])
        for own in pieces
    ]
    centred = {name: np.zeros(posterior.estimate[name].shape) for name in (MEANS, EFFECTS)}
    return replace(posterior, estimate=posterior.estimate | centred, cells=None), Source.of(Observations.joined(parts))


def _drawn_share(
    updates: OrdinalUpdates, rows: Observations, parameters: StudyParameters, rng: np.random.Generator
) -> Observations:
    """Latent values less their means and effects, for as many of one study's `rows` as their answers are worth."""
    working, _, scores = settle(updates, rows, parameters)
    of_design, loadings = np.split(np.asarray(parameters.mean), [1 + rows.covariates.shape[1]])
    signal = np.asarray(scores.draw(rng.standard_normal(scores.mean.shape))) @ loadings
    answered, lower, upper = updates.bounds(rows)
    mean = (signal + np.c_[np.ones(len(signal)), rows.covariates] @ of_design)[answered]
    deviation = np.broadcast_to(parameters.precision**-0.5, signal.shape)[answered]
    standard = stats.truncnorm.ppf(rng.random(len(mean)), (lower - mean) / deviation, (upper - mean) / deviation)
    noise = np.full(signal.shape, np.nan)
    noise[answered] = deviation * standard
    worth = math.ceil(len(signal) * working.weight[answered].mean())
    return rows._replace(x=signal + noise).take(np.linspace(0, len(signal) - 1, worth).astype(int))
