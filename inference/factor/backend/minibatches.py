"""Random minibatches of the rows that are on the device."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.compiling import compiled
from multistudy.inference.factor.backend.tiles import Tiles, tile_height
from multistudy.models.arrays import Array


class Minibatches:
    """Samples of about `size` rows, with replacement. Every study is in each, in proportion to its size."""

    def __init__(self, tiles: Tiles, size: int, rng: np.random.Generator) -> None:
        self._tiles = jax.device_put(tiles)
        self._rng = rng
        self._bounds = np.asarray(tiles.bounds)
        self.size = min(size, self._bounds[-1])

        sizes = np.diff(self._bounds)
        self._quota = np.ceil(self.size * sizes / sizes.sum()).astype(int)
        self.weights = sizes / self._quota  # what each study's sums are multiplied by
        self._height = tile_height(self.size, len(sizes), tiles.totals.variables, tiles.rows.observed is None)
        # One array length serves whatever the studies' sizes are.
        self._study = np.resize(np.repeat(np.arange(len(sizes)), self._quota), self.size + len(sizes) + self._height)

    def draw(self) -> Tiles:
        """The next minibatch."""
        chosen = self._rng.integers(self._bounds[self._study], self._bounds[self._study + 1])
        return _take(self._tiles, chosen, self._quota, self._height)


@compiled("height")
def _take(tiles: Tiles, chosen: Array, quota: Array, height: int) -> Tiles:
    rows = jax.tree.map(lambda part: part[chosen], tiles.rows)
    bounds = jnp.cumulative_sum(quota, include_initial=True)
    splits = bounds[1:] if rows.observed is None else bounds[:-1]
    return replace(tiles, rows=rows, bounds=bounds, splits=splits, height=height)
