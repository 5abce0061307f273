"""The power that gives a pseudo-likelihood the spread of its own estimates."""

import numpy as np

from multistudy.inference.ising.answers import Answers
from multistudy.models.binary import symmetric

MOST_EDGES = 400
SELECTED = 0.3  # the mean coupling from which an edge counts as selected


def sandwich_power(answers: Answers, main: np.ndarray, coupling: np.ndarray) -> np.ndarray:
    """For each group, the curvature of the pseudo-likelihood over the variance of its score.

    That is a magnitude adjustment of the sandwich kind. It pools the edges that are selected or
    nearest to it, each with the selected ones as nuisance. It is about ½ where an edge's two
    conditionals say the same, and would be 1 if they were independent.
    """
    items, powers = main.shape[1], []
    for s, strengths in enumerate(coupling):
        z, counts = np.asarray(answers.z)[:, s], answers.counts[:, s]
        mean = (1 + np.tanh((main[s] + (z - answers.centre[s]) @ symmetric(strengths, items)) / 2)) / 2
        size = min(len(strengths), MOST_EDGES)
        ends = np.transpose(np.triu_indices(items, 1))[np.argsort(-abs(strengths), kind="stable")[:size]]
        curvature, scores = 1e-6 * np.eye(size), np.zeros((len(z), size))
        for item in np.unique(ends):
            edges, side = np.nonzero(ends == item)
            weights = counts * mean[:, item] * (1 - mean[:, item])
            others = z[:, ends[edges, 1 - side]]
            others = others - weights @ others / weights.sum()  # this profiles the main effect out
            curvature[np.ix_(edges, edges)] += others.T * weights @ others
            scores[:, edges] += (z[:, item] - mean[:, item])[:, None] * others
        # Each edge's score, less what the selected edges would absorb of it.
        selected = np.flatnonzero(np.sort(abs(strengths))[::-1][:size] > SELECTED)
        basis, others = np.eye(size), np.setdiff1d(np.arange(size), selected)
        inverse = np.linalg.inv(curvature[np.ix_(selected, selected)])
        basis[np.ix_(selected, others)] = -inverse @ curvature[np.ix_(selected, others)]
        basis[np.ix_(selected, selected)] = inverse / inverse.diagonal()
        powers.append((curvature @ basis * basis).sum() / max((counts @ (scores @ basis) ** 2).sum(), 1e-9))
    return np.clip(np.array(powers), 0.4, 1.0)
