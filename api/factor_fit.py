"""The results of a factor model, labelled and in the data's own units."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from multistudy.data import DataError
from multistudy.data.columns import Names
from multistudy.diagnostics.factor import intervals, summary, tables
from multistudy.diagnostics.factor.cells.ordinal import OrdinalResult
from multistudy.diagnostics.factor.effects import Contrast, effects_table
from multistudy.diagnostics.factor.orientation import Factors
from multistudy.diagnostics.factor.rows import study_means, study_noise
from multistudy.diagnostics.summary import Description
from multistudy.factor_rows import FactorRows
from multistudy.inference.factor.guide import Guide

if TYPE_CHECKING:
    from multistudy.diagnostics.report.page import Section


class FactorFit(FactorRows):
    """A fitted `FactorRegression` or `MultiStudyFactors`.

    After a `transform`, `fitted` and `corrected` are back on the original scale, and parameters are on the log scale.

    Examples
    --------
    Correct a batch that the fit never saw:

    >>> import multistudy as ms
    >>> frame = ms.datasets.bladder().to_frame()
    >>> later = frame["batch"] == "1"
    >>> fit = ms.fit(ms.FactorRegression(factors=3), ms.Studies(frame[~later], "batch", "cancer"))
    >>> fit.corrected(frame[later]).shape
    (11, 500)
    >>> list(fit.variance_explained.columns[:2])
    ['covariates', 'F1']
    """

    # Parameters

    @property
    def loadings(self) -> pd.DataFrame:
        """Variable × shared factor, in the data's units: the factors that the data pin down, strongest first.

        Under a spike-and-slab prior, a loading that is not selected is 0. Under others, factors are varimax-rotated.
        """
        return self._loadings(self._result.shared)

    @property
    def standardised_loadings(self) -> pd.DataFrame:
        """`loadings` in each variable's standard deviations within the studies, as the figures draw them."""
        return self._by_variable(self._result.scaling.widen(self._result.shared.selected), self._result.shared.names)

    @property
    def reliability(self) -> pd.Series:
        """By shared factor: the congruence, up to 1, to expect with the loadings of a fit to another such sample."""
        return pd.Series(self._result.reliability, self._result.shared.names, name="reliability", copy=True)

    @property
    def factor_correlations(self) -> pd.DataFrame:
        """Shared factor × shared factor. It is the identity unless a sparse prior learned it, or `oblique` is set."""
        names = self._result.shared.names
        return pd.DataFrame(self._result.factor_correlations, names, names.rename("other_factor"), copy=True)

    @property
    def specific_loadings(self) -> dict[Hashable, pd.DataFrame]:
        """For each study, a table of variable × that study's own factors, oriented as `loadings` are."""
        return dict(zip(self.data.studies, map(self._loadings, self._result.specific), strict=True))

    @property
    def inclusion(self) -> pd.DataFrame:
        """Variable × shared factor: the probability that a loading is in the slab of a spike-and-slab prior."""
        return self._inclusion(self._result.shared)

    @property
    def specific_inclusion(self) -> dict[Hashable, pd.DataFrame]:
        """For each study, variable × its own factors: the probability that a loading is in the slab."""
        return dict(zip(self.data.studies, map(self._inclusion, self._result.specific), strict=True))

    @property
    def means(self) -> pd.DataFrame:
        """Variable × study: the means, with the covariates at their average over all the rows."""
        means = study_means(self._result.posterior, self._result.scaling)
        return self._by_variable(means, self.data.studies.rename("study"))

    @property
    def noise(self) -> pd.DataFrame:
        """Variable × study: the noise variances."""
        noise = study_noise(self._result.posterior, self._result.scaling)
        return self._by_variable(noise, self.data.studies.rename("study"))

    @property
    def coefficients(self) -> pd.DataFrame:
        """Variable × covariate term: the effect of one unit, or of a level against the first. NaN if unknowable."""
        return self._by_variable(self._result.coefficients, self.data.design.columns.rename("covariate"))

    @property
    def thresholds(self) -> pd.DataFrame:
        """Item × threshold, under `likelihood="ordinal"`: the latent values at which the answer rises by a level."""
        if not isinstance(self._result, OrdinalResult):
            raise AttributeError("Only likelihood='ordinal' has thresholds.")
        thresholds = self._result.thresholds
        return self._by_variable(thresholds, pd.RangeIndex(1, 1 + len(thresholds), name="threshold"))

    @property
    def factor_means(self) -> pd.DataFrame:
        """Study × shared factor, under `composition="differs"`: the mean scores that correction keeps.

        They average zero over the rows. `intervals("factor_means")` says how well they are known.
        """
        if self.model.composition != "differs":
            raise AttributeError("Studies have their own factor means only under composition='differs'.")
        return pd.DataFrame(self._result.factor_means, self.data.studies.rename("study"), self._result.shared.names)

    @property
    def outliers(self) -> pd.DataFrame:
        """The `id`, `variable` and `score` of each training row or cell that was left out of the fit.

        For a whole row, `variable` is missing and `score` is its noise over the usual. For a cell, `score` is its
        distance from what the row's other cells predict, in standard deviations. All stay in the corrected data.
        """
        safeguards = self._result.safeguards
        if not self.model.is_normal:
            raise AttributeError(f"likelihood={self.model.likelihood!r} doesn't look for outliers.")
        if safeguards is None:
            raise AttributeError("A plain fit doesn't look for outliers. Fit without plain=True, 'flat' or a preset.")
        if safeguards.rows is None:
            raise DataError("For `outliers` you need the training rows, and this fit was saved without them.")
        return tables.outlier_table(self.data, safeguards.rows.outliers)

    def effects(self, contrast: Contrast = None, probability: float = 0.9) -> pd.DataFrame:
        """Test each covariate's effect on each variable, allowing for the studies and the factors.

        Use this in place of tests on the corrected data, which overstate the evidence if the design is unbalanced.

        Parameters
        ----------
        contrast : str or dict, optional
            One combination of the columns of `coefficients`, such as "stage[T.3] - stage[T.2]" or
            {"stage[T.3]": 1, "stage[T.2]": -1}. By default, each term that correction keeps.
        probability : float
            What each interval holds.

        Returns
        -------
        DataFrame
            The `variable`, `term`, `estimate`, `sd`, `lower`, `upper` and `q_value`. The q-value is the least false
            discovery rate, over the variables, at which an effect of that term counts as found.

        Examples
        --------
        >>> import multistudy as ms
        >>> fit = ms.fit(ms.FactorRegression(factors=3), ms.datasets.bladder())
        >>> table = fit.effects("cancer[T.Cancer] - cancer[T.Normal]")
        >>> bool((table["q_value"] < 0.05).sum() > 100)
        True
        """
        return effects_table(self._result, contrast, probability)

    @property
    def variance_explained(self) -> pd.DataFrame:
        """Study × source: shares of the variance within each study, over the standardised variables.

        The sources are the covariates, each shared factor, any background, the study's own factors, and noise.
        """
        return tables.variance_explained(self._result)

    @property
    def criteria(self) -> pd.Series:
        """Under the flat prior: the maximum `log_likelihood`, the number of `parameters`, `aic` and `bic`."""
        if not self.model.flat:
            raise AttributeError("AIC and BIC need maximum likelihood: fit with prior='flat'.")
        return tables.information_criteria(self._result)

    @property
    def objective(self) -> pd.Series:
        """The ELBO, or EM's log density, at each iteration since the numbers of factors were settled.

        It is that of the standardised data.
        """
        return pd.Series(self._result.posterior.stats.objective, name="objective", copy=True).rename_axis("iteration")

    def intervals(self, name: str, probability: float = 0.9) -> pd.DataFrame:
        """Equal-tailed posterior intervals for the entries of a table.

        After "vi" and "svi" they come from short Gibbs runs, which are made on first use.

        Parameters
        ----------
        name : {"loadings", "specific_loadings", "coefficients", "scores", "means", "noise", "factor_means"}
            The table.
        probability : float
            What each interval holds.

        Returns
        -------
        DataFrame
            The `mean`, `lower` and `upper` of each entry. They are NaN where no data inform it.
        """
        return intervals.intervals(self._result, name, probability)

    def covariance(
        self, study: Hashable | None = None, variables: Names = None, probability: float = 0.9
    ) -> pd.DataFrame:
        """The model's covariances, with equal-tailed posterior intervals.

        Parameters
        ----------
        study : label, optional
            A study, for its whole covariance Σ_s. By default, the part ΦΦ' that all studies share.
        variables : list, optional
            Up to 2,000 variables. By default, all of them.
        probability : float
            What each interval holds.

        Returns
        -------
        DataFrame
            The `mean`, `lower` and `upper` for each pair `a`, `b` of variables.
        """
        return intervals.covariance(self._result, study, variables, probability)

    # NumPyro

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords with which `model.program` describes the standardised training data.

        Set `x` to None to simulate.
        """
        result = self._result
        result.require_rows("`arguments`")
        constants: dict[str, Any] = {
            "structure": result.posterior.structure,
            "batch_prior": result.posterior.batch_prior,
        }
        if result.posterior.selects_afterwards:
            constants["dense"] = True
        return constants | result.program_arguments()

    @property
    def guide(self) -> Callable[..., None]:
        """After "vi" or "svi", the mean-field approximation as a NumPyro guide for `model.program(**arguments)`."""
        result = self._result
        if result.posterior.variational is None:
            raise AttributeError(f"{self.method!r} gives draws or a point estimate. Fit with 'vi' for a guide.")
        if not self.model.is_normal:
            raise AttributeError(f"likelihood={self.model.likelihood!r} has no guide. Use `draws`.")
        result.require_rows("`guide`")
        return Guide(result.fitted_model, result.posterior, result.source().whole())

    # Labels

    def _by_variable(self, values: np.ndarray, columns: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(values.T, self.data.variables.rename("variable"), columns, copy=True)

    def _loadings(self, factors: Factors) -> pd.DataFrame:
        return self._by_variable(self._result.scaling.to_units(factors.selected), factors.names)

    def _inclusion(self, factors: Factors) -> pd.DataFrame:
        if not self.model.loading_prior.sparse:
            raise AttributeError("Only spike-and-slab priors, such as 'mom', give inclusion probabilities.")
        return self._by_variable(self._result.scaling.widen(factors.inclusion), factors.names)

    def _describe(self) -> Description:
        return summary.describe(self._result)

    def _sections(self) -> list["Section"]:
        from multistudy.diagnostics.factor.report import sections

        return sections(self._result)

    def _tables(self) -> dict[str, pd.DataFrame]:
        named = {"loadings": self.loadings} | self._tables_of(self._predict(None))
        named |= {"standardised_loadings": self.standardised_loadings, "reliability": self.reliability.to_frame()}
        named |= {"factor_correlations": self.factor_correlations}
        named |= {"noise": self.noise, "variance_explained": self.variance_explained}
        if self.data.design.shape[1]:
            named["coefficients"] = self.coefficients
            named["effects"] = self.effects().set_index(["variable", "term"])
        if self._result.safeguards is not None:
            named["outliers"] = self.outliers.set_index("id")
        if self.model.likelihood == "ordinal":
            named["thresholds"] = self.thresholds
        if self.model.composition == "differs":
            named["factor_means"] = self.factor_means
        if self.model.loading_prior.sparse:
            named["inclusion"] = self.inclusion
        if self.model.ranks[1] != 0:
            named["specific_loadings"] = pd.concat(self.specific_loadings, names=["study"])
        return named
