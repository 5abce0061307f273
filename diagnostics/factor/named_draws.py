"""Draws of all the shared factors, uncorrelated, as draws of the named factors and the background; and back."""

from collections.abc import Sequence

import numpy as np

from multistudy.data.scaling import Scaling
from multistudy.diagnostics.factor.orientation import Factors
from multistudy.inference.base import Draws
from multistudy.inference.factor.state import beside_identity
from multistudy.models.structure import Structure


def split(parameters: Draws, shared: Factors, scaling: Scaling) -> Draws:
    """`parameters` as `idata` has them: only named factors in `loadings`, and the others in `background_loadings`."""
    if shared.are_as_fitted:
        return parameters
    count = len(shared.names)
    loadings = parameters["loadings"][..., :count] @ shared.oblique.T
    changed = {"loadings": loadings, "factor_variance": (scaling.to_standard(loadings.mT) ** 2).mean(-1)}
    if len(shared.background):
        changed["background_loadings"] = parameters["loadings"][..., count:].copy()
    if "factor_means" in parameters:
        changed["factor_means"] = shared.named_scores(parameters["factor_means"])
    if "factor_covariance" in parameters:
        changed["factor_covariance"] = _between(parameters["factor_covariance"], np.linalg.inv(shared.oblique))
    return parameters | changed


def joined(parameters: Draws, shared: Factors) -> Draws:
    """The draws that the rows depend on, from those that `split` gave."""
    if shared.are_as_fitted:
        return parameters
    named = parameters["loadings"] @ np.linalg.inv(shared.oblique).T
    changed = {"loadings": np.concat([named, parameters.get("background_loadings", named[..., :0])], axis=-1)}
    if "factor_covariance" in parameters:
        changed["factor_covariance"] = _between(parameters["factor_covariance"], shared.oblique)
    return parameters | changed


def indicators(
    axes: tuple[int, ...], structure: Structure, factors: Sequence[Factors], scaling: Scaling, seed: int
) -> Draws:
    """Independent draws of whether each loading is in the slab, for `factors` that were selected after the fit.

    The `factors` are the shared ones, and then each study's own. A lone estimate gets the likelier side.
    """
    rng = np.random.default_rng(seed)
    shared, *specific = factors
    probabilities = {
        "included": shared.inclusion,
        "specific_included": structure.by_study(np.vstack([own.inclusion for own in specific])),
    }
    drawn = {}
    for name, probability in probabilities.items():
        probability = scaling.widen(probability).mT
        shape = (*axes, *probability.shape)
        uniform = np.full(shape, 0.5) if axes == (1, 1) else rng.random(shape, np.float32)
        drawn[name] = (uniform < probability).astype("int8")
    return drawn


def _between(covariance: np.ndarray, to_new_scores: np.ndarray) -> np.ndarray:
    """The `covariance` of all the scores, after the named ones are multiplied by `to_new_scores`."""
    matrix = np.asarray(beside_identity(to_new_scores, covariance.shape[-1]))
    return matrix.T @ covariance @ matrix
