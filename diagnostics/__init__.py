"""Making fits readable: orientation of factors, conversion to ArviZ, plots and the report."""
