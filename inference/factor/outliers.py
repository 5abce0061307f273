"""Telling bad cells and bad rows from unusual ones that the factors explain. NumPy only.

A cell is bad if it lies beyond its variable's fence, and the row's other cells don't predict it. A row is bad if what
the factors leave of it is several times the usual noise. The same rules serve before a fit, with rough factors from
the spectrum, and after one, for the training rows and for new ones.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from multistudy.inference.factor.e_step import Rows, infer_scores
from multistudy.inference.factor.state import StudyParameters

BAD_CELL = 6.5  # standard deviations from the prediction: one Normal cell in ten billion
BAD_ROW = 3.0  # times the usual noise, in standard deviations
RARE = 1e-9  # the chance that a Normal row is called bad


class Rules(NamedTuple):
    """What the training data taught about outliers."""

    fences: np.ndarray  # (p,): the standard deviations within which no cell is suspect
    row_fence: float  # the ratio of noise variances beyond which a row is bad
    tail: float  # ν of the rows' Student-t distribution, or infinite if they are Normal


class Outliers(NamedTuple):
    """Bad cells and bad rows, one entry each."""

    rows: np.ndarray
    columns: np.ndarray  # −1 for a whole row
    scores: np.ndarray  # a cell's standard deviations from its prediction, or a row's noise over the usual

    @classmethod
    def none(cls) -> "Outliers":
        """No outliers."""
        return cls(np.zeros(0, int), np.zeros(0, int), np.zeros(0))

    @classmethod
    def joined(cls, parts: Iterable["Outliers"]) -> "Outliers":
        """All the `parts` together, without the cells of bad rows."""
        rows, columns, scores = map(np.concat, zip(*parts, strict=True))
        kept = (columns < 0) | ~np.isin(rows, rows[columns < 0])
        return cls(rows[kept], columns[kept], scores[kept])

    @classmethod
    def of_rows(cls, bad: np.ndarray, noise_ratio: np.ndarray) -> "Outliers":
        """The rows that are marked as `bad`."""
        return cls(np.flatnonzero(bad), np.full(bad.sum(), -1), np.sqrt(noise_ratio[bad]))


class Verdict(NamedTuple):
    """What one study's parameters say about some of its rows."""

    bad_cells: tuple[np.ndarray, np.ndarray]  # their rows and columns
    surprise: np.ndarray  # each bad cell's distance from its prediction, in standard deviations
    error: np.ndarray  # those standard deviations
    noise_ratio: np.ndarray  # (n,): the noise variance of each row's other cells, over the study's
    freedom: np.ndarray  # (n,): the degrees of freedom that it is estimated on

    def outliers(self, row_fence: float) -> Outliers:
        """The bad cells, and the rows whose noise ratio is beyond the `row_fence`."""
        rows = Outliers.of_rows(bad_rows(self.noise_ratio, self.freedom, row_fence), self.noise_ratio)
        return Outliers.joined([rows, Outliers(*self.bad_cells, self.surprise)])

    @property
    def log_density_of_bad_cells(self) -> np.ndarray:
        """What they add to each row's, (n,). Beyond `BAD_CELL`, a cell's density falls only as a Cauchy's does."""
        at_threshold = -(BAD_CELL**2 + np.log(2 * np.pi)) / 2 - np.log(self.error)
        each = at_threshold - 2 * np.log(abs(self.surprise) / BAD_CELL)
        return np.bincount(self.bad_cells[0], each, len(self.freedom))


def bad_rows(noise_ratio: np.ndarray, freedom: np.ndarray, fence: float) -> np.ndarray:
    """Which rows are far noisier than usual, and beyond chance."""
    bad = noise_ratio > fence
    freedom = freedom[bad].clip(1)
    bad[bad.copy()] = noise_ratio[bad] * freedom > chdtri(freedom, RARE)
    return bad


def examine(centred: np.ndarray, loadings: np.ndarray, precision: np.ndarray, fences: np.ndarray) -> Verdict:
    """Find the bad cells in rows of one study, and how noisy the rows are without them.

    The rows are `centred` at their means, with NaN where missing, and the `loadings` are on standard Normal scores.
    """
    scores, absorbed = score_rows(centred, loadings, precision)
    residuals = centred - scores @ loadings

    # A variable that hardly varies in this study is judged by the study's typical spread.
    spread = np.sqrt((loadings**2).sum(0) + 1 / precision)
    spread = np.maximum(spread, np.median(spread))
    extreme = abs(centred) > fences * spread
    rows = columns = np.zeros(0, int)
    surprise = error = np.zeros(0)
    if len(suspect := np.flatnonzero(extreme.any(1))):
        miss, error = _misses(centred[suspect], extreme[suspect], loadings, precision, spread)
        is_bad = abs(miss) > BAD_CELL * error
        bad = extreme[suspect]
        bad[bad.copy()] = is_bad
        scores[suspect], absorbed[suspect] = score_rows(np.where(bad, np.nan, centred[suspect]), loadings, precision)
        residuals[suspect] = centred[suspect] - scores[suspect] @ loadings
        rows, columns = np.nonzero(bad)
        rows = suspect[rows]
        error = error[is_bad]
        surprise = miss[is_bad] / error

    squares = np.square(residuals, out=residuals)
    squares[rows, columns] = np.nan
    missing = np.isnan(squares)
    squares[missing] = 0
    freedom = centred.shape[1] - missing.sum(1) - absorbed
    noise_ratio = squares @ precision / freedom.clip(1e-9)

    # A row that is far out in most of its variables, such as an empty library, is bad even if it lies along a factor.
    is_far = 2 * extreme[suspect].sum(1) > np.maximum((~np.isnan(centred[suspect])).sum(1), 4)
    far = suspect[is_far]
    noise_ratio[far] = np.maximum(noise_ratio[far], np.nanmean((centred[far] / spread) ** 2, 1))
    freedom[far] = freedom[far].clip(1)
    return Verdict((rows, columns), surprise, error, noise_ratio, freedom)


def score_rows(centred: np.ndarray, loadings: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean scores, and how many cells' worth of noise they absorb."""
    scores = np.zeros((len(centred), len(loadings)))
    absorbed = np.zeros(len(centred))
    incomplete = np.isnan(centred).any(1)
    for rows in np.flatnonzero(~incomplete), np.flatnonzero(incomplete):
        if len(rows):
            mean, covariance = _beliefs(centred if len(rows) == len(centred) else centred[rows], loadings, precision)
            scores[rows] = mean
            absorbed[rows] = len(loadings) - np.trace(covariance, axis1=1, axis2=2)
    return scores, absorbed


def _beliefs(centred: np.ndarray, loadings: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    observed = ~np.isnan(centred)
    rows = Rows(centred, np.zeros((len(centred), 0)), None)
    if not observed.all():
        rows = rows._replace(x=np.where(observed, centred, 0.0), observed=observed)
    scores = infer_scores(rows, StudyParameters(loadings, np.zeros_like(loadings), precision))
    return np.asarray(scores.mean), np.asarray(scores.covariance)


def _misses(
    centred: np.ndarray, extreme: np.ndarray, loadings: np.ndarray, precision: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each `extreme` cell's distance from what the row's other cells predict, and the standard deviation of that."""
    mean, covariance = _beliefs(centred, loadings, precision)
    rows, columns = np.nonzero(extreme)
    own = loadings.T[columns]
    pulled = own @ covariance[0] if len(covariance) == 1 else np.einsum("ikm,im->ik", covariance[rows], own)
    kept = (1 - precision[columns] * (own * pulled).sum(1)).clip(1e-9)
    miss = (centred[rows, columns] - (mean[rows] * own).sum(1)) / kept
    # Where the factors leave next to no noise, a miss must also be large for the variable as a whole.
    error = np.maximum(1 / np.sqrt(precision[columns] * kept), spread[columns] / 2)

    # In a row that is noisy throughout, no single cell is to blame.
    calm_scores, _ = score_rows(np.where(extreme, np.nan, centred), loadings, precision)
    noise = abs(centred - calm_scores @ loadings) / np.maximum(precision**-0.5, spread / 2)
    row_scale = np.maximum(np.nanmedian(noise, 1) / 0.6745, 1)
    return miss, error * row_scale[rows]
