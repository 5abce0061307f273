"""Priors on loadings. Any of them goes with any factor model."""

from multistudy.models.priors.base import Column, Conditional, Gaussian, Prior
from multistudy.models.priors.gamma_process import GammaProcessPrior
from multistudy.models.priors.plain import FlatPrior, NormalPrior
from multistudy.models.priors.spike_slab import SLABS, SpikeSlabPrior

__all__ = [
    "NAMED_PRIORS",
    "Column",
    "Conditional",
    "FlatPrior",
    "GammaProcessPrior",
    "Gaussian",
    "NormalPrior",
    "Prior",
    "SpikeSlabPrior",
]

NAMED_PRIORS: dict[str, Prior] = {
    **{kind: SpikeSlabPrior(kind) for kind in SLABS},
    "mgp": GammaProcessPrior(),
    "flat": FlatPrior(),
}
