"""What a factor fit says about rows: the training rows, new ones, and those of studies that it never saw."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from multistudy.data import DataError, Studies
from multistudy.data.errors import listing
from multistudy.data.scaling import Scaling
from multistudy.data.shapes import MOST_CELLS
from multistudy.data.weights import effective_weights
from multistudy.diagnostics.factor.observations import standardised
from multistudy.diagnostics.factor.orientation import Factors, specific_factors
from multistudy.diagnostics.result import Result
from multistudy.inference.base import Draws
from multistudy.inference.compiling import float64
from multistudy.inference.factor import predict
from multistudy.inference.factor.backend.sources import split_by_study
from multistudy.inference.factor.continuation import fit_new_study
from multistudy.inference.factor.correction import Batch, average_batch, correct
from multistudy.inference.factor.posterior import FactorPosterior, fitted_model
from multistudy.inference.factor.state import EFFECTS, MEANS
from multistudy.models.base import Observations


def study_means(posterior: FactorPosterior, scaling: Scaling) -> np.ndarray:
    """Each study's means (S, p) in the data's units, with the covariates at their average over all the rows."""
    coefficients = scaling.coefficients(posterior.estimate[EFFECTS])
    gains = None if posterior.batch is None else np.asarray(posterior.batch.effect_gain)
    return scaling.adjusted_centre(coefficients, gains) + scaling.to_units(posterior.estimate[MEANS])


def study_noise(posterior: FactorPosterior, scaling: Scaling) -> np.ndarray:
    """Each study's noise variances (S, p) in the data's units. The pooled ones stand in where nothing was measured."""
    counts = scaling.counts[:, scaling.modelled]
    noise = 1 / posterior.estimate["precision"]
    return scaling.to_units(np.where(counts > 0, noise, np.average(noise, 0, counts))) * scaling.scale


class StudyFit(NamedTuple):
    """A posterior that has some study, and that study's number in it."""

    posterior: FactorPosterior
    number: int


class Piece(NamedTuple):
    """Some rows of one study."""

    study: int
    positions: np.ndarray
    data: Studies


class Prediction:
    """A fit applied to `data`, a piece at a time, so that nothing but the answer is as large as the data.

    A study that the fit never saw is fitted once, for all that is asked of it.
    """

    def __init__(self, result: Result, scaling: Scaling, shared: Factors, data: Studies) -> None:
        assert isinstance(result.posterior, FactorPosterior)
        self.result = result
        self.posterior = result.posterior
        self._fitted_model = fitted_model(result.model, result.posterior)
        self.training_scaling = scaling
        self.scaling = self._with_new_studies(scaling, data)
        self.shared = shared
        self.data = data
        self._new_studies: dict[tuple[int, int], FactorPosterior] = {}

    def scores(self, background: bool = False) -> np.ndarray:
        """The posterior means of the scores on the named shared factors, as they are in the corrected data.

        With `background`, those on the other shared factors follow.
        """
        scores = np.empty((len(self.data.x), self.posterior.structure.shared))
        for piece in self._pieces():
            oriented = self._scores(piece)[:, : scores.shape[1]] @ self.shared.rotation.T
            scores[piece.positions] = self.corrected_scores(piece.study, oriented)
        named = self.shared.named_scores(scores)
        return np.c_[named, scores[:, named.shape[1] :]] if background else named

    def specific_scores(self) -> Iterator[tuple[int, Factors, np.ndarray]]:
        """For each study that has rows: its number, its own factors, and its rows' scores on those."""
        prior = self.result.model.loading_prior
        parts: dict[int, list[np.ndarray]] = {}
        for piece in self._pieces():
            parts.setdefault(piece.study, []).append(self._scores(piece)[:, self.posterior.structure.shared :])
        for study, scores in parts.items():
            posterior, number = self._fit_of(study, self.posterior)
            own = specific_factors(replace(posterior, naming=self.posterior.naming), number, prior)
            yield study, own, np.vstack(scores)[:, : len(own.names)] @ own.rotation.T

    def fitted(self) -> np.ndarray:
        """The noise-free mean of every cell, on the scale of `data.x`."""
        fitted = self._empty_cells()
        for piece in self._pieces():
            fitted[piece.positions], _ = self._fitted(piece)
        return fitted

    def corrected(self) -> np.ndarray:
        """The cells as they would be in an average study, or in the reference, on the scale of `data.x`."""
        scaling = self.training_scaling
        reference = self.data.reference
        means = study_means(self.posterior, scaling)
        noise = study_noise(self.posterior, scaling)
        # The terms to remove are set to their average, or to the reference's.
        if reference is None:
            target = self._average_batch(means, noise)
            typical_covariates = scaling.covariate_mean
        else:
            target = Batch(means[reference], noise[reference])
            typical_covariates = scaling.covariate_centre[reference]
        removed = self.data.removed
        coefficients = scaling.coefficients(self.posterior.estimate[EFFECTS])

        corrected = self._empty_cells()
        for piece in self._pieces():
            self._require_measured(piece)
            fitted, unwanted = self._fitted(piece)
            if piece.study == reference:
                unwanted[:] = 0  # its own factors stay
            if removed.any():
                unwanted += (piece.data.design.to_numpy() - typical_covariates)[:, removed] @ coefficients[removed]
            if piece.study < len(means):
                batch = Batch(means[piece.study], noise[piece.study])
                varies = ~scaling.constant[piece.study]
            else:
                batch, varies = self._new_batch(piece.study, coefficients)
            corrected[piece.positions] = self._moved(piece, fitted, unwanted, batch, target, varies)
        return corrected

    def log_density(self, posterior: FactorPosterior, sampled: Draws | None) -> np.ndarray:
        """Each row's log predictive density under `posterior` or, in a known study, under any `sampled` draws."""
        density = np.empty(len(self.data.x))
        for piece in self._pieces():
            fit = self._fit_of(piece.study, posterior)
            rows = self._rows_of(piece)
            if sampled is not None and fit.posterior is posterior:
                standard = predict.log_mean_likelihood(sampled, posterior, rows, self.tail)
            else:
                standard = predict.log_predictive_density(fit.posterior, rows, self.tail)
            density[piece.positions] = standard + self.scaling.log_jacobian(piece.data)
        return density

    def counted(self) -> tuple[Observations, np.ndarray | float]:
        """The cells that the factors describe, standardised, and what the others add to each row's log density."""
        return standardised(self.data, self.scaling), 0.0

    def corrected_scores(self, study: int, scores: np.ndarray) -> np.ndarray:
        """A study's oriented `scores` (…, K) as they are in the corrected data. Here that changes nothing."""
        return scores

    def in_units(self, values: np.ndarray) -> np.ndarray:
        """Cells on the scale of `data.x`, in the data's own units."""
        return self.data.transform.inverse(values)

    def for_pictures(self, values: np.ndarray) -> np.ndarray:
        """Cells of these rows on the scale of `data.x`, as principal components should see them."""
        return values

    @property
    def tail(self) -> float:
        """The degrees of freedom of the rows' Student-t distribution. Here they are Normal."""
        return np.inf

    def _with_new_studies(self, scaling: Scaling, data: Studies) -> Scaling:
        return scaling.with_new_studies(data)

    def _standardised(self, data: Studies) -> Observations:
        return standardised(data, self.scaling)

    def _average_batch(self, means: np.ndarray, noise: np.ndarray) -> Batch:
        return average_batch(means, noise, self.result.population, self.training_scaling.counts)

    def _moved(
        self, piece: Piece, fitted: np.ndarray, unwanted: np.ndarray, batch: Batch, target: Batch, varies: np.ndarray
    ) -> np.ndarray:
        """The piece's cells in the `target`. `correct` describes the arguments."""
        return correct(piece.data.x, fitted, unwanted, batch, target, varies)

    def _rows_of(self, piece: Piece) -> Observations:
        """The cells that count, with the study numbered as in its fit."""
        return self._observations(piece.data, piece.study if piece.study < self.posterior.structure.studies else 0)

    def _pieces(self, part: range | None = None) -> Iterator[Piece]:
        for start, x in [(0, self.data.x)] if self.data.in_memory and part is None else self.data.chunks(part):
            chunk = self.data.subset(slice(start, start + len(x)), x)
            for study, parts in split_by_study(chunk.study, len(chunk.variables)):
                for positions in parts:
                    yield Piece(study, start + positions, chunk.subset(positions))

    def _observations(self, data: Studies, number: int) -> Observations:
        """Rows of one study, which gets this `number`. Survey weights matter only in fitting a new study."""
        rows = self._standardised(data)._replace(study=np.full(len(data.x), number))
        if data.weight is None:
            return rows
        return rows._replace(weight=effective_weights(data.weight, rows.study, rows.mask.sum(1) > 0))

    def _fit_of(self, study: int, known: FactorPosterior) -> StudyFit:
        if study < known.structure.studies:
            return StudyFit(known, study)
        key = id(known), study
        if key not in self._new_studies:
            self._new_studies[key] = self._fit_new(study, known)
        return StudyFit(self._new_studies[key], 0)

    def _fit_new(self, study: int, known: FactorPosterior) -> FactorPosterior:
        rows = self._observations(self.data.subset(self.data.study == study), 0)
        with float64():
            return fit_new_study(self._fitted_model, rows, known, self.result.options.seed)

    def _new_batch(self, study: int, coefficients: np.ndarray) -> tuple[Batch, np.ndarray]:
        """A new study's means and noise, and which variables it has more than one value of."""
        estimate = self._fit_of(study, self.posterior).posterior.estimate
        mean = self.scaling.adjusted_centre(coefficients)[study] + self.scaling.to_units(estimate[MEANS][0])
        noise = self.scaling.to_units(1 / estimate["precision"][0]) * self.scaling.scale
        x = self.data.x[self.data.study == study]
        return Batch(mean, noise), np.fmax.reduce(x) > np.fmin.reduce(x)

    def _unmeasured(self, study: int) -> np.ndarray:
        """The variables whose level in a study the fit can't know."""
        counts = self.scaling.counts
        return (counts[study] if study < len(counts) else counts.sum(0)) == 0

    def _require_measured(self, piece: Piece) -> None:
        unknown = self._unmeasured(piece.study) & ~np.isnan(piece.data.x).all(0)
        if unknown.any():
            raise DataError(
                f"The fit had no values of {listing(self.data.variables[unknown])} for study "
                f"{str(self.data.studies[piece.study])!r}, so it can't correct them. Empty them, or fit with them."
            )

    def _scores(self, piece: Piece) -> np.ndarray:
        """In the engine's orientation. A variable whose level is unknown says nothing about them."""
        fit = self._fit_of(piece.study, self.posterior)
        rows = self._rows_of(piece)
        rows.x[:, self._unmeasured(piece.study)[self.scaling.modelled]] = np.nan
        return predict.score_means(fit.posterior, rows)

    def _fitted(self, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        """The noise-free mean of each cell, and the part of it that comes from the study's own factors."""
        fit = self._fit_of(piece.study, self.posterior)
        signal = predict.signal(*fit, self.scaling.covariates(piece.data), self._scores(piece))
        specific = self.scaling.to_units(signal.specific)
        fitted = self.scaling.to_units(signal.common)
        fitted += specific
        fitted += self.scaling.baseline(piece.data)
        return fitted, specific

    def _empty_cells(self) -> np.ndarray:
        if math.prod(self.data.x.shape) > MOST_CELLS:
            raise DataError(f"A result can have {MOST_CELLS:,} cells. Pass the rows as `new`, a part at a time.")
        return np.empty(self.data.x.shape)
