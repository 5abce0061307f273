"""Engines for multiple Ising graphs."""

from multistudy.inference.ising.answers import arrange
from multistudy.inference.ising.engines import fit_gibbs, fit_nuts, fit_vi
from multistudy.inference.ising.posterior import Posterior, program_arguments

__all__ = ["Posterior", "arrange", "fit_gibbs", "fit_nuts", "fit_vi", "program_arguments"]
