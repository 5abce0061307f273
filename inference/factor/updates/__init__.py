"""The coordinate updates of each prior and likelihood, which EM, VI and the Gibbs sampler are built from.

=====================  ==================================================================
`base.py`              What the engines ask of a prior, and `register`
`normal.py`            Normal and flat priors, and the conditional of any scale mixture
`gamma_process.py`     The multiplicative gamma process
`spike_slab.py`        Spike-and-slab priors, among them the MOM update
`tilted.py`            A spike or a slab times one loading's likelihood
`noise.py`             The Normal likelihood's precisions
=====================  ==================================================================
"""

from multistudy.inference.conjugate import Beta, Gamma
from multistudy.inference.factor.updates.base import (
    Column,
    Hyperparameters,
    NaturalParameters,
    PriorUpdates,
    has_updates,
    register,
    updates_for,
)
from multistudy.inference.factor.updates.gamma_process import GammaProcessUpdates
from multistudy.inference.factor.updates.normal import NormalConditional
from multistudy.inference.factor.updates.spike_slab import SpikeSlabUpdates

__all__ = [
    "Beta",
    "Column",
    "Gamma",
    "GammaProcessUpdates",
    "Hyperparameters",
    "NaturalParameters",
    "NormalConditional",
    "PriorUpdates",
    "SpikeSlabUpdates",
    "has_updates",
    "register",
    "updates_for",
]
