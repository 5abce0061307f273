"""Bayesian analysis of several studies at once.

Examples
--------
>>> import multistudy as ms
>>> data = ms.datasets.bladder()  # or ms.read("cohorts.csv", study="cohort", covariates=["age"], id="sample")
>>> fit = ms.fit(ms.FactorRegression(factors=3), data)
>>> fit.loadings.shape
(500, 3)
>>> fit.corrected().shape
(57, 500)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # editors and type checkers can't follow `__getattr__`
    import multistudy.plots as plots
    from multistudy.comparing import compare, compare_engines
    from multistudy.data import DataError, Studies, datasets, read
    from multistudy.diagnostics import measures
    from multistudy.diagnostics.fitting import ConvergenceWarning
    from multistudy.factor_fit import FactorFit
    from multistudy.fitting import fit
    from multistudy.graph_fit import GraphFit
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
        OrdinalMRF,
        SpikeAndSlab,
        SpikeSlabPrior,
    )
    from multistudy.program_fit import ProgramFit
    from multistudy.storage.reading import load

_HOMES = {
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
        "OrdinalMRF",
        "SpikeAndSlab",
        "SpikeSlabPrior",
    ],
    "fitting": ["fit"],
    "factor_fit": ["FactorFit"],
    "graph_fit": ["GraphFit"],
    "program_fit": ["ProgramFit"],
    "comparing": ["compare", "compare_engines"],
    "diagnostics.fitting": ["ConvergenceWarning"],
    "storage.reading": ["load"],
}
_MODULES = {"measures": "diagnostics.measures", "plots": "plots"}
__all__ = sorted([*_MODULES, *(name for names in _HOMES.values() for name in names)])


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and errors in the input don't wait for JAX."""
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
