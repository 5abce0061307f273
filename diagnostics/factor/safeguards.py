"""Standardising and screening a table, so that no bad cell or row can steer a fit that isn't plain."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from multistudy.data import DataError, Studies
from multistudy.data.census import Shard
from multistudy.data.extremes import Edits, edited, find_extremes
from multistudy.data.least_squares import learn_scaling
from multistudy.data.ranges import Range
from multistudy.data.scaling import Scaling
from multistudy.data.survey import Survey, take_survey
from multistudy.data.weights import for_population
from multistudy.diagnostics.factor.observations import source_of, weighted_source
from multistudy.diagnostics.factor.sample_types import SampleTypes
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.outliers import Outliers, Rules
from multistudy.inference.factor.screening import screen
from multistudy.models.factor import FactorModel


class RowRecord(NamedTuple):
    """What the screening found in the training rows. A fit that was saved without its rows lacks it."""

    outliers: Outliers  # their columns count all the variables
    used: np.ndarray  # (n,): whether a row is in the fit
    weight: np.ndarray  # (n,): each row's precision, averaging one in each study

    @property
    def edits(self) -> Edits:
        """The edits that leave the outliers out."""
        return _leaving_out(self.outliers)


@dataclass(frozen=True)
class Safeguards:
    """What the training data showed of their outliers, their ranges and their shape."""

    rules: Rules  # with fences for all the variables
    range: Range
    skewness: float  # of the median variable, within studies
    counts: np.ndarray  # (S, p): the observed cells that are no outliers
    bad: tuple[int, int]  # the numbers of bad rows and of bad cells
    rows: RowRecord | None
    types: SampleTypes | None = None  # of samples, if the studies' compositions differ and the fit found distinct ones

    def source(self, data: Studies, scaling: Scaling, shard: Shard | None = None) -> Source:
        """The training rows as the engines get them: weighted, and without the outliers."""
        assert self.rows is not None
        kept = replace(scaling, counts=self.counts, informative=self.rows.used)
        precision = self.rows.weight if np.isfinite(self.rules.tail) else None
        return weighted_source(edited(data, self.rows.edits), kept, shard, precision)


def scaling_for(model: FactorModel, data: Studies, shard: Shard, seed: int) -> tuple[Scaling, Safeguards | None]:
    """How a `model` standardises Normal `data` and, unless it is plain, what the screening found."""
    if model.is_plain:
        return for_population(learn_scaling(data, shard), data, shard), None
    return prepare(data, shard, seed)


def prepare(data: Studies, shard: Shard, seed: int) -> tuple[Scaling, Safeguards]:
    """Standardise with far-out cells pulled in, screen the rows, and standardise again without the outliers."""
    survey = take_survey(data, shard)
    pulled_in, fences = find_extremes(data, survey, shard)
    observed, cleaned = _standardise(edited(data, pulled_in), shard, None if _any(pulled_in, shard) else survey)
    modelled = np.flatnonzero(observed.modelled)
    provisional = source_of(edited(data, pulled_in), observed, shard)
    screening = screen(source_of(data, observed, shard), provisional, fences[modelled], seed)
    outliers = screening.outliers._replace(columns=np.r_[modelled, -1][screening.outliers.columns])

    scaling = observed
    if _any(pulled_in, shard) or _any(_leaving_out(outliers), shard):
        try:
            scaling, cleaned = _standardise(edited(data, _leaving_out(outliers)), shard)
        except DataError:  # the design needs the bad rows, so only cells go
            outliers = Outliers(*(part[outliers.columns >= 0] for part in outliers))
            scaling, cleaned = _standardise(edited(data, _leaving_out(outliers)), shard)
    scaling = for_population(scaling, edited(data, _leaving_out(outliers)), shard)

    weight = np.ones(len(data.study)) if screening.weight is None else screening.weight
    used = scaling.informative
    weight = (
        weight
        / (np.bincount(data.study, weight * used) / np.bincount(data.study, used).clip(1)).clip(1e-300)[data.study]
    )
    bad_cells = int(shard.combine(np.array((outliers.columns >= 0).sum()), np.add))
    bounds = np.fmin.reduce(survey.summary.lowest), np.fmax.reduce(survey.summary.highest)
    safeguards = Safeguards(
        rules=screening.rules._replace(fences=fences),
        range=Range.of(*map(data.transform.inverse, bounds)),
        skewness=cleaned.skewness,
        counts=scaling.counts,
        bad=(int((outliers.columns < 0).sum()), bad_cells),
        rows=RowRecord(outliers, used, weight),
    )
    # The summary and the tables tell outliers from missing cells.
    return replace(scaling, counts=observed.counts, informative=observed.informative), safeguards


def _standardise(data: Studies, shard: Shard, survey: Survey | None = None) -> tuple[Scaling, Survey]:
    """Least squares, with the scale of the geometric average study, and with flat variables set aside."""
    survey = survey or take_survey(data, shard)
    scaling = learn_scaling(data, shard, survey.summary)
    sizes = np.bincount(data.study, scaling.informative, len(data.studies))
    average_level = np.exp(np.average(np.log(survey.levels[:, 0]), weights=sizes))
    return replace(scaling, scale=scaling.scale * np.sqrt(average_level), flat=survey.flat), survey


def _leaving_out(outliers: Outliers) -> Edits:
    is_cell = outliers.columns >= 0
    cells = outliers.rows[is_cell], outliers.columns[is_cell]
    return Edits(*cells, values=np.full(is_cell.sum(), np.nan), dropped=outliers.rows[~is_cell])


def _any(edits: Edits, shard: Shard) -> bool:
    """Whether any process has edits."""
    return bool(shard.combine(np.array(edits.size), np.add))
