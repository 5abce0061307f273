"""The array type, and the names of axes used in comments throughout `models` and `inference`.

n rows, p variables, S studies, C covariates; K columns in a block of weights, and G copies of
that block: one if the studies share it, S if each has its own.
"""

from typing import Any, TypeAlias

import jax
from numpy.typing import NDArray

Array: TypeAlias = jax.Array | NDArray[Any]
