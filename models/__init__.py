"""NumPyro programs, their priors and their custom distributions. Everything here works on arrays."""

# ArviZ leaves a lazy stand-in for NumPyro. Importing a submodule of that would run it twice, so wake it first.
from numpyro import sample  # noqa: F401

from multistudy.models.beliefs import Gamma
from multistudy.models.binary import Ising, MRFEdgePrior
from multistudy.models.distributions import LaplaceMOM, NormalMOM, SpikeAndSlab
from multistudy.models.factor import FactorModel, FactorRegression, MultiStudyFactors
from multistudy.models.ising import GraphPrior, MultiIsing
from multistudy.models.priors import Column, FlatPrior, GammaProcessPrior, Gaussian, NormalPrior, Prior, SpikeSlabPrior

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
