"""A fitted factor model without its draws: its parameters in the data's units, and what it says about rows."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from multistudy.data import Studies
from multistudy.data.census import Shard
from multistudy.data.scaling import Scaling
from multistudy.diagnostics.factor.composition import composition_of
from multistudy.diagnostics.factor.correction import ScreenedPrediction
from multistudy.diagnostics.factor.draws import Sample
from multistudy.diagnostics.factor.novelty import misfits
from multistudy.diagnostics.factor.observations import weighted_source
from multistudy.diagnostics.factor.orientation import Factors, shared_factors, specific_factors
from multistudy.diagnostics.factor.rows import Prediction
from multistudy.diagnostics.factor.safeguards import Safeguards
from multistudy.diagnostics.result import Result
from multistudy.inference.compiling import float64
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.continuation import with_spare_columns
from multistudy.inference.factor.naming.named import reliability_of
from multistudy.inference.factor.naming.rows import SampledRows
from multistudy.inference.factor.posterior import FactorPosterior, fitted_model
from multistudy.inference.factor.rotation import correlations_after
from multistudy.inference.factor.state import EFFECTS, SHARED
from multistudy.inference.factor.transport import Calibration
from multistudy.inference.factor.updates import has_updates
from multistudy.models.factor import FactorModel


@dataclass(frozen=True, eq=False, repr=False)
class FactorEstimate(Result):
    """A fit's estimate. Its `posterior` is on the standardised scale, and `scaling` maps that back.

    Attributes
    ----------
    given_sample
        The draws, if a sampler or a file gave them. Otherwise they are made when they are needed.
    given_predictive
        The posterior with spare columns, if a file gave it. Otherwise it is fitted when it is needed.
    safeguards
        What the screening of the training data found, unless the model is plain.
    given_calibration
        The last step of the correction, if a file or the fit gave it. Otherwise it is found when it is needed.
    """

    model: FactorModel
    posterior: FactorPosterior
    scaling: Scaling
    given_sample: Sample | None = None
    given_predictive: FactorPosterior | None = None
    safeguards: Safeguards | None = None
    given_calibration: Calibration | None = None

    # The parameters

    @cached_property
    def shared(self) -> Factors:
        """The shared factors."""
        return shared_factors(self.posterior, self.model.loading_prior)

    @cached_property
    def specific(self) -> list[Factors]:
        """Each study's own factors."""
        return [specific_factors(self.posterior, s, self.model.loading_prior) for s in range(len(self.sizes))]

    @property
    def fitted_model(self) -> FactorModel:
        """The model as the engine had it, which may have a dense prior in place of a sparse one."""
        return fitted_model(self.model, self.posterior)

    @cached_property
    def reliability(self) -> np.ndarray:
        """For each named factor, the congruence to expect with a fit to another such sample."""
        naming = self.posterior.naming
        if naming is not None and naming.reliability is not None:
            return naming.reliability
        self.require_rows("`reliability`")
        posterior, source = self._on_gaussian_scale()
        named = self.shared.oblique @ self.shared.rotation[: len(self.shared.names)] @ posterior.estimate[SHARED]
        return reliability_of(posterior, SampledRows.of(source), named)

    def _on_gaussian_scale(self) -> tuple[FactorPosterior, Source]:
        """The posterior and the training rows, as naming sees them."""
        return self.posterior, self.source()

    @property
    def factor_correlations(self) -> np.ndarray:
        """Those of the named factors' scores over all the rows, if they were rotated obliquely; else the identity."""
        shared = self.shared
        if not shared.are_correlated:
            return shared.oblique
        named = shared.rotation[: len(shared.names)]
        return correlations_after(shared.oblique, named @ self.posterior.score_covariance @ named.T)

    @property
    def modelled(self) -> np.ndarray:
        """Which variables the model describes."""
        return self.scaling.modelled

    @property
    def coefficients(self) -> np.ndarray:
        """The covariates' effects, (C, p), with NaN where the observed cells can't show one."""
        return np.where(self.scaling.estimable, self.scaling.coefficients(self.posterior.estimate[EFFECTS]), np.nan)

    @property
    def factor_means(self) -> np.ndarray:
        """Each study's mean scores, (S, K), as far as the differences between the studies' means imply them."""
        return self.shared.named_scores(self._all_factor_means)

    @property
    def _all_factor_means(self) -> np.ndarray:
        centred = composition_of(self.posterior, self.scaling, self.population).centred(self.population)
        return centred @ self.shared.rotation.T - self._technical_shifts

    @property
    def _technical_shifts(self) -> np.ndarray | float:
        """The part of the studies' mean scores by which their samples of one type differ."""
        types = self.safeguards and self.safeguards.types
        return types.mean_shifts @ self.shared.rotation.T if types else 0.0

    @property
    def population(self) -> np.ndarray:
        """What each study counts for in an average over them: its rows, or its share of the survey weights."""
        return self.sizes if self.scaling.population is None else self.scaling.population

    # Rows

    def source(self) -> Source:
        """The training rows, as the engine had them."""
        if self.safeguards is None:
            return weighted_source(self.data, self.scaling)
        return self.safeguards.source(self.data, self.scaling)

    def program_arguments(self) -> dict[str, Any]:
        """The keywords of the program that describe the training rows."""
        return self.source().whole().as_arguments()

    @property
    def sound(self) -> np.ndarray:
        """The training cells, without the outliers."""
        if self.safeguards is None or self.safeguards.rows is None:
            return self.observed
        return self.safeguards.rows.edits.apply(0, self.observed)

    def read(self, new: Any) -> Studies:
        """The table `new`, read like the training data, with a warning if it is unlike them; or the training data."""
        rows = super().read(new)
        if rows is not self.data and self.safeguards is not None:
            for message in misfits(self.posterior, self.scaling, self.safeguards.skewness, rows):
                warnings.warn(message, UserWarning, stacklevel=4)
        return rows

    def predict(self, rows: Studies) -> Prediction:
        """What the fit says about `rows`, which were read like the training data."""
        if self.safeguards is None:
            return Prediction(self, self.scaling, self.shared, rows)
        return self.screened(rows)

    def screened(self, rows: Studies) -> ScreenedPrediction:
        """The `predict` of a fit that isn't plain."""
        assert self.safeguards is not None
        return ScreenedPrediction(self, self.scaling, self.shared, rows, self.safeguards, lambda: self.calibration)

    @cached_property
    def calibration(self) -> Calibration:
        """What the corrected training rows would still differ by between the studies."""
        return self.given_calibration or self.screened(self.data).calibrate(Shard())

    @cached_property
    def predictive_posterior(self) -> FactorPosterior:
        """The posterior that `log_density` uses. After VI it has spare columns, if the rows are at hand."""
        if self.given_predictive is not None:
            return self.given_predictive
        if self.posterior.variational is None or not self.has_rows or not has_updates(self.model.loading_prior):
            return self.posterior
        with float64():
            return with_spare_columns(self.fitted_model, self.source(), self.posterior, self.options.seed)

    def prepare_prediction(self) -> None:
        """Fit the spare columns."""
        _ = self.predictive_posterior
