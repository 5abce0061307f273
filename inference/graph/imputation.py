"""Drawing the missing answers."""

import jax

from multistudy.inference.compiling import compiled
from multistudy.inference.graph.responses import Responses
from multistudy.models.arrays import Array


@compiled()
def impute(key: jax.Array, data: Responses, main: Array, coupling: Array) -> Responses:
    """`data`, with each missing answer drawn anew given the rest of its row."""
    if data.missing is None:
        return data
    return data._replace(z=data.field(main, coupling).redraw(key, data.z, data.missing))
