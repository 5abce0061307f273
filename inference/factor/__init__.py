"""Inference for the factor models. Everything here works on standardised arrays, in a float64 scope.

Start with an engine: `em.py`, `cavi.py`, `svi.py` or `gibbs.py`. Each alternates `e_step.py`, for the
scores, with `m_step.py`, for the weights, and takes each prior's own formulas from `updates/`.
`search/` learns the numbers of factors, and `backend/` holds what is there only for speed and scale.
"""
