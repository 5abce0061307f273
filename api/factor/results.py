"""The results of a factor model, labelled and in the data's own units."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from ..base import Description, Fit, NewRows, cached_table
from ..data import Studies
from ..data.scaling import Scaling
from ..diagnostics.align import orientation
from ..inference.factor import EFFECTS, MEANS, SHARED, SPECIFIC, Solution, Table, with_spare_columns
from ..inference.loop import Budget
from ..models import FactorModel

if TYPE_CHECKING:
    from xarray import DataTree

    from ..diagnostics.page import Section


def standardised(data: Studies, scaling: Scaling) -> Table:
    return Table(scaling.standardise(data), data.study, scaling.covariates(data))


class Factors(NamedTuple):
    """One copy of a block of loadings, oriented for reading, on the standardised scale."""

    names: pd.Index
    turn: np.ndarray  # (factor, K): from the engine's columns to these
    mean: np.ndarray  # (factor, p): the posterior mean
    inclusion: np.ndarray  # (factor, p); all ones under a dense prior

    @property
    def selected(self) -> np.ndarray:
        return np.where(self.inclusion > 0.5, self.mean, 0.0)


@dataclass(frozen=True, eq=False, repr=False)
class FactorFit(Fit):
    """A fitted factor model.

    Methods that take `new` accept a DataFrame with the training columns, whose rows belong to studies
    that the fit has seen. Without it they describe the training rows. After `transform="log1p"`,
    `fitted` and `corrected` are back on the original scale, and parameters are on the log scale.
    """

    model: FactorModel
    scaling: Scaling
    solution: Solution

    @property
    def converged(self) -> bool:
        """Whether the engine stopped by its rule, and not at `max_iterations`."""
        return self.solution.converged

    @property
    def objective(self) -> pd.Series:
        """The ELBO, or EM's log density, over the last iterations, on the standardised scale."""
        return pd.Series(self.solution.trace, name="objective").rename_axis("iteration")

    def describe(self) -> Description:
        from .summary import describe

        return describe(self)

    def sections(self) -> list["Section"]:
        from .report import sections

        return sections(self)

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"loadings": self.loadings, "scores": self.scores(), "corrected": self.corrected()}
        tables |= {"noise": self.noise, "variance_explained": self.variance_explained}
        if self.data.design.shape[1]:
            tables["coefficients"] = self.coefficients
        if self.model.loading_prior.sparse:
            tables["inclusion"] = self.inclusion
        if self.model.counts[1] != 0:
            tables["specific_loadings"] = pd.concat(self.specific_loadings, names=["study"])
            tables["specific_scores"] = pd.concat(self.specific_scores(), names=["study"])
        return tables

    # Parameters

    def factors(self, index: int) -> list[Factors]:
        """The oriented factors of each copy of a block, for the tables, the report and `idata`."""
        return self._factors[index]

    @cached_property
    def _factors(self) -> dict[int, list[Factors]]:
        sparse = self.model.loading_prior.sparse
        result: dict[int, list[Factors]] = {}
        for index, letter in (SHARED, "F"), (SPECIFIC, "S"):
            block = self.solution.state.blocks[index]
            result[index] = copies = []
            for mean, inclusion in zip(block.columns(), self.solution.inclusion(index), strict=True):
                turn = orientation(mean * (inclusion > 0.5), rotate=not sparse)
                copies.append(
                    Factors(
                        pd.Index([f"{letter}{k + 1}" for k in range(len(mean))], dtype=str, name="factor"),
                        turn @ np.eye(len(mean), block.mean.shape[1]),
                        turn @ mean,
                        abs(turn) @ inclusion if sparse else inclusion,
                    )
                )
        return result

    def _by_variable(self, values: np.ndarray, columns: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(values.T, self.data.variables.rename("variable"), columns)

    def _by_study(self, table: Callable[[Factors], pd.DataFrame]) -> dict[Hashable, pd.DataFrame]:
        return dict(zip(self.data.studies, map(table, self.factors(SPECIFIC)), strict=True))

    def _loadings(self, factors: Factors) -> pd.DataFrame:
        return self._by_variable(self.scaling.restore(factors.selected), factors.names)

    def _inclusion(self, factors: Factors) -> pd.DataFrame:
        if not self.model.loading_prior.sparse:
            raise AttributeError("Only spike-and-slab priors, such as 'mom', give inclusion probabilities.")
        return self._by_variable(self.scaling.widen(factors.inclusion), factors.names)

    @property
    def loadings(self) -> pd.DataFrame:
        """Variable × shared factor. Spike-and-slab: 0 where not selected. Other priors: varimax-rotated."""
        return self._loadings(self.factors(SHARED)[0])

    @property
    def specific_loadings(self) -> dict[Hashable, pd.DataFrame]:
        """The same, for each study's own factors."""
        return self._by_study(self._loadings)

    @property
    def inclusion(self) -> pd.DataFrame:
        """Variable × shared factor: the probability that a loading is in the slab."""
        return self._inclusion(self.factors(SHARED)[0])

    @property
    def specific_inclusion(self) -> dict[Hashable, pd.DataFrame]:
        """The same, for each study's own factors."""
        return self._by_study(self._inclusion)

    @cached_property
    def counts(self) -> np.ndarray:
        """The observed cells of each study and modelled variable."""
        observed = ~np.isnan(self.data.x)
        counts = [observed[self.data.study == s].sum(0) for s in range(len(self.data.studies))]
        return np.stack(counts)[:, self.scaling.modelled]

    @cached_property
    def _noise(self) -> tuple[np.ndarray, np.ndarray]:
        """Standardised noise variances: each study's, and pooled. The pooled stand in where nothing was measured."""
        noise = 1 / np.asarray(self.solution.state.precision)
        pooled = np.average(noise, 0, self.counts)
        return np.where(self.counts > 0, noise, pooled), pooled

    @property
    def noise(self) -> pd.DataFrame:
        """Variable × study: the noise variances."""
        noise = self.scaling.restore(self._noise[0]) * self.scaling.spread
        return self._by_variable(noise, self.data.studies.rename("study"))

    def _weights(self, index: int) -> np.ndarray:
        return np.asarray(self.solution.state.blocks[index].mean)

    @property
    def coefficients(self) -> pd.DataFrame:
        """Variable × covariate term: the effect of one unit, or of a level against the first. NaN if unknowable."""
        effects = np.where(self.scaling.estimable, self.scaling.coefficients(self._weights(EFFECTS)[0]), np.nan)
        return self._by_variable(effects, self.data.design.columns.rename("covariate"))

    @property
    def means(self) -> pd.DataFrame:
        """Variable × study: the means, with the covariates at their average over all rows."""
        means = self.scaling.means(self._weights(MEANS)[:, 0], self._weights(EFFECTS)[0], self.data)
        return self._by_variable(means, self.data.studies.rename("study"))

    @cached_table
    def variance_explained(self) -> pd.DataFrame:
        """Study × source: shares of the variance within each study, over the standardised variables.

        The sources are the covariates, each shared factor, the study's own factors, and noise.
        """
        (shared,), state, gram = self.factors(SHARED), self.solution.state, self.solution.step.moments.gram
        spans, seen = state.spans, self.counts / gram[:, :1, 0]

        def variance(index: int, weights: np.ndarray) -> np.ndarray:
            return (gram[:, spans[index], spans[index]] @ weights * weights * seen[:, None]).sum((1, 2))

        sources = {}
        if len(self.coefficients.columns):
            slope = self.scaling.slope[:, self.scaling.modelled] / self.scaling.spread[self.scaling.modelled]
            sources["covariates"] = variance(EFFECTS, slope + self._weights(EFFECTS))
        energy = (shared.turn @ gram[:, spans[SHARED], spans[SHARED]] * shared.turn).sum(2)
        sources |= dict(zip(shared.names, (energy * (seen @ (shared.mean**2).T)).T, strict=True))
        if self.model.counts[1] != 0:
            sources["specific"] = variance(SPECIFIC, self._weights(SPECIFIC))
        sources["noise"] = (self.counts * self._noise[0]).sum(1)
        table = pd.DataFrame(sources, self.data.studies.rename("study")).rename_axis(columns="source")
        return table.div(table.sum(axis=1), axis=0)

    @property
    def criteria(self) -> pd.Series:
        """Under the flat prior: the maximum log-likelihood, the number of parameters, AIC and BIC."""
        if not self.model.flat:
            raise AttributeError("AIC and BIC need maximum likelihood: fit with prior='flat'.")
        best, size = self.log_density().sum(), self.solution.parameters
        rows = (~np.isnan(self.data.x)).any(1).sum()
        aic, bic = 2 * size - 2 * best, math.log(rows) * size - 2 * best
        return pd.Series({"log_likelihood": best, "parameters": size, "aic": aic, "bic": bic})

    # Rows

    def _rows(self, new: NewRows) -> tuple[Studies, Table]:
        data = self.data if new is None else self.data.like(new)
        return data, standardised(data, self.scaling)

    def _split_scores(self, table: Table) -> list[np.ndarray]:
        return np.split(self.solution.scores(table), [self._weights(SHARED).shape[1]], axis=1)

    def scores(self, new: NewRows = None) -> pd.DataFrame:
        """Row × shared factor: the posterior means. A row gets the same alone or among others."""
        (data, table), (shared,) = self._rows(new), self.factors(SHARED)
        return pd.DataFrame(self._split_scores(table)[0] @ shared.turn.T, data.index, shared.names)

    def specific_scores(self, new: NewRows = None) -> dict[Hashable, pd.DataFrame]:
        """The same, for each study's rows on its own factors."""
        data, table = self._rows(new)
        scores = self._split_scores(table)[1]
        return {
            label: pd.DataFrame(scores[data.study == s] @ own.turn.T, data.index[data.study == s], own.names)
            for s, (label, own) in enumerate(zip(data.studies, self.factors(SPECIFIC), strict=True))
        }

    def _signal(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """The part of each standardised cell that covariates and factors explain, and the specific factors' part."""
        shared, specific = self._split_scores(table)
        own = np.zeros(table.x.shape)
        for s, factors in enumerate(self.factors(SPECIFIC)):
            if len(factors.names):
                own[table.study == s] = specific[table.study == s] @ factors.turn.T @ factors.selected
        (factors,) = self.factors(SHARED)
        return table.covariates @ self._weights(EFFECTS)[0] + shared @ factors.turn.T @ factors.selected + own, own

    def _cells(self, values: np.ndarray, data: Studies) -> pd.DataFrame:
        return pd.DataFrame(
            np.expm1(values.clip(0)) if data.transform else values, data.index, data.variables, copy=False
        )

    def fitted(self, new: NewRows = None) -> pd.DataFrame:
        """The noise-free mean of every cell, which imputes the missing ones."""
        data, table = self._rows(new)
        mean = self._weights(MEANS)[data.study, 0] + self._signal(table)[0]
        return self._cells(self.scaling.baseline(data) + self.scaling.restore(mean), data)

    def corrected(self, new: NewRows = None) -> pd.DataFrame:
        """The data as if from one average study. Missing cells stay missing.

        Means move to the size-weighted mean, specific factors are removed, and residuals are
        rescaled to the pooled noise. Covariate effects and shared factors are kept.
        """
        (data, table), (noise, pooled) = self._rows(new), self._noise
        signal, own = self._signal(table)
        residual = table.x - self._weights(MEANS)[data.study, 0] - signal
        removed = own + residual * (1 - np.sqrt(pooled / noise))[data.study]
        means = self.means.to_numpy().T
        shift = means - np.average(means, 0, self.data.sizes)
        return self._cells(data.x - shift[data.study] - self.scaling.restore(removed), data)

    @cached_property
    def _predictive(self) -> Solution:
        if self.solution.point:
            return self.solution
        with jax.enable_x64(True):
            return with_spare_columns(self.solution, self._rows(None)[1], Budget(500), self.seed)

    def log_density(self, new: NewRows = None) -> pd.Series:
        """The log predictive density of each row as given, with scores and missing cells integrated out.

        After "vi" and "svi" it includes the doubt about the parameters, and factors too weak to be
        reported; the first call fits those. After "em" it is the density at the estimate.
        """
        (data, table), modelled = self._rows(new), self.scaling.modelled
        stretch = np.log(self.scaling.spread[modelled]) + (data.x[:, modelled] if data.transform else 0.0)
        jacobian = np.where(np.isnan(table.x), 0.0, stretch).sum(1)
        return pd.Series(self._predictive.log_density(table) - jacobian, data.index, name="log_density")

    # NumPyro and ArviZ

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords with which `model.program` describes the standardised training data."""
        return self.solution.arguments(self._rows(None)[1])

    @cached_property
    def guide(self) -> Callable[..., None]:
        """The variational approximation, as a NumPyro guide for `model.program(**arguments)`."""
        if self.solution.point:
            raise AttributeError("'em' gives a point estimate. Fit with 'vi' for a guide.")
        return self.solution.guide(self._rows(None)[1])

    @cached_property
    def idata(self) -> "DataTree":
        """Draws from the guide, or EM's one estimate, with the data, for ArviZ."""
        from .draws import to_idata

        return to_idata(self)
