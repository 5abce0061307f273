"""Checks that new rows are data of the kind that a model was fitted to.

Each check takes the standardised rows of one study, allows for their number, and says what is wrong, if anything.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from multistudy.data import Studies
from multistudy.data.scaling import Scaling
from multistudy.diagnostics.batches import z_scores
from multistudy.inference.factor import predict
from multistudy.inference.factor.average_study import matrix_power
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import SHARED, SPECIFIC
from multistudy.inference.factor.transport import Scale

MOST_CELLS = 2**21  # of one study, that are looked at
LARGE_SHIFT = 1.25  # standard deviations, as a root mean square over the variables
LARGE_RATIO = 2.0  # of a known study's spread to what it was
OTHER_UNITS = 10.0  # the same for a new study, against the average one
LOST_PATTERN = 0.2  # the share of the fitted correlations that must show again


def misfits(posterior: FactorPosterior, scaling: Scaling, skewness: float, data: Studies) -> Iterator[str]:
    """A sentence for each study of `data` whose rows are unlike the training rows, which had this `skewness`."""
    known = posterior.structure.studies
    scaling = replace(scaling, flat=None).with_new_studies(data)
    loadings = posterior.selected(SHARED)
    for study in np.unique(data.study):
        rows = data.subset(np.flatnonzero(data.study == study)[: max(MOST_CELLS // len(data.variables), 100)])
        residuals = scaling.standardise(rows)
        scale = Scale.of(posterior, study if study < known else None)
        spread = scale.spread(loadings)
        if study < known:
            residuals -= predict.known_part(posterior, study, scaling.covariates(rows))
            own = posterior.selected(SPECIFIC)[posterior.structure.own_factors(study)]
            spread = np.sqrt(spread**2 + (own**2).sum(0))
            residuals[:, (scaling.counts[study] == 0)[scaling.modelled]] = np.nan
        faults = [
            shifted(residuals, spread) if study < known else None,
            rescaled(residuals, spread, LARGE_RATIO if study < known else OTHER_UNITS),
            skewed(residuals, skewness),
            uncorrelated(
                residuals, matrix_power(scale.shape, 0.5) @ loadings * scale.gain * scale.factor_level, spread
            ),
        ]
        if any(faults):
            advice = "Check their columns, units and transform."
            if study < known:
                advice += " If they come from a new batch or platform, give them a new label."
            which = f" of study {str(data.studies[study])!r}" if data.study_column is not None else ""
            yield f"The new rows{which} don't fit the model: {'; '.join(filter(None, faults))}. {advice}"


def shifted(residuals: np.ndarray, spread: np.ndarray) -> str | None:
    """Whether a known study's means have moved, given its rows' `residuals` from them and its standard deviations."""
    counts = (~np.isnan(residuals)).sum(0)
    seen = counts > 0
    if not seen.any():
        return None
    z = np.nansum(residuals, 0)[seen] / counts[seen] / spread[seen]
    # The median, as a multiple of a squared Normal's, so that a few bad cells don't count.
    shift = np.median(z**2) / 0.455
    chance = np.mean(1 / counts[seen]) * (4 + 60 / seen.sum())
    if shift < LARGE_SHIFT**2 + chance:
        return None
    return f"their means lie about {np.sqrt(shift):,.1f} standard deviations from that study's"


def rescaled(residuals: np.ndarray, spread: np.ndarray, limit: float) -> str | None:
    """Whether the typical variable's spread is more than `limit` times the expected `spread`, or less by as much."""
    counts = (~np.isnan(residuals)).sum(0)
    seen = counts >= 3
    if not seen.any():
        return None
    ratios = np.nanstd(residuals[:, seen], 0, ddof=1) / spread[seen]
    if not (ratios > 0).any():
        return None
    ratio = np.median(ratios[ratios > 0])
    if abs(np.log(ratio)) < np.log(limit) + 2 / np.sqrt(np.median(counts[seen])):
        return None
    return f"their spread is {ratio:,.3g} times what the fit expects, as if they were on another scale"


def skewed(residuals: np.ndarray, training_skew: float) -> str | None:
    """Whether the typical variable is much more skewed than in the training data, or much less."""
    if len(residuals) < 10:
        return None
    z = z_scores(residuals[:, (~np.isnan(residuals)).sum(0) >= 10])
    if not z.size:
        return None
    skew = np.median((z**3).mean(0))
    margin = 0.7 + 3 * np.sqrt(10 / z.size)
    if skew > max(2 * training_skew, training_skew) + margin:
        return f"they are far more skewed ({skew:.1f}, against {training_skew:.1f}), as if they were not logged"
    if training_skew > 1.5 and skew < 0.3 and len(residuals) >= 20:
        return f"they are far less skewed ({skew:.1f}, against {training_skew:.1f}), as if only they were logged"
    return None


def uncorrelated(residuals: np.ndarray, loadings: np.ndarray, spread: np.ndarray) -> str | None:
    """Whether the correlations that the shared `loadings` (K, p) imply are absent.

    The measure is the slope of the rows' correlations on the fitted ones, over all pairs of variables.
    """
    seen = (~np.isnan(residuals)).sum(0) >= 3
    z = z_scores(residuals[:, seen])
    pattern = (loadings / spread)[:, seen] * z.any(0)
    communality = (pattern**2).sum(0)
    fitted = ((pattern @ pattern.T) ** 2).sum() - communality @ communality
    # Were the variables independent, the slope's variance would be 2 / (rows × fitted).
    if len(z) < 8 or len(z) * fitted < 100:
        return None
    coverage = (~np.isnan(residuals[:, seen])).mean()
    slope = (((z @ pattern.T) ** 2).sum() / len(z) - communality.sum()) / fitted / coverage
    if slope > LOST_PATTERN:
        return None
    return (
        f"their variables show {max(slope, 0):.0%} of the correlations that the factors imply, "
        "as if the columns were mislabelled or scrambled"
    )
