"""Engines for multiple Ising graphs."""

from .answers import arrange
from .engines import fit_gibbs, fit_nuts, fit_vi
from .posterior import Posterior, program_arguments

__all__ = ["Posterior", "arrange", "fit_gibbs", "fit_nuts", "fit_vi", "program_arguments"]
