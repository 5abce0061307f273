"""Running any fit's predictive checks, on as much of its data as they need."""

import numpy as np
import pandas as pd

from .base import Fit, spaced
from .diagnostics.checks import BINARY, CONTINUOUS, Checks, compare_tables
from .ising.results import GraphFit
from .models.binary import MAX_EXACT

REPLICATES, MOST_ROWS, MOST_VARIABLES = 100, 1000, 60  # the last two in each study


def run_checks(fit: Fit) -> Checks:
    data, rng = fit.data, np.random.default_rng(fit.options.seed)
    studies, columns, most = len(data.studies), np.arange(len(data.variables)), MOST_ROWS
    if not isinstance(fit, GraphFit):
        columns = np.flatnonzero(fit.at_hand.draws["noise"][0, 0].all(1))  # those that were modelled
        columns = np.sort(rng.permutation(columns)[: np.clip(200 // studies**0.5, 10, MOST_VARIABLES).astype(int)])
    elif len(columns) > MAX_EXACT:  # each simulated row then needs its own run of sweeps
        most = max(200_000 // len(columns) ** 2, 30)
    rows = np.concat([rng.permutation(np.flatnonzero(data.study == s))[:most] for s in range(studies)])
    simulated = (fit.simulate(draw, rows, columns, rng) for draw in spaced(fit.at_hand.draws, REPLICATES))
    study = pd.Categorical.from_codes(data.study[rows], data.studies)
    features = BINARY if isinstance(fit, GraphFit) else CONTINUOUS
    return compare_tables(fit.observed[np.ix_(rows, columns)], simulated, study, features)
