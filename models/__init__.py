"""NumPyro programs, their priors and their distributions. Everything here works on arrays."""

# ArviZ leaves a lazy stand-in for NumPyro. Importing a submodule of that would run it twice, so wake it first.
from numpyro import sample  # noqa: F401

from multistudy.models.base import Model, Observations
from multistudy.models.distributions.ising import Ising
from multistudy.models.distributions.mom import LaplaceMOM, NormalMOM
from multistudy.models.distributions.mrf import MRFEdgePrior
from multistudy.models.distributions.ordinal import OrdinalMRF
from multistudy.models.distributions.spike_slab import SpikeAndSlab
from multistudy.models.factor import FactorModel, FactorRegression, MultiStudyFactors
from multistudy.models.graph import MultiIsing
from multistudy.models.priors.base import Prior
from multistudy.models.priors.edges import GraphPrior
from multistudy.models.priors.gamma_process import GammaProcessPrior
from multistudy.models.priors.normal import FlatPrior, NormalPrior
from multistudy.models.priors.spike_slab import SpikeSlabPrior
from multistudy.models.structure import Structure

__all__ = [
    "FactorModel",
    "FactorRegression",
    "FlatPrior",
    "GammaProcessPrior",
    "GraphPrior",
    "Ising",
    "LaplaceMOM",
    "MRFEdgePrior",
    "Model",
    "MultiIsing",
    "MultiStudyFactors",
    "NormalMOM",
    "NormalPrior",
    "Observations",
    "OrdinalMRF",
    "Prior",
    "SpikeAndSlab",
    "SpikeSlabPrior",
    "Structure",
]
