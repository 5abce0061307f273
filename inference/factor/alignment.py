"""Factors are identified only up to order, sign and, under a dense prior, rotation. Loadings here are (K, p)."""

import numpy as np

from multistudy.inference.base import Draws
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.rotation import procrustes, varimax
from multistudy.inference.factor.state import EFFECTS, MEANS, SHARED, SPECIFIC
from multistudy.inference.mcmc import MONITORED, diagnose
from multistudy.models.structure import Structure


def orientation(loadings: np.ndarray, rotate: bool) -> np.ndarray:
    """The orthogonal R for which R @ `loadings` has its strongest factor first, and each mainly positive.

    With `rotate`, R includes varimax; without, it only reorders and flips. Scores turn by R as well,
    so fitted means and covariances don't change.
    """
    rotation = np.eye(len(loadings))
    if rotate:
        # Starting from the principal axes makes the result the same for every rotation of the input.
        rotation = np.linalg.eigh(loadings @ loadings.T).eigenvectors.T
        rotation = varimax(rotation @ loadings, tolerance=1e-10) @ rotation
    rotated = rotation @ loadings
    signs = np.where((rotated**3).sum(1) < 0, -1.0, 1.0)
    strongest_first = np.argsort(-(rotated**2).sum(1), kind="stable")
    return (signs[:, None] * rotation)[strongest_first]


def align(draws: Draws, reference: FactorPosterior, sparse: bool) -> None:
    """Rotate each draw's shared loadings, and each study's own, to lie nearest those of `reference`, in place.

    `sparse` loadings are only reordered and flipped, with their indicators. Scores are drawn
    afterwards, given the aligned loadings, so fitted means and covariances don't change.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    structure = reference.structure
    sets = [(SHARED, slice(None)), *((SPECIFIC, structure.own_factors(s)) for s in range(structure.studies))]
    for name, columns in sets:
        target = reference.estimate[name][columns]
        for chain in range(len(draws[name]) if len(target) else 0):
            loadings = draws[name][chain, :, columns]
            products = target @ loadings.mT
            if sparse:
                order = np.array([linear_sum_assignment(abs(pairs), maximize=True)[1] for pairs in products])
                rotation = np.eye(len(target))[order] * np.where(products < 0, -1, 1)
            else:
                rotation = procrustes(products)
            loadings[:] = rotation @ loadings
            if name == SHARED and "factor_precision" in draws:
                precision = draws["factor_precision"][chain]
                precision[:] = rotation[:, None] @ precision @ rotation.mT[:, None]
            if sparse and f"{name}_included" in draws:
                included = draws[f"{name}_included"][chain, :, columns]
                included[:] = np.take_along_axis(included, order[..., None], 1)


def invariants(draws: dict[str, np.ndarray], structure: Structure) -> np.ndarray:
    """Quantities (draw, …) that no rotation, order or sign changes, for a spread of the studies and variables.

    They are the noise, means and effects, and the variances and some covariances that the loadings give.
    """
    variables = slice(None, None, 1 + structure.variables * (3 + 4 * min(structure.studies, 8)) // MONITORED)
    studies = slice(None, None, 1 + structure.studies // 9)
    parts = [
        np.log(draws["precision"][:, studies, variables]),
        draws[MEANS][:, studies, variables],
        draws[EFFECTS][..., variables],
    ]
    for loadings in draws[SHARED][:, None], structure.by_study(draws[SPECIFIC])[:, studies]:
        chosen = loadings[..., variables]
        variances = (chosen**2).sum(2)
        neighbours_covariances = (chosen * np.roll(chosen, 1, 3)).sum(2)
        parts += [variances, neighbours_covariances, (loadings**2).sum((2, 3))]
    return np.concat([part.reshape(len(part), -1) for part in parts], axis=1)


def r_hat_of_largest_loadings(draws: Draws, reference: FactorPosterior) -> float:
    """The worst split R-hat of each shared factor's ten largest loadings, in aligned draws, beyond chance."""
    target = reference.estimate[SHARED]
    largest = np.argsort(-abs(target))[:, :10]
    chosen = draws[SHARED][:, :, np.arange(len(target))[:, None], largest]
    chains, length = chosen.shape[:2]
    chance = 5 / length  # about what sampling error adds to the worst of them, in a thinned run
    return diagnose(chosen.reshape(chains, length, largest.size)).r_hat - chance
