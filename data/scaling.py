"""Standardising the variables, so that no unit or origin can change a fit."""

from dataclasses import dataclass, replace

import numpy as np

from multistudy.data.errors import DataError, listing
from multistudy.data.studies import Studies


@dataclass(frozen=True)
class Scaling:
    """x = centre[study] + v @ slope + scale · (standardised x), where v are the whitened covariates.

    `centre` and `slope` are least-squares estimates. The model fits its means and effects on top of
    them, so its wide priors do no harm however far apart the studies lie. Variables with no variation
    are not `modelled`, and standardised arrays leave them out.
    """

    covariate_mean: np.ndarray  # (C,): over all the rows
    covariate_centre: np.ndarray  # (S, C): each study's
    whitening: np.ndarray  # (C, C)
    centre: np.ndarray  # (S, p)
    slope: np.ndarray  # (C, p)
    scale: np.ndarray  # (p,): the standard deviation, pooled within studies, after covariates
    estimable: np.ndarray  # (C, p): whether a term varies apart from the others where a variable was observed
    counts: np.ndarray  # (S, p): the observed cells
    constant: np.ndarray  # (S, p): whether those are all alike
    informative: np.ndarray  # (n,): whether a row has data on a variable that varies
    looks_unlogged: bool
    flat: np.ndarray | None = None  # (S, p): variables that say nothing of a study's scale, and count as missing in it
    population: np.ndarray | None = None  # (S,): under survey weights, each study's share of them
    effective_sizes: np.ndarray | None = None  # (S,): under survey weights, how many rows each study is worth
    levels: np.ndarray | None = None  # (p, L): each ordinal item's answers, rising, and then NaN

    @property
    def modelled(self) -> np.ndarray:
        """Which variables vary, once the studies and covariates are accounted for."""
        return self.scale > 0

    @property
    def identified(self) -> np.ndarray:
        """Which of the modelled variables have data on every study's mean and on every effect."""
        return np.vstack([(self.counts > 0) & ~self.flat_in(np.arange(len(self.counts))), self.estimable])[
            :, self.modelled
        ].min(0)

    def flat_in(self, study: np.ndarray | int) -> np.ndarray:
        """Which variables are set aside as flat in one `study`, or in that of each row."""
        return np.zeros(len(self.scale), bool) if self.flat is None or not self.flat.any() else self.flat[study]

    # Rows

    def covariates(self, data: Studies) -> np.ndarray:
        """The covariates centred within each study, uncorrelated and of unit variance. That decouples their updates."""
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
        x /= np.where(self.modelled, self.scale, 1.0)
        if self.flat is not None and self.flat.any():
            x[self.flat[data.study]] = np.nan
        return x if self.modelled.all() else x[:, self.modelled]

    def log_jacobian(self, data: Studies) -> np.ndarray:
        """What each row's log density gains on the way from the model's scale to the data's own."""
        counted = ~np.isnan(data.x) & self.modelled & ~self.flat_in(data.study)
        total = -np.einsum("ij,j->i", counted, np.log(np.where(self.modelled, self.scale, 1.0)))
        if data.transform.name:
            total += data.log_derivative().sum(1, where=counted)
        return total

    # Parameters

    def widen(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        """Values (…, modelled variables) for all the variables, with `fill` for the others."""
        if self.modelled.all():
            return values
        wide = np.full((*values.shape[:-1], len(self.scale)), fill, values.dtype)
        wide[..., self.modelled] = values
        return wide

    def to_units(self, weights: np.ndarray) -> np.ndarray:
        """Standardised `weights` (…, modelled variables) in the units of all the variables."""
        return self.widen(weights) * self.scale

    def to_standard(self, weights: np.ndarray) -> np.ndarray:
        """`weights` (…, p) in the variables' units, as standardised weights of the modelled ones."""
        return weights[..., self.modelled] / self.scale[self.modelled]

    def coefficients(self, effects: np.ndarray) -> np.ndarray:
        """The model's `effects` (…, C, modelled variables) as effects of the covariates in their own units."""
        return self.whitening @ (self.slope + self.to_units(effects))

    def effects(self, coefficients: np.ndarray) -> np.ndarray:
        """`coefficients` (…, C, p) in the covariates' and the variables' own units, as the model's effects."""
        return self.to_standard(np.linalg.inv(self.whitening) @ coefficients - self.slope)

    def adjusted_centre(self, coefficients: np.ndarray, gains: np.ndarray | None = None) -> np.ndarray:
        """Each study's `centre` (…, S, p), moved to the average covariates of all the rows.

        The `coefficients` are multiplied by any `gains` (…, S, modelled variables).
        """
        move = (self.covariate_mean - self.covariate_centre) @ coefficients
        return self.centre + (move if gains is None else move * self.widen(gains, 1.0))

    def of_variables(self, columns: np.ndarray) -> "Scaling":
        """The scaling of some of the variables."""
        by_variable = "centre", "slope", "scale", "estimable", "counts", "constant"
        flat = None if self.flat is None else self.flat[:, columns]
        levels = None if self.levels is None else self.levels[columns]
        return replace(
            self, flat=flat, levels=levels, **{name: getattr(self, name)[..., columns] for name in by_variable}
        )

    def with_new_studies(self, data: Studies) -> "Scaling":
        """The scaling with a centre for each study of `data` that comes after the known ones. All else stays."""
        design = data.design.to_numpy()
        slope = self.whitening @ self.slope
        centres = [self.centre]
        covariate_centres = [self.covariate_centre]
        for s in range(len(self.centre), len(data.studies)):
            own = (data.study == s) & ~np.isnan(data.x).all(1)
            if own.sum() < 2:
                raise DataError(
                    f"The fit never saw study {str(data.studies[s])!r}; it knows {listing(data.studies[:s])}. A new "
                    "study needs at least two rows with data, as one sample can't be told apart from its batch."
                )
            covariate_centre = design[own].mean(0)
            adjusted = data.x[own] - (design[own] - covariate_centre) @ slope
            counts = (~np.isnan(adjusted)).sum(0)
            known_average = (self.centre + (covariate_centre - self.covariate_centre) @ slope).mean(0)
            centres.append(np.where(counts > 0, np.nansum(adjusted, 0) / counts.clip(1), known_average))
            covariate_centres.append(covariate_centre)
        return replace(self, centre=np.vstack(centres), covariate_centre=np.vstack(covariate_centres))
