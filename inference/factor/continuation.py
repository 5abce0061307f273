"""Fits that go on from a finished one: with spare columns for prediction, or for one further study."""

from dataclasses import replace
from functools import partial

import numpy as np

from multistudy.inference.factor.backend.padding import empty_state, to_state
from multistudy.inference.factor.backend.rows import local_backend
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.batch_prior import with_batch_effects
from multistudy.inference.factor.cavi import CAVI, TOLERANCE
from multistudy.inference.factor.em import EM
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.search.moves import Limits, limits_of
from multistudy.inference.factor.search.rank_search import RankSearch
from multistudy.inference.factor.state import COMMON, SHARED, SPECIFIC, State
from multistudy.inference.factor.working.resembling import resembling
from multistudy.inference.factor.working.search import with_working_rows
from multistudy.inference.factor.working.settling import cells_of
from multistudy.inference.options import Options
from multistudy.models.base import Observations
from multistudy.models.batch_effects import BatchPrior
from multistudy.models.factor import FactorModel


def with_spare_columns(model: FactorModel, source: Source, known: FactorPosterior, seed: int) -> FactorPosterior:
    """A variational fit continued with more columns, within the model's bounds, for prediction.

    The ELBO understates the evidence for weak factors, and the posterior averages over them where
    the search must say yes or no. Columns that the data don't support shrink away.
    """
    search = RankSearch.begin(CAVI(model, local_backend(source)), Options(seed, max_iterations=500))
    state = search.moves.grow(to_state(known), SHARED, max(8, known.structure.shared // 2))
    state = search.moves.grow(state, SPECIFIC, 2)
    return search.finalize(search.fit_at_fixed_ranks(state, 10 * TOLERANCE), variational=True)


def fit_new_study(
    model: FactorModel,
    rows: Observations,
    known: FactorPosterior,
    seed: int,
    slope: np.ndarray | None = None,
) -> FactorPosterior:
    """One further study's own parameters, with all that the `known` studies share held fixed.

    `slope` (C, p) are the covariates' effects that were taken out of the `rows`. With it, the study gets batch effects.
    """
    room = max(128, 1 << len(rows.x).bit_length())  # so that studies of many sizes compile few passes
    cells = cells_of(rows, known.cells and known.cells.for_a_new_study())
    source = resembling(Source.of(rows), cells)
    backend = local_backend(source, room=room)
    engine = (EM if model.flat else CAVI)(model, backend, fixed=COMMON)
    search = with_working_rows(RankSearch.begin(engine, Options(seed, max_iterations=5000)), source, cells, room)

    # It may have the factors that one of several studies could have, unless the fit knew only one.
    as_if_two = np.repeat(np.asarray(backend.totals.sizes, int), 2)
    least, most = limits_of(model, as_if_two, rows.x.shape[1], 0)[SPECIFIC]
    most = most[:1] * (known.structure.studies > 1)
    least = min(least, int(most[0]))
    search.moves.limits = search.moves.bounds = {SPECIFIC: Limits(least, most)}

    common = to_state(known)
    state = empty_state(backend.totals, np.median(1 / known.estimate["precision"], 0))
    state = state._replace(effects=common.effects, loadings=common.loadings)
    if slope is not None:
        state = _with_own_batch_effects(search, state, known, slope)
    state = search.moves.grow(state, SPECIFIC, least)
    best = search.improve(state, [search.moves.add_specific, partial(search.drop_weakest, SPECIFIC)])
    state = best.state if slope is None else search.with_learned_prior(best, shapes=True)
    best = search.fit_and_prune(state, tolerance=TOLERANCE / 100)
    posterior = search.finalize(best, variational=not known.is_point_estimate)
    return replace(posterior, inclusion=posterior.inclusion | {SHARED: known.inclusion[SHARED]})


def _with_own_batch_effects(search: RankSearch, state: State, known: FactorPosterior, slope: np.ndarray) -> State:
    """The state of a further study, with batch effects that are free of the known studies', under a learned prior."""
    prior = BatchPrior.wide(np.ones(1), slope)._replace(shares=np.zeros((1, 1)))
    precision = known.estimate["precision"][0] if known.batch is None else known.batch.variable_precision
    state = with_batch_effects(state, search.moves.totals, prior, precision)
    return search.with_learned_prior(search.fit_and_prune(state), shapes=not search.moves.limits[SPECIFIC].most.any())
