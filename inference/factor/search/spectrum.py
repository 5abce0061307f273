"""A randomised SVD for starting values. It is in NumPy, because its sizes change too often to be worth compiling."""

import numpy as np

OVERSAMPLE = 6


def noise_edge(rows: float, variables: int) -> float:
    """The largest squared singular value that unit noise reaches: Johnstone's centre plus two scales."""
    a = np.sqrt(max(rows, 1.0))
    b = np.sqrt(variables)
    return float((a + b) ** 2 + 2 * (a + b) * (1 / a + 1 / b) ** (1 / 3))


def sketch(x: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Random combinations of the rows of `x`, (size, p), that don't depend on the rows' order."""
    mixing = np.empty((len(x), min(size, *x.shape)), x.dtype)
    mixing[np.argsort(np.einsum("ij,ij->i", x, x))] = rng.standard_normal(mixing.shape)
    return mixing.T @ x


def power_step(x: np.ndarray, loadings: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One step of the randomised SVD of x·√weights, from a guess at its `loadings` (size, p).

    Returns the squared singular values, falling, and x projected on each left singular vector.
    """
    scores = x @ (loadings * weights).T.astype(x.dtype)
    projected = (np.linalg.qr(scores).Q.T @ x).astype(float)
    values, vectors = np.linalg.eigh(projected * weights @ projected.T)
    return values[::-1], vectors[:, ::-1].T @ projected
