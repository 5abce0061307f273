"""Tests of the covariates' effects that allow for the studies and the factors.

The estimates are the fit's. Their errors are those of a weighted regression of each variable on the studies and the
covariates, in which the factors count as part of each cell's variance. So they allow for the means that correction
removes having been estimated, which a test on corrected data does not.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints
from scipy import stats

from multistudy.data import DataError
from multistudy.data.errors import listing
from multistudy.diagnostics.factor.cells.effects import WorkingTests
from multistudy.diagnostics.factor.cells.result import WorkingResult
from multistudy.diagnostics.factor.regression import Block, refitted, regression_errors, t_tests
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.inference.factor import predict
from multistudy.inference.factor.backend.sources import split_by_study
from multistudy.inference.factor.shrinkage import shrunken, study_levels
from multistudy.inference.factor.state import EFFECTS
from multistudy.inference.factor.transport import Scale

SMALL_COUNT = 5.0  # the typical count in a study, below which log1p can't take depth out
Contrast = str | Mapping[str, float] | None


def effects_table(result: FactorResult, contrast: Contrast, probability: float) -> pd.DataFrame:
    """A row for each variable and each term that is kept, or for each variable and the one `contrast`."""
    data = result.read(None)
    scaling = result.scaling
    if not data.design.shape[1]:
        raise DataError("There are no effects to test, as the data have no covariates. Name some in `covariates`.")
    contrasts = _contrasts(data.design.columns, data.removed, contrast)
    test = WorkingTests(result) if isinstance(result, WorkingResult) else _normal_tests(result)
    coefficients = scaling.coefficients(result.posterior.estimate[EFFECTS])

    tables = []
    for term, weights in contrasts.items():
        tests = test(scaling.to_standard(weights @ coefficients), weights @ scaling.whitening, probability)
        columns = {name: scaling.widen(values, np.nan) for name, values in tests.items()}
        columns |= {name: values * scaling.scale for name, values in columns.items() if name != "q_value"}
        tables.append(pd.DataFrame({"variable": data.variables.to_flat_index(), "term": term} | columns))
    return pd.concat(tables, ignore_index=True)


def _normal_tests(result: FactorResult) -> Callable[[np.ndarray, np.ndarray, float], dict[str, np.ndarray]]:
    """The function from a contrast's estimate, its weights and a probability to its `t_tests`."""
    data = result.data
    terms = data.design.shape[1]
    is_surveyed = data.weight is not None
    variance, gains = _study_scales(result)
    errors = regression_errors(_blocks(result), variance, gains, terms, is_surveyed)
    change = np.zeros((variance.shape[1], terms))
    if data.offset is not None:
        # However they are scaled, the logarithms of small counts rise with depth. So depth is a covariate of those.
        is_small = result.scaling.centre[:, result.modelled].min(0) < np.log1p(SMALL_COUNT)
        wider = regression_errors(_blocks(result, data.offset), variance, gains, terms + 1, is_surveyed)
        change[is_small] = refitted(_blocks(result, data.offset), variance, gains, terms + 1)[is_small, :terms]
        errors.covariance[is_small] = wider.covariance[is_small, :terms, :terms]
        errors.unknown[is_small] = wider.unknown[is_small, :terms, :terms]
    return lambda estimate, contrast, probability: t_tests(estimate + change @ contrast, errors, contrast, probability)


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


def _blocks(result: FactorResult, further: np.ndarray | None = None) -> Iterator[Block]:
    """The training rows, with any `further` covariate (n,) after the others."""
    source = result.source()
    for start, chunk in source.read(source.part):
        for study, parts in split_by_study(chunk.study, chunk.x.shape[1]):
            for positions in parts:
                rows = chunk.take(positions)
                residuals = rows.x - predict.known_part(result.posterior, study, rows.covariates)
                covariates = rows.covariates if further is None else np.c_[rows.covariates, further[start + positions]]
                yield Block(study, residuals, covariates, np.ones(len(rows.x)) if rows.weight is None else rows.weight)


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
