"""What the summary of a factor fit says about its likelihood, its survey weights and its depths."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from multistudy.data.errors import count
from multistudy.data.scaling import Scaling
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.rows import study_noise
from multistudy.diagnostics.summary import by_study

LEAST_EMPTY = 0.01  # the share of the cells from which their pattern matters
WIDEST_SCALE = 6  # from an ordinal item's lowest answer to its highest
MOST_LOOKED_AT = 1000  # rows


def likelihood_facts(result: FactorResult) -> dict[str, str]:
    """The lines on the weights, the depths and a likelihood that isn't plainly Normal, if the fit has any."""
    facts = {}
    if result.scaling.effective_sizes is not None:
        facts["Weighted"] = f"worth {by_study(result.data.studies, result.scaling.effective_sizes.round(), 'row')}"
    if result.data.schema.depths is not None:
        facts["Depths"] = _depths(result)
    if not result.model.is_normal or result.data.schema.limits is not None:
        facts["Likelihood"] = _likelihood(result)
    return facts


def likelihood_notes(result: FactorResult) -> Iterator[str]:
    """Sentences on data that look as if they need another likelihood, and on depths that can't be estimated."""
    data = result.data
    if result.model.likelihood == "counts" and data.schema.depths is None and data.schema.library_size is None:
        yield "The variables are too few to estimate depths from, so all rows have the same. Or give `library_size`."
    if not result.model.is_normal:
        return
    if data.schema.below_limit is None and missing_where_low(result.scaling):
        yield (
            "Cells are mostly empty where values are low, as below a detection limit. They were taken as missing at "
            "random, which imputes them too high. Set below_limit=True (--below-limit), or False to silence this."
        )
    if result.has_rows and not data.transform.name and _look_ordinal(data.x[:MOST_LOOKED_AT]):
        yield (
            "The variables have few levels each. Taken as Normal, skewed items can make factors of their own. "
            "For ordered answers, try likelihood='ordinal'."
        )


def missing_where_low(scaling: Scaling) -> bool:
    """Whether more cells are empty in the variables with lower means, or in the studies in which a variable has."""
    counts = scaling.counts[:, scaling.modelled]
    empty = np.where(counts > 0, 1 - counts / counts.max(1, keepdims=True).clip(1), np.nan)
    if not np.nanmean(empty) > LEAST_EMPTY:
        return False
    means = np.where(counts > 0, scaling.centre[:, scaling.modelled], np.nan)
    average_empty = np.nanmean(empty, 0)
    average_mean = np.nanmean(means, 0)
    # What a study lacks of all its variables says nothing of their levels.
    within = empty - average_empty, (means - average_mean) / scaling.scale[scaling.modelled]
    within_empty, within_mean = ((part - np.nanmean(part, 1, keepdims=True))[counts > 0] for part in within)
    comparisons = (len(counts) - 1) / len(counts) * len(within_empty)
    return _falls(average_empty, average_mean, len(average_mean)) or _falls(within_empty, within_mean, comparisons)


def _falls(first: np.ndarray, second: np.ndarray, independent: float) -> bool:
    """Whether the rank correlation of two series, with so many `independent` values, is plainly negative."""
    if np.ptp(first) < 1e-9 or np.ptp(second) < 1e-9:
        return False
    correlation = pd.Series(first).rank().corr(pd.Series(second).rank())
    return bool(correlation < -0.3 and correlation * np.sqrt(independent) < -3.5)


def _look_ordinal(x: np.ndarray) -> bool:
    """Whether there are many rows, and all their cells are whole numbers within a short range."""
    span = np.fmax.reduce(x) - np.fmin.reduce(x)
    return len(x) >= 50 and not (span > WIDEST_SCALE).any() and not (x % 1 > 0).any()


def _likelihood(result: FactorResult) -> str:
    if result.model.likelihood == "counts":
        dispersions = np.median(study_noise(result.posterior, result.scaling)[:, result.modelled], 1)
        typical = " to ".join(dict.fromkeys(f"{value:.2g}" for value in (dispersions.min(), dispersions.max())))
        return f"negative binomial; each study has its own means, and a median dispersion of {typical}"
    if result.model.likelihood == "ordinal":
        return "ordered probit; each study has its own item means, and all share the thresholds and the noise"
    censored = result.data.censored
    cells = "empty cells" if censored is None else f"{count(int(censored.sum()), 'empty cell')} ({censored.mean():.1%})"
    return f"Normal, with {cells} below a detection limit"


def _depths(result: FactorResult) -> str:
    data = result.data
    column = data.schema.library_size
    text = "estimated from the counts" if column is None else f"from {str(column)!r}"
    if data.offset is not None and len(data.offset):
        text += f", {np.exp(data.offset.min()):.2g} to {np.exp(data.offset.max()):.2g} times the median"
    if data.transform.name:
        text += "; corrected data are at the median depth"
    return text + ("; library_size=False ignores depth" if column is None else "")
