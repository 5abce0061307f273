"""NumPyro programs, their priors and their custom distributions. Everything here works on arrays."""

from .distributions import LaplaceMOM, NormalMOM, SpikeAndSlab
from .factor import FactorModel, FactorRegression, MultiStudyFactors
from .priors import FlatPrior, GammaProcessPrior, NormalPrior, Prior, SpikeSlabPrior

__all__ = [
    "FactorModel",
    "FactorRegression",
    "FlatPrior",
    "GammaProcessPrior",
    "LaplaceMOM",
    "MultiStudyFactors",
    "NormalMOM",
    "NormalPrior",
    "Prior",
    "SpikeAndSlab",
    "SpikeSlabPrior",
]
