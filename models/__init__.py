"""NumPyro programs, their priors and their distributions. Everything here works on arrays."""

# ArviZ leaves a lazy stand-in for NumPyro. Importing a submodule of that would run it twice, so wake it first.
from numpyro import sample  # noqa: F401
