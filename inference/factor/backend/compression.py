"""Complete data enter the likelihood only through each study's cross-products.

So tall data can be replaced by a few rows that have the same ones.
"""

import numpy as np

from multistudy.inference.factor.backend.sources import Source, regression_rows, split_by_study
from multistudy.models.base import Observations


def cross_products(source: Source) -> np.ndarray:
    """Each study's Σ_i rr', for r = (1, covariates, x)."""
    studies, variables = source.counts.shape
    width = 1 + source.terms + variables
    products = np.zeros((studies, width, width))
    for start, chunk in source.read(source.part):
        study = source.study[start : start + len(chunk.x)]
        has_data = np.flatnonzero(study >= 0)
        for s, parts in split_by_study(study[has_data], variables):
            for positions in parts:
                x, design = regression_rows(chunk.take(has_data[positions]))
                both = np.c_[design, x]
                products[s] += both.T @ both
    return source.combine(products, np.add)


def square_roots(source: Source) -> list[np.ndarray]:
    """For each study, rows (constant, covariates, x) that have its cross-products: a square root of them."""
    values, vectors = np.linalg.eigh(cross_products(source))
    principal_axes = (vectors * np.sqrt(values.clip(0))[:, None]).mT
    # The symmetric root doesn't depend on the eigenvectors' signs. A small study needs no more rows than it has.
    return [
        axes[-length:] if length < len(axes) else rotation @ axes
        for axes, rotation, length in zip(principal_axes, vectors, source.lengths, strict=True)
    ]


def sigma_points(source: Source) -> Observations:
    """Weighted rows with each study's means and covariances: two on each principal axis.

    Unlike those of a square root, these are rows that a program can take, as their constant is one.
    """
    points = []
    for products in cross_products(source):
        mean = products[0, 1:] / products[0, 0]
        values, vectors = np.linalg.eigh(products[1:, 1:] / products[0, 0] - np.outer(mean, mean))
        steps = (vectors * np.sqrt(len(values) * values.clip(0))).T
        points.append(mean + np.r_[steps, -steps])
    each = len(points[0])
    study = np.arange(len(points)).repeat(each)
    covariates, x = np.hsplit(np.vstack(points), [source.terms])
    return Observations(x, study, covariates, weight=source.sizes[study] / each)
