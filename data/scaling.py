"""Standardising the variables, so that no unit or origin can change a fit."""

from dataclasses import dataclass, replace

import numpy as np

from multistudy.data.census import Census, Share, take_census
from multistudy.data.errors import DataError, listing
from multistudy.data.studies import Studies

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
    census: Census
    skew: float  # the variables' median, within studies

    @property
    def modelled(self) -> np.ndarray:
        return self.spread > 0

    @property
    def identified(self) -> np.ndarray:
        """Which of the modelled variables have data on every study's mean and on every effect."""
        return np.vstack([self.census.counts > 0, self.estimable])[:, self.modelled].min(0)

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

    def jacobian(self, data: Studies) -> np.ndarray:
        """What each row's log density loses on the way from the model's scale to the data's own."""
        seen = ~np.isnan(data.x) & self.modelled
        stretch = np.einsum("ij,j->i", seen, np.log(np.where(self.modelled, self.spread, 1.0)))
        return stretch + (data.x.sum(1, where=seen) if data.transform else 0.0)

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


def learn_scaling(data: Studies, share: Share | None = None) -> Scaling:
    """Regress each variable on the studies and covariates, over the rows in which it was observed."""
    share = share or Share()
    census = counts, means, constant, informative, _ = take_census(data, share)
    sizes = np.bincount(data.study[informative], minlength=len(data.studies))
    _require_rows(data, sizes)
    design, (studies, variables) = data.design.to_numpy(), counts.shape
    covariate_centre = data.design[informative].groupby(data.study[informative]).mean().to_numpy(float)
    centred = design - covariate_centre[data.study]
    whitening = _whitening(data, centred[informative], abs(design).max(0))
    v, terms = centred @ whitening, design.shape[1]

    # Complete data have one pattern of observed rows, and so one set of normal equations.
    patterns = 1 if (counts == sizes[:, None]).all() else variables
    gram, v_sums = np.zeros((patterns, terms * terms)), np.zeros((studies, terms, patterns))
    cross, powers, used = np.zeros((terms, variables)), np.zeros((2, variables)), np.zeros(len(v), np.int8)
    for s, rows, x in share.blocks(data):
        missing = np.isnan(x)
        x -= means[s]
        x[missing], used[rows], seen = 0, ~(missing | constant.all(0)).all(1), ~missing[:, :patterns] * 1.0
        gram += seen.T @ (v[rows, :, None] * v[rows, None]).reshape(len(rows), -1)
        v_sums[s] += v[rows].T @ seen
        cross += v[rows].T @ x
        powers += np.einsum("ij,ij->j", x, x), np.einsum("ij,ij,ij->j", x, x, x)
    gram, v_sums, cross, (squares, cubes), used = share.total((gram, v_sums, cross, powers, used), np.add)
    v_means = v_sums / counts[:, None, :patterns].clip(1)
    gram = gram.reshape(patterns, terms, terms) - np.einsum("saj,sbj->jab", v_sums, v_means)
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
    varying, census = spread > 0, census._replace(informative=used > 0)
    skew = np.median(cubes[varying] / squares[varying] * np.sqrt(counts.sum(0)[varying] / squares[varying]))
    estimable = np.broadcast_to(estimable, slope.shape)
    return Scaling(covariate_centre, whitening, centre, slope, spread, estimable, census, float(skew))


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
