"""Engines for multiple Ising graphs. `gibbs` and `vi` hold the algorithms, and `engines` runs them."""
