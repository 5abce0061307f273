"""Standardising the variables, so that no unit or origin can change a fit."""

from dataclasses import dataclass, replace

import numpy as np

from .errors import DataError, listing
from .studies import Studies

ROUNDING = 1e-13  # a spread below this share of a variable's size is only floating-point error


@dataclass(frozen=True)
class Scaling:
    """x = centre[study] + v @ slope + spread · (standardised x), where v are the whitened covariates.

    `centre` and `slope` are least-squares estimates. The model fits its means and effects on top of
    them, so its wide priors do no harm however far apart the studies lie. Variables with no spread
    are not `modelled`.
    """

    covariate_centre: np.ndarray  # (S, C)
    whitening: np.ndarray  # (C, C)
    centre: np.ndarray  # (S, p)
    slope: np.ndarray  # (C, p)
    spread: np.ndarray  # (p,): pooled within studies, after covariates
    estimable: np.ndarray  # (C, p): whether a term varies apart from the others where a variable was observed

    @property
    def modelled(self) -> np.ndarray:
        return self.spread > 0

    def covariates(self, data: Studies) -> np.ndarray:
        """Centred within each study, uncorrelated and of unit variance, which decouples their updates."""
        return (data.design.to_numpy() - self.covariate_centre[data.study]) @ self.whitening

    def baseline(self, data: Studies) -> np.ndarray:
        """The least-squares mean of every cell."""
        baseline = self.centre[data.study]
        if len(self.slope):
            baseline += self.covariates(data) @ self.slope
        return baseline

    def standardise(self, data: Studies) -> np.ndarray:
        """The modelled variables on the model's scale."""
        x = self.baseline(data)
        np.subtract(data.x, x, out=x)
        x /= np.where(self.modelled, self.spread, 1.0)
        return x if self.modelled.all() else x[:, self.modelled]

    def widen(self, values: np.ndarray) -> np.ndarray:
        """Values (…, modelled variables) for all the variables, with zeros for the others."""
        if self.modelled.all():
            return values
        wide = np.zeros((*values.shape[:-1], len(self.spread)))
        wide[..., self.modelled] = values
        return wide

    def restore(self, weights: np.ndarray) -> np.ndarray:
        """Standardised weights (…, modelled variables) in the units of all the variables."""
        return self.widen(weights) * self.spread

    def shrink(self, weights: np.ndarray) -> np.ndarray:
        """The inverse of `restore`."""
        return weights[..., self.modelled] / self.spread[self.modelled]

    def coefficients(self, effects: np.ndarray) -> np.ndarray:
        """The model's `effects` (…, C, p) as effects of the covariates in their own units."""
        return self.whitening @ (self.slope + self.restore(effects))

    def effects(self, coefficients: np.ndarray) -> np.ndarray:
        """The inverse of `coefficients`."""
        return self.shrink(np.linalg.inv(self.whitening) @ coefficients - self.slope)

    def offset(self, coefficients: np.ndarray, data: Studies) -> np.ndarray:
        """(…, S, p): each study's least-squares means, moved to the average covariates of `data`."""
        return self.centre + (data.design.to_numpy().mean(0) - self.covariate_centre) @ coefficients

    def extended(self, data: Studies) -> "Scaling":
        """With a centre for each of the studies of `data` that come after the known ones. All else stays."""
        scaling, design = self, data.design.to_numpy()
        for s in range(len(self.centre), len(data.studies)):
            own = (data.study == s) & ~np.isnan(data.x).all(1)
            if own.sum() < 2:
                raise DataError(
                    f"The fit never saw study {str(data.studies[s])!r}; it knows {listing(data.studies[:s])}. A new "
                    "study needs at least two rows with data, as one sample can't be told apart from its batch."
                )
            middle = design[own].mean(0)
            left = data.x[own] - (design[own] - middle) @ self.whitening @ self.slope
            counts = (~np.isnan(left)).sum(0)
            average = (self.centre + (middle - self.covariate_centre) @ self.whitening @ self.slope).mean(0)
            centre = np.where(counts > 0, np.nansum(left, 0) / counts.clip(1), average)
            centres = np.vstack([scaling.covariate_centre, middle]), np.vstack([scaling.centre, centre])
            scaling = replace(scaling, covariate_centre=centres[0], centre=centres[1])
        return scaling


def learn_scaling(data: Studies) -> Scaling:
    """Regress each variable on the studies and covariates, over the rows in which it was observed."""
    observed = ~np.isnan(data.x)
    informative = observed.any(1)
    members = [np.flatnonzero(informative & (data.study == s)) for s in range(len(data.studies))]
    _require_rows(data, np.array([len(own) for own in members]))
    design = data.design.to_numpy()
    covariate_centre = np.stack([design[own].mean(0) for own in members])
    centred = design - covariate_centre[data.study]
    whitening = _whitening(data, centred[informative], abs(design).max(0))
    v, terms = centred @ whitening, design.shape[1]

    # Complete data have one pattern of observed rows, and so one set of normal equations.
    complete, parts = observed[informative].all(), []
    gram, cross, squares = np.zeros((1, terms, terms)), np.zeros((terms, data.x.shape[1])), 0.0
    for own in members:
        x, seen = data.x[own], np.ones((len(own), 1)) if complete else observed[own].astype(float)
        counts = seen.sum(0)
        mean, v_mean = ((x if complete else np.nan_to_num(x)).sum(0) / counts.clip(1), v[own].T @ seen / counts.clip(1))
        x -= mean
        x = x if complete else np.nan_to_num(x)
        products = seen.T @ (v[own, :, None] * v[own, None]).reshape(len(own), -1)
        gram = gram + products.reshape(len(counts), terms, terms) - np.einsum("j,aj,bj->jab", counts, v_mean, v_mean)
        cross += v[own].T @ x
        squares += np.einsum("ij,ij->j", x, x)
        parts.append((np.broadcast_to(counts, mean.shape), mean, v_mean))
    counts, means, v_means = map(np.stack, zip(*parts, strict=True))
    values, vectors = np.linalg.eigh(gram)
    inverse = vectors / np.where(values > 1e-8, values, np.inf)[:, None] @ vectors.mT
    slope = (inverse * cross.T[:, None]).sum(2).T
    centre = means - (v_means * slope).sum(1)
    # Where a study never measured a variable, the others' average stands in, at this study's covariates.
    shift = covariate_centre @ whitening @ slope
    centre = np.where(counts > 0, centre, (counts * (centre - shift)).sum(0) / counts.sum(0).clip(1) + shift)

    left, freedom = squares - (slope * cross).sum(0), counts.sum(0) - (counts > 0).sum(0) - terms
    spread = np.sqrt(left.clip(0) / freedom.clip(1))
    spread[(freedom < 1) | (left < ROUNDING * squares) | (spread < ROUNDING * abs(centre).max(0))] = 0
    centre[:, ~counts.any(0)] = np.nan
    if not spread.any():
        raise DataError("No variable varies once the studies and covariates are accounted for.")
    directions = whitening / np.linalg.norm(whitening, axis=1, keepdims=True) @ vectors
    estimable = (directions**2 * (values <= 1e-8)[:, None]).sum(2).T < 1e-10
    return Scaling(covariate_centre, whitening, centre, slope, spread, np.broadcast_to(estimable, slope.shape))


def _require_rows(data: Studies, sizes: np.ndarray) -> None:
    if (sizes.sum() < len(sizes) + data.design.shape[1] + 2 and sizes.min() > 1) or (len(sizes) == 1 and sizes[0] < 2):
        raise DataError(
            f"There are {sizes.sum()} rows with data, too few for the means of {len(sizes)} studies and "
            f"{data.design.shape[1]} covariate terms. Samples go in rows, and variables in columns."
        )
    if sizes.min() < 2:
        raise DataError(
            f"These studies have fewer than two rows with data: {listing(data.studies[sizes < 2])}. One sample "
            "can't be told apart from its batch. Merge each with a similar study, or leave it out."
        )


def _whitening(data: Studies, centred: np.ndarray, size: np.ndarray) -> np.ndarray:
    """The matrix that decorrelates the covariates. It exists unless they are confounded."""
    terms, spread = data.design.columns, centred.std(0)
    if (fixed := spread <= ROUNDING * size).any():
        raise DataError(
            f"These covariates are constant within every study: {listing(terms[fixed])}. Their effects can't "
            "be told apart from the studies' means. Leave them out."
        )
    values, vectors = np.linalg.eigh((centred / spread).T @ (centred / spread) / len(centred))
    if (null := values < 1e-10).any():
        tied = abs(vectors[:, null]).max(1) > 1e-4
        raise DataError(
            f"These covariates determine one another, given the study: {listing(terms[tied], 10)}. Their "
            "effects can't be told apart. Leave one out, or merge categories."
        )
    return vectors / np.sqrt(values) @ vectors.T / spread[:, None]
