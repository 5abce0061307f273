"""The results of a factor model, labelled and in the data's own units."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from multistudy.base import Fit, NewRows, cached_table
from multistudy.data.columns import Names
from multistudy.data.scaling import Scaling
from multistudy.describing import Description
from multistudy.diagnostics.checks import CONTINUOUS, CheckPlan
from multistudy.factor import draws as drawing
from multistudy.factor.factors import Factors, oriented
from multistudy.factor.rows import Applied, source_of, standardised
from multistudy.inference.factor import EFFECTS, MEANS, SHARED, SPECIFIC, Solution, with_spare_columns
from multistudy.inference.loop import Budget
from multistudy.models import FactorModel

if TYPE_CHECKING:
    from multistudy.diagnostics.idata import Contents
    from multistudy.diagnostics.page import Section


@dataclass(frozen=True, eq=False, repr=False)
class FactorFit(Fit):
    """A fitted factor model.

    Methods that take `new` accept a DataFrame with the training columns. Without it they describe the
    training rows. A study that the fit never saw gets its own means, noise and specific factors from its
    rows in `new`, with all else held fixed. After `transform="log1p"`, `fitted` and `corrected` are back
    on the original scale, and parameters are on the log scale.
    """

    model: FactorModel
    scaling: Scaling
    solution: Solution
    kept: drawing.Draws | None = None  # from a sampler or a file

    @property
    def converged(self) -> bool:
        """Whether the engine stopped by its rule and, for a sampler, whether its chains can be trusted."""
        return self.solution.converged

    @property
    def objective(self) -> pd.Series:
        """The ELBO, or EM's log density, over the last iterations, on the standardised scale."""
        return pd.Series(self.solution.trace, name="objective").rename_axis("iteration")

    def describe(self) -> Description:
        from multistudy.factor.summary import describe

        return describe(self)

    def sections(self) -> list["Section"]:
        from multistudy.factor.report import sections

        return sections(self)

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"loadings": self.loadings} | self.row_tables(None)
        tables |= {"noise": self.noise, "variance_explained": self.variance_explained}
        if self.data.design.shape[1]:
            tables["coefficients"] = self.coefficients
        if self.model.loading_prior.sparse:
            tables["inclusion"] = self.inclusion
        if self.model.counts[1] != 0:
            tables["specific_loadings"] = pd.concat(self.specific_loadings, names=["study"])
        return tables

    def row_tables(self, new: NewRows) -> dict[str, pd.DataFrame]:
        rows = self.applied(new)
        tables = {"scores": rows.scores(), "corrected": rows.corrected()}
        if self.model.counts[1] != 0:
            tables["specific_scores"] = pd.concat(rows.specific_scores(), names=["study"])
        return tables

    # Parameters

    def factors(self, index: int) -> list[Factors]:
        """The oriented factors of each copy of a block, for the tables, the report and `idata`."""
        return self._factors[index]

    @cached_property
    def _factors(self) -> dict[int, list[Factors]]:
        return {index: oriented(self.solution, index) for index in (SHARED, SPECIFIC)}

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
        return self.scaling.census.counts[:, self.scaling.modelled]

    @cached_property
    def standard_noise(self) -> tuple[np.ndarray, np.ndarray]:
        """Standardised noise variances: each study's, and pooled. The pooled stand in where nothing was measured."""
        noise = 1 / np.asarray(self.solution.state.precision)
        pooled = np.average(noise, 0, self.counts)
        return np.where(self.counts > 0, noise, pooled), pooled

    @property
    def noise(self) -> pd.DataFrame:
        """Variable × study: the noise variances."""
        noise = self.scaling.restore(self.standard_noise[0]) * self.scaling.spread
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
        offset = self.scaling.offset(self.scaling.coefficients(self._weights(EFFECTS)[0]), self.data)
        return self._by_variable(
            offset + self.scaling.restore(self._weights(MEANS)[:, 0]), self.data.studies.rename("study")
        )

    @cached_table
    def variance_explained(self) -> pd.DataFrame:
        """Study × source: shares of the variance within each study, over the standardised variables.

        The sources are the covariates, each shared factor, the study's own factors, and noise.
        """
        (shared,), state, gram = self.factors(SHARED), self.solution.state, self.solution.gram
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
        sources["noise"] = (self.counts * self.standard_noise[0]).sum(1)
        table = pd.DataFrame(sources, self.data.studies.rename("study")).rename_axis(columns="source")
        return table.div(table.sum(axis=1), axis=0)

    @property
    def criteria(self) -> pd.Series:
        """Under the flat prior: the maximum log-likelihood, the number of parameters, AIC and BIC."""
        if not self.model.flat:
            raise AttributeError("AIC and BIC need maximum likelihood: fit with prior='flat'.")
        best, size = self.log_density().sum(), self.solution.parameters
        rows = self.scaling.census.informative.sum()
        aic, bic = 2 * size - 2 * best, math.log(rows) * size - 2 * best
        return pd.Series({"log_likelihood": best, "parameters": size, "aic": aic, "bic": bic})

    def intervals(self, name: str, probability: float = 0.9) -> pd.DataFrame:
        """The posterior `mean`, `lower` and `upper` of each entry of a table.

        `name` is "loadings", "specific_loadings", "coefficients", "scores", "means" or "noise".
        """
        from multistudy.factor.intervals import intervals

        return intervals(self, name, probability)

    def covariance(
        self, study: Hashable | None = None, variables: Names = None, probability: float = 0.9
    ) -> pd.DataFrame:
        """The same, for each pair of `variables`: in a study, Σ_s, or with no `study`, the shared part ΦΦ'."""
        from multistudy.factor.intervals import covariance

        return covariance(self, study, variables, probability)

    # Rows

    def applied(self, new: NewRows) -> Applied:
        data = self.data if new is None else self.data.like(new, new_studies=True)
        return Applied(self, data, self.scaling.extended(data))

    def scores(self, new: NewRows = None) -> pd.DataFrame:
        """Row × shared factor: the posterior means. A row of a known study gets the same alone or among others."""
        return self.applied(new).scores()

    def specific_scores(self, new: NewRows = None) -> dict[Hashable, pd.DataFrame]:
        """The same, for each study's rows on its own factors."""
        return self.applied(new).specific_scores()

    def fitted(self, new: NewRows = None) -> pd.DataFrame:
        """The noise-free mean of every cell, which imputes the missing ones."""
        return self.applied(new).fitted()

    def corrected(self, new: NewRows = None) -> pd.DataFrame:
        """The data as if from one average study, or from the data's `reference`. Missing cells stay missing.

        Means move to the size-weighted mean, specific factors and the terms in `remove` are taken out, and
        residuals are rescaled to the pooled noise. The other covariates' effects and shared factors are kept.
        """
        return self.applied(new).corrected()

    def annotate(self, adata: Any, key: str = "multistudy") -> None:
        """Write the results for an AnnData's rows into it.

        They go to `obsm["X_{key}"]`, `varm["{key}_loadings"]` and `layers["{key}_corrected"]`. Variables
        that the fit lacks have loadings of zero, and NaN in the layer.
        """
        from multistudy.factor.annotate import annotate

        annotate(self, adata, key)

    @cached_property
    def predictive_solution(self) -> Solution:
        if self.solution.approximation is None or not self.data.in_memory:
            return self.solution
        with jax.enable_x64(True):
            return with_spare_columns(self.solution, source_of(self.data, self.scaling), Budget(500), self.options.seed)

    def log_density(self, new: NewRows = None) -> pd.Series:
        """The log predictive density of each row as given, with scores and missing cells integrated out.

        After "vi" and "svi" it includes the doubt about the parameters, and factors too weak to be
        reported; the first call fits those. After a sampler it averages over the draws, and after
        "em" it is the density at the estimate.
        """
        return self.applied(new).log_density()

    # NumPyro and ArviZ

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords with which `model.program` describes the standardised training data."""
        return self.solution.arguments(standardised(self.data, self.scaling))

    @cached_property
    def guide(self) -> Callable[..., None]:
        """The plain variational approximation, as a NumPyro guide for `model.program(**arguments)`."""
        if self.solution.approximation is None:
            raise AttributeError(f"{self.method!r} gives draws or a point estimate. Fit with 'vi' for a guide.")
        return self.solution.guide(standardised(self.data, self.scaling))

    @cached_property
    def draws(self) -> drawing.Draws:
        """The parameters of `idata.posterior`, as arrays. After "vi" and "svi", short Gibbs runs make them."""
        return self.kept or (drawing.estimate if self.solution.point else drawing.corrected)(self)

    @cached_property
    def at_hand(self) -> "FactorFit":
        if self.solution.approximation is None or self.options.draws:
            return self
        return replace(self, kept=drawing.estimate(self))

    def contents(self) -> "Contents":
        from multistudy.factor.idata import contents

        return contents(self)

    def check_plan(self, rng: np.random.Generator) -> CheckPlan:
        most = int(np.clip(200 // len(self.data.studies) ** 0.5, 10, 60))
        return CheckPlan(CONTINUOUS, np.sort(rng.permutation(np.flatnonzero(self.modelled))[:most]))

    @property
    def density(self) -> str:
        return "a Normal density"

    @property
    def against_loo(self) -> str | None:
        return "is a point estimate" if self.solution.point else None

    @property
    def modelled(self) -> np.ndarray:
        return self.scaling.modelled

    def prior_draws(self, size: int) -> drawing.Draws:
        return drawing.prior_draws(self, size)

    def simulate(
        self, draw: drawing.Draws, rows: np.ndarray, columns: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return drawing.simulate(self, draw, rows, columns, rng)
