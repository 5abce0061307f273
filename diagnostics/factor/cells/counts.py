"""A factor fit of negative binomial counts. Its parameters describe the logarithms of the expected counts."""

from dataclasses import dataclass

import numpy as np

from multistudy.data import Studies
from multistudy.data.latent import count_scaling_with_new_studies, log_depths, require_counts
from multistudy.data.scaling import Scaling
from multistudy.diagnostics.checks import COUNTS
from multistudy.diagnostics.factor.cells.discrete import DiscreteResult
from multistudy.diagnostics.factor.cells.result import WorkingPrediction
from multistudy.diagnostics.factor.rows import Piece
from multistudy.diagnostics.result import CheckPlan
from multistudy.inference.factor.correction import Batch
from multistudy.inference.factor.gibbs import short_runs
from multistudy.inference.factor.working.counts import CountUpdates
from multistudy.inference.factor.working.quantiles import matching_counts
from multistudy.inference.mcmc import Run
from multistudy.models.base import Observations
from multistudy.models.likelihoods import CountLikelihood


class CountPrediction(WorkingPrediction):
    """What a fit of counts says about rows."""

    def fitted(self) -> np.ndarray:
        """The expected counts, at each row's own depth."""
        return np.exp(super().fitted() + log_depths(self.data)) * ~self.training_scaling.constant.all(0)

    def for_pictures(self, values: np.ndarray) -> np.ndarray:
        """Counts of these rows as logarithms, at one depth."""
        return np.log1p(values / np.exp(log_depths(self.data)))

    def _with_new_studies(self, scaling: Scaling, data: Studies) -> Scaling:
        return count_scaling_with_new_studies(scaling, data)

    def _standardised(self, data: Studies) -> Observations:
        return CountResult.program_rows(data, self.scaling)

    def _average_batch(self, means: np.ndarray, noise: np.ndarray) -> Batch:
        """The average log mean and log dispersion of the studies that have any reads of a variable."""
        weights = self.result.population[:, None] * (~self.training_scaling.constant + 1e-12)
        return Batch(np.average(means, 0, weights), np.exp(np.average(np.log(noise.clip(1e-300)), 0, weights)))

    def _moved(
        self, piece: Piece, fitted: np.ndarray, unwanted: np.ndarray, batch: Batch, target: Batch, varies: np.ndarray
    ) -> np.ndarray:
        """Each count becomes the one at the same quantile of the target's negative binomial, at the same depth."""
        own = fitted + log_depths(piece.data)
        moved = own - unwanted + target.mean - batch.mean
        cells = ~np.isnan(piece.data.x) & varies & self.scaling.modelled
        columns = cells.nonzero()[1]
        corrected = piece.data.x.copy()
        corrected[cells] = matching_counts(
            corrected[cells], np.exp(own[cells]), batch.noise[columns], np.exp(moved[cells]), target.noise[columns]
        )
        return corrected


@dataclass(frozen=True, eq=False, repr=False)
class CountResult(DiscreteResult):
    """A fit with `likelihood="counts"`. Its noise variances are the dispersions."""

    @staticmethod
    def program_rows(data: Studies, scaling: Scaling) -> Observations:
        """The counts, with their depths and the scaling's baseline as the offset."""
        offset = scaling.to_standard(scaling.baseline(data) + log_depths(data))
        return Observations(data.x[:, scaling.modelled], data.study, scaling.covariates(data), offset=offset)

    def _as_data(self, table: np.ndarray, scaling: Scaling) -> np.ndarray:
        return scaling.widen(table.astype(float))

    def predict(self, rows: Studies) -> CountPrediction:
        """What the fit says about `rows`, which were read like the training data."""
        require_counts(rows)
        return CountPrediction(self, self.scaling, self.shared, rows)

    def _short_runs(self) -> Run:
        """Runs on the working rows. The dispersions hardly depend on the means, and get Normal draws of their own."""
        assert isinstance(self.posterior.cells, CountLikelihood)
        run = short_runs(self.fitted_model, self.source(), self.posterior, self._short_run_options)
        errors = CountUpdates(self.posterior.cells).dispersion_errors(*self.working)
        precision = run.draws["precision"]
        normals = np.random.default_rng(self.options.seed).standard_normal((*precision.shape[:2], 1, len(errors)))
        return run._replace(draws=run.draws | {"precision": precision * np.exp(errors * normals)})

    def check_plan(self, rng: np.random.Generator) -> CheckPlan:
        """The correlations, zeros and dispersions of some of the modelled variables."""
        return super().check_plan(rng)._replace(statistics=COUNTS)
