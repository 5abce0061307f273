"""The array type, and the names of axes used in comments throughout `models` and `inference`.

n rows, p variables, S studies, C covariates; K columns in a block of weights, and G copies of
that block: one if the studies share it, S if each has its own.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = jax.Array | NDArray[Any]


def places(study: np.ndarray) -> np.ndarray:
    """Each row's place, from 0, among those of its study."""
    sizes = np.bincount(study)
    return np.argsort(np.argsort(study, kind="stable")) - (sizes.cumsum() - sizes)[study]


def reordered(tree: Any, order: Array) -> Any:
    """Arrays (G, K, …), with each copy's columns in its own `order` (G, K)."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[jnp.arange(len(order))[:, None], order], tree)
