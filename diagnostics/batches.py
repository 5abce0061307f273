"""How much of a table's variation lies between its batches."""

import numpy as np
import pandas as pd

from multistudy.inference.factor.search.spectrum import power_step, sketch


def z_scores(x: np.ndarray) -> np.ndarray:
    """Each column with mean 0 and variance 1, and zeros in its missing cells."""
    centred = np.nan_to_num(x - np.nanmean(x, 0))
    deviation = centred.std(0)
    return centred / np.where(deviation > 0, deviation, 1.0)


def batch_share(z: np.ndarray, study: np.ndarray, covariates: np.ndarray) -> float:
    """The share of the variance of z-scores `z` that the studies' means account for, beyond the covariates."""
    covariates = z_scores(covariates)
    sizes = np.bincount(study)

    def study_means(values: np.ndarray) -> np.ndarray:
        means = pd.DataFrame(values, copy=False).groupby(study).mean()
        return means.reindex(range(len(sizes)), fill_value=0).to_numpy()

    def explained_by(design: np.ndarray) -> float:
        cross = design.T @ z
        return float((cross * (np.linalg.pinv(design.T @ design, 1e-10) @ cross)).sum())

    within_studies = (covariates - study_means(covariates)[study]).round(12)
    by_both = sizes @ (study_means(z) ** 2).sum(1) + explained_by(within_studies)
    return max(by_both - explained_by(covariates), 0) / z.size


def principal_scores(z: np.ndarray) -> pd.DataFrame:
    """The first two principal components of z-scores `z`, named with their shares of the variance."""
    axes = sketch(z, 12, np.random.default_rng(0))
    for _ in range(6):
        values, axes = power_step(z, axes, np.ones(1))
    axes = axes[:2] * np.where((axes[:2] ** 3).sum(1, keepdims=True) < 0, -1, 1)
    names = [f"PC{k + 1} ({value / z.size:.0%})" for k, value in enumerate(values[:2])]
    return pd.DataFrame(z @ axes.T / np.sqrt(values[:2].clip(1e-12)), columns=names)
