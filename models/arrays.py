"""The array type, and the names of the axes in comments throughout `models` and `inference`.

n rows, p variables, S studies, C covariates and K columns of a matrix of weights.
"""

from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = jax.Array | NDArray[Any]


def places(study: np.ndarray) -> np.ndarray:
    """Each row's place, from 0, among the rows of its study."""
    sizes = np.bincount(study)
    first_rows = sizes.cumsum() - sizes
    sorted_position = np.argsort(np.argsort(study, kind="stable"))
    return sorted_position - first_rows[study]
