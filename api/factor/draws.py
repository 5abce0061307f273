"""A factor fit's draws, oriented and in the data's units, as ArviZ's tree."""

import jax
import numpy as np
from numpyro.infer import Predictive
from xarray import DataTree

from ..diagnostics.idata import FEATURE, Labelled, to_tree
from ..inference.factor import EFFECTS, MEANS, SHARED, SITES, SPECIFIC
from .results import FactorFit, standardised

MOST_DRAWS, FEWEST_DRAWS = 1000, 50
MOST_VALUES = 2**25  # 256 MB: large fits get fewer draws


def _sites(fit: FactorFit) -> dict[str, np.ndarray]:
    """Draws of the program's sites, on the standardised scale; for EM, the estimate as one draw."""
    state, rank = fit.solution.state, fit.solution.state.ranks[0]
    sites = {name: np.vstack(block.columns()) for name, block in zip(SITES, state.blocks, strict=True)}
    sites["precision"] = np.asarray(state.precision)
    if fit.solution.point:
        sites["scores"] = fit.solution.scores(standardised(fit.data, fit.scaling))[:, :rank]
        return {name: value[None] for name, value in sites.items()}
    sites["scores"] = np.zeros((len(fit.data.x), rank + max(state.ranks[1])))
    draws = int(np.clip(MOST_VALUES // sum(value.size for value in sites.values()), FEWEST_DRAWS, MOST_DRAWS))
    with jax.enable_x64(True):
        drawn = jax.jit(Predictive(fit.guide, num_samples=draws, return_sites=list(sites)))(jax.random.key(fit.seed))
    return {name: np.asarray(drawn.get(name, np.zeros((draws, *value.shape)))) for name, value in sites.items()}


def to_idata(fit: FactorFit) -> DataTree:
    """One chain of independent draws. They come from one mode, so one orientation aligns them all."""
    sites, data, scaling = _sites(fit), fit.data, fit.scaling
    (shared,), specific = fit.factors(SHARED), fit.factors(SPECIFIC)
    turn, own_names = shared.turn[:, : len(shared.names)], max((own.names for own in specific), key=len)

    # A study with fewer factors than the most has zeros in the other columns.
    own_loadings = np.zeros((len(sites["precision"]), len(specific), len(own_names), len(data.variables)))
    ends = np.cumsum([len(own.names) for own in specific])
    for s, (own, drawn) in enumerate(zip(specific, np.split(sites[SITES[SPECIFIC]], ends[:-1], 1), strict=True)):
        own_loadings[:, s, : len(own.names)] = scaling.restore(own.turn[:, : len(own.names)] @ drawn)

    means, effects = sites[SITES[MEANS]], sites[SITES[EFFECTS]]
    noise = scaling.restore(1 / sites["precision"]) * scaling.spread
    by_variable = {
        "loadings": (scaling.restore(turn @ sites[SITES[SHARED]]), "factor"),
        "coefficients": (np.where(scaling.estimable, scaling.coefficients(effects), np.nan), "covariate"),
        "means": (scaling.means(means, effects, data), "study"),
        "noise": (noise, "study"),
    }
    posterior = {name: Labelled(value.mT[None], (FEATURE, dim)) for name, (value, dim) in by_variable.items()}
    posterior["specific_loadings"] = Labelled(own_loadings.mT[None], ("study", FEATURE, "specific_factor"))
    posterior["scores"] = Labelled(sites["scores"][None, ..., : len(turn)] @ turn.T, ("row", "factor"))
    constants = {
        "study_index": Labelled(data.study, ("row",)),
        "covariates": Labelled(data.design.to_numpy(), ("row", "covariate")),
    }
    return to_tree(
        {
            "posterior": posterior,
            "observed_data": {"x": Labelled(data.x, ("row", FEATURE))},
            "constant_data": constants,
        },
        {
            "row": data.index,
            FEATURE: data.variables,
            "study": data.studies,
            "covariate": data.design.columns,
            "factor": shared.names,
            "specific_factor": own_names,
        },
        {"model": repr(fit.model), "method": fit.method},
    )
