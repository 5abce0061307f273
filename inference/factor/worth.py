"""What each column of loadings adds to a fit, in closed form."""

import numpy as np

from multistudy.inference.factor.rows import Rows
from multistudy.inference.factor.steps import Step
from multistudy.inference.factor.updates import pool


def column_worth(rows: Rows, outcome: Step, index: int) -> np.ndarray:
    """About how far the objective would fall without each column of a block, (G, K).

    Only the noise is refitted. Refitting the rest could only help, so a column with negative worth
    can go. One that selects fewer than two loadings restates the noise, and is worth −∞.
    """
    state, moments, noise, sweep = outcome.safe, outcome.moments, outcome.noise, outcome.sweeps[index]
    block, span, sizes = state.blocks[index], state.spans[index], rows.sizes[:, None]
    fit = np.zeros((len(sizes), block.mean.shape[1]))
    for study, energy in enumerate(moments.energy(rows)[:, span]):
        mean, variance, _ = state.of_study(study)
        explained = (
            mean[span] * moments.unexplained(rows, study, mean)[span] + energy * (mean[span] ** 2 - variance[span]) / 2
        )
        fit[study] = (noise.shape[study] * np.log1p((explained / noise.rate[study]).clip(-0.99))).sum(1)
    information = rows.average(state.precision, block.mean**2 + block.variance)
    score_cost = (moments.gram[:, span, span].diagonal(0, 1, 2) + sizes * (np.log1p(information) - 1)) / 2
    worth = pool(fit - score_cost, len(block.mean)) - sweep.cost
    return np.where((sweep.inclusion > 0.5).sum(2) < 2, -np.inf, worth)
