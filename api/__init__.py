"""Bayesian analysis of several studies at once.

data = ms.read("cohorts.csv", study="cohort", covariates=["age"], id="sample")
fit = ms.fit(ms.FactorRegression(), data)
fit.loadings, fit.corrected()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data import DataError, Studies, datasets, read
    from .factor.results import FactorFit
    from .fitting import ConvergenceWarning, fit
    from .ising.results import GraphFit
    from .models import (
        FactorRegression,
        FlatPrior,
        GammaProcessPrior,
        GraphPrior,
        Ising,
        LaplaceMOM,
        MRFEdgePrior,
        MultiIsing,
        MultiStudyFactors,
        NormalMOM,
        SpikeAndSlab,
        SpikeSlabPrior,
    )

__all__ = [
    "ConvergenceWarning",
    "DataError",
    "FactorFit",
    "FactorRegression",
    "FlatPrior",
    "GammaProcessPrior",
    "GraphFit",
    "GraphPrior",
    "Ising",
    "LaplaceMOM",
    "MRFEdgePrior",
    "MultiIsing",
    "MultiStudyFactors",
    "NormalMOM",
    "SpikeAndSlab",
    "SpikeSlabPrior",
    "Studies",
    "datasets",
    "fit",
    "read",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and errors in the input don't wait for JAX."""
    if name in __all__:
        for home in ("data", "models", "fitting"):
            if hasattr(module := import_module(f".{home}", __name__), name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
