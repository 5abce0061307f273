"""What a factor fit says about rows, labelled and in the data's own units."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from multistudy.annotate import annotate
from multistudy.base import Fit, NewRows
from multistudy.diagnostics.factor import tables
from multistudy.diagnostics.factor.correction import ScreenedPrediction
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.rows import Prediction


class FactorRows(Fit):
    """The methods of `FactorFit` that take rows: the training rows, or new ones."""

    _result: FactorResult

    def scores(self, new: NewRows = None, background: bool = False) -> pd.DataFrame:
        """The posterior mean of each row's scores on the shared factors, corrected to the average study's scale.

        Parameters
        ----------
        new : DataFrame, AnnData or Studies, optional
            Rows with the training columns; by default, the training rows. A row of a known study
            gets the same scores alone or among others. A new study is first fitted to its rows here.
        background : bool, default False
            Whether to add the background's scores, as B1, B2, …. Together they help to predict or to cluster, but
            no one of them has a meaning.

        Returns
        -------
        DataFrame
            Row × shared factor.
        """
        return self._scores(self._predict(new), background)

    def specific_scores(self, new: NewRows = None) -> dict[Hashable, pd.DataFrame]:
        """The posterior mean of each row's scores on its study's own factors.

        Parameters
        ----------
        new : DataFrame, AnnData or Studies, optional
            Rows with the training columns; by default, the training rows. A new study gets its own factors.

        Returns
        -------
        dict of DataFrame
            For each study that has rows, row × that study's factors.
        """
        return _specific_scores(self._predict(new))

    def fitted(self, new: NewRows = None) -> pd.DataFrame:
        """The noise-free mean of every cell, which imputes the missing ones.

        Parameters
        ----------
        new : DataFrame, AnnData or Studies, optional
            Rows with the training columns; by default, the training rows.

        Returns
        -------
        DataFrame
            Row × variable, in the data's own units.
        """
        prediction = self._predict(new)
        return _cells(prediction, prediction.data.at_own_depths(prediction.in_units(prediction.fitted())))

    def corrected(self, new: NewRows = None) -> pd.DataFrame:
        """The data without their batch effects, as if from one average study or from the data's `reference`.

        Means move to the size-weighted mean, and specific factors and the terms in `remove` are taken out. The other
        covariates' effects, the shared factors and the residuals are kept, at the average study's scale. A plain fit
        rescales only the residuals. To test a covariate, use `effects`, not these data.

        Parameters
        ----------
        new : DataFrame, AnnData or Studies, optional
            Rows with the training columns; by default, the training rows. A study that the fit never saw
            gets its own means, scales and specific factors from its rows here, with all else held fixed.

        Returns
        -------
        DataFrame
            Row × variable, in the data's own units. Missing cells stay missing.
        """
        prediction = self._predict(new)
        return _corrected(prediction)

    def log_density(self, new: NewRows = None) -> pd.Series:
        """The log predictive density of each row, with its scores and missing cells integrated out.

        After "vi" and "svi" it includes the parameters' variances, and factors too weak to be reported;
        the first call fits those. After a sampler it averages over the draws, and after "em" it is the
        density at the estimate.

        Parameters
        ----------
        new : DataFrame, AnnData or Studies, optional
            Rows with the training columns; by default, the training rows.

        Returns
        -------
        Series
            One value for each row, in the data's own units.
        """
        return super().log_density(new)

    def annotate(self, adata: Any, key: str = "multistudy") -> None:
        """Write the results for an AnnData's rows into it, where scanpy looks for them.

        Parameters
        ----------
        adata : AnnData
            Rows with the training columns. Variables that the fit lacks get loadings of zero, and NaN in the layer.
        key : str
            The results go to `obsm["X_{key}"]`, `varm["{key}_loadings"]`, `layers["{key}_corrected"]` and `uns[key]`.
            The first is an embedding: the scores with the background's, each times its standardised loadings' length.
        """
        annotate(self._result, adata, key)

    def _predict(self, new: NewRows) -> Prediction:
        return self._result.predict(self._result.read(new))

    def _scores(self, prediction: Prediction, background: bool = False) -> pd.DataFrame:
        names = self._result.shared.all_names if background else self._result.shared.names
        return pd.DataFrame(prediction.scores(background), prediction.data.index, names)

    def _row_tables(self, new: NewRows) -> dict[str, pd.DataFrame]:
        prediction = self._predict(new)
        log_density = pd.DataFrame({"log_density": self._result.density_of(prediction)}, prediction.data.index)
        named = self._tables_of(prediction) | {"log_density": log_density}
        if isinstance(prediction, ScreenedPrediction):
            named["outliers"] = tables.outlier_table(prediction.data, prediction.screened()[0]).set_index("id")
        return named

    def _tables_of(self, prediction: Prediction) -> dict[str, pd.DataFrame]:
        named = {"scores": self._scores(prediction), "corrected": _corrected(prediction)}
        if self.model.ranks[1] != 0:
            named["specific_scores"] = pd.concat(_specific_scores(prediction), names=["study"])
        return named


def _cells(prediction: Prediction, values: np.ndarray) -> pd.DataFrame:
    data = prediction.data
    return pd.DataFrame(values, data.index, data.variables, copy=False)


def _corrected(prediction: Prediction) -> pd.DataFrame:
    table = _cells(prediction, prediction.in_units(prediction.corrected()))
    return (
        table.astype(int) if prediction.result.model.likelihood == "counts" and table.notna().all(axis=None) else table
    )


def _specific_scores(prediction: Prediction) -> dict[Hashable, pd.DataFrame]:
    data = prediction.data
    return {
        data.studies[study]: pd.DataFrame(scores, data.index[data.study == study], factors.names)
        for study, factors, scores in prediction.specific_scores()
    }
