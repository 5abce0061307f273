"""Among loadings that the likelihood can't tell apart, finding the simplest. Loadings are (K, p)."""

import numpy as np


def nearest_rotation(products: np.ndarray) -> np.ndarray:
    """The orthogonal R that brings R @ loadings nearest a target, given `products` = target @ loadings'."""
    left, _, right = np.linalg.svd(products)
    return left @ right


def varimax(loadings: np.ndarray, tolerance: float = 1e-2) -> np.ndarray:
    """The orthogonal R that maximises the variance of the squares of R @ `loadings` (K, p)."""
    rotation = np.eye(len(loadings))
    for _ in range(1000 if len(loadings) > 1 else 0):
        turned = rotation @ loadings
        squares = turned**2
        # Adding a multiple of `turned` changes no fixed point, and stops the steps from cycling.
        target = turned * (squares - squares.mean(1, keepdims=True) + squares.mean() / 2)
        rotation, previous = nearest_rotation(target @ loadings.T), rotation
        if abs(rotation - previous).max() < tolerance:
            break
    return rotation


def simplified(loadings: np.ndarray, shared: np.ndarray | None = None) -> np.ndarray:
    """`loadings` rotated to bring many entries close to zero, and rid of any multiple of `shared` that hinders it.

    Varimax is often ten degrees off, which is too far for a spike to catch. So its answer is refined
    under a Huber loss that narrows towards the sum of absolute values.
    """
    if not loadings.any():
        return loadings
    communality = (loadings**2).sum(0)
    turned = varimax(loadings / np.sqrt(communality + 0.3 * communality.mean())) @ loadings
    readout = None if shared is None else np.linalg.pinv(shared)
    for threshold in np.geomspace(1, 0.3, 20) * np.sqrt(communality.mean() / len(loadings)):
        if readout is not None:
            turned -= 1.5 * turned.clip(-threshold, threshold) @ readout @ shared
        if len(turned) > 1:
            turned = nearest_rotation((turned - turned.clip(-threshold, threshold)) @ turned.T) @ turned
    return turned
