"""Sequencing depth: how many reads each sample got, against a typical one."""

from dataclasses import dataclass

import numpy as np

MOST_VARIABLES = 2000  # that an estimate looks at
USUAL_DISPERSION = 0.2  # of the negative binomial that weights the variables
FEW_READS = 10.0  # a count that is off by no more than about this is never discounted
TOLERATED = 0.5  # the log ratio to its expectation at which a large count has half its weight
ROUNDS = 6


@dataclass(frozen=True, eq=False)
class Depths:
    """How a row's depth is found: its size, which is given or estimated, over a typical one.

    Attributes
    ----------
    typical_size : float
        The size that counts as a depth of one.
    profile : ndarray of shape (variables,), or None
        If sizes are estimated: the counts to expect at a size of one.
    """

    typical_size: float
    profile: np.ndarray | None = None

    def estimate(self, counts: np.ndarray) -> np.ndarray:
        """The logarithm of each row's depth, from its `counts` alone."""
        assert self.profile is not None
        return np.log(estimate_depths(counts, self.profile) / self.typical_size)


def estimate_depths(counts: np.ndarray, profile: np.ndarray) -> np.ndarray:
    """What the `profile` (p,) must be multiplied by to match each row of `counts`, which have NaN where missing.

    It is a robust negative binomial regression on the profile. Small counts are pooled, so zeros do no harm. Large
    counts each have about one vote, and less if they are far from what the others imply, so a few abundant variables
    that truly differ don't move it.

    Examples
    --------
    >>> profile = np.full(100, 50.0)
    >>> estimate_depths(np.array([2 * profile, np.r_[1e6, profile[1:]]]), profile).round(1).tolist()
    [2.0, 1.0]
    """
    largest = np.argsort(-profile, kind="stable")[:MOST_VARIABLES]
    seen = ~np.isnan(counts[:, largest])
    x = np.where(seen, counts[:, largest], 0.0)
    reference = seen * profile[largest]

    def ratio(weight: np.ndarray) -> np.ndarray:
        # Half a read, at the largest weight, keeps the depth of an empty library positive.
        observed = np.maximum((weight * x).sum(1), weight.max(1) / 2)
        expected = (weight * reference).sum(1)
        return np.divide(observed, expected, out=np.ones(len(x)), where=expected > 0)

    # Roots of the counts give a start that no single variable can dominate.
    depth = ratio(1 / np.sqrt((x + 1) * (reference + 1)))
    for _ in range(ROUNDS):
        mean = depth[:, None] * reference
        discrepancy = (x - mean) ** 2 / ((x + FEW_READS) * (mean + FEW_READS) * TOLERATED**2)
        depth = ratio(1 / ((1 + USUAL_DISPERSION * mean) * (1 + discrepancy) ** 2))
    return depth
