"""Distributions that NumPyro lacks, for use in any NumPyro model."""
