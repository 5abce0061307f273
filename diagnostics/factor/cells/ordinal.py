"""A factor fit of ordinal answers. Its parameters describe latent values with a variance of one."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtr

from multistudy.data import Studies
from multistudy.data.latent import level_numbers, require_levels
from multistudy.data.scaling import Scaling
from multistudy.diagnostics.checks import ORDINAL, answer_frequencies
from multistudy.diagnostics.factor.cells.discrete import DiscreteResult
from multistudy.diagnostics.factor.cells.result import WorkingPrediction
from multistudy.diagnostics.factor.draws import Sample
from multistudy.diagnostics.factor.rows import Piece
from multistudy.diagnostics.result import CheckPlan
from multistudy.inference.base import Draws
from multistudy.inference.factor.correction import Batch
from multistudy.inference.factor.working.intervals import Interval
from multistudy.inference.factor.working.ordinal import OrdinalUpdates, on_the_usual_scale
from multistudy.models.base import Observations
from multistudy.models.distributions.intervals import FAR
from multistudy.models.likelihoods import OrdinalLikelihood


class OrdinalPrediction(WorkingPrediction):
    """What a fit of ordinal answers says about rows."""

    def fitted(self) -> np.ndarray:
        """The expected answer in every cell, were its question asked again."""
        fitted = self._empty_cells()
        for piece in self._pieces():
            beliefs = self._settle(piece)[1].beliefs
            deviation = np.sqrt(beliefs.variance + 1 / beliefs.precision)
            chances = [ndtr((beliefs.mean - threshold) / deviation) for threshold in self._likelihood.thresholds.T]
            fitted[piece.positions] = self._expected_answers(chances)
        return fitted

    @property
    def _likelihood(self) -> OrdinalLikelihood:
        assert isinstance(self.posterior.cells, OrdinalLikelihood)
        return self.posterior.cells

    def _expected_answers(self, chances: list[np.ndarray]) -> np.ndarray:
        """From the `chances` (n, modelled item) of lying above each threshold in turn."""
        levels = self.scaling.levels
        assert levels is not None
        steps = np.nan_to_num(np.diff(levels))
        return levels[:, 0] + sum(step * self.scaling.widen(own) for step, own in zip(steps.T, chances, strict=True))

    def _with_new_studies(self, scaling: Scaling, data: Studies) -> Scaling:
        extended = scaling.with_new_studies(data)
        return replace(extended, centre=np.zeros(extended.centre.shape))

    def _standardised(self, data: Studies) -> Observations:
        return OrdinalResult.program_rows(data, self.scaling)

    def _moved(
        self, piece: Piece, fitted: np.ndarray, unwanted: np.ndarray, batch: Batch, target: Batch, varies: np.ndarray
    ) -> np.ndarray:
        """The answer to expect, given the one that was given, had its latent value been moved to the target's."""
        rows, settled = self._settle(piece)
        others = settled.beliefs.without(settled.cells)
        answered, lower, upper = OrdinalUpdates(self._likelihood).bounds(rows)
        mean = others.mean[answered]
        variance = (others.variance + 1 / others.precision)[answered]
        given = Interval.of(lower, upper, mean, variance).log_probability
        shift = self.scaling.to_standard(target.mean - batch.mean - unwanted)
        chances = []
        for threshold in self._likelihood.thresholds.T:
            needed = (threshold - shift)[answered]
            possible = needed < upper - 1e-9
            above = Interval.of(np.where(possible, np.maximum(needed, lower), lower), upper, mean, variance)
            chances.append(np.zeros(rows.x.shape))
            chances[-1][answered] = possible * np.exp(above.log_probability - given)
        return np.where(self.scaling.widen(answered), self._expected_answers(chances), piece.data.x)


@dataclass(frozen=True, eq=False, repr=False)
class OrdinalResult(DiscreteResult):
    """A fit with `likelihood="ordinal"`."""

    @staticmethod
    def program_rows(data: Studies, scaling: Scaling) -> Observations:
        """Each answer as its level's number."""
        assert scaling.levels is not None
        numbers = level_numbers(data.x, scaling.levels)[:, scaling.modelled]
        return Observations(numbers, data.study, scaling.covariates(data))

    @property
    def thresholds(self) -> np.ndarray:
        """Each item's thresholds, (L − 1, p), and NaN beyond its last."""
        assert isinstance(self.posterior.cells, OrdinalLikelihood)
        thresholds = np.asarray(self.posterior.cells.thresholds).T
        return self.scaling.widen(np.where(thresholds < FAR, thresholds, np.nan), np.nan)

    def _as_data(self, table: np.ndarray, scaling: Scaling) -> np.ndarray:
        assert scaling.levels is not None
        return scaling.levels[np.arange(len(scaling.levels)), scaling.widen(table.astype(int))]

    def _constants_at(self, draw: dict[str, np.ndarray]) -> OrdinalLikelihood:
        return OrdinalLikelihood(draw["thresholds"], draw["precision"][0])

    def read(self, new: object) -> Studies:
        """The table `new`, read like the training data, if it has no unknown answers; or the training data."""
        rows = super().read(new)
        assert self.scaling.levels is not None
        require_levels(rows, self.scaling.levels)
        return rows

    def predict(self, rows: Studies) -> OrdinalPrediction:
        """What the fit says about `rows`, which were read like the training data."""
        return OrdinalPrediction(self, self.scaling, self.shared, rows)

    def sample_of(self, method: str, site_draws: Draws, r_hat: float | None = None) -> Sample:
        """Draws of the program's sites as a `Sample`, each on the scale of the tables."""
        return super().sample_of(method, on_the_usual_scale(site_draws, self.posterior), r_hat)

    def check_plan(self, rng: np.random.Generator) -> CheckPlan:
        """The correlations, the sum scores and the frequencies of the answers to some of the items."""
        plan = super().check_plan(rng)
        assert self.scaling.levels is not None
        frequencies = partial(answer_frequencies, levels=self.scaling.levels[plan.columns])
        return plan._replace(statistics=ORDINAL | {"answer frequencies": frequencies})
