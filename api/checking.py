"""Running any fit's predictive checks, on as much of its data as they need."""

import numpy as np
import pandas as pd

from multistudy.base import Fit, spaced
from multistudy.diagnostics.checks import Checks, compare_tables

REPLICATES = 100


def run_checks(fit: Fit) -> Checks:
    data, rng = fit.data, np.random.default_rng(fit.options.seed)
    features, columns, most = fit.check_plan(rng)
    rows = np.concat([rng.permutation(np.flatnonzero(data.study == s))[:most] for s in range(len(data.studies))])
    simulated = (fit.simulate(draw, rows, columns, rng) for draw in spaced(fit.at_hand.draws, REPLICATES))
    study = pd.Categorical.from_codes(data.study[rows], data.studies)
    return compare_tables(fit.observed[np.ix_(rows, columns)], simulated, study, features)
