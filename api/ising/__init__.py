"""Fitting multiple Ising graphs, and presenting their results."""
