"""Engines for the factor family."""

from .engines import TOLERANCE, solve, with_spare_columns
from .moves import limits_of
from .rows import Table
from .solution import Solution
from .state import EFFECTS, MEANS, SHARED, SITES, SPECIFIC

__all__ = [
    "EFFECTS",
    "MEANS",
    "SHARED",
    "SITES",
    "SPECIFIC",
    "TOLERANCE",
    "Solution",
    "Table",
    "limits_of",
    "solve",
    "with_spare_columns",
]
