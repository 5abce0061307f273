"""A fit with its factors named: what is settled before the engine runs, what a trial fit changes, and the naming."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from multistudy.inference.factor.engines import ENGINES
from multistudy.inference.factor.naming import chance
from multistudy.inference.factor.naming.named import (
    are_all_strong,
    in_order,
    name_all,
    name_reliable,
    reliability_of,
    with_correlations,
)
from multistudy.inference.factor.naming.rows import SampledRows
from multistudy.inference.factor.naming.strength import Spectrum
from multistudy.inference.factor.posterior import FactorPosterior, Naming
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.rotation import correlations_after, sparser_if_oblique
from multistudy.inference.factor.state import SHARED
from multistudy.inference.factor.updates import has_updates
from multistudy.inference.factor.working.resembling import as_of_those_rows, for_naming
from multistudy.inference.options import SAMPLERS
from multistudy.models.priors.spike_slab import SpikeSlabPrior

FEWEST_TELLING_ROWS = 50  # of a study, for its spectrum to show whether there is a background
CORRELATION_LEVEL = 1e-4  # of the test that the factors are uncorrelated
LEAST_CORRELATION = 0.15  # that is worth another fit


def fit_and_name(problem: Problem, method: str) -> FactorPosterior:
    """Run the engine of this `method`, and name the shared factors."""
    model = problem.model
    if model.is_plain:
        posterior = ENGINES[method](problem)
        naming = name_all(posterior, sparse=False) if model.oblique else None
    else:
        rows = SampledRows.of(problem.source)
        problem, posterior = _fit(_foreseen(problem, rows), method, rows)
        naming = _name(problem, posterior, rows)._replace(dense=problem.model != model)
        # Where naming needed no resampling, that is left until it is asked for, if the rows will be at hand.
        if naming.reliability is None and (problem.source.streams or problem.devices):
            named = naming.rotation @ posterior.estimate[SHARED]
            naming = naming._replace(reliability=reliability_of(posterior, rows, named))
    if naming is not None and (model.oblique or naming.dense):
        naming = with_correlations(naming, posterior, model)
    return replace(posterior, naming=naming)


def _foreseen(problem: Problem, rows: SampledRows) -> Problem:
    """The problem as it must be fitted if the rows show a background."""
    studies = len(problem.source.sizes)
    seeks_specific = problem.model.ranks[1] != 0 and studies > 1
    # Pooled, the studies' own factors would pass for weak shared ones.
    is_one_enough = seeks_specific and np.bincount(rows.study).max() >= FEWEST_TELLING_ROWS
    if not Spectrum.of(rows.of_largest_study() if is_one_enough else rows).has_background:
        return problem
    most_specific = chance.held_out_counts(rows, studies) if seeks_specific else None
    return _densely(problem._replace(has_background=True, most_specific=most_specific))


def _fit(problem: Problem, method: str, rows: SampledRows) -> tuple[Problem, FactorPosterior]:
    """Fit until the result calls for no change to the problem. A sampler is too slow for trials, so VI makes them."""
    if problem.has_background or not has_updates(problem.model.loading_prior):
        return problem, ENGINES[method](problem)
    while True:
        posterior = ENGINES["vi" if method in SAMPLERS else method](problem)
        revised = _revised(problem, posterior, rows)
        if revised is None:
            return problem, ENGINES[method](problem) if method in SAMPLERS else posterior
        problem = revised


def _revised(problem: Problem, trial: FactorPosterior, rows: SampledRows) -> Problem | None:
    """The problem without specific factors that may be chance, or under a dense prior; or None if it can stay."""
    trial = as_of_those_rows(trial, problem.cells)
    confirmed = chance.confirmed_counts(trial, rows)
    if (confirmed < trial.structure.specific).any():
        return problem._replace(most_specific=confirmed)
    is_sparse = isinstance(problem.model.loading_prior, SpikeSlabPrior)
    if is_sparse and (_are_correlated(trial) or _is_cut_short(problem, trial, rows)):
        return _densely(problem)
    return None


def _densely(problem: Problem) -> Problem:
    """The problem with a dense prior in place of a spike and slab."""
    is_sparse = isinstance(problem.model.loading_prior, SpikeSlabPrior)
    return problem._replace(model=problem.model.with_dense_prior()) if is_sparse else problem


def _name(problem: Problem, posterior: FactorPosterior, rows: SampledRows) -> Naming:
    if problem.model.loading_prior.sparse:
        return name_all(posterior, sparse=True)
    needs_resampling = problem.has_background or _is_cut_short(problem, posterior, rows)
    if needs_resampling or not are_all_strong(as_of_those_rows(posterior, problem.cells)):
        of_rows, source = for_naming(posterior, problem.source, problem.cells)
        rows = rows if source is problem.source else SampledRows.of(source)
        naming = name_reliable(of_rows, rows, problem.model.ranks[0], problem.has_background)
        return naming if of_rows is posterior else in_order(naming, posterior.estimate[SHARED])
    return name_all(posterior, sparse=False)


def _is_cut_short(problem: Problem, posterior: FactorPosterior, rows: SampledRows) -> bool:
    """Whether there are more shared factors than the model's bound, so that those within it may be mixtures."""
    bound = problem.model.ranks[0]
    if bound is None:
        return False
    if SHARED in posterior.at_bound:
        return len(Spectrum.of(rows).strength) > bound
    return posterior.structure.shared > bound


def _are_correlated(posterior: FactorPosterior) -> bool:
    """Whether the sparsest form of the shared loadings needs correlated factors, by Bartlett's test of sphericity."""
    count = posterior.structure.shared
    if count < 2:
        return False
    rows = posterior.gram[:, 0, 0].sum()
    information = posterior.gram[:, 0, 0] @ posterior.estimate["precision"]
    rotation = sparser_if_oblique(posterior.estimate[SHARED], information)
    correlation = correlations_after(np.eye(count) if rotation is None else rotation, posterior.score_covariance)
    statistic = -(rows - 1 - (2 * count + 5) / 6) * np.linalg.slogdet(correlation).logabsdet
    is_significant = statistic > chdtri(count * (count - 1) / 2, CORRELATION_LEVEL)
    return bool(is_significant and abs(correlation - np.eye(count)).max() > LEAST_CORRELATION)
