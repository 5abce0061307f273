"""Methods from other libraries that the examples and studies set beside ours: ComBat, and Cox regression."""

import contextlib
import io
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from neuroCombat import neuroCombat
from scipy.optimize import minimize
from statsmodels.duration.hazard_regression import PHReg


def combat(train: pd.DataFrame, variables: Sequence[str], keep: Sequence[str] = ()) -> Callable[..., pd.DataFrame]:
    """ComBat, fitted to `train` with the numeric covariates `keep`, as a function that corrects rows of its studies.

    Within a study it changes each variable by a linear map, which least squares reads off exactly.
    """
    means = train[variables].groupby(train["study"]).mean().fillna(train[variables].mean())

    def parts(frame: pd.DataFrame) -> np.ndarray:
        """(variable, row, term): each cell, with its study's mean if it is missing; the covariates; and a one."""
        x = np.where(frame[variables].isna(), means.loc[frame["study"]], frame[variables]).T[..., None]
        design = np.c_[frame[list(keep)], np.ones(len(frame))]
        return np.concat([x, np.broadcast_to(design, (len(x), *design.shape))], axis=2)

    known = parts(train)
    with contextlib.redirect_stdout(io.StringIO()):
        labels = train[["study", *keep]].assign(study=pd.factorize(train["study"])[0])
        corrected = neuroCombat(known[..., 0], labels, "study", continuous_cols=list(keep))["data"]
    maps = {
        study: np.linalg.pinv(known[:, own]) @ corrected[:, own, None]
        for study, own in train[["study"]].groupby("study").indices.items()
    }

    def correct(frame: pd.DataFrame) -> pd.DataFrame:
        weights = np.stack([maps[study][..., 0] for study in frame["study"]], 1)
        return pd.DataFrame((parts(frame) * weights).sum(2).T, frame.index, variables)

    return correct


def cox_risk(train: pd.DataFrame, features: pd.DataFrame, new: pd.DataFrame, ridge: float = 10.0) -> np.ndarray:
    """The log relative hazard of the rows `new`, from a Cox model with a baseline for each study and a mild ridge."""
    if features.shape[1] == 0:
        return np.zeros(len(new))
    centre, scale = features.mean().to_numpy(), features.std().to_numpy().clip(1e-9)
    x, strata = (features.to_numpy() - centre) / scale, pd.factorize(train["study"])[0]
    model = PHReg(train["os_days"].to_numpy(), x, train["os_event"].to_numpy(), strata=strata)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        return ridge * weights @ weights / 2 - model.loglike(weights), ridge * weights - model.score(weights)

    return (new.to_numpy() - centre) / scale @ minimize(loss, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B").x


def concordance(frame: pd.DataFrame, risk: np.ndarray, groups: np.ndarray) -> float:
    """Harrell's C: how often the patient who died first had the higher risk, among pairs from one of the `groups`."""
    days, died = frame["os_days"].to_numpy(), frame["os_event"].to_numpy() == 1
    pairs = died[:, None] & (days[:, None] < days) & (groups[:, None] == groups)
    return float(((1 + np.sign(risk[:, None] - risk)) / 2)[pairs].mean())
