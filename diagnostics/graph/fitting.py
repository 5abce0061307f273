"""From a table to fitted graphs."""

import math
from dataclasses import replace

import jax
import numpy as np

from multistudy.data import DataError, Studies
from multistudy.data.errors import listing
from multistudy.diagnostics.graph.preprocessing import Preprocessing
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.graph.support import assess
from multistudy.inference.compiling import float64
from multistudy.inference.graph.engines import fit_gibbs, fit_nuts, fit_vi
from multistudy.inference.graph.responses import Responses, arrange
from multistudy.inference.options import Options
from multistudy.models.distributions.pairwise import MAX_STATES
from multistudy.models.graph import MAX_GROUPS, MultiIsing

METHODS = {"gibbs": fit_gibbs, "vi": fit_vi, "nuts": fit_nuts}  # the first is the default
MAX_ITEMS = 500
MAX_PATTERNS = 2**26  # edges × 2^groups, the size of the largest array
MAX_NUTS = 2000  # edges × groups: NUTS evaluates the whole model for each, in every step


def fit_graphs(model: MultiIsing, data: Studies, method: str, options: Options) -> GraphResult:
    """Fit `model` by one of the `METHODS`, or raise a `DataError` if it can't take the `data`.

    "vi" fits only the plain model, and the result's model says so.
    """
    if data.transform.name:
        raise DataError("MultiIsing models answers as they are. Leave out the transform.")
    model = replace(model, plain=True) if method == "vi" else model
    _require_size(data, method)
    _require_answers(data)
    preprocessing = Preprocessing.learn(data, model.ordinal)
    rows = preprocessing.observations(data)
    responses = arrange(rows, preprocessing.item_levels, np.random.default_rng(options.seed))
    _require_likelihood(model, responses, method)

    with float64():
        posterior, responses = METHODS[method](model, responses, options)
    return GraphResult(
        model,
        method,
        options,
        data,
        data.sizes.to_numpy(),
        posterior,
        responses=jax.tree.map(np.asarray, responses),
        preprocessing=preprocessing,
        support=assess(rows.x, data.study, len(data.studies), preprocessing.levels > 2),
        missing=0 if responses.missing is None else int(responses.missing.sum()),
        effective_sizes=None if data.weight is None else np.asarray(responses.counts).sum(0),
    )


def _most_items(edges: int) -> int:
    """The most items that have no more pairs than `edges`."""
    return (1 + math.isqrt(1 + 8 * edges)) // 2


def _require_size(data: Studies, method: str) -> None:
    groups = len(data.studies)
    items = len(data.variables)
    if not 2 <= items <= MAX_ITEMS:
        raise DataError(f"A graph needs 2 to {MAX_ITEMS} items, not {items:,}.")
    if groups > MAX_GROUPS:
        raise DataError(f"There can be at most {MAX_GROUPS} groups, not {groups:,}. Merge some.")
    most = _most_items(MAX_PATTERNS >> groups)
    if items > most:
        raise DataError(f"With {groups} groups there can be at most {most} items, not {items}. Use fewer of either.")
    if method == "nuts" and items > _most_items(MAX_NUTS // groups):
        raise DataError(
            f"'nuts' takes at most {MAX_NUTS:,} edges over all groups, which here is "
            f"{_most_items(MAX_NUTS // groups)} items, not {items}. Use 'gibbs'."
        )


def _require_answers(data: Studies) -> None:
    answered = ~np.isnan(data.x)
    counted = answered.any(1) * (1 if data.weight is None else data.weight)
    silent = np.bincount(data.study, counted, len(data.studies)) == 0
    if silent.any():
        raise DataError(f"These groups have no answers: {listing(data.studies[silent])}. Leave them out.")
    unanswered = np.flatnonzero(~answered.any(0))
    if len(unanswered):
        raise DataError(f"These items have no answers: {listing(data.variables[unanswered])}. Ignore them.")


def _require_likelihood(model: MultiIsing, responses: Responses, method: str) -> None:
    if not responses.is_exact(model):
        if method == "nuts" and responses.missing is not None:
            raise DataError("With missing answers, 'nuts' needs the exact likelihood and no covariates. Use 'gibbs'.")
    elif responses.covariates is not None:
        raise DataError("The exact likelihood takes no covariates, as each row would need its own sum. Use 'pseudo'.")
    elif math.prod(responses.levels) > MAX_STATES:
        raise DataError(
            f"The exact likelihood takes at most 20 items that are binary, or {MAX_STATES:,} patterns of answers, and "
            f"these {len(responses.levels)} items have more. Use 'pseudo'."
        )
