"""The factor models as a scikit-learn transformer. It needs `pip install 'multistudy[sklearn]'`."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from multistudy.data import Studies
from multistudy.fitting import fit
from multistudy.models import FactorModel, FactorRegression

STUDY = "study"


class FactorTransformer(TransformerMixin, BaseEstimator):
    """Factor scores or batch-corrected data, for pipelines and cross-validation.

    `study` and `covariates` are metadata of `fit` and `transform`. With metadata routing on, both are
    requested, so `cross_validate(pipeline, X, y, params={"study": labels})` is enough. Never give the
    outcome as a covariate: `transform` would then see it.

    Args:
        model: By default, `FactorRegression()`.
        output: "scores" or "corrected".
        method: The engine, as in `multistudy.fit`.
        seed: For everything that is random.

    Attributes:
        fit_: The `FactorFit`.
    """

    __metadata_request__fit = {"study": True, "covariates": True}  # noqa: RUF012
    __metadata_request__transform = {"study": True, "covariates": True}  # noqa: RUF012

    def __init__(
        self, model: FactorModel | None = None, output: str = "scores", method: str | None = None, seed: int = 0
    ) -> None:
        self.model, self.output, self.method, self.seed = model, output, method, seed

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _frame(self, X: Any, study: Any, covariates: Any, reset: bool) -> pd.DataFrame:
        """Variables and covariates are numbered, so they match by position, as in scikit-learn."""
        checks = {"dtype": float, "ensure_all_finite": "allow-nan", "ensure_min_samples": 3 if reset else 1}
        parts = [pd.DataFrame(validate_data(self, X, reset=reset, **checks))]
        parts += [] if study is None else [pd.Series(study).rename(STUDY).to_frame()]
        parts += [] if covariates is None else [pd.DataFrame(covariates).infer_objects()]
        if any(len(part) != len(parts[0]) for part in parts):
            raise ValueError("`study` and `covariates` must have one entry for each row of X.")
        frame = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
        names = [*parts[0].columns, *[STUDY] * (study is not None)]
        return frame.set_axis([*names, *(f"covariate {i}" for i in range(frame.shape[1] - len(names)))], axis=1)

    def fit(self, X: Any, y: Any = None, study: Any = None, covariates: Any = None) -> Self:
        if self.output not in ("scores", "corrected"):
            raise ValueError(f"output must be 'scores' or 'corrected', not {self.output!r}.")
        frame = self._frame(X, study, covariates, reset=True)
        terms = frame.columns[self.n_features_in_ + (study is not None) :]
        data = Studies(frame, None if study is None else STUDY, terms)
        self.fit_ = fit(self.model or FactorRegression(), data, self.method, seed=self.seed)
        return self

    def transform(self, X: Any, study: Any = None, covariates: Any = None) -> np.ndarray:
        """Rows may come from studies that `fit` never saw."""
        check_is_fitted(self)
        if (study is None) != (self.fit_.data.study_column is None):
            raise ValueError(
                "Pass `study` to both fit and transform, or to neither. In a Pipeline, that needs "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        rows = self.fit_.scores if self.output == "scores" else self.fit_.corrected
        return rows(self._frame(X, study, covariates, reset=False)).to_numpy(copy=True)

    def fit_transform(self, X: Any, y: Any = None, study: Any = None, covariates: Any = None) -> np.ndarray:
        return self.fit(X, y, study, covariates).transform(X, study, covariates)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        return self.fit_.loadings.columns.to_numpy(object) if self.output == "scores" else names
