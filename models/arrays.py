"""The array type, and the names of axes used in comments throughout `models` and `inference`.

n rows, p variables, S studies, C covariates; K columns in a block of weights, and G copies of
that block: one if the studies share it, S if each has its own.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

Array: TypeAlias = jax.Array | NDArray[Any]


def reordered(tree: Any, order: Array) -> Any:
    """Arrays (G, K, …), with each copy's columns in its own `order` (G, K)."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[jnp.arange(len(order))[:, None], order], tree)
