"""Counts, ordinal answers and censored cells, as Normal working rows that the engines fit like any others.

Each cell's likelihood, as a function of its linear predictor η, is replaced by exp(−τ w (r − η)² / 2). That is a Normal
observation r, the working response, with a weight w. The engines take such weights as they take missing cells, whose
weight is zero. The best r and w depend on the fit, so fitting and refreshing them alternate until neither moves.

`base.py` says what a likelihood supplies, and `counts.py`, `intervals.py` and `ordinal.py` supply it. `settling.py`
finds the working rows of a finished fit, and `search.py` refreshes them during one. `augmentation.py` makes draws.
"""
