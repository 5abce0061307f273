"""NumPyro programs, their priors and their custom distributions. Everything here works on arrays."""

# ArviZ leaves a lazy stand-in for NumPyro. Importing a submodule of that would run it twice, so wake it first.
from numpyro import sample  # noqa: F401

from .beliefs import Gamma
from .binary import Ising, MRFEdgePrior
from .distributions import LaplaceMOM, NormalMOM, SpikeAndSlab
from .factor import FactorModel, FactorRegression, MultiStudyFactors
from .ising import GraphPrior, MultiIsing
from .priors import Column, FlatPrior, GammaProcessPrior, Gaussian, NormalPrior, Prior, SpikeSlabPrior

__all__ = [
    "Column",
    "FactorModel",
    "FactorRegression",
    "FlatPrior",
    "Gamma",
    "GammaProcessPrior",
    "Gaussian",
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
