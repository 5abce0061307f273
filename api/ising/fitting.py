"""From a table to fitted Ising graphs."""

import numpy as np

from multistudy.data import DataError, Studies
from multistudy.data.answers import binary
from multistudy.data.errors import listing
from multistudy.inference.ising import arrange, fit_gibbs, fit_nuts, fit_vi
from multistudy.inference.options import Options
from multistudy.ising.results import GraphFit
from multistudy.models import MultiIsing
from multistudy.models.binary import MAX_EXACT
from multistudy.models.ising import MAX_GROUPS

ISING_METHODS = {"gibbs": fit_gibbs, "vi": fit_vi, "nuts": fit_nuts}
MAX_ITEMS = 500
MAX_PATTERNS = 2**26  # edges × 2^groups, the size of the largest array
MAX_NUTS = 2000  # edges × groups: NUTS evaluates the whole model for each, in every step


def fit_graphs(model: MultiIsing, data: Studies, method: str, options: Options) -> GraphFit:
    z, signed = _checked(model, data, method)
    answers = arrange(z, data.study, np.random.default_rng(options.seed))
    return GraphFit(data, method, options, model, signed, ISING_METHODS[method](model, answers, options))


def _checked(model: MultiIsing, data: Studies, method: str) -> tuple[np.ndarray, np.ndarray]:
    """The answers as 0/1 and which items were −1/+1, if the model can take these data."""
    groups, items = len(data.studies), len(data.variables)
    edges, exact = items * (items - 1) // 2, model.is_exact(items)
    if data.design.shape[1] or data.transform:
        raise DataError("MultiIsing takes no covariates and no transform. Groups can stand in for a covariate.")
    z, signed = binary(data.x, data.variables)
    missing = np.isnan(z)
    silent = np.bincount(data.study, ~missing.all(1), groups) == 0
    if not 2 <= items <= MAX_ITEMS:
        raise DataError(f"A graph needs 2 to {MAX_ITEMS} items, not {items:,}.")
    if groups > MAX_GROUPS:
        raise DataError(f"There can be at most {MAX_GROUPS} groups, not {groups:,}. Merge some.")
    if edges << groups > MAX_PATTERNS:
        raise DataError(f"{items} items in {groups} groups need too much memory. Use fewer of either.")
    if exact and items > MAX_EXACT:
        raise DataError(f"The exact likelihood takes at most {MAX_EXACT} items, not {items}. Use 'pseudo'.")
    if silent.any():
        raise DataError(f"These groups have no answers: {listing(data.studies[silent])}. Leave them out.")
    if missing.all(0).any():
        raise DataError(f"These items have no answers: {listing(data.variables[missing.all(0)])}. Ignore them.")
    if method == "nuts" and edges * groups > MAX_NUTS:
        raise DataError(f"'nuts' takes at most {MAX_NUTS:,} edges over all groups. Use 'gibbs'.")
    if method == "nuts" and not exact and missing[~missing.all(1)].any():
        raise DataError("With missing answers, 'nuts' needs the exact likelihood. Use 'gibbs'.")
    return z, signed
