"""Priors: their NumPyro sites and their constants."""
