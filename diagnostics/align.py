"""Choosing one of the many orientations that factors can have."""

import numpy as np

from ..inference.factor.rotation import varimax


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
