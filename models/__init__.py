"""NumPyro programs, their priors and their custom distributions. Everything here works on arrays."""

from .binary import Ising, MRFEdgePrior
from .distributions import LaplaceMOM, NormalMOM, SpikeAndSlab
from .factor import FactorModel, FactorRegression, MultiStudyFactors
from .ising import GraphPrior, MultiIsing
from .priors import FlatPrior, GammaProcessPrior, NormalPrior, Prior, SpikeSlabPrior

__all__ = [
    "FactorModel",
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
    "NormalPrior",
    "Prior",
    "SpikeAndSlab",
    "SpikeSlabPrior",
]
