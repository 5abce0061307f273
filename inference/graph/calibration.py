"""The power that gives a pseudo-likelihood the spread of its own estimates."""

import numpy as np
from scipy.special import expit

from multistudy.inference.graph.responses import Responses
from multistudy.models.distributions.ising import symmetric

MOST_EDGES = 400  # over which the power is pooled
SELECTED = 0.3  # the mean coupling from which an edge counts as selected


def sandwich_power(data: Responses, main: np.ndarray, coupling: np.ndarray) -> np.ndarray:
    """For each group, the curvature of the pseudo-likelihood over the variance of its score.

    That is a magnitude adjustment of the sandwich kind. It pools the edges that are selected or
    nearest to it, each with the selected ones as nuisance. It is about ½ where an edge's two
    conditionals say the same, and would be 1 if they were independent.
    """
    items = main.shape[1]
    powers = []
    for s, strengths in enumerate(coupling):
        z = np.asarray(data.z)[:, s]
        counts = np.asarray(data.counts)[:, s]
        mean = expit(main[s] + (z - data.centre[s]) @ symmetric(strengths, items))
        strongest = np.argsort(-abs(strengths), kind="stable")[:MOST_EDGES]
        ends = np.transpose(np.triu_indices(items, 1))[strongest]
        curvature, scores = _curvature_and_scores(z, counts, mean, mean * (1 - mean), ends)
        basis = _efficient_basis(curvature, abs(strengths[strongest]) > SELECTED)
        variance = (counts @ (scores @ basis) ** 2).sum()
        powers.append((curvature @ basis * basis).sum() / max(variance, 1e-9))
    return np.clip(np.array(powers), 0.4, 1.0)


def _curvature_and_scores(
    z: np.ndarray, counts: np.ndarray, mean: np.ndarray, variance: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Minus the Hessian (edge, edge), and each row's score (row, edge), for the edges with these `ends`.

    `mean` and `variance` are those of each answer given the others.
    """
    curvature = 1e-6 * np.eye(len(ends))
    scores = np.zeros((len(z), len(ends)))
    for item in np.unique(ends):
        edges, side = np.nonzero(ends == item)
        weights = counts * variance[:, item]
        others = z[:, ends[edges, 1 - side]]
        others = others - weights @ others / weights.sum()  # this profiles the main effect out
        curvature[np.ix_(edges, edges)] += others.T * weights @ others
        scores[:, edges] += (z[:, item] - mean[:, item])[:, None] * others
    return curvature, scores


def _efficient_basis(curvature: np.ndarray, selected: np.ndarray) -> np.ndarray:
    """Columns that give each edge's score, less what the other `selected` edges would absorb of it."""
    inverse = np.linalg.inv(curvature[np.ix_(selected, selected)])
    basis = np.eye(len(curvature))
    basis[np.ix_(selected, ~selected)] = -inverse @ curvature[np.ix_(selected, ~selected)]
    basis[np.ix_(selected, selected)] = inverse / inverse.diagonal()
    return basis
