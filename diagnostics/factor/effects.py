"""Tests of the covariates' effects that allow for the studies and the factors.

The estimates are the fit's. Their errors are those of a weighted regression of each variable on the studies and the
covariates, in which the factors count as part of each cell's variance. So they allow for the means that correction
removes having been estimated, which a test on corrected data does not.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints
from scipy import stats

from multistudy.data import DataError
from multistudy.data.errors import listing
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.inference.factor import predict
from multistudy.inference.factor.backend.sources import split_by_study
from multistudy.inference.factor.shrinkage import shrunken, study_levels
from multistudy.inference.factor.state import EFFECTS
from multistudy.inference.factor.transport import Scale

Contrast = str | Mapping[str, float] | None


def effects_table(result: FactorResult, contrast: Contrast, probability: float) -> pd.DataFrame:
    """A row for each variable and each term that is kept, or for each variable and the one `contrast`."""
    data = result.read(None)
    scaling = result.scaling
    if not data.design.shape[1]:
        raise DataError("There are no effects to test, as the data have no covariates. Name some in `covariates`.")
    contrasts = _contrasts(data.design.columns, data.removed, contrast)
    variance, gains = _study_scales(result)
    errors = regression_errors(_blocks(result), variance, gains, data.design.shape[1], data.weight is not None)
    coefficients = scaling.coefficients(result.posterior.estimate[EFFECTS])

    tables = []
    for term, weights in contrasts.items():
        tests = t_tests(scaling.to_standard(weights @ coefficients), errors, weights @ scaling.whitening, probability)
        columns = {name: scaling.widen(values, np.nan) for name, values in tests.items()}
        columns |= {name: values * scaling.scale for name, values in columns.items() if name != "q_value"}
        tables.append(pd.DataFrame({"variable": data.variables.to_flat_index(), "term": term} | columns))
    return pd.concat(tables, ignore_index=True)


def _contrasts(terms: pd.Index, removed: np.ndarray, contrast: Contrast) -> dict[str, np.ndarray]:
    """The weights on the `terms`, by name. Without a `contrast`, those of each term that is kept, if any is."""
    if contrast is None:
        return {terms[c]: np.eye(len(terms))[c] for c in np.flatnonzero(~removed | removed.all()).tolist()}
    advice = f"The terms are {listing(terms, 10)}."
    if isinstance(contrast, str):
        try:
            parsed = LinearConstraints.from_spec(
                {contrast: 0} if contrast not in terms else [f"`{contrast}`"], list(terms)
            )
        except (FormulaicError, KeyError, RuntimeError) as error:
            raise DataError(f"Can't read the contrast {contrast!r}. {advice} Put odd names in backticks.") from error
        name = contrast
        weights = np.asarray(parsed.constraint_matrix[0], float)
        if parsed.n_constraints != 1 or parsed.constraint_values.any():
            raise DataError(f"A contrast is one sum of terms, such as 'a - b', not {contrast!r}.")
    else:
        if unknown := [term for term in contrast if term not in terms]:
            raise DataError(f"The contrast has unknown terms: {listing(unknown)}. {advice}")
        name = " ".join(f"{weight:+g}*{term}" for term, weight in contrast.items())
        weights = np.array([contrast.get(term, 0) for term in terms], float)
    if not (weights.any() and np.isfinite(weights).all()):
        raise DataError("A contrast needs finite weights, not all of them zero.")
    return {name: weights}


def _study_scales(result: FactorResult) -> tuple[np.ndarray, np.ndarray]:
    """Each study's variance of each variable under the model, and its gains on the effects, both (S, p)."""
    posterior = result.posterior
    first_score = 1 + len(result.scaling.slope)
    variance = np.empty(posterior.estimate["precision"].shape)
    gains = np.ones(variance.shape)
    for study in range(len(variance)):
        weights, _, precision, score_precision = posterior.of_study(study)
        loadings = weights[first_score:]
        scaled = loadings if score_precision is None else np.linalg.solve(score_precision, loadings)
        variance[study] = (loadings * scaled).sum(0) + 1 / precision
        gains[study] = Scale.of(posterior, study).effect_gain
    if posterior.batch is None:
        # Each study's own estimate follows its residuals, and would flatter them.
        information = result.scaling.counts[:, result.modelled].clip(1e-9) / 2
        levels = study_levels(np.log(variance), information)
        variance = np.exp(levels + shrunken(np.log(variance) - levels, information))
    return variance, gains


def _blocks(result: FactorResult) -> Iterator["Block"]:
    source = result.source()
    for _, chunk in source.read(source.part):
        for study, parts in split_by_study(chunk.study, chunk.x.shape[1]):
            for rows in map(chunk.take, parts):
                residuals = rows.x - predict.known_part(result.posterior, study, rows.covariates)
                yield Block(
                    study, residuals, rows.covariates, np.ones(len(rows.x)) if rows.weight is None else rows.weight
                )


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


class _Moments:
    """Each study's and variable's weighted sums of 1, v and vv' over the rows, for the covariates v."""

    def __init__(self, studies: int, variables: int, terms: int) -> None:
        self.totals = np.zeros((studies, variables))
        self.sums = np.zeros((studies, variables, terms))
        self.products = np.zeros((variables, terms, terms))  # over all the studies

    def add(self, study: int, weights: np.ndarray, covariates: np.ndarray) -> None:
        products = (covariates[:, :, None] * covariates[:, None]).reshape(len(covariates), -1)
        self.products += (weights.T @ products).reshape(self.products.shape)
        self.sums[study] += weights.T @ covariates
        self.totals[study] += weights.sum(0)

    @property
    def means(self) -> np.ndarray:
        return self.sums / self.totals.clip(1e-300)[..., None]

    def about(self, centres: np.ndarray) -> np.ndarray:
        """The sums of the products of the covariates' distances from `centres` (S, p, C)."""
        cross = np.einsum("sja,sjb->jab", self.sums - self.totals[..., None] * centres / 2, centres)
        return self.products - cross - cross.mT


def regression_errors(
    blocks: Iterable[Block], variance: np.ndarray, gains: np.ndarray, terms: int, surveyed: bool = False
) -> Errors:
    """Sum over the rows, given each study's `variance` of each variable and its `gains` on the effects, both (S, p).

    If the rows are `surveyed`, their weights are no precisions, and the errors are the sandwich estimator's.
    """
    studies, variables = variance.shape
    information = _Moments(studies, variables, terms)
    scatter = _Moments(studies, variables, terms)  # of each row's part in the estimating equations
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
    values, vectors = np.linalg.eigh(information.about(information.means))
    known = values > 1e-8
    freedom = counts - (information.totals > 0).sum(0) - known.sum(1)
    covariance = vectors / np.where(known, values, np.inf)[:, None] @ vectors.mT
    if surveyed:
        covariance = covariance @ scatter.about(information.means) @ covariance
    scale = np.where(freedom > 0, (counts if surveyed else squares) / freedom.clip(1), np.nan)
    return Errors(covariance * scale[:, None, None], freedom.clip(1), vectors * ~known[:, None] @ vectors.mT)


def t_tests(estimate: np.ndarray, errors: Errors, contrast: np.ndarray, probability: float) -> dict[str, np.ndarray]:
    """The `sd`, `lower`, `upper` and `q_value` of one `contrast` (C,) of the effects, whose `estimate` is (p,).

    The q-values are Benjamini and Hochberg's, over the variables.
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
        p_value = 2 * stats.t.sf(abs(estimate[tested]) / sd[tested], errors.freedom[tested])
        q_value[tested] = stats.false_discovery_control(p_value)
    return {"estimate": estimate, "sd": sd, "lower": estimate - reach, "upper": estimate + reach, "q_value": q_value}


def overstatement(within: np.ndarray, centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """By what factor a plain regression on corrected data inflates each term's t statistic, (C,).

    It takes all of a covariate's variation as evidence, though only that `within` the studies is: a covariance
    (C, C). `centres` (S, C) are the covariates' means in each study.
    """
    between = np.atleast_2d(np.cov(centres.T, aweights=sizes, bias=True))
    scale = np.sqrt(np.outer(within.diagonal(), within.diagonal()))
    return np.sqrt(np.linalg.inv(within / scale).diagonal() / np.linalg.inv((within + between) / scale).diagonal())


def false_alarm_rate(overstatement: float) -> float:
    """The share of true nulls that a 5% test rejects, if its statistic is inflated by this factor."""
    return float(2 * stats.norm.sf(stats.norm.isf(0.025) / overstatement))
