"""How much of a table's variation lies between its batches."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from multistudy.inference.factor.search.spectrum import power_step, sketch

NEIGHBOURS = COMPONENTS = 10  # by which mixing is judged
MOST_ASKED = 5000  # rows whose neighbours are looked at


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


def uneven_share(z: np.ndarray, study: np.ndarray) -> float:
    """The share of the variables, with NaN where missing, whose variance differs twofold in the two largest studies."""
    largest = np.argsort(-np.bincount(study), kind="stable")[:2]
    variances = pd.DataFrame(z, copy=False).groupby(study).var().loc[largest].dropna(axis=1)
    return float((variances.max() > 2 * variances.min()).mean())


def separation(z: np.ndarray, study: np.ndarray) -> float:
    """How far each row's nearest neighbours lack rows of other studies: 0 as by chance, and 1 if they have none."""
    scores, _ = _principal_components(z, COMPONENTS)
    asked = np.arange(0, len(z), 1 + len(z) // MOST_ASKED)
    _, nearest = KDTree(scores).query(scores[asked], min(NEIGHBOURS + 1, len(z)))
    # Among equal rows, a row need not be its own nearest.
    others = nearest != asked[:, None]
    from_elsewhere = (study[nearest] != study[asked, None])[others].mean()
    by_chance = (len(z) - np.bincount(study)[study[asked]]).mean() / (len(z) - 1)
    return float(1 - from_elsewhere / by_chance)


def _principal_components(z: np.ndarray, number: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows' scores on the leading components of z-scores `z`, and each component's sum of squares."""
    axes = sketch(z, number + 10, np.random.default_rng(0))
    for _ in range(6):
        values, axes = power_step(z, axes, np.ones(1))
    axes = axes[:number] * np.where((axes[:number] ** 3).sum(1, keepdims=True) < 0, -1, 1)
    return z @ axes.T / np.sqrt(values[:number].clip(1e-12)), values[:number]


def principal_scores(z: np.ndarray) -> pd.DataFrame:
    """The first two principal components of z-scores `z`, named with their shares of the variance."""
    scores, squares = _principal_components(z, 2)
    return pd.DataFrame(scores, columns=[f"PC{k + 1} ({value / z.size:.0%})" for k, value in enumerate(squares)])
