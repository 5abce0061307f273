"""How many factors of its own each study has, beyond what shuffled study labels would give.

A study must vary more than the others do along each, by Klotz's rank test for a larger scale. The ELBO assumes Normal
scores, and takes a few extreme rows of a skewed factor for a study's own. Ranks are not misled by those.
"""

import numpy as np
from scipy.special import gammaincc, ndtri

from multistudy.inference.factor.naming.rows import SEED, SampledRows, leading_axes
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.search.spectrum import noise_edge

LEVEL = 0.01  # the chance that shuffled labels give any study a factor
LATER_LEVEL = 0.05  # of the test of each further factor, in a study that has one
MOST_DIRECTIONS = 40
SPLITS = 2


def confirmed_counts(posterior: FactorPosterior, rows: SampledRows) -> np.ndarray:
    """For each study, how many of its fitted specific factors pass the test.

    The same rows suggested those factors. That is safe where the model holds, as the ELBO then keeps none for noise.
    """
    structure = posterior.structure
    counts = np.array(structure.specific)
    if not counts.any():
        return counts
    x = rows.at_one_scale()
    for study in np.flatnonzero(counts).tolist():
        # The regression that gives the study's rows their specific scores, applied to all the rows
        parameters = posterior.of_study(study)
        loadings = parameters.mean[-structure.shared - counts[study] :]
        weighted = loadings * parameters.precision
        to_scores = np.linalg.solve(weighted @ loadings.T + np.eye(len(loadings)), weighted)[structure.shared :]
        evidence = _klotz_test(x @ to_scores.T.astype(x.dtype), rows.study == study)
        counts[study] = _count_passing(np.sort(evidence)[::-1], structure.studies)
    return counts


def held_out_counts(rows: SampledRows, studies: int) -> np.ndarray:
    """For each of so many `studies`, the number of directions that pass the test, with no model.

    Half of the rows suggest the directions, and the other half test them. Then the halves change places.
    """
    x = rows.at_one_scale()
    rng = np.random.default_rng(SEED)
    splits = [rows.halves(rng) for _ in range(SPLITS)]
    evidence = np.zeros((studies, MOST_DIRECTIONS))
    for training, test in (*splits, *(halves[::-1] for halves in splits)):
        x_training = x[training]
        x_test = x[test]
        for study in range(studies):
            is_tested = rows.study[test] == study
            directions = _directions_of_excess(x_training, rows.study[training] == study)
            if len(directions) and 0 < is_tested.sum() < len(test):
                evidence[study, : len(directions)] += _klotz_test(x_test @ directions.T, is_tested)
    # The tests reuse the same rows. Were they all alike, their mean would be one standard Normal.
    return np.array([_count_passing(own / (2 * SPLITS), studies) for own in evidence])


def _count_passing(evidence: np.ndarray, studies: int) -> int:
    """How many of one study's tests pass before one fails. The first allows for the number of `studies`."""
    levels = np.r_[LEVEL / studies, np.full(len(evidence) - 1, LATER_LEVEL)]
    return int(np.cumprod(evidence > -ndtri(levels)).sum())


def _directions_of_excess(x: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Combinations (m, p) of the principal axes of the rows `inside`, by their falling variance ratio to the others."""
    size = int(inside.sum())
    if not 1 < size < len(x):
        return np.zeros((0, x.shape[1]), np.float32)
    own = x[inside]
    variances, loadings = leading_axes(own, min(MOST_DIRECTIONS, size - 1, x.shape[1]))

    # An axis counts if it stands out from the variance that it and the stronger ones leave.
    left = (np.einsum("ij,ij->", own, own) / size - np.cumsum(variances)).clip(0) / x.shape[1]
    count = max(int((variances * size > left * noise_edge(size, x.shape[1])).sum()), 1)
    count = min(count, max(size // 3, 1))
    to_scores = loadings[:count] / variances[:count, None].clip(1e-12)  # of unit variance inside
    outside = (x @ to_scores.T)[~inside]
    return np.linalg.eigh(outside.T @ outside).eigenvectors.T @ to_scores


def _klotz_test(scores: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """For each column of `scores`, the evidence that the rows `inside` are more spread out, as a Normal quantile."""
    rows = len(scores)
    size = inside.sum()
    by_rank = ndtri(0.5 + np.arange(1, rows + 1) / (2 * rows + 2)) ** 2
    total = by_rank @ inside[np.argsort(abs(scores), axis=0)]

    # A Gamma distribution with the mean and the variance that the total has under shuffled labels
    mean = size * by_rank.mean()
    variance = size * (rows - size) / (rows - 1) * by_rank.var()
    p_values = gammaincc(mean**2 / variance, total * mean / variance)
    return -ndtri(p_values.clip(1e-300, 1 - 1e-16))
