"""Figures that any fit has."""

import pandas as pd
from matplotlib.figure import Figure

from multistudy.diagnostics.checks import Checks
from multistudy.diagnostics.plots import panels
from multistudy.diagnostics.result import Result
from multistudy.inference.options import SAMPLERS


def has_objective(result: Result) -> bool:
    """Whether the engine maximised an objective, and kept its trace."""
    return result.method not in SAMPLERS and len(result.posterior.stats.objective) > 0


def objective(result: Result) -> Figure:
    """The objective at each iteration or, without one, the log-likelihood of each chain's draws."""
    if has_objective(result):
        trace = pd.DataFrame({"objective": result.posterior.stats.objective}).rename_axis("iteration")
        return panels.lines(trace, "log density" if result.method == "em" else "ELBO")
    total = result.row_draws.log_likelihood.sum(2)
    return panels.lines(pd.DataFrame(total.T).add_prefix("chain ").rename_axis("draw"), "log-likelihood")


def agreement(checks: Checks, studies: pd.Index) -> Figure:
    """For each predictive check, the observed statistics against the model's."""
    return panels.agreement_panels(checks.points.assign(study=pd.Categorical(checks.points["study"], studies)))
