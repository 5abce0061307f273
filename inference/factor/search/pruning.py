"""How far the objective would fall without each column of loadings, in closed form."""

import numpy as np

from multistudy.inference.factor.engine import Step
from multistudy.inference.factor.state import pool_studies
from multistudy.inference.factor.statistics import Totals


def loss_on_dropping(totals: Totals, step: Step, name: str) -> np.ndarray:
    """About what the objective would lose by dropping each column of a block, (G, K).

    Only the noise is refitted. Refitting the rest could only help, so a column with a negative loss
    can go. One that selects fewer than two loadings restates the noise, and gets −∞.
    """
    state = step.state
    block = state.blocks[name]
    span = state.spans[name]

    # With batch effects, the studies refit one noise precision together.
    is_pooled = state.batch is not None and len(block.mean) == 1
    pooled_increase = np.zeros(())
    log_likelihood = np.zeros((len(totals.sizes), block.width))
    for study, squares in enumerate(step.statistics.second_moments(totals)[:, span]):
        weights = state.of_study(study)
        mean = weights.mean[span]
        residual_cross = step.statistics.residual_cross(totals, study, weights.mean)[span]
        half_explained_squares = mean * residual_cross + squares * (mean**2 - weights.variance[span]) / 2
        noise_increase = half_explained_squares / step.precision.rate[study]
        if is_pooled:
            pooled_increase = pooled_increase + noise_increase
        else:
            log_likelihood[study] = (step.precision.shape[study] * np.log1p(noise_increase.clip(-0.99))).sum(1)
    if is_pooled:
        log_likelihood[0] = np.log1p(pooled_increase.clip(-0.99)) @ step.precision.shape[0]

    # The divergence of each column's scores from their prior, as if they were independent of the others
    prior_precision = state.score_precision_of(name).diagonal(0, 1, 2)
    information = totals.per_row(state.precision * state.gain(name) ** 2, block.mean**2 + block.variance)
    information = information / prior_precision
    squares = step.statistics.gram[:, span, span].diagonal(0, 1, 2) * prior_precision
    of_scores = (squares + totals.sizes[:, None] * (np.log1p(information) - 1)) / 2

    loss = pool_studies(log_likelihood - of_scores, len(block.mean)) - step.blocks[name].kl_divergence
    return np.where((step.blocks[name].inclusion > 0.5).sum(2) < 2, -np.inf, loss)
