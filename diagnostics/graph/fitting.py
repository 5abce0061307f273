"""From a table to fitted graphs."""

import math

import jax
import numpy as np

from multistudy.data import DataError, Studies
from multistudy.data.answers import binary
from multistudy.data.errors import listing
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.graph.support import assess
from multistudy.inference.compiling import float64
from multistudy.inference.graph.engines import fit_gibbs, fit_nuts, fit_vi
from multistudy.inference.graph.responses import arrange
from multistudy.inference.options import Options
from multistudy.models.distributions.ising import MAX_EXACT
from multistudy.models.graph import MAX_GROUPS, MultiIsing

METHODS = {"gibbs": fit_gibbs, "vi": fit_vi, "nuts": fit_nuts}  # the first is the default
MAX_ITEMS = 500
MAX_PATTERNS = 2**26  # edges × 2^groups, the size of the largest array
MAX_NUTS = 2000  # edges × groups: NUTS evaluates the whole model for each, in every step


def fit_graphs(model: MultiIsing, data: Studies, method: str, options: Options) -> GraphResult:
    """Fit `model` by one of the `METHODS`, or raise a `DataError` if it can't take the `data`."""
    if data.design.shape[1] or data.transform.name:
        raise DataError("MultiIsing takes no covariates and no transform. Groups can stand in for a covariate.")
    z, signed = binary(data.x, data.variables)
    _require_size(model, data, method)
    missing = _require_answers(model, data, method, np.isnan(z))

    responses = arrange(z, data.study, np.random.default_rng(options.seed))
    with float64():
        posterior, responses = METHODS[method](model, responses, options)
    responses = jax.tree.map(np.asarray, responses)
    support = assess(z, data.study, len(data.studies))
    sizes = data.sizes.to_numpy()
    return GraphResult(model, method, options, data, sizes, posterior, responses, signed, support, missing)


def _most_items(edges: int) -> int:
    """The most items that have no more pairs than `edges`."""
    return (1 + math.isqrt(1 + 8 * edges)) // 2


def _require_size(model: MultiIsing, data: Studies, method: str) -> None:
    groups = len(data.studies)
    items = len(data.variables)
    if not 2 <= items <= MAX_ITEMS:
        raise DataError(f"A graph needs 2 to {MAX_ITEMS} items, not {items:,}.")
    if groups > MAX_GROUPS:
        raise DataError(f"There can be at most {MAX_GROUPS} groups, not {groups:,}. Merge some.")
    most = _most_items(MAX_PATTERNS >> groups)
    if items > most:
        raise DataError(f"With {groups} groups there can be at most {most} items, not {items}. Use fewer of either.")
    if model.is_exact(items) and items > MAX_EXACT:
        raise DataError(f"The exact likelihood takes at most {MAX_EXACT} items, not {items}. Use 'pseudo'.")
    if method == "nuts" and items > _most_items(MAX_NUTS // groups):
        raise DataError(
            f"'nuts' takes at most {MAX_NUTS:,} edges over all groups, which here is "
            f"{_most_items(MAX_NUTS // groups)} items, not {items}. Use 'gibbs'."
        )


def _require_answers(model: MultiIsing, data: Studies, method: str, missing: np.ndarray) -> int:
    """How many answers are `missing` from the rows that have any, if the engine can do without them."""
    answered = ~missing.all(1)
    silent = np.bincount(data.study, answered, len(data.studies)) == 0
    if silent.any():
        raise DataError(f"These groups have no answers: {listing(data.studies[silent])}. Leave them out.")
    unanswered = np.flatnonzero(missing.all(0))
    if len(unanswered):
        raise DataError(f"These items have no answers: {listing(data.variables[unanswered])}. Ignore them.")
    if method == "nuts" and missing[answered].any() and not model.is_exact(len(data.variables)):
        raise DataError("With missing answers, 'nuts' needs the exact likelihood. Use 'gibbs'.")
    return int(missing[answered].sum())
