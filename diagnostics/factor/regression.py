"""The errors of each variable's weighted regression on the studies and the covariates, and t-tests from them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import stats


class Block(NamedTuple):
    """Some rows of one study, for the modelled variables."""

    study: int
    residuals: np.ndarray  # (n, p): what the study's means and the effects leave; NaN where missing or left out
    covariates: np.ndarray  # (n, C)
    weight: np.ndarray  # (n,): each row's precision, times any survey weight


class Errors(NamedTuple):
    """The sampling distribution of each variable's effects: Student-t about the truth."""

    covariance: np.ndarray  # (p, C, C)
    freedom: np.ndarray  # (p,)
    unknown: np.ndarray  # (p, C, C): projects on the combinations of effects that the observed cells can't show


class Moments:
    """Each study's and variable's weighted sums of 1, v and vv' over the rows, for the covariates v."""

    def __init__(self, studies: int, variables: int, terms: int) -> None:
        self.totals = np.zeros((studies, variables))
        self.sums = np.zeros((studies, variables, terms))
        self.products = np.zeros((variables, terms, terms))  # over all the studies

    def add(self, study: int, weights: np.ndarray, covariates: np.ndarray) -> None:
        """Count some rows of one `study`, with these `weights` (n, p)."""
        products = (covariates[:, :, None] * covariates[:, None]).reshape(len(covariates), -1)
        self.products += (weights.T @ products).reshape(self.products.shape)
        self.sums[study] += weights.T @ covariates
        self.totals[study] += weights.sum(0)

    @property
    def means(self) -> np.ndarray:
        """The weighted means of the covariates, (S, p, C)."""
        return self.sums / self.totals.clip(1e-300)[..., None]

    def about(self, centres: np.ndarray) -> np.ndarray:
        """The sums of the products of the covariates' distances from `centres` (S, p, C)."""
        cross = np.einsum("sja,sjb->jab", self.sums - self.totals[..., None] * centres / 2, centres)
        return self.products - cross - cross.mT

    def inverse(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The pseudo-inverse of the products within studies, its rank, and the projection on what it leaves out."""
        values, vectors = np.linalg.eigh(self.about(self.means))
        known = values > 1e-8
        inverse = vectors / np.where(known, values, np.inf)[:, None] @ vectors.mT
        return inverse, known.sum(1), vectors * ~known[:, None] @ vectors.mT


def regression_errors(
    blocks: Iterable[Block], variance: np.ndarray, gains: np.ndarray, terms: int, surveyed: bool = False
) -> Errors:
    """Sum over the rows, given each study's `variance` of each variable and its `gains` on the effects, both (S, p).

    If the rows are `surveyed`, their weights are no precisions, and the errors are the sandwich estimator's.
    """
    studies, variables = variance.shape
    information = Moments(studies, variables, terms)
    scatter = Moments(studies, variables, terms)  # of each row's part in the estimating equations
    squares = np.zeros(variables)
    counts = np.zeros(variables)
    for s, residuals, covariates, weight in blocks:
        seen = ~np.isnan(residuals)
        residuals = np.where(seen, residuals, 0.0)
        weights = seen * weight[:, None] / variance[s]
        information.add(s, weights * gains[s] ** 2, covariates)
        if surveyed:
            scatter.add(s, (weights * gains[s] * residuals) ** 2, covariates)
        squares += (weights * residuals**2).sum(0)
        counts += weight @ seen if surveyed else seen.sum(0)

    # Each study has its own mean, so only differences within it count.
    covariance, rank, unknown = information.inverse()
    freedom = counts - (information.totals > 0).sum(0) - rank
    if surveyed:
        covariance = covariance @ scatter.about(information.means) @ covariance
    scale = np.where(freedom > 0, (counts if surveyed else squares) / freedom.clip(1), np.nan)
    return Errors(covariance * scale[:, None, None], freedom.clip(1), unknown)


def refitted(blocks: Iterable[Block], variance: np.ndarray, gains: np.ndarray, terms: int) -> np.ndarray:
    """The weighted least-squares effects (p, C) of the covariates on the residuals, within studies."""
    studies, variables = variance.shape
    information = Moments(studies, variables, terms)
    cross = Moments(studies, variables, terms)
    for s, residuals, covariates, weight in blocks:
        weights = ~np.isnan(residuals) * weight[:, None] * gains[s] / variance[s]
        information.add(s, weights * gains[s], covariates)
        cross.add(s, weights * np.nan_to_num(residuals), covariates)
    score = (cross.sums - cross.totals[..., None] * information.means).sum(0)
    return np.einsum("jab,jb->ja", information.inverse()[0], score)


def t_tests(
    estimate: np.ndarray, errors: Errors, contrast: np.ndarray, probability: float, statistic: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """The `sd`, `lower`, `upper` and `q_value` of one `contrast` (C,) of the effects, whose `estimate` is (p,).

    The q-values are Benjamini and Hochberg's, over the variables. They come from any `statistic` that is given in place
    of the estimate over its standard error.
    """
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie between 0 and 1, not {probability}.")
    shown = errors.unknown @ contrast @ contrast < 1e-10 * (contrast @ contrast)
    estimate = np.where(shown, estimate, np.nan)
    sd = np.sqrt(np.where(shown, errors.covariance @ contrast @ contrast, np.nan))
    reach = sd * stats.t.ppf((1 + probability) / 2, errors.freedom)
    tested = sd > 0
    q_value = np.full(len(sd), np.nan)
    if tested.any():
        size = abs(estimate[tested]) / sd[tested] if statistic is None else statistic[tested]
        p_value = 2 * stats.t.sf(size, errors.freedom[tested])
        q_value[tested] = stats.false_discovery_control(p_value)
    return {"estimate": estimate, "sd": sd, "lower": estimate - reach, "upper": estimate + reach, "q_value": q_value}
