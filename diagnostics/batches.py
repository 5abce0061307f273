"""How much of a table's variation lies between its batches."""

import numpy as np
import pandas as pd

from multistudy.inference.factor.spectrum import power_step, sketch


def centred(x: np.ndarray) -> np.ndarray:
    """Each column with mean 0 and variance 1, and zeros in its missing cells."""
    x = np.nan_to_num(x - np.nanmean(x, 0))
    return x / np.where((spread := x.std(0)) > 0, spread, 1.0)


def batch_share(x: np.ndarray, study: np.ndarray, covariates: np.ndarray) -> float:
    """The share of a `centred` table's variance that the studies' means account for, beyond the covariates."""
    covariates, sizes = centred(covariates), np.bincount(study)

    def means(values: np.ndarray) -> np.ndarray:
        return (
            pd.DataFrame(values, copy=False).groupby(study).mean().reindex(range(len(sizes)), fill_value=0).to_numpy()
        )

    def explained(design: np.ndarray) -> float:
        cross = design.T @ x
        return float((cross * (np.linalg.pinv(design.T @ design, 1e-10) @ cross)).sum())

    between = sizes @ (means(x) ** 2).sum(1) + explained((covariates - means(covariates)[study]).round(12))
    return max(between - explained(covariates), 0) / x.size


def principal_scores(x: np.ndarray) -> pd.DataFrame:
    """The first two principal components of a `centred` table, named with their shares of variance."""
    axes = sketch(x, 12, np.random.default_rng(0))
    for _ in range(6):
        values, axes = power_step(x, axes, np.ones(1))
    axes = axes[:2] * np.where((axes[:2] ** 3).sum(1, keepdims=True) < 0, -1, 1)
    names = [f"PC{k + 1} ({value / x.size:.0%})" for k, value in enumerate(values[:2])]
    return pd.DataFrame(x @ axes.T / np.sqrt(values[:2].clip(1e-12)), columns=names)
