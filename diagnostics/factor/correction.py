"""What a fit that isn't plain says about rows: it sets their outliers aside, and corrects their scale too."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from multistudy.data import Studies
from multistudy.data.census import Shard
from multistudy.data.extremes import Fences
from multistudy.data.scaling import Scaling
from multistudy.data.survey import FEWEST_FLAT
from multistudy.data.weights import survey_weights
from multistudy.diagnostics.factor.composition import composition_of, regress_on_loadings
from multistudy.diagnostics.factor.orientation import Factors
from multistudy.diagnostics.factor.rows import Piece, Prediction, study_means
from multistudy.diagnostics.factor.safeguards import Safeguards
from multistudy.diagnostics.factor.sample_types import SampleTypes
from multistudy.diagnostics.result import Result
from multistudy.inference.base import Draws
from multistudy.inference.compiling import float64
from multistudy.inference.factor import predict
from multistudy.inference.factor.continuation import fit_new_study
from multistudy.inference.factor.outliers import Outliers, Verdict
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import EFFECTS, MEANS, SHARED
from multistudy.inference.factor.transport import Calibration, CarriedSums, Scale, Transport
from multistudy.models.base import Observations


class _Carried(NamedTuple):
    """Some rows of one study on the standardised scale, (n, p)."""

    before: np.ndarray  # their distances from the study's means and the covariates' effects
    after: np.ndarray  # the same on the target's scale, before calibration
    verdict: Verdict
    scores: np.ndarray  # (n, K): their shared scores, on their own scale


class ScreenedPrediction(Prediction):
    """A `Prediction` in which bad cells don't count, and correction carries each study to the target's scale."""

    def __init__(
        self,
        result: Result,
        scaling: Scaling,
        shared: Factors,
        data: Studies,
        safeguards: Safeguards,
        calibration: Callable[[], Calibration],
    ) -> None:
        super().__init__(result, scaling, shared, data)
        self.safeguards = safeguards
        self.rules = safeguards.rules._replace(fences=safeguards.rules.fences[scaling.modelled])
        self._training_calibration = calibration
        self._known = len(result.sizes)
        self._keeps_composition = result.model.composition == "differs"
        self._new_rows: dict[int, Observations] = {}
        self._new_types: dict[int, SampleTypes] = {}
        for study in range(self._known, len(data.studies)):
            self._take_in(study)

    # Results

    def corrected_scores(self, study: int, scores: np.ndarray) -> np.ndarray:
        """A study's oriented `scores` (…, K) as they are in the corrected data, on the average study's scale."""
        scores = self._with_kept_means(study, scores @ self.shared.rotation)
        types = self._types_with(study)
        if types is not None:
            scores = scores - types.shifts[self._fit_of(study, self.posterior).number, types.of(scores)]
        return scores @ self.shared.rotation.T

    def corrected(self) -> np.ndarray:
        """The cells as they would be in an average study, or in the reference, on the scale of `data.x`."""
        scaling = self.scaling
        reference = self.data.reference
        removed = self.data.removed
        coefficients = scaling.coefficients(self.posterior.estimate[EFFECTS])
        target_coefficients = coefficients * scaling.widen(self._target.effect_gain, 1.0)
        target_mean = self._average_mean if reference is None else self._means[reference]
        if reference is not None:  # the terms to remove are set to the reference's average
            typical = scaling.covariate_centre[reference] - scaling.covariate_mean
            target_mean = target_mean + typical[removed] @ target_coefficients[removed]
            target_mean = target_mean - self._along_factors(reference)

        corrected = self._empty_cells()
        calibrations = {}
        for piece in self._pieces():
            self._require_measured(piece)
            study = piece.study
            effect_gain = scaling.widen(Scale.of(*self._fit_of(study, self.posterior)).effect_gain, 1.0)
            design = piece.data.design.to_numpy() - scaling.covariate_mean
            change = design @ (target_coefficients * ~removed[:, None] - coefficients * effect_gain)
            if study != reference:
                if study not in calibrations:
                    calibrations[study] = self._calibration_of(study)
                before, after, _, scores = self._carry(piece)
                after = self._transport(study, self._target).finish(after, before, *calibrations[study])
                after -= before + self._shift_within_types(study, scores)
                change += scaling.to_units(np.where(np.isnan(after), 0.0, after))
            # A variable that is constant in a study only moves. Rescaling would give it the factors' values.
            change *= ~(scaling.constant[study] | scaling.flat_in(study))
            change += target_mean + self._along_factors(study) - self._mean_of(study)
            corrected[piece.positions] = piece.data.x + change
        return corrected

    def in_units(self, values: np.ndarray) -> np.ndarray:
        """Cells on the scale of `data.x`, in the data's own units and within each variable's range."""
        values = super().in_units(values)
        for start, x in self.data.chunks():
            rows = slice(start, start + len(x))
            values[rows] = self.safeguards.range.confine(values[rows], self.data.transform.inverse(x))
        return values

    def log_density(self, posterior: FactorPosterior, sampled: Draws | None) -> np.ndarray:
        """Each row's log predictive density. A bad cell gets that of a long, thin tail, whatever the others are."""
        return super().log_density(posterior, sampled) + self.screened()[1]

    def screened(self) -> tuple[Outliers, np.ndarray]:
        """The rows' outliers, and what their bad cells add to each row's log density."""
        columns = np.r_[np.flatnonzero(self.scaling.modelled), -1]
        found = [Outliers.none()]
        density = np.zeros(len(self.data.x))
        for piece in self._pieces():
            _, verdict = self._examine(piece)
            own = verdict.outliers(self.rules.row_fence)
            found.append(Outliers(piece.positions[own.rows], columns[own.columns], own.scores))
            density[piece.positions] = verdict.log_density_of_bad_cells
        return Outliers.joined(found), density

    def counted(self) -> tuple[Observations, np.ndarray]:
        """All the rows, standardised and without their bad cells, and what those add to each row's log density."""
        x = np.empty((len(self.data.x), self.posterior.structure.variables))
        for piece in self._pieces():
            x[piece.positions] = self._rows_of(piece).x
        return Observations(x, self.data.study, self.scaling.covariates(self.data)), self.screened()[1]

    def calibrate(self, shard: Shard) -> Calibration:
        """The calibration of the training rows, which must be `data`."""
        record = self.safeguards.rows
        assert record is not None
        sums = CarriedSums(self._known, self.posterior.structure.variables)
        worth = survey_weights(self.data, record.used)
        for piece in self._pieces(shard.rows):
            own = piece.positions
            self._count(sums, piece.study, piece, record.weight[own], worth[own], record.used[own])
        sums.powers, sums.weighted, sums.rows = shard.combine((sums.powers, sums.weighted, sums.rows), np.add)
        return self._as_asked(sums.calibration(self.data.reference))

    # Outliers

    @property
    def tail(self) -> float:
        """The degrees of freedom of the rows' Student-t distribution."""
        return self.rules.tail

    def _examine(self, piece: Piece) -> tuple[Observations, Verdict]:
        fit = self._fit_of(piece.study, self.posterior)
        rows = super()._rows_of(piece)
        # Nothing is known of a variable that the study never measured, so no value of it is bad.
        unknown = self._unmeasured(piece.study)[self.scaling.modelled]
        judged = rows._replace(x=np.where(unknown, np.nan, rows.x)) if unknown.any() else rows
        return rows, predict.examine_rows(*fit, judged, self.rules.fences)

    def _rows_of(self, piece: Piece) -> Observations:
        rows, verdict = self._examine(piece)
        rows.x[verdict.bad_cells] = np.nan
        return rows

    def _take_in(self, study: int) -> None:
        """Fit a new study with its far-out cells pulled in and then, if it had any outliers, again without them."""
        batch = self.data.subset(self.data.study == study)
        counts = (~np.isnan(batch.x)).sum(0)
        constant = ~(np.fmax.reduce(batch.x) > np.fmin.reduce(batch.x))
        flat = constant & (counts >= FEWEST_FLAT) & ~constant[self.scaling.modelled].all()
        assert self.scaling.flat is not None
        self.scaling = replace(
            self.scaling,
            constant=np.vstack([self.scaling.constant, constant]),
            flat=np.vstack([self.scaling.flat, flat]),
        )

        rows = self._observations(batch, 0)
        fences = Fences.of(rows.x, rows.study)
        fences = fences._replace(
            spread=np.fmax(fences.spread, np.median(fences.spread)),
            distance=np.fmax(fences.distance, self.rules.fences),
        )
        pulled_in = fences.pull_in(rows.x, rows.study)
        self._settle_on(study, rows._replace(x=pulled_in))

        raw = self._observations(batch, 0)
        verdict = predict.examine_rows(*self._fit_of(study, self.posterior), raw, self.rules.fences)
        outliers = verdict.outliers(self.rules.row_fence)
        if len(outliers.rows) or not np.array_equal(pulled_in, rows.x, equal_nan=True):
            raw.x[verdict.bad_cells] = np.nan
            bad_rows = outliers.rows[outliers.columns < 0]
            if (~np.isnan(raw.x).all(1)).sum() - len(bad_rows) >= 2:
                raw.x[bad_rows] = np.nan
            self._settle_on(study, raw)

    def _settle_on(self, study: int, rows: Observations) -> None:
        """Centre a new study on these `rows`, and take them as what it is fitted to."""
        offset = np.nansum(rows.x, 0) / rows.mask.sum(0).clip(1)
        centre = self.scaling.centre.copy()
        centre[study] += self.scaling.to_units(offset)
        self.scaling = replace(self.scaling, centre=centre)
        self._new_rows[study] = rows._replace(x=rows.x - offset)
        self._new_studies.pop((id(self.posterior), study), None)

    def _fit_new(self, study: int, known: FactorPosterior) -> FactorPosterior:
        slope = self.scaling.to_standard(self.scaling.slope)
        with float64():
            return fit_new_study(self._fitted_model, self._new_rows[study], known, self.result.options.seed, slope)

    # Scales

    @cached_property
    def _target(self) -> Scale:
        return Scale.of(self.posterior, self.data.reference)

    def _transport(self, study: int, target: Scale) -> Transport:
        own = Scale.of(*self._fit_of(study, self.posterior))
        return Transport.between(own, target, self.posterior, self._keeps_composition)

    def _carry(self, piece: Piece) -> _Carried:
        fit = self._fit_of(piece.study, self.posterior)
        rows, verdict = self._examine(piece)
        sound = rows._replace(x=rows.x.copy())
        sound.x[verdict.bad_cells] = np.nan
        scores = predict.score_means(fit.posterior, sound)
        signal = predict.signal(*fit, rows.covariates, scores)
        before = rows.x - predict.known_part(*fit, rows.covariates)
        residuals = rows.x - signal.common
        residuals -= signal.specific
        shared = scores[:, : self.posterior.structure.shared]
        return _Carried(before, self._transport(piece.study, self._target).carry(shared, residuals), verdict, shared)

    def _count(
        self, sums: CarriedSums, place: int, piece: Piece, precision: np.ndarray, worth: np.ndarray, used: np.ndarray
    ) -> None:
        _, carried, verdict, _ = self._carry(piece)
        carried[verdict.bad_cells] = np.nan
        spread = self._target.spread(self.posterior.selected(SHARED))
        sums.add(place, carried[used], precision[used], worth[used], spread)

    def _as_asked(self, calibration: Calibration) -> Calibration:
        """Studies of different compositions have different variances, and keep them."""
        if self._keeps_composition:
            return calibration._replace(log_stretch=np.zeros_like(calibration.log_stretch))
        return calibration

    def _calibration_of(self, study: int) -> tuple[np.ndarray, np.ndarray]:
        """One study's shifts and the logarithms of its stretches."""
        known = self._training_calibration()
        if study < self._known:
            return known.shift[study], known.log_stretch[study]
        positions = np.flatnonzero(self.data.study == study)
        sums = CarriedSums(1, self.posterior.structure.variables)
        piece = Piece(study, positions, self.data.subset(positions))
        used = self._new_rows[study].mask.sum(1) > 0
        self._count(sums, 0, piece, np.ones(len(positions)), survey_weights(piece.data, used), used)
        own = self._as_asked(sums.calibration(None, known))
        return own.shift[0], own.log_stretch[0]

    # Means

    @cached_property
    def _means(self) -> np.ndarray:
        return study_means(self.posterior, self.training_scaling)

    @cached_property
    def _average_mean(self) -> np.ndarray:
        return np.average(self._means, 0, self.result.population)

    def _mean_of(self, study: int) -> np.ndarray:
        if study < self._known:
            return self._means[study]
        fit = self._fit_of(study, self.posterior)
        coefficients = self.scaling.coefficients(self.posterior.estimate[EFFECTS])
        centre = self.scaling.adjusted_centre(coefficients, Scale.of(*fit).effect_gain)[study]
        return centre + self.scaling.to_units(fit.posterior.estimate[MEANS][0])

    @cached_property
    def _known_factor_means(self) -> np.ndarray:
        population = self.result.population
        return composition_of(self.posterior, self.training_scaling, population).centred(population)

    def _factor_means(self, study: int) -> np.ndarray:
        """The mean scores that correction keeps, in the engine's orientation."""
        if not self._keeps_composition:
            return np.zeros(self.posterior.structure.shared)
        if study < self._known:
            return self._known_factor_means[study]
        scale = Scale.of(*self._fit_of(study, self.posterior))
        difference = self.scaling.to_standard(self._mean_of(study) - self._average_mean)
        gains = scale.gain * scale.noise_level
        measured = self._new_rows[study].mask.sum(0) > 0
        fit = regress_on_loadings(difference[None], self.posterior.selected(SHARED), gains[None], measured[None])
        return fit.factor_means[0]

    def _along_factors(self, study: int) -> np.ndarray:
        """What those mean scores add to each variable of the target, in its units."""
        return self.scaling.to_units(self._factor_means(study) @ self._target_loadings)

    @property
    def _target_loadings(self) -> np.ndarray:
        return self.posterior.selected(SHARED) * self._target.gain * self._target.noise_level

    # Types of samples

    def find_types(self, rows: Observations) -> SampleTypes | None:
        """The distinct types among some standardised training `rows`, if there are any."""
        scores = predict.score_means(self.posterior, rows)[:, : self.posterior.structure.shared]
        for study in range(self._known):
            scores[rows.study == study] = self._with_kept_means(study, scores[rows.study == study])
        return SampleTypes.among(scores, rows.study, self.posterior.selected(SHARED))

    def _with_kept_means(self, study: int, scores: np.ndarray) -> np.ndarray:
        """A study's `scores`, in the engine's orientation, on the average study's scale and with its factor means."""
        return scores @ self._transport(study, Scale.of(self.posterior, None)).score_map + self._factor_means(study)

    def _types_with(self, study: int) -> SampleTypes | None:
        """The types, with the known studies' shifts or with those of one new study."""
        types = self.safeguards.types
        if types is None or study < self._known:
            return types
        if study not in self._new_types:
            rows = self._new_rows[study]
            with_data = rows.take(np.flatnonzero(rows.mask.any(1)))
            scores = predict.score_means(self._fit_of(study, self.posterior).posterior, with_data)
            self._new_types[study] = types.with_study(self._with_kept_means(study, scores[:, : len(types.axes)]))
        return self._new_types[study]

    def _shift_within_types(self, study: int, scores: np.ndarray) -> np.ndarray | float:
        """What still sets rows with these `scores` apart from the target's rows of their type, standardised."""
        types = self._types_with(study)
        if types is None or self.safeguards.types is None:
            return 0.0
        own = types.of(self._with_kept_means(study, scores))
        shifts = types.shifts[self._fit_of(study, self.posterior).number, own]
        if self.data.reference is not None:
            shifts = shifts - self.safeguards.types.shifts[self.data.reference, own]
        return shifts @ self._target_loadings
