"""Other libraries on a workload. Those that take no covariates get what least squares leaves, free of charge."""

import contextlib
import io
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits
from timing import seconds
from workloads import Workload


def mofa(residuals: np.ndarray, study: np.ndarray, factors: int) -> np.ndarray:
    """The fitted values of mofapy2, for rows that are sorted by study."""
    scores, loadings = mofa_factors(residuals, study, factors)
    return scores @ loadings.T


def mofa_factors(residuals: np.ndarray, study: np.ndarray, factors: int) -> tuple[np.ndarray, np.ndarray]:
    """The scores and the loadings (variable, factor) of mofapy2 at its fastest usual settings."""
    from mofapy2.run.entry_point import entry_point

    with contextlib.redirect_stdout(io.StringIO()):
        run = entry_point()
        run.set_data_matrix([[residuals[study == s] for s in np.unique(study)]], likelihoods=["gaussian"])
        run.set_model_options(factors=factors, spikeslab_weights=True, ard_factors=True)
        run.set_train_options(convergence_mode="fast", dropR2=0.005, seed=0, quiet=True)
        run.build()
        run.run()
    return run.model.nodes["Z"].getExpectation(), run.model.nodes["W"].getExpectation()[0]


def best_seconds(task: Callable[[], object]) -> float:
    """The faster of a run on all cores and a run on one, which suits small matrices. A long run isn't repeated."""
    first = seconds(task)
    with threadpool_limits(1):
        return first if first > 20 else min(first, seconds(task))


def factor_peers(work: Workload, gaps: float) -> dict[str, float]:
    """scikit-learn is told the rank. It and ComBat do less than the models, and take no missing cells."""
    from rivals import combat
    from sklearn.decomposition import FactorAnalysis

    residuals, frame, rank = work.residuals, work.frame, len(work.shared) + work.specific[..., 0].size
    residuals[np.random.default_rng(0).random(residuals.shape) < gaps] = np.nan
    times = {"mofapy2": best_seconds(lambda: mofa(residuals, work.study, 30 if work.specific.size else 20))}
    if gaps:
        return times
    times["scikit-learn"] = best_seconds(lambda: FactorAnalysis(rank).fit(residuals))
    if len(work.noise) > 1:
        times["ComBat"] = best_seconds(lambda: combat(frame, list(frame.filter(regex="^x")), work.terms))
    return times
