"""Engines for the factor family."""

from multistudy.inference.factor.draws import Draw
from multistudy.inference.factor.engines import TOLERANCE, solve, solve_study, with_spare_columns
from multistudy.inference.factor.moves import Start, limits_of
from multistudy.inference.factor.samplers import corrected_draws, sample, summarised
from multistudy.inference.factor.solution import Solution
from multistudy.inference.factor.sources import Source, Table
from multistudy.inference.factor.state import EFFECTS, MEANS, SHARED, SITES, SPECIFIC

__all__ = [
    "EFFECTS",
    "MEANS",
    "SHARED",
    "SITES",
    "SPECIFIC",
    "TOLERANCE",
    "Draw",
    "Solution",
    "Source",
    "Start",
    "Table",
    "corrected_draws",
    "limits_of",
    "sample",
    "solve",
    "solve_study",
    "summarised",
    "with_spare_columns",
]
