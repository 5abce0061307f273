"""Choosing one of the many orientations that factors can have."""

import numpy as np

from multistudy.inference.chains import Mixing
from multistudy.inference.factor import SHARED, SPECIFIC, Draw
from multistudy.inference.factor.rotation import nearest_rotation, varimax
from multistudy.inference.factor.state import State


def orientation(loadings: np.ndarray, rotate: bool) -> np.ndarray:
    """The orthogonal R for which R @ `loadings` (K, p) has its strongest factor first, each mainly positive.

    With `rotate`, R includes varimax; without, it only reorders and flips. Scores turn by R as well,
    so fitted means and covariances don't change.
    """
    turn = np.eye(len(loadings))
    if rotate:
        # Starting from the principal axes makes the result the same for every rotation of the input.
        turn = np.linalg.eigh(loadings @ loadings.T)[1].T
        turn = varimax(turn @ loadings, tolerance=1e-10) @ turn
    turned = turn @ loadings
    signs = np.where((turned**3).sum(1) < 0, -1.0, 1.0)
    return (signs[:, None] * turn)[np.argsort(-(turned**2).sum(1), kind="stable")]


def aligned(draws: Draw, reference: State) -> Draw:
    """Draws (chain, draw, …) with each copy's columns turned to lie nearest those of `reference`, in place.

    Under a spike-and-slab prior columns are only reordered and flipped, with their indicators. Scores
    are drawn afterwards, given the turned loadings, so fitted means and covariances don't change.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    for index in SHARED, SPECIFIC:
        for copy, target in enumerate(reference.blocks[index].columns()):
            for chain in range(len(draws.precision) if len(target) else 0):
                own = chain, slice(None), copy, slice(len(target))
                products = target @ draws.weights[index][own].mT
                if draws.included:
                    order = np.array([linear_sum_assignment(abs(pairs), maximize=True)[1] for pairs in products])
                    turn = np.eye(len(target))[order] * np.where(products < 0, -1, 1)
                    included = draws.included[index - SHARED]
                    included[own] = np.take_along_axis(included[own], order[..., None], 1)
                else:
                    turn = nearest_rotation(products)
                draws.weights[index][own] = turn @ draws.weights[index][own]
    return draws


def agreement(draws: Draw, reference: State) -> Mixing:
    """How well chains agree on the largest of the `aligned` shared loadings."""
    (target,) = reference.blocks[SHARED].columns()
    largest = np.argsort(-abs(target))[:, :10]
    chosen = draws.weights[SHARED][:, :, 0, np.arange(len(target))[:, None], largest]
    r_hat, effective = Mixing.of(chosen.reshape(*chosen.shape[:2], largest.size))
    return Mixing(r_hat - 5 / chosen.shape[1], effective)  # what chance adds to the worst, in a thinned run
