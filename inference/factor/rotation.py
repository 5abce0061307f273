"""Among loadings that the likelihood can't tell apart, finding the simplest. Loadings are (K, p)."""

import numpy as np


def procrustes(products: np.ndarray) -> np.ndarray:
    """The orthogonal R that brings R @ loadings nearest a target, given `products` = target @ loadings'."""
    left, _, right = np.linalg.svd(products)
    return left @ right


def varimax(loadings: np.ndarray, tolerance: float = 1e-2) -> np.ndarray:
    """The orthogonal R that maximises the variance of the squares of R @ `loadings`."""
    rotation = np.eye(len(loadings))
    for _ in range(1000 if len(loadings) > 1 else 0):
        rotated = rotation @ loadings
        squares = rotated**2
        # Adding a multiple of `rotated` changes no fixed point, and stops the steps from cycling.
        target = rotated * (squares - squares.mean(1, keepdims=True) + squares.mean() / 2)
        previous = rotation
        rotation = procrustes(target @ loadings.T)
        if abs(rotation - previous).max() < tolerance:
            break
    return rotation


def sparse_rotation(loadings: np.ndarray, shared: np.ndarray | None = None) -> np.ndarray:
    """`loadings` rotated to bring many entries close to zero, and rid of any multiple of `shared` that hinders it.

    Varimax is often ten degrees off, which is too far for a spike to catch. So its answer is refined
    under a Huber loss that narrows towards the sum of absolute values.
    """
    if not loadings.any():
        return loadings
    communality = (loadings**2).sum(0)
    rotated = varimax(loadings / np.sqrt(communality + 0.3 * communality.mean())) @ loadings
    regress_on_shared = None if shared is None else np.linalg.pinv(shared)
    for threshold in np.geomspace(1, 0.3, 20) * np.sqrt(communality.mean() / len(loadings)):
        if regress_on_shared is not None:
            rotated -= 1.5 * rotated.clip(-threshold, threshold) @ regress_on_shared @ shared
        if len(rotated) > 1:
            soft_thresholded = rotated - rotated.clip(-threshold, threshold)
            rotated = procrustes(soft_thresholded @ rotated.T) @ rotated
    return rotated
