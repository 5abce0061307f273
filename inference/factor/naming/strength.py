"""What the spectrum of the rows says before any resampling: how far each direction stands out from the noise."""

from typing import NamedTuple, Self

import numpy as np

from multistudy.inference.factor.naming.rows import SEED, SampledRows
from multistudy.inference.factor.rotation import sparse_rotation
from multistudy.inference.factor.search.proposals import principal_axes
from multistudy.inference.factor.search.spectrum import noise_edge

REAL, STRONG = 1.25, 3.0  # strengths. Noise reaches 1, and a little more as its variances are only estimated.
FEW_WEAK, MANY_WEAK = 2, 10  # directions of a strength between those two
WIDEST_ZEROS = 1.15  # standard errors, by which the zeros among sparse loadings may seem to scatter
MOST_DIRECTIONS = 64


def strengths(loadings: np.ndarray, noise: np.ndarray, rows: float) -> tuple[np.ndarray, np.ndarray]:
    """Each principal direction's variance over the largest that noise alone would give in so many `rows`.

    Also returns the `loadings` (K, p) along those directions.
    """
    values, vectors = np.linalg.eigh(loadings / noise @ loadings.T)
    return (values + 1) * rows / noise_edge(rows, len(noise)), vectors.T @ loadings


class Spectrum(NamedTuple):
    """The directions that are clearly more than noise."""

    loadings: np.ndarray  # (K, p)
    strength: np.ndarray  # (K,)
    noise: np.ndarray  # (p,): the variances that they leave
    degrees: int  # of freedom, in the rows

    @classmethod
    def of(cls, rows: SampledRows) -> Self:
        """The spectrum of some `rows`."""
        x = rows.evened()
        degrees = max(len(x) - len(np.unique(rows.study)), 1)
        squares = np.einsum("ij,ij->j", x, x).astype(float)
        most = min(x.shape[1] - 1, MOST_DIRECTIONS)
        loadings, noise = principal_axes(x, squares, degrees, 0, most, np.random.default_rng(SEED))
        strength, loadings = strengths(loadings, noise, degrees)
        return cls(loadings[strength > REAL], strength[strength > REAL], noise, degrees)

    @property
    def has_background(self) -> bool:
        """Whether the factors tail off into the noise, as in most real tables, and are not just a few sparse ones."""
        weak = (self.strength < STRONG).sum()
        if not FEW_WEAK <= weak < MANY_WEAK:
            return bool(weak >= MANY_WEAK)
        return _scatter_of_zeros(sparse_rotation(self.loadings) / np.sqrt(self.noise / self.degrees)) > WIDEST_ZEROS


def _scatter_of_zeros(z: np.ndarray) -> float:
    """The standard deviation of the narrow part, if each row of `z` mixes it with a wide Normal of its own. By EM."""
    squares = z**2
    narrow = 1.0
    wide = 4 * squares.mean(1, keepdims=True) + 4
    share = np.full(wide.shape, 0.2)
    for _ in range(40):
        log_odds = np.log(share / (1 - share) * np.sqrt(narrow / wide)) + squares * (1 / narrow - 1 / wide) / 2
        is_narrow = 1 / (1 + np.exp(log_odds.clip(max=50)))
        narrow = (is_narrow * squares).sum() / is_narrow.sum()
        share = (1 - is_narrow.mean(1, keepdims=True)).clip(0.01, 0.5)
        wide = np.maximum(((1 - is_narrow) * squares).mean(1, keepdims=True) / share, 4 * narrow)
    return float(np.sqrt(narrow))
