"""A fitted factor model in the units of its data, with its summary, figures and report."""
