"""The factor models as a scikit-learn transformer. It needs `pip install 'multistudy[sklearn]'`."""

from dataclasses import fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from multistudy.data import Studies
from multistudy.data.columns import find
from multistudy.data.missing import Missing
from multistudy.fitting import fit
from multistudy.models import FactorModel, FactorRegression

STUDY = "study"


class FactorTransformer(TransformerMixin, BaseEstimator):
    """Factor scores or batch-corrected data, for pipelines and cross-validation.

    `study` and `covariates` are metadata of `fit` and `transform`. With metadata routing on, both are requested, so
    `cross_validate(pipeline, X, y, params={"study": labels})` is enough. Never give the outcome as a covariate:
    `transform` would then see it.

    Parameters
    ----------
    model : FactorRegression or MultiStudyFactors, optional
        By default, `FactorRegression()`. A grid search can set its fields, as in `model__factors`.
    output : {"scores", "corrected"}, default "scores"
        What `transform` returns. The scores include those of any background, so that a later step loses nothing.
    method : str, optional
        The engine, as in `multistudy.fit`.
    seed : int, default 0
        For everything that is random.
    missing : list, optional
        Values that mean missing, as in `multistudy.Studies`.

    Attributes
    ----------
    fit_ : FactorFit
        The fitted model.
    covariate_names_ : list or None
        The names of the covariates, if `fit` got them as a table with names.

    Examples
    --------
    >>> import multistudy as ms
    >>> from multistudy.sklearn import FactorTransformer
    >>> frame = ms.datasets.bladder().to_frame()
    >>> transformer = FactorTransformer(ms.FactorRegression(factors=3), output="corrected")
    >>> transformer.fit_transform(frame.iloc[:, 2:], study=frame["batch"]).shape
    (57, 500)
    """

    __metadata_request__fit = {"study": True, "covariates": True}  # noqa: RUF012
    __metadata_request__transform = {"study": True, "covariates": True}  # noqa: RUF012

    def __init__(
        self,
        model: FactorModel | None = None,
        output: str = "scores",
        method: str | None = None,
        seed: int = 0,
        missing: Missing = None,
    ) -> None:
        self.model = model
        self.output = output
        self.method = method
        self.seed = seed
        self.missing = missing

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters by name. With `deep`, they include the model's fields, such as `model__factors`."""
        params = super().get_params(deep=False)
        return params | _nested_fields(self.model or FactorRegression(), "model__") if deep else params

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name, and return the transformer. A model is immutable, so a field gives a new model."""
        of_model = {
            name.removeprefix("model__"): params.pop(name) for name in list(params) if name.startswith("model__")
        }
        super().set_params(**params)
        if of_model:
            self.model = _with_fields(self.model or FactorRegression(), of_model)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any = None, study: Any = None, covariates: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array or DataFrame of shape (rows, variables)
            The variables, with NaN where missing.
        y : ignored
            Accepted for scikit-learn's sake.
        study : array of shape (rows,), optional
            Each row's study or batch.
        covariates : array or DataFrame of shape (rows, covariates), optional
            Covariates whose effects are kept.

        Returns
        -------
        FactorTransformer
            This transformer, fitted.
        """
        if self.output not in ("scores", "corrected"):
            raise ValueError(f"output must be 'scores' or 'corrected', not {self.output!r}.")
        self.covariate_names_ = _names_of(covariates)
        frame = self._frame(X, study, covariates, reset=True)
        variables = frame.columns[: self.n_features_in_]
        terms = frame.columns[self.n_features_in_ + (study is not None) :]
        data = Studies(frame, None if study is None else STUDY, terms, variables, missing=self.missing)
        self.fit_ = fit(self.model or FactorRegression(), data, self.method, seed=self.seed)
        return self

    def transform(self, X: Any, study: Any = None, covariates: Any = None) -> np.ndarray:
        """Score or correct rows, even those of studies that `fit` never saw.

        Parameters
        ----------
        X : array or DataFrame of shape (rows, variables)
            The variables. A DataFrame's columns are matched by name, if those in `fit` had names.
        study : array of shape (rows,), optional
            Each row's study or batch, if `fit` had them.
        covariates : array or DataFrame of shape (rows, covariates), optional
            The covariates that `fit` had, matched like the variables.

        Returns
        -------
        ndarray
            The scores, (rows, factors), or the corrected data, (rows, variables).
        """
        check_is_fitted(self)
        if (study is None) != (self.fit_.data.study_column is None):
            raise ValueError(
                "Pass `study` to both fit and transform, or to neither. In a Pipeline, that needs "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        names = getattr(self, "feature_names_in_", None)
        if isinstance(X, pd.DataFrame) and names is not None and sorted(map(str, X.columns)) == sorted(names):
            X = X[names]
        if self.covariate_names_ is not None and _names_of(covariates) is not None:
            covariates = pd.DataFrame(covariates)
            covariates = covariates[find(covariates.columns, self.covariate_names_, "covariate")]
        frame = self._frame(X, study, covariates, reset=False)
        expected = len(self.fit_.data.terms.levels)
        if frame.shape[1] != self.n_features_in_ + (study is not None) + expected:
            raise ValueError(f"Pass as many `covariates` to transform as to fit, which had {expected}.")
        table = self.fit_.scores(frame, background=True) if self.output == "scores" else self.fit_.corrected(frame)
        return table.to_numpy(copy=True)

    def fit_transform(self, X: Any, y: Any = None, study: Any = None, covariates: Any = None) -> np.ndarray:
        """Fit the model to `X`, with each row's `study` and `covariates`, and return its scores or corrected data."""
        return self.fit(X, y, study, covariates).transform(X, study, covariates)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns that `transform` returns: those of the factors, or of the variables."""
        check_is_fitted(self)
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        return self.fit_._result.shared.all_names.to_numpy(object) if self.output == "scores" else names

    def _frame(self, X: Any, study: Any, covariates: Any, reset: bool) -> pd.DataFrame:
        """One table of it all. Its variables and covariates are numbered, so that no two names can clash."""
        checks = {"dtype": float, "ensure_all_finite": "allow-nan", "ensure_min_samples": 3 if reset else 1}
        parts = [pd.DataFrame(validate_data(self, X, reset=reset, **checks))]
        if study is not None:
            parts.append(pd.Series(study).rename(STUDY).to_frame())
        if covariates is not None:
            table = pd.DataFrame(covariates).infer_objects()
            parts.append(table.set_axis([f"covariate {i}" for i in range(table.shape[1])], axis=1))
        if any(len(part) != len(parts[0]) for part in parts):
            raise ValueError("`study` and `covariates` must have one entry for each row of X.")
        return pd.concat([part.reset_index(drop=True) for part in parts], axis=1)


def _names_of(covariates: Any) -> list[Any] | None:
    """The names of the covariates' columns, or None if they only have positions."""
    if not isinstance(covariates, pd.DataFrame | pd.Series | dict):
        return None
    columns = pd.DataFrame(covariates).columns
    return None if list(columns) == list(range(len(columns))) else list(columns)


def _nested_fields(value: Any, prefix: str) -> dict[str, Any]:
    """A dataclass's fields, and theirs in turn, under scikit-learn's names."""
    params = {}
    for field in fields(value) if is_dataclass(value) else ():
        params[prefix + field.name] = getattr(value, field.name)
        params |= _nested_fields(getattr(value, field.name), f"{prefix}{field.name}__")
    return params


def _with_fields(value: Any, changes: dict[str, Any]) -> Any:
    """A copy of a dataclass with other fields. A name like `prior__a` is a field of a field."""
    known = [field.name for field in fields(value)] if is_dataclass(value) else []
    own = {}
    nested: dict[str, dict[str, Any]] = {}
    for name, new in changes.items():
        field, _, rest = name.partition("__")
        if field not in known:
            raise ValueError(f"Invalid parameter {field!r} for {value!r}. Valid parameters are: {known}.")
        if rest:
            nested.setdefault(field, {})[rest] = new
        else:
            own[field] = new
    value = replace(value, **own)
    return replace(value, **{field: _with_fields(getattr(value, field), rest) for field, rest in nested.items()})
