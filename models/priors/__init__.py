"""Priors on loadings. Any of them goes with any factor model."""

from .base import Column, Conditional, Gaussian, Prior
from .gamma_process import GammaProcessPrior
from .plain import FlatPrior, NormalPrior
from .spike_slab import SLABS, SpikeSlabPrior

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
