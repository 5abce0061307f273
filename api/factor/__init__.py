"""Fitting the factor models, and presenting their results."""
