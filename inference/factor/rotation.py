"""Among loadings that the likelihood can't tell apart, finding the simplest. Loadings are (K, p)."""

import numpy as np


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


def geomin(loadings: np.ndarray, epsilon: float) -> np.ndarray:
    """The T for which T @ `loadings` has each variable on few factors, which may correlate and have variance one.

    It minimises Yates's criterion, the sum over the variables of the geometric mean of φ² + ε, by Jennrich's (2002)
    gradient projection. Unlike oblimin, that lets a variable load on two factors. Loadings much below √ε count as zero.
    """
    if len(loadings) < 2:
        return np.eye(len(loadings))

    def criterion(axes: np.ndarray) -> tuple[float, np.ndarray]:
        """Its value and gradient, where each column of `axes` is one new factor as a combination of the old."""
        rotated = np.linalg.solve(axes, loadings)
        squares = rotated**2 + epsilon
        by_variable = np.exp(np.log(squares).mean(0))
        by_loading = 2 * rotated / squares * by_variable / rotated.size
        return by_variable.mean(), -np.linalg.solve(axes.T, by_loading @ rotated.T)

    axes = np.eye(len(loadings))
    value, gradient = criterion(axes)
    step = 1.0
    for _ in range(500):
        direction = gradient - axes * (axes * gradient).sum(0)  # which keeps the variances at one
        if np.linalg.norm(direction) < 1e-3 * value:
            break
        trial = axes - step * direction
        trial /= np.linalg.norm(trial, axis=0)
        trial_value, trial_gradient = criterion(trial)
        if trial_value < value - step * (direction**2).sum() / 2:
            axes, value, gradient = trial, trial_value, trial_gradient
            step *= 2
        else:
            step /= 4
    return np.linalg.inv(axes)


def sparser_if_oblique(loadings: np.ndarray, information: np.ndarray) -> np.ndarray | None:
    """An oblique T that leaves clearly fewer of T @ `loadings` beyond three standard errors, or None.

    Most variables don't belong to a sparse factor. So a robust regression of its loadings on the others' finds what
    they have only by borrowing. `information` is the inverse of the loadings' sampling variance.
    """
    if len(loadings) < 2:
        return None
    rotation = _robust_regressions(loadings)
    rotation *= np.linalg.norm(np.linalg.pinv(rotation), axis=0)[:, None]  # so that the factors have variance one
    before, after = ((own**2 * information > 9).sum() for own in (loadings, rotation @ loadings))
    # Any oblique rotation can bring K(K − 1) loadings to zero.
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
