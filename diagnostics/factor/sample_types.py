"""Distinct types of samples, which tell a technical shift along the factors from a different mix.

A study's mean score can differ because it holds other shares of each type, or because all its samples are moved.
With Normal scores the two look the same. But where the samples fall into clear clusters that several studies have,
as cell types do, the samples of one type should agree:

    scores_i = centre[type_i] + shift[study_i, type_i] + error

The shifts are then technical, and correction removes them. This is the idea of Harmony (Korsunsky et al. 2019).
"""

from typing import NamedTuple, Self

import numpy as np

SEPARATION = 4.5  # standard deviations between any two types. The halves of one Normal cloud are 2.7 apart.
MOST_TYPES = 20
FEWEST_ROWS = 10  # of a type
ROWS_FOR_EACH_AXIS, MOST_AXES = 20, 20  # in more dimensions, clusters could be found by chance
MOST_CLUSTERED = 2000  # rows
PRIOR_ROWS = 2.0  # what zero is worth for a study's shift, and what that is worth for each of its types'


class SampleTypes(NamedTuple):
    """Clusters of the K shared scores, with each study's shifts."""

    axes: np.ndarray  # (K, m): from scores to the coordinates in which the types are told apart
    centres: np.ndarray  # (type, K)
    shifts: np.ndarray  # (S, type, K)
    shares: np.ndarray  # (S, type): of each study's rows

    @classmethod
    def among(cls, scores: np.ndarray, study: np.ndarray, loadings: np.ndarray) -> Self | None:
        """The finest types that are all distinct in rows with these `scores`, or None if there are no such types."""
        from scipy.cluster.hierarchy import cut_tree, linkage  # slow to import

        count = min(len(scores) // ROWS_FOR_EACH_AXIS, MOST_AXES, len(loadings))
        if not count:
            return None
        # The principal components of what the factors explain
        root = np.linalg.cholesky(loadings @ loadings.T + 1e-9 * np.eye(len(loadings)))
        axes = root @ np.linalg.svd((scores - scores.mean(0)) @ root, full_matrices=False).Vh[:count].T
        points = scores @ axes

        some = points[:: 1 + len(points) // MOST_CLUSTERED]
        finest_first = range(min(MOST_TYPES, len(some) // FEWEST_ROWS), 1, -1)
        for first_labels in cut_tree(linkage(some, "ward"), finest_first).T:
            labels = _nearest(points, np.stack([own.mean(0) for own in _clusters(some, first_labels)]))
            if _are_distinct(_clusters(points, labels)):
                return cls._with_shifts(axes, scores, study, np.unique(labels, return_inverse=True)[1])
        return None

    @classmethod
    def _with_shifts(cls, axes: np.ndarray, scores: np.ndarray, study: np.ndarray, labels: np.ndarray) -> Self:
        """Least squares for a centre for each type and a shift for each study; and then what each pair still has."""
        counts, sums = _sums_by_type(scores, labels, study, (study.max() + 1, labels.max() + 1))
        sizes = counts.sum(1) + PRIOR_ROWS
        # These normal equations have the studies' shifts solved out.
        products = np.diag(counts.sum(0)) - counts.T / sizes @ counts
        centres = np.linalg.solve(products, sums.sum(0) - counts.T / sizes @ sums.sum(1))
        return cls(axes, centres, _shifts(counts, sums, centres), counts / counts.sum(1, keepdims=True).clip(1))

    def with_study(self, scores: np.ndarray) -> Self:
        """The same types, with the shifts of one further study that has rows with these `scores`."""
        counts, sums = _sums_by_type(scores, self.of(scores), np.zeros(len(scores), int), (1, len(self.centres)))
        return self._replace(shifts=_shifts(counts, sums, self.centres), shares=counts / max(counts.sum(), 1))

    def of(self, scores: np.ndarray) -> np.ndarray:
        """The type of each of the `scores` (…, K)."""
        return _nearest(scores @ self.axes, self.centres @ self.axes)

    @property
    def mean_shifts(self) -> np.ndarray:
        """Each study's shift, on average over its rows, (S, K)."""
        return (self.shares[..., None] * self.shifts).sum(1)


def _sums_by_type(
    scores: np.ndarray, labels: np.ndarray, study: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The number of rows (S, type), and the sums of their scores (S, type, K)."""
    counts = np.zeros(shape)
    sums = np.zeros((*shape, scores.shape[1]))
    np.add.at(counts, (study, labels), 1)
    np.add.at(sums, (study, labels), scores)
    return counts, sums


def _shifts(counts: np.ndarray, sums: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Each type's mean distance from its centre in each study, drawn towards that of all the study's rows."""
    counts = counts[..., None]
    excess = sums - counts * centres
    of_study = excess.sum(1, keepdims=True) / (counts.sum(1, keepdims=True) + PRIOR_ROWS)
    return (excess + PRIOR_ROWS * of_study) / (counts + PRIOR_ROWS)


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return ((centres**2).sum(1) - 2 * points @ centres.T).argmin(-1)


def _clusters(points: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    return [points[labels == label] for label in np.unique(labels)]


def _are_distinct(clusters: list[np.ndarray]) -> bool:
    """Whether each two `clusters` lie far apart, against their spread along the line between them."""
    if len(clusters) < 2 or min(map(len, clusters)) < FEWEST_ROWS:
        return False
    for k, first in enumerate(clusters):
        for second in clusters[:k]:
            line = first.mean(0) - second.mean(0)
            spread = np.sqrt(((first @ line).var(ddof=1) + (second @ line).var(ddof=1)) / 2)
            if line @ line < SEPARATION * spread:
                return False
    return True
