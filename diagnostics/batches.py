"""How much of a table's variation lies between its batches."""

import numpy as np
import pandas as pd

from ..inference.factor.spectrum import power_step, sketch


def centred(x: np.ndarray) -> np.ndarray:
    """Each column with mean 0 and variance 1, and zeros in its missing cells."""
    x = np.nan_to_num(x - np.nanmean(x, 0))
    return x / x.std(0)


def batch_share(x: np.ndarray, study: np.ndarray, covariates: np.ndarray) -> float:
    """The share of a `centred` table's variance that the studies' means account for, beyond the covariates."""
    covariates = centred(covariates)
    members = np.eye(study.max() + 1)[study]

    def explained(design: np.ndarray) -> float:
        return float(((np.linalg.qr(design)[0].T @ x) ** 2).sum())

    return max(explained(np.c_[members, covariates]) - explained(covariates), 0) / x.size


def principal_scores(x: np.ndarray) -> pd.DataFrame:
    """The first two principal components of a `centred` table, named with their shares of variance."""
    axes = sketch(x, 12, np.random.default_rng(0))
    for _ in range(6):
        values, axes = power_step(x, axes, np.ones(1))
    axes = axes[:2] * np.where((axes[:2] ** 3).sum(1, keepdims=True) < 0, -1, 1)
    names = [f"PC{k + 1} ({value / x.size:.0%})" for k, value in enumerate(values[:2])]
    return pd.DataFrame(x @ axes.T / np.sqrt(values[:2].clip(1e-12)), columns=names)
