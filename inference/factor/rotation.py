"""Among loadings that the likelihood can't tell apart, finding the simplest. Loadings are (K, p)."""

import numpy as np

LEAST_OWN_VARIANCE = 0.25  # of any combination of correlated factors


def procrustes(products: np.ndarray) -> np.ndarray:
    """The orthogonal R that brings R @ loadings nearest a target, given `products` = target @ loadings'."""
    left, _, right = np.linalg.svd(products)
    return left @ right


def varimax(loadings: np.ndarray, tolerance: float = 1e-2) -> np.ndarray:
    """The orthogonal R that maximises the variance of the squares of R @ `loadings`."""
    rotation = np.eye(len(loadings), dtype=loadings.dtype)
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


def oblique_rotation(loadings: np.ndarray) -> np.ndarray:
    """The T for which T @ `loadings` has more entries near zero, on correlated factors of variance one.

    The loadings must already be near simple structure, on uncorrelated factors. Each factor's loadings are regressed
    on the others'. Most variables don't belong to it, so a robust regression finds what they have only by borrowing.
    """
    count = len(loadings)
    if count < 2:
        return np.eye(count)
    result = _robust_regressions(loadings)

    # Factors that are nearly one and the same could not be told apart, so go only as far as they stay distinct.
    for share in 1.0, 0.75, 0.5, 0.25, 0.0:
        rotation = share * result + (1 - share) * np.eye(count)
        rotation *= np.linalg.norm(np.linalg.pinv(rotation), axis=0)[:, None]
        if np.linalg.eigvalsh(correlations_after(rotation, np.eye(count))).min() > LEAST_OWN_VARIANCE:
            break
    return rotation


def sparser_if_oblique(loadings: np.ndarray, information: np.ndarray) -> np.ndarray | None:
    """The `oblique_rotation`, if it leaves clearly fewer `loadings` beyond three standard errors; and else None.

    `information` is the inverse of their sampling variance. Any such rotation can bring K(K − 1) loadings to zero.
    """
    rotation = oblique_rotation(loadings)
    before, after = ((own**2 * information > 9).sum() for own in (loadings, rotation @ loadings))
    by_chance = len(loadings) * (len(loadings) - 1) + np.sqrt(before)
    return rotation if before - after > max(0.05 * before, by_chance) else None


def correlations_after(rotation: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The correlations of scores with this `covariance`, once their loadings are multiplied by `rotation`."""
    to_scores = np.linalg.pinv(rotation)
    covariance = to_scores.T @ covariance @ to_scores
    return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))


def _robust_regressions(loadings: np.ndarray) -> np.ndarray:
    """The T with ones on its diagonal that makes T @ `loadings` the residuals of each row's regression on the others.

    They are fitted by reweighted least squares: under Huber's loss, which has one minimum, and then under Cauchy's.
    """
    identity = np.eye(len(loadings))
    least_scale = 1e-3 * loadings.std() + 1e-12
    result = identity
    for power in 0.5, 1:
        for _ in range(10):
            residuals = result @ loadings
            scale = 2 * np.median(abs(residuals), axis=1, keepdims=True) + least_scale
            weights = (1 + (residuals / scale) ** 2) ** -power
            products = np.stack([loadings * own @ loadings.T for own in weights]) + least_scale**2 * identity
            solved = np.linalg.solve(products, identity[..., None])[..., 0]
            previous = result
            result = solved / solved.diagonal()[:, None]
            if abs(result - previous).max() < 2e-3:
                break
    return result
