"""Bayesian analysis of several studies at once.

data = ms.read("cohorts.csv", study="cohort", covariates=["age"], id="sample")
fit = ms.fit(ms.FactorRegression(), data)
fit.loadings, fit.corrected()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multistudy import plots
    from multistudy.comparing import compare
    from multistudy.data import DataError, Studies, datasets, read
    from multistudy.diagnostics import measures
    from multistudy.engines import compare_engines
    from multistudy.factor.results import FactorFit
    from multistudy.fitting import ConvergenceWarning, fit
    from multistudy.ising.results import GraphFit
    from multistudy.models import (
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
    from multistudy.storage import load

HOMES = {
    "data": ["DataError", "Studies", "datasets", "read"],
    "models": [
        "FactorRegression",
        "FlatPrior",
        "GammaProcessPrior",
        "GraphPrior",
        "Ising",
        "LaplaceMOM",
        "MRFEdgePrior",
        "MultiIsing",
        "MultiStudyFactors",
        "NormalMOM",
        "SpikeAndSlab",
        "SpikeSlabPrior",
    ],
    "fitting": ["ConvergenceWarning", "FactorFit", "GraphFit", "fit"],
    "comparing": ["compare"],
    "engines": ["compare_engines"],
    "storage": ["load"],
}
MODULES = {"measures": "diagnostics.measures", "plots": "plots"}
__all__ = sorted([*MODULES, *(name for names in HOMES.values() for name in names)])


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and errors in the input don't wait for JAX."""
    if name in MODULES:
        return import_module(f".{MODULES[name]}", __name__)
    for home, names in HOMES.items():
        if name in names:
            return getattr(import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
