"""Screening the rows before a fit: which cells and rows to leave out, and how much to trust each of the others.

A row that is noisier than the rest would get a factor to itself. So rows are taken as multivariate Student-t: each has
its own precision w_i ~ Gamma(ν/2, ν/2), whose expectation weights it in the fit. All this is judged against rough
factors from the spectrum of a sample, in which noisy rows are already weighted down. It needs NumPy only.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import gammaln

from multistudy.inference.factor.backend.sharding import choose_rows, gather_rows
from multistudy.inference.factor.backend.sources import Source, split_by_study
from multistudy.inference.factor.outliers import BAD_ROW, Outliers, Rules, Verdict, bad_rows, examine, score_rows
from multistudy.inference.factor.search.proposals import principal_axes
from multistudy.models.base import Observations

SAMPLE_CELLS, FEWEST_ROWS, MOST_ROWS = 2**20, 400, 2000  # of the sample
MOST_FACTORS = 64
ROUNDS = 3  # of weights and rough factors, if the rows are uneven
EVEN = 30.0  # the ν above which the rows count as equally noisy
PRIOR_ROWS = 10  # what the pooled variance is worth in each study's own


class Screening(NamedTuple):
    """The outcome, for all the rows."""

    rules: Rules
    outliers: Outliers
    weight: np.ndarray | None  # (n,): each row's precision; None if all are alike


def screen(source: Source, pulled_in: Source, fences: np.ndarray, seed: int) -> Screening:
    """Screen the rows of `source`, given the same rows with their far-out cells `pulled_in` to the `fences`."""
    size = int(np.clip(SAMPLE_CELLS // len(fences), FEWEST_ROWS, MOST_ROWS))
    chosen = choose_rows(pulled_in, size, seed)
    model = _rough_model(gather_rows(pulled_in, chosen), np.random.default_rng(seed))

    sums = np.zeros((2, len(source.study)))
    cells = []
    for start, chunk in source.read(source.part):
        for study, parts in split_by_study(chunk.study, len(fences)):
            for rows in parts:
                verdict = model.examine(study, chunk.x[rows], fences)
                sums[:, start + rows] = verdict.noise_ratio, verdict.freedom
                cells.append(Outliers(start + rows[verdict.bad_cells[0]], verdict.bad_cells[1], verdict.surprise))
    ratio, freedom = source.combine(sums, np.add)

    # The sample's rows have drawn the factors towards themselves, and the others haven't.
    expected = np.full(len(ratio), 1 + model.leverage.mean())
    expected[chosen] = 1 - model.leverage
    judged = _judge_rows(ratio / expected, freedom, source.study)
    outliers = Outliers.joined([Outliers.of_rows(judged.bad, judged.ratio), *cells])
    return Screening(Rules(fences, judged.fence, judged.tail), outliers, judged.weight)


def weighted(source: Source, weight: np.ndarray | None) -> Source:
    """`source` with a `weight` for each row. They must average one in each study."""
    if weight is None:
        return source
    has_data = source.study >= 0

    def read(part: range) -> Iterator[tuple[int, Observations]]:
        for start, chunk in source.read(part):
            yield start, chunk._replace(weight=weight[start : start + len(chunk.x)])

    lacking = np.zeros(source.counts.shape)
    for start, chunk in () if source.complete else read(source.part):
        own = slice(start, start + len(chunk.x))
        lacking += _membership(chunk.study, (weight * has_data)[own], len(lacking)) @ ~chunk.mask
    counts = np.where(source.counts > 0, source.sizes[:, None] - source.combine(lacking, np.add), 0.0)
    return source._replace(read=read, counts=counts)


def _membership(study: np.ndarray, weight: np.ndarray, studies: int) -> csr_array:
    """The matrix (S, n) that takes each study's weighted sums over its rows."""
    return csr_array((weight, (study, np.arange(len(study)))), shape=(studies, len(study)))


# The rows' precisions


class _RowsJudged(NamedTuple):
    bad: np.ndarray
    fence: float
    ratio: np.ndarray  # of each row's noise variance to the median in its study
    weight: np.ndarray | None
    tail: float  # ν, and infinite if the rows are even


def _judge_rows(noise_ratio: np.ndarray, freedom: np.ndarray, study: np.ndarray) -> _RowsJudged:
    """Find the bad rows and weight the others, given each one's `noise_ratio` on so many degrees of `freedom`."""
    usable = (freedom > 0.5) & (study >= 0)
    ratio = _over_median(noise_ratio, usable, study)
    # Where rows differ widely as a rule, a bad one must stand out from that too: by 4.5 standard deviations in log.
    upper_quartile = np.quantile(ratio[usable], 0.75) if usable.any() else 1.0
    fence = float(max(BAD_ROW**2, upper_quartile ** (4.5 / 0.6745)))
    bad = usable & bad_rows(ratio, freedom, fence)
    usable &= ~bad
    bad &= np.bincount(study + 1, usable)[study + 1] >= 2

    tail, scale = _fit_tail(ratio[usable], freedom[usable])
    # Among many rows no single one can make a factor, and even weights describe the whole population.
    tail = max(tail, usable.sum() / 4)
    if tail > 10 * freedom.max():
        return _RowsJudged(bad, fence, ratio, None, np.inf)
    return _RowsJudged(bad, fence, ratio, (tail + freedom) / (tail + freedom * ratio / scale), float(tail))


def _over_median(values: np.ndarray, usable: np.ndarray, study: np.ndarray) -> np.ndarray:
    """Each `usable` row's value over the median in its study, and one for the others."""
    result = np.ones(len(values))
    positions = np.flatnonzero(usable)
    for _, parts in split_by_study(study[positions], 1):
        rows = positions[np.concat(parts)]
        result[rows] = values[rows] / max(np.median(values[rows]), 1e-12 * values[rows].max(), 1e-300)
    return result


def _fit_tail(ratio: np.ndarray, freedom: np.ndarray) -> tuple[float, float]:
    """The likeliest ν and scale, if the `ratio`s are F variates. ν is infinite unless it is clearly below `EVEN`."""
    if len(ratio) < 8:
        return np.inf, 1.0
    step = 1 + len(ratio) // MOST_ROWS
    spread_evenly = np.argsort(ratio)[step // 2 :: step]
    freedom = freedom[spread_evenly]
    squares = ratio[spread_evenly] * freedom

    tails = np.array([3, 4, 6, 9, 14, 20, 30, 50, 100, 1000.0])[:, None]
    scales = np.ones_like(tails)
    for _ in range(8):
        weights = (tails + freedom) / (tails + squares / scales)
        scales = ((weights * squares).sum(1) / (weights * freedom).sum(1)).clip(1e-12)[:, None]
    normaliser = gammaln((tails + freedom) / 2) - gammaln(tails / 2) - freedom / 2 * np.log(tails * scales)
    log_likelihood = (normaliser - (tails + freedom) / 2 * np.log1p(squares / scales / tails)).sum(1)
    best = log_likelihood.argmax()
    if log_likelihood[best] < log_likelihood[tails[:, 0] > EVEN].max() + 3:
        return np.inf, 1.0
    return float(tails[best, 0]), float(scales[best, 0])


# The rough factors


class _RoughModel(NamedTuple):
    means: np.ndarray  # (S, p)
    scale: np.ndarray  # (S, p): what each study multiplies the loadings by
    loadings: np.ndarray  # (K, p)
    precision: np.ndarray  # (S, p)
    leverage: np.ndarray  # (n,): of the sample's rows

    def examine(self, study: int, x: np.ndarray, fences: np.ndarray) -> Verdict:
        return examine(x - self.means[study], self.loadings * self.scale[study], self.precision[study], fences)


def _rough_model(sample: Observations, rng: np.random.Generator) -> _RoughModel:
    """Alternate between factors and weights. The first weights come from each row's whole length."""
    observed = sample.mask
    x = np.where(observed, sample.x, 0).astype(np.float32)
    cells = observed.sum(1)
    weight = 1 / _over_median(np.einsum("ij,ij->i", x, x) / cells.clip(1), cells > 0, sample.study).clip(1)
    for _ in range(ROUNDS):
        model, noise_ratio = _weighted_model(x, observed, sample.study, weight, rng)
        freedom = cells * (1 - len(model.loadings) / x.shape[1])
        judged = _judge_rows(noise_ratio / (1 - model.leverage), freedom, sample.study)
        if judged.weight is None and not judged.bad.any():
            break
        weight = np.where(judged.bad, 1 / judged.ratio.clip(1), 1.0 if judged.weight is None else judged.weight)
    return model


def _weighted_model(
    x: np.ndarray, observed: np.ndarray, study: np.ndarray, weight: np.ndarray, rng: np.random.Generator
) -> tuple[_RoughModel, np.ndarray]:
    """Rough factors of the weighted rows, and each row's noise variance over its study's."""
    sum_rows = _membership(study, weight.astype(np.float32), study.max() + 1)
    present = observed.astype(np.float32)
    counts = sum_rows.sign() @ present
    totals = (sum_rows @ present).clip(1e-12)
    means = sum_rows @ x / totals

    def variances(deviations: np.ndarray) -> np.ndarray:
        return _pooled_variances(sum_rows @ deviations**2 * counts / totals, (counts - 1).clip(0))

    z = (x - means[study]) * present
    scale = np.sqrt(variances(z))
    z /= scale[study]
    weighted_rows = z * np.sqrt(weight / weight.mean(), dtype=np.float32)[:, None]
    squares = np.einsum("ij,ij->j", weighted_rows, weighted_rows).astype(float)
    degrees = max(len(x) - len(counts), 1)
    loadings, noise = principal_axes(weighted_rows, squares, degrees, 0, min(x.shape[1] // 2, MOST_FACTORS), rng)
    observed_share = counts.sum(0).clip(1) / len(x)
    loadings /= observed_share

    scores, absorbed = score_rows(np.where(observed, z, np.nan), loadings, observed_share / noise.clip(1e-4))
    z -= scores.astype(np.float32) @ loadings.astype(np.float32)
    z *= present
    precision = max(1 - len(loadings) / degrees, 0.5) * (1 - absorbed.mean() / x.shape[1]) / variances(z)
    noise_ratio = np.einsum("ij,ij,ij->i", z, z, precision[study]) / (observed.sum(1) - absorbed).clip(1e-9)

    pull = scores @ np.linalg.pinv(scores.T * weight @ scores)
    leverage = weight * ((pull * scores).sum(1) + 1 / np.bincount(study, weight)[study])
    return _RoughModel(
        means, scale, loadings, precision / scale.astype(float) ** 2, leverage.clip(max=0.9)
    ), noise_ratio


def _pooled_variances(squares: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Each study's variance of each variable, (S, p), drawn towards the variable's at the study's overall scale."""
    level = (squares.sum(1) / freedom.sum(1).clip(1)).clip(1e-12)[:, None]
    pooled = ((squares / level).sum(0) / freedom.sum(0).clip(1)).clip(1e-4)
    return (squares + PRIOR_ROWS * level * pooled) / (freedom + PRIOR_ROWS)
