"""How far a fit lies from the truth of a workload."""

from functools import partial

import numpy as np
from workloads import Workload

import multistudy as ms


def fit(model: ms.FactorRegression | ms.MultiStudyFactors, work: Workload, method: str | None = None) -> ms.FactorFit:
    return ms.fit(model, ms.Studies(work.frame, study="study", covariates=work.terms), method)


def oracle_mean(work: Workload) -> np.ndarray:
    """The fitted mean of maximum likelihood, by EM, when told the true rank and which loadings are zero."""
    residuals, loadings, noise = work.residuals, work.shared.copy(), work.noise.copy()
    free, identity = (loadings != 0).T, np.eye(len(loadings))
    scores, second = np.zeros((len(residuals), len(loadings))), np.zeros((len(noise), *identity.shape))
    members = [work.study == s for s in range(len(noise))]
    for _ in range(50):
        for s, own in enumerate(members):
            spread = np.linalg.inv(identity + loadings / noise[s] @ loadings.T)
            scores[own] = residuals[own] / noise[s] @ loadings.T @ spread
            second[s] = scores[own].T @ scores[own] + own.sum() * spread
        normal = np.where(free[:, None] & free[..., None], np.tensordot(1 / noise.T, second, 1), identity)
        right = (residuals / noise[work.study]).T @ scores * free
        loadings = np.linalg.solve(normal, right[..., None])[..., 0].T
        for s, own in enumerate(members):
            doubt = second[s] - scores[own].T @ scores[own]
            squares = ((residuals[own] - scores[own] @ loadings) ** 2).sum(0) + (doubt @ loadings * loadings).sum(0)
            noise[s] = squares / own.sum()
    return work.x - residuals + scores @ loadings


def against_oracle(fitted: np.ndarray, work: Workload, unit_free: bool = False) -> float:
    """The Frobenius error of a fitted mean, as a multiple of the oracle's.

    With `unit_free`, variables are measured in their true standard deviations within studies.
    """
    unit = np.sqrt((work.shared**2).sum(0) + work.noise.mean(0)) if unit_free else 1.0
    ours, best = (np.linalg.norm((mean - work.mean) / unit) for mean in (fitted, oracle_mean(work)))
    return float(ours / best)


def covariance_errors(result: ms.FactorFit, work: Workload) -> tuple[float, float]:
    """Relative Frobenius errors: of the shared covariance, and of the studies' covariances on average."""
    error, shared = partial(ms.measures.covariance_error, relative=True), result.loadings
    each = [
        error(np.c_[shared, own], np.c_[work.shared.T, truth.T], result.noise[s], noise)
        for (s, own), truth, noise in zip(result.specific_loadings.items(), work.specific, work.noise, strict=True)
    ]
    return error(shared, work.shared.T), float(np.mean(each))


def has_true_ranks(result: ms.FactorFit, work: Workload) -> bool:
    specific = {own.shape[1] for own in result.specific_loadings.values()}
    return result.loadings.shape[1] == len(work.shared) and specific == {work.specific.shape[1]}
