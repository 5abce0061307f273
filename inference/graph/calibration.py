"""What a rough fit says about the likelihood: how to adjust its curvature, and how to move along it."""

import jax
import numpy as np

from multistudy.inference.compiling import compiled
from multistudy.inference.graph.responses import Responses
from multistudy.models.arrays import Array

MOST_EDGES = 400  # over which the adjustment is pooled
PRIOR_WEIGHT = 0.2  # about the precision of a main effect's prior
SELECTED = 0.3  # the mean coupling, in its units, from which an edge counts as selected


def calibrate(data: Responses, main: np.ndarray, coupling: np.ndarray) -> Responses:
    """`data` with each group's power of the pseudo-likelihood, and with survey weights at their effective size.

    Both are magnitude adjustments of the sandwich kind. They pool the edges that are selected or nearest
    to it, each with the selected ones as nuisance. The power is the curvature over the variance of the
    score: about ½ where an edge's two conditionals say the same, and 1 if they were independent. The
    weights shrink further if the rows with large ones have large scores, which Kish's size ignores.
    """
    means, variances = map(np.asarray, _conditional_moments(data, main, coupling))
    all_ends = np.transpose(np.triu_indices(len(data.levels), 1))
    powers = []
    design_effects = []
    for s, strengths in enumerate(abs(coupling / data.signs)):
        counts = np.asarray(data.counts)[:, s]
        strongest = np.argsort(-strengths, kind="stable")[:MOST_EDGES]
        z = np.asarray(data.z)[:, s]
        curvature, scores = _curvature_and_scores(z, counts, means[:, s], variances[:, s], all_ends[strongest])
        basis = _efficient_basis(curvature, strengths[strongest] > SELECTED)
        squared_scores = ((scores @ basis) ** 2).sum(1)
        variance = max(counts @ squared_scores, 1e-9)
        powers.append((curvature @ basis * basis).sum() / variance)
        if data.squared_weights is not None:
            design_effects.append(data.squared_weights[:, s] @ squared_scores / variance)

    data = data._replace(power=np.clip(np.array(powers), 0.4, 1.0))
    if data.squared_weights is None:
        return data
    design_effect = np.clip(design_effects, 0.5, None)
    return data._replace(counts=data.counts / design_effect, squared_weights=data.squared_weights / design_effect**2)


def with_pivots(data: Responses, main: np.ndarray, coupling: np.ndarray) -> Responses:
    """`data` with the pivots that make each coupling independent of its items' main effects, near these values.

    The rows that inform item a are those in which it is in doubt, so its pivot is z_b's mean among those.
    """
    _, variances = _conditional_moments(data, main, coupling)
    weights = np.asarray(data.counts)[..., None] * np.asarray(variances)
    # Where hardly any row is in doubt, the main effect's prior counts, and with it the plain mean.
    sums = np.einsum("nsa,nsb->sab", weights, data.z, optimize=True) + PRIOR_WEIGHT * data.centre[:, None]
    return data._replace(pivots=sums / (weights.sum(0)[..., None] + PRIOR_WEIGHT))


@compiled()
def _conditional_moments(data: Responses, main: Array, coupling: Array) -> tuple[jax.Array, jax.Array]:
    return data.field(main, coupling).conditional_moments(data.z)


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
        others = others - weights @ others / max(weights.sum(), 1e-300)  # this profiles the main effect out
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
