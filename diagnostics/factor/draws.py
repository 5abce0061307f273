"""A factor model's draws, between the program's sites and the variables of `idata.posterior`.

The sites are standardised, and have the variables along their last axis. In `idata` the factors are oriented,
values are in the data's units, and the variables lie along the second axis from the end.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from multistudy.data.scaling import Scaling
from multistudy.diagnostics.factor.orientation import Factors
from multistudy.diagnostics.result import FEATURE
from multistudy.inference.base import Draws
from multistudy.inference.factor.state import BLOCKS, EFFECTS, MEANS, SHARED, SPECIFIC
from multistudy.models.structure import Structure

DIMS = {
    "loadings": (FEATURE, "factor"),
    "included": (FEATURE, "factor"),
    "specific_loadings": ("study", FEATURE, "specific_factor"),
    "specific_included": ("study", FEATURE, "specific_factor"),
    "coefficients": (FEATURE, "covariate"),
    "means": (FEATURE, "study"),
    "noise": (FEATURE, "study"),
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

    A study with fewer factors than the most has zeros in the others.
    """
    most = max(structure.specific)
    rotations = np.stack([np.pad(own.rotation, (0, most - len(own.names))) for own in specific])
    coefficients = scaling.coefficients(sites[EFFECTS])
    loadings = shared.rotation @ sites[SHARED]
    by_variable = {
        "coefficients": coefficients,
        "means": scaling.adjusted_centre(coefficients) + scaling.to_units(sites[MEANS]),
        "noise": scaling.to_units(1 / sites["precision"]) * scaling.scale,
        "loadings": scaling.to_units(loadings),
        "specific_loadings": scaling.to_units(rotations @ structure.by_study(sites[SPECIFIC])),
    }
    if f"{SHARED}_included" in sites:
        by_variable["included"] = _reordered(shared.rotation, sites[f"{SHARED}_included"], scaling)
    if f"{SPECIFIC}_included" in sites:
        included = structure.by_study(sites[f"{SPECIFIC}_included"])
        by_variable["specific_included"] = _reordered(rotations, included, scaling)
    parameters = {name: np.ascontiguousarray(values.mT) for name, values in by_variable.items()}
    return parameters | {"factor_variance": (loadings**2).mean(-1), "noise_variance": (1 / sites["precision"]).mean(-1)}


def _reordered(permutation: np.ndarray, included: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Indicators, or NUTS's probabilities, for the factors in their oriented order."""
    return scaling.widen((abs(permutation) @ included).astype("float32" if included.dtype.kind == "f" else "int8"))


def to_sites(parameters: Draws, structure: Structure, scaling: Scaling) -> Draws:
    """Draws in the form of `idata.posterior`, with any leading axes, as the weights' and the precisions' sites."""
    coefficients = parameters["coefficients"].mT
    specific = parameters["specific_loadings"].mT[..., structure.owner, structure.specific_order, :]
    return {
        MEANS: scaling.to_standard(parameters["means"].mT - scaling.adjusted_centre(coefficients)),
        EFFECTS: scaling.effects(coefficients),
        SHARED: scaling.to_standard(parameters["loadings"].mT),
        SPECIFIC: scaling.to_standard(specific),
        "precision": scaling.scale[scaling.modelled] / scaling.to_standard(parameters["noise"].mT),
    }


def hyperparameters_among(sites: Draws) -> Draws:
    """The draws (chain, draw, column) of the sites that have one value for each column of loadings."""
    return {name: values for name, values in sites.items() if values.ndim == 3 and values.size and name not in BLOCKS}
