"""A factor model's draws, between the program's sites and the variables of `idata.posterior`.

The sites are standardised, and have the variables along their last axis. In `idata` the factors are oriented,
values are in the data's units, and the variables lie along the second axis from the end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from multistudy.data.scaling import Scaling
from multistudy.diagnostics.factor.orientation import Factors
from multistudy.diagnostics.result import FEATURE
from multistudy.inference.base import Draws
from multistudy.inference.factor.average_study import PARAMETERS
from multistudy.inference.factor.state import EFFECTS, MEANS, SHARED, SPECIFIC
from multistudy.models.batch_effects import BatchEffects, BatchPrior
from multistudy.models.distributions.intervals import FAR
from multistudy.models.structure import Structure

DIMS = {
    "loadings": (FEATURE, "factor"),
    "background_loadings": (FEATURE, "background_factor"),
    "included": (FEATURE, "factor"),
    "specific_loadings": ("study", FEATURE, "specific_factor"),
    "specific_included": ("study", FEATURE, "specific_factor"),
    "coefficients": (FEATURE, "covariate"),
    "means": (FEATURE, "study"),
    "noise": (FEATURE, "study"),
    "gains": (FEATURE, "study"),
    "thresholds": (FEATURE, "threshold"),
    "effect_scale": ("study",),
    "factor_covariance": ("study", "any_factor", "other_factor"),
    "factor_means": ("study", "factor"),
    "scores": ("row", "factor"),
    "factor_variance": ("factor",),
    "noise_variance": ("study",),
}
ESTIMATE = "none: the only draw is the estimate"
SHORT_RUNS = "short Gibbs runs that start at the variational fit"


class Sample(NamedTuple):
    """A fit's draws. The large ones are kept once, as `idata` has them, since that is also how they are saved."""

    method: str  # how they were made
    parameters: Draws  # the variables of `idata.posterior`
    hyperparameters: Draws  # the sites that have one value for each column of loadings, as they were sampled
    r_hat: float | None = None  # the worst split R-hat that the run saw


def to_parameters(
    sites: Draws, structure: Structure, shared: Factors, specific: Sequence[Factors], scaling: Scaling
) -> Draws:
    """Draws of the `sites`, which are aligned with the factors' estimate, as the variables of `idata.posterior`.

    `named_draws.split` then sets any background apart. A study with fewer factors than the most has zeros
    in the others.
    """
    most = max(structure.specific)
    rotations = np.stack([np.pad(own.rotation, (0, most - len(own.names))) for own in specific])
    coefficients = scaling.coefficients(sites[EFFECTS])
    loadings = shared.rotation @ sites[SHARED]
    batch = BatchEffects.of(sites)
    effect_gains = None if batch is None else np.asarray(batch.effect_gain)
    by_variable = {
        "coefficients": coefficients,
        "means": scaling.adjusted_centre(coefficients, effect_gains) + scaling.to_units(sites[MEANS]),
        "noise": scaling.to_units(1 / sites["precision"]) * scaling.scale,
        "loadings": scaling.to_units(loadings),
        "specific_loadings": scaling.to_units(rotations @ structure.by_study(sites[SPECIFIC])),
    }
    if f"{SHARED}_included" in sites:
        by_variable["included"] = _reordered(shared.rotation, sites[f"{SHARED}_included"], scaling)
    if f"{SPECIFIC}_included" in sites:
        included = structure.by_study(sites[f"{SPECIFIC}_included"])
        by_variable["specific_included"] = _reordered(rotations, included, scaling)
    if "thresholds" in sites:
        by_variable["thresholds"] = scaling.widen(sites["thresholds"].mT, FAR)
    parameters = {}
    if batch is not None:
        by_variable["gains"] = scaling.widen(np.asarray(batch.gain), 1.0)
        parameters["factor_covariance"] = shared.rotation @ np.linalg.inv(batch.score_precision) @ shared.rotation.T
        if len(scaling.slope):
            parameters["effect_scale"] = np.exp(batch.effect_level[..., 0])
    parameters |= {name: np.ascontiguousarray(values.mT) for name, values in by_variable.items()}
    return parameters | {"factor_variance": (loadings**2).mean(-1), "noise_variance": (1 / sites["precision"]).mean(-1)}


def _reordered(permutation: np.ndarray, included: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Indicators, or NUTS's probabilities, for the factors in their oriented order."""
    return scaling.widen((abs(permutation) @ included).astype("float32" if included.dtype.kind == "f" else "int8"))


def to_sites(parameters: Draws, structure: Structure, scaling: Scaling, batch_prior: BatchPrior | None) -> Draws:
    """Draws in the form of `idata.posterior`, with any leading axes, as the sites that the rows depend on."""
    precision = scaling.scale[scaling.modelled] / scaling.to_standard(parameters["noise"].mT)
    batch = None if batch_prior is None else _batch_effects(parameters, precision, scaling, batch_prior)
    effect_gains = None if batch is None else np.asarray(batch.effect_gain)
    coefficients = parameters["coefficients"].mT
    specific = parameters["specific_loadings"].mT[..., structure.owner, structure.specific_order, :]
    sites: dict[str, Any] = {
        MEANS: scaling.to_standard(parameters["means"].mT - scaling.adjusted_centre(coefficients, effect_gains)),
        EFFECTS: scaling.effects(coefficients),
        SHARED: scaling.to_standard(parameters["loadings"].mT),
        SPECIFIC: scaling.to_standard(specific),
        "precision": precision,
    }
    if "thresholds" in parameters:
        sites["thresholds"] = parameters["thresholds"][..., scaling.modelled, :]
    return sites if batch is None else sites | batch._asdict()


def _batch_effects(parameters: Draws, precision: np.ndarray, scaling: Scaling, prior: BatchPrior) -> BatchEffects:
    """Sites that give the same distribution of the rows. The levels of the noise and the factors are folded in."""
    log_gain = np.log(parameters["gains"].mT[..., scaling.modelled])
    log_noise = -np.log(precision) - 2 * log_gain
    average = (prior.shares * log_noise).sum(-2)
    no_level = np.zeros((*log_gain.shape[:-1], 1))
    return BatchEffects(
        log_gain=log_gain,
        log_noise=log_noise - average[..., None, :],
        effect_level=np.log(parameters["effect_scale"])[..., None] if len(scaling.slope) else no_level,
        noise_level=no_level,
        factor_level=no_level,
        factor_precision=np.linalg.inv(parameters["factor_covariance"]),
        variable_precision=np.exp(-average),
    )


def hyperparameters_among(sites: Draws) -> Draws:
    """The draws (chain, draw, column) of the sites that have one value for each column of loadings."""
    return {
        name: values for name, values in sites.items() if values.ndim == 3 and values.size and name not in PARAMETERS
    }
