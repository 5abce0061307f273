"""A factor fit's draws: oriented, in the data's units, and laid out as in `idata.posterior`."""

from typing import TYPE_CHECKING

import jax
import numpy as np
from numpyro.infer import Predictive

from multistudy.data import DataError, Studies
from multistudy.data.scaling import Scaling
from multistudy.diagnostics.align import aligned
from multistudy.factor.factors import oriented
from multistudy.factor.rows import source_of, standardised
from multistudy.inference.factor import SHARED, SPECIFIC, Draw, Solution, corrected_draws
from multistudy.inference.factor.draws import laid_out

if TYPE_CHECKING:
    from multistudy.factor.results import FactorFit

Draws = dict[str, np.ndarray]  # (chain, draw, …), with the variables' axis second to last


def estimate(fit: "FactorFit") -> Draws:
    """The fit's own estimate, as one draw."""
    state = fit.solution.state
    draw = Draw(tuple(block.mean[None, None] for block in state.blocks), state.precision[None, None])
    return in_units(draw, fit.solution, fit.scaling, fit.data)


def corrected(fit: "FactorFit") -> Draws:
    """The draws of a variational fit."""
    if not fit.data.in_memory:
        raise DataError("Draws, and so intervals and `idata`, need the rows in memory. Fit a sample for those.")
    with jax.enable_x64(True):
        draws = corrected_draws(fit.solution, source_of(fit.data, fit.scaling), fit.options)
    return in_units(aligned(draws, fit.solution.state), fit.solution, fit.scaling, fit.data)


def in_units(draws: Draw, solution: Solution, scaling: Scaling, data: Studies) -> Draws:
    """`draws` must be aligned with `solution`. A study with fewer factors than the most has zeros in the others."""
    means, effects, *loadings = draws.weights
    coefficients = scaling.coefficients(effects[:, :, 0])
    result = {
        "coefficients": coefficients,
        "means": scaling.offset(coefficients, data) + scaling.restore(means[:, :, :, 0]),
        "noise": scaling.restore(1 / draws.precision) * scaling.spread,
    }
    for i, (index, prefix) in enumerate([(SHARED, ""), (SPECIFIC, "specific_")]):
        copies = oriented(solution, index)
        most, copy = max(len(own.names) for own in copies), 0 if index == SHARED else slice(None)
        turns = np.stack([np.pad(own.turn[:, :most], [(0, most - len(own.names)), (0, 0)]) for own in copies])
        result[f"{prefix}loadings"] = scaling.restore(turns @ loadings[i][..., :most, :])[:, :, copy]
        if draws.included:
            included = scaling.widen(abs(turns) @ draws.included[i][..., :most, :])[:, :, copy]
            result[f"{prefix}included"] = included.astype("int8" if draws.included[i].dtype == bool else "float32")
    return {name: np.ascontiguousarray(values.mT) for name, values in result.items()}


def standard(fit: "FactorFit", chosen: tuple[slice | np.ndarray, ...] = ()) -> Draw:
    """The fit's draws, or the `chosen` ones, back on the standardised scale."""
    draws, scaling = {name: values[chosen].mT for name, values in fit.draws.items()}, fit.scaling
    means = scaling.shrink(draws["means"] - scaling.offset(draws["coefficients"], fit.data))
    shared = scaling.effects(draws["coefficients"]), scaling.shrink(draws["loadings"])
    weights = (
        means[..., None, :],
        *(part[..., None, :, :] for part in shared),
        scaling.shrink(draws["specific_loadings"]),
    )
    return Draw(weights, scaling.spread[scaling.modelled] / scaling.shrink(draws["noise"]))


def simulate(
    fit: "FactorFit", draw: Draws, rows: np.ndarray, columns: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """New cells for the training `rows` and `columns`, with new scores, from one `draw`."""
    study, design = fit.data.study[rows], fit.data.design.to_numpy()
    x = (design[rows] - design.mean(0)) @ draw["coefficients"][columns].T
    for s in np.unique(study):
        own, loadings = study == s, np.c_[draw["loadings"][columns], draw["specific_loadings"][s, columns]]
        x[own] += rng.standard_normal((own.sum(), loadings.shape[1])) @ loadings.T
    return x + rng.normal(draw["means"][columns].T[study], np.sqrt(draw["noise"][columns]).T[study])


def prior_draws(fit: "FactorFit", size: int) -> Draws:
    """One chain of independent draws from the program's prior, with the fit's numbers of factors."""
    if fit.model.flat:
        raise ValueError("The flat prior is improper, so it has no draws. Pass prior=False.")
    # Parameters don't depend on the rows, so one for each study will do.
    first = fit.data.subset(np.unique(fit.data.study, return_index=True)[1])
    keywords = fit.solution.arguments(standardised(first, fit.scaling)) | {"x": None, "observed": None}
    with jax.enable_x64(True):
        simulator = Predictive(fit.model.program, num_samples=size)
        sites = jax.jit(lambda key: simulator(key, **keywords))(jax.random.key(fit.options.seed))
    sites = {name: np.asarray(values)[None] for name, values in sites.items()}
    draws = Draw(laid_out(sites, fit.solution.state, (1, size)), sites["precision"])
    return in_units(draws, fit.solution, fit.scaling, fit.data)
