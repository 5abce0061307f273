"""Engines for the factor family."""

from .draws import Draw
from .engines import TOLERANCE, solve, solve_study, with_spare_columns
from .moves import Start, limits_of
from .samplers import corrected_draws, sample, summarised
from .solution import Solution
from .sources import Source, Table
from .state import EFFECTS, MEANS, SHARED, SITES, SPECIFIC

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
