"""Learning a `Scaling`: each variable's regression on the studies and covariates, over its observed rows."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from multistudy.data.census import Shard, Summary, summarise
from multistudy.data.errors import DataError, listing
from multistudy.data.scaling import Scaling
from multistudy.data.studies import Studies

ROUNDING = 1e-13  # a spread below this share of a variable's size is only floating-point error
NO_INFORMATION = 1e-8  # an eigenvalue of the normal equations, in rows
MOST_PRODUCTS = 2**29  # studies × incomplete variables × terms², for which a fit needs about 8 GB
SKEWED = 1.5
LARGEST_LOGARITHM = 20  # the base-2 logarithm of a million


class _Sums(NamedTuple):
    """Sums over rows, of x less its study's mean and of the whitened covariates v.

    The complete variables share one pattern of observed rows, which comes first. Each other has its own.
    """

    gram: np.ndarray  # (pattern, C, C): Σ vv'
    covariates: np.ndarray  # (S, C, pattern): Σ v
    cross: np.ndarray  # (C, p): Σ v x
    squares: np.ndarray  # (p,)
    cubes: np.ndarray  # (p,)
    informative: np.ndarray  # (n,): 1 for a row with data on a variable that varies


def learn_scaling(data: Studies, shard: Shard | None = None, summary: Summary | None = None) -> Scaling:
    """Read the rows twice, and raise a `DataError` if the studies' means and the effects can't be told apart."""
    shard = shard or Shard()
    summary = summary or summarise(data, shard)
    counts = summary.counts
    sizes = np.bincount(data.study[summary.has_data], minlength=len(data.studies))
    incomplete = np.flatnonzero((counts < sizes[:, None]).any(0))
    _require_rows(data, sizes)
    _require_memory(data, len(incomplete))

    design = data.design.to_numpy()
    covariate_centre = data.design[summary.has_data].groupby(data.study[summary.has_data]).mean().to_numpy(float)
    centred = design - covariate_centre[data.study]
    whitening = _whitening(data, centred[summary.has_data], abs(design).max(0))
    sums = _sum_over_rows(data, shard, summary, centred @ whitening, incomplete)

    # The normal equations, with the studies' means taken out
    covariate_means = sums.covariates / np.c_[sizes, counts[:, incomplete]][:, None].clip(1)
    values, vectors = np.linalg.eigh(
        sums.gram - sums.covariates.transpose(2, 1, 0) @ covariate_means.transpose(2, 0, 1)
    )
    inverse = vectors / np.where(values > NO_INFORMATION, values, np.inf)[:, None] @ vectors.mT
    slope = inverse[0] @ sums.cross
    slope[:, incomplete] = np.einsum("jab,bj->aj", inverse[1:], sums.cross[:, incomplete])
    adjustment = covariate_means[..., 0] @ slope
    adjustment[:, incomplete] = np.einsum("saj,aj->sj", covariate_means[..., 1:], slope[:, incomplete])

    # Where a study never measured a variable, the others' average stands in, at this study's covariates.
    centre = summary.means - adjustment
    at_covariates = covariate_centre @ whitening @ slope
    average = (counts * (centre - at_covariates)).sum(0) / counts.sum(0).clip(1)
    centre = np.where(counts > 0, centre, average + at_covariates)
    scale = _residual_scale(sums, slope, centre, counts)
    centre[:, ~counts.any(0)] = np.nan

    # A term's effect is estimable if it has no part along a direction that the observed rows say nothing of.
    directions = whitening / np.linalg.norm(whitening, axis=1, keepdims=True) @ vectors
    estimable = (directions**2 * (values <= NO_INFORMATION)[:, None]).sum(2).T < 1e-10
    pattern = np.zeros(len(scale), int)
    pattern[incomplete] = 1 + np.arange(len(incomplete))

    return Scaling(
        covariate_mean=design.mean(0),
        covariate_centre=np.ascontiguousarray(covariate_centre),
        whitening=whitening,
        centre=centre,
        slope=slope,
        scale=scale,
        estimable=estimable[:, pattern],
        counts=counts,
        constant=summary.constant,
        informative=sums.informative > 0,
        looks_unlogged=_looks_unlogged(data, shard, summary, sums, scale > 0),
    )


def _sum_over_rows(data: Studies, shard: Shard, summary: Summary, v: np.ndarray, incomplete: np.ndarray) -> _Sums:
    studies, variables = summary.counts.shape
    terms = v.shape[1]
    patterns = 1 + len(incomplete)
    never_varies = summary.constant.all(0)
    sums = _Sums(
        np.zeros((patterns, terms, terms)),
        np.zeros((studies, terms, patterns)),
        np.zeros((terms, variables)),
        np.zeros(variables),
        np.zeros(variables),
        np.zeros(len(v), np.int8),
    )
    for s, rows, x in shard.blocks(data):
        missing = np.isnan(x)
        x -= summary.means[s]
        x[missing] = 0
        covariates = v[rows] * summary.has_data[rows, None]
        seen = ~missing[:, incomplete] * 1.0
        sums.gram[0] += covariates.T @ covariates
        for term in range(terms if len(incomplete) else 0):  # one at a time, so that no array is rows × terms²
            sums.gram[1:, term] += seen.T @ (covariates * covariates[:, term, None])
        sums.covariates[s] += np.c_[covariates.sum(0), covariates.T @ seen]
        sums.cross[:] += covariates.T @ x
        sums.squares[:] += np.einsum("ij,ij->j", x, x)
        sums.cubes[:] += np.einsum("ij,ij,ij->j", x, x, x)
        sums.informative[rows] = ~(missing | never_varies).all(1)
    return shard.combine(sums, np.add)


def _residual_scale(sums: _Sums, slope: np.ndarray, centre: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each variable's residual standard deviation, or zero if nothing but rounding is left of it."""
    residual_squares = sums.squares - (slope * sums.cross).sum(0)
    degrees = counts.sum(0) - (counts > 0).sum(0) - len(slope)
    scale = np.sqrt(residual_squares.clip(0) / degrees.clip(1))
    scale[(degrees < 1) | (residual_squares < ROUNDING * sums.squares) | (scale < ROUNDING * abs(centre).max(0))] = 0
    if not scale.any():
        raise DataError("No variable varies once the studies and covariates are accounted for.")
    return scale


def _looks_unlogged(data: Studies, shard: Shard, summary: Summary, sums: _Sums, varies: np.ndarray) -> bool:
    """Whether the values are skewed and never negative, and not just because they are logarithms of sparse counts.

    Those, as single-cell tools make them, are zero in many cells, and small fractions in the others.
    """
    if data.transform.name or (summary.lowest < 0).any():
        return False
    squares = sums.squares[varies]
    skewness = sums.cubes[varies] / squares * np.sqrt(summary.counts.sum(0)[varies] / squares)
    if np.median(skewness) <= SKEWED:
        return False
    if np.nanmax(summary.highest) > LARGEST_LOGARITHM or np.median(np.nanmin(summary.lowest[:, varies], 0)) > 0:
        return True
    return any(not (x % 1 > 0).any() for _, x in islice(data.chunks(shard.rows), 1))


def _require_rows(data: Studies, sizes: np.ndarray) -> None:
    terms = data.design.shape[1]
    too_few_in_all = sizes.sum() < len(sizes) + terms + 2 and sizes.min() > 1
    if too_few_in_all or (len(sizes) == 1 and sizes[0] < 2):
        raise DataError(
            f"There are {sizes.sum()} rows with data, too few for the means of {len(sizes)} studies and "
            f"{terms} covariate terms. Samples go in rows, and variables in columns."
        )
    if sizes.min() < 2:
        raise DataError(
            f"These studies have fewer than two rows with data: {listing(data.studies[sizes < 2])}. One sample "
            "can't be told apart from its batch. Merge each with a similar study, or leave it out."
        )


def _require_memory(data: Studies, incomplete: int) -> None:
    """A variable with missing cells has its own products of the covariates, in each study."""
    terms = data.design.shape[1]
    most = MOST_PRODUCTS // max(len(data.studies) * terms**2, 1)
    if incomplete > most:
        raise DataError(
            f"With {terms:,} covariate terms in {len(data.studies):,} studies, at most {most:,} variables can have "
            f"missing cells, not {incomplete:,}. Merge categories, or leave out incomplete variables."
        )


def _whitening(data: Studies, centred: np.ndarray, size: np.ndarray) -> np.ndarray:
    """The matrix that decorrelates the covariates. It exists unless they are confounded."""
    terms = data.design.columns
    deviation = centred.std(0)
    constant = deviation <= ROUNDING * size
    if constant.any():
        raise DataError(
            f"These covariates are constant within every study: {listing(terms[constant])}. Their effects can't "
            "be told apart from the studies' means. Leave them out."
        )
    standardised = centred / deviation
    values, vectors = np.linalg.eigh(standardised.T @ standardised / len(centred))
    null = values < 1e-10
    if null.any():
        tied = abs(vectors[:, null]).max(1) > 1e-4
        raise DataError(
            f"These covariates determine one another, given the study: {listing(terms[tied], 10)}. Their "
            "effects can't be told apart. Leave one out, or merge categories."
        )
    return vectors / np.sqrt(values) @ vectors.T / deviation[:, None]
