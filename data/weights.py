"""Survey weights, scaled to what a sample is worth, and the population that they describe."""

from dataclasses import replace

import numpy as np

from multistudy.data.census import Shard
from multistudy.data.errors import DataError, listing
from multistudy.data.scaling import Scaling
from multistudy.data.studies import Studies

FEWEST_EFFECTIVE_ROWS = 2


def survey_weights(data: Studies, used: np.ndarray) -> np.ndarray:
    """How many rows each row of `data` is worth, if those that are `used` are fitted: one, unless it has weights."""
    return np.ones(len(used)) if data.weight is None else effective_weights(data.weight, data.study, used)


def effective_weights(weight: np.ndarray, study: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Weights whose sum over each study's `used` rows is Kish's effective sample size, (Σw)² / Σw².

    The weights' own scale then changes nothing, and equal weights all become one.

    Examples
    --------
    >>> effective_weights(np.array([500.0, 500, 10, 30]), np.array([0, 0, 1, 1]), np.ones(4, bool)).tolist()
    [1.0, 1.0, 0.4, 1.2]
    """
    largest = np.zeros(study.max() + 1)
    np.maximum.at(largest, study, weight)
    relative = weight / largest[study]
    sums = np.bincount(study, relative * used)
    squares = np.bincount(study, relative**2 * used)
    return (relative * (sums / squares.clip(1e-300))[study]).round(12)


def for_population(scaling: Scaling, data: Studies, shard: Shard) -> Scaling:
    """`scaling` with the centres and the spreads of the population that the weights of `data` describe, if any.

    The slopes stay unweighted. They are only the origin from which a model fits the effects.
    """
    if data.weight is None:
        return scaling
    weight = effective_weights(data.weight, data.study, scaling.informative) * scaling.informative
    effective_sizes = np.bincount(data.study, weight)
    _require_effective_rows(data, effective_sizes)

    design = data.design.to_numpy()
    covariate_centre = np.zeros(scaling.covariate_centre.shape)
    np.add.at(covariate_centre, data.study, design * (weight / effective_sizes[data.study])[:, None])
    slope = scaling.whitening @ scaling.slope
    centre = scaling.centre + (covariate_centre - scaling.covariate_centre) @ slope

    sums = np.zeros((5, *centre.shape))
    for s, rows, x in shard.blocks(data):
        residuals = x - centre[s] - (design[rows] - covariate_centre[s]) @ slope
        seen = ~np.isnan(residuals)
        residuals[~seen] = 0
        own = weight[rows]
        sums[:, s] += own @ seen, own @ residuals, own @ residuals**2, seen.sum(0), (residuals**2).sum(0)
    totals, weighted, weighted_squares, counts, squares = shard.combine(sums, np.add)
    shift = weighted / totals.clip(1e-300)
    variance = (weighted_squares - shift * weighted).sum(0) / totals.sum(0).clip(1e-300)
    unweighted_variance = squares.sum(0) / counts.sum(0).clip(1)
    ratio = (variance / unweighted_variance.clip(1e-300)).clip(1e-6)

    population = np.bincount(data.study, data.weight * scaling.informative)
    return replace(
        scaling,
        covariate_mean=np.average(covariate_centre, 0, population),
        covariate_centre=covariate_centre,
        centre=centre + shift,
        scale=scaling.scale * np.sqrt(ratio),
        population=population / population.sum(),
        effective_sizes=effective_sizes,
    )


def _require_effective_rows(data: Studies, effective_sizes: np.ndarray) -> None:
    too_few = effective_sizes < FEWEST_EFFECTIVE_ROWS
    if too_few.any():
        raise DataError(
            f"The weights are so uneven that these studies are worth fewer than two rows: "
            f"{listing(data.studies[too_few])}. Trim the largest weights, or merge studies."
        )
    if effective_sizes.sum() < len(effective_sizes) + data.design.shape[1] + 2:
        raise DataError(
            f"With these weights the rows are worth {effective_sizes.sum():.1f}, too few for the studies' means and "
            "the covariates. Trim the largest weights."
        )
