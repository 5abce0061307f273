"""A pass over all the rows, a tile at a time, of which only the sufficient statistics are kept.

It is compiled apart from the other updates, which take most of that time and then serve any number of rows.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.compiling import compiled
from multistudy.inference.factor.backend.linalg import cholesky, packed_places
from multistudy.inference.factor.backend.padding import fitted_width
from multistudy.inference.factor.backend.tiles import Tiles, on_cpu
from multistudy.inference.factor.e_step import Rows, expected_statistics, infer_scores, sum_over_rows
from multistudy.inference.factor.state import State, StudyParameters
from multistudy.inference.factor.statistics import SufficientStats
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array

COSTLY = 2**26  # multiplications in a pass on a CPU, from which leaving out unused columns repays a compile

# From a tile's rows, which of them belong to the study (n, 1), its parameters, the study and the tile's first row
TileSum = Callable[[Rows, Array, StudyParameters, Array, Array], SufficientStats]


def e_step(tiles: Tiles, state: State) -> SufficientStats:
    """The expected sufficient statistics of all the rows."""
    return e_step_within(tiles, state, widths_for(tiles, state))


def widths_for(tiles: Tiles, state: State) -> tuple[int, int]:
    """How many shared and specific columns a pass works on: all if it is cheap, and else few beyond those in use."""
    totals = tiles.totals
    width = state.score_span.stop
    # An incomplete row also needs the products of pairs of columns, and an inversion, whose steps are slower.
    per_row = totals.variables + totals.incomplete_share * width * (len(totals.incomplete) + 8 * width)
    if len(tiles.rows.x) * per_row * width < COSTLY * (1 if on_cpu() else 2**10):
        return state.loadings.width, state.specific_loadings.width
    structure = state.structure
    return fitted_width(structure.shared), fitted_width(max(structure.specific))


@compiled("widths")
def e_step_within(tiles: Tiles, state: State, widths: tuple[int, int]) -> SufficientStats:
    """The E-step, without the work on columns beyond `widths`, which must be unused."""

    def of_tile(
        rows: Rows, inside: Array, parameters: StudyParameters, _study: Array, _start: Array
    ) -> SufficientStats:
        return expected_statistics(rows, parameters, tiles.totals.incomplete, inside)

    narrow = state.narrowed(*widths)
    statistics = _sum_over_tiles(tiles, narrow, of_tile)
    present = np.concat([np.arange(block.width) < narrow.blocks[name].width for name, block in state.blocks.items()])
    return statistics if present.all() else _widened(statistics, present)


def draw_scores(pool: RandomPool, tiles: Tiles, state: State) -> SufficientStats:
    """The sufficient statistics of one draw of all the rows' scores."""
    size = state.score_span.stop - state.score_span.start
    # The rows that compression removed have no data, and only add a Wishart draw to the scores' squares.
    removed = tiles.totals.sizes - jnp.diff(tiles.bounds)
    wishart_roots = pool.wishart_roots(removed, size) if tiles.compressed else None
    # The padding takes no numbers, so that the draws don't depend on the tiles, which differ between devices.
    normals = jnp.pad(pool.normal(len(tiles.rows.x) - tiles.height, size), [(0, tiles.height), (0, 0)])

    def of_tile(rows: Rows, inside: Array, parameters: StudyParameters, study: Array, start: Array) -> SufficientStats:
        scores = infer_scores(rows, parameters, tiles.totals.incomplete)
        drawn = scores.draw(jax.lax.dynamic_slice_in_dim(normals, start, tiles.height))
        further_squares = jnp.zeros_like(scores.covariance)
        if wishart_roots is not None:
            root = cholesky(scores.covariance) @ wishart_roots[study] * (start == tiles.bounds[study])
            further_squares = root @ root.mT
        if tiles.surveyed:
            # A row that is worth w adds w times its scores' chance part to their squares. Under Kish's scaling,
            # Σw² = Σw, so each sum then has the mean and the variance that it would have in Σw ordinary rows.
            chance = (drawn - scores.mean) * inside
            excess = (rows.design[:, :1] ** 2 - 1) * chance
            further_squares = excess[:, :, None] * chance[:, None]
        return sum_over_rows(rows, drawn, further_squares, tiles.totals.incomplete, inside)

    return _sum_over_tiles(tiles, state, of_tile)


def _sum_over_tiles(tiles: Tiles, state: State, of_tile: TileSum) -> SufficientStats:
    width = state.score_span.stop

    def of_study(study: Array) -> SufficientStats:
        parameters = state.of_study(study)

        def add_rows(total: SufficientStats, rows: Rows, first: Array, stop: Array) -> SufficientStats:
            def add_tile(number: Array, total: SufficientStats) -> SufficientStats:
                start = first + number * tiles.height
                tile = jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, start, tiles.height), rows)
                inside = (start + jnp.arange(tiles.height) < stop)[:, None]
                return jax.tree.map(jnp.add, total, of_tile(tile, inside, parameters, study, start))

            return jax.lax.fori_loop(0, (stop - first + tiles.height - 1) // tiles.height, add_tile, total)

        zero = SufficientStats(jnp.zeros((width, width)), None, jnp.zeros_like(parameters.mean), jnp.zeros(()))
        total = add_rows(zero, tiles.rows._replace(observed=None), tiles.bounds[study], tiles.splits[study])
        if tiles.rows.observed is None:
            return total
        variable_gram = total.gram[np.tril_indices(width)][:, None].repeat(len(tiles.totals.incomplete), 1)
        total = total._replace(variable_gram=variable_gram)
        return add_rows(total, tiles.rows, tiles.splits[study], tiles.bounds[study + 1])

    statistics = jax.lax.map(of_study, jnp.arange(len(tiles.totals.sizes)))
    return statistics._replace(kl_divergence=statistics.kl_divergence.sum())


def _widened(statistics: SufficientStats, present: np.ndarray) -> SufficientStats:
    """The statistics with further scores, where `present` (M,) is false, that have no loadings and keep their prior."""
    take = partial(jnp.take, axis=1, mode="fill", fill_value=0)
    nowhere = len(present) ** 2
    source = present.cumsum() - 1
    # Such a score's square sums to the number of rows, as the constant's does in place 0.
    absent_places = nowhere * ~np.diag(~present)
    places = np.where(np.outer(present, present), packed_places(present.sum())[source][:, source], absent_places)
    variable_gram = statistics.variable_gram
    return SufficientStats(
        take(statistics.gram[:, *np.tril_indices(present.sum())], places),
        None if variable_gram is None else take(variable_gram, places[np.tril_indices(len(present))]),
        take(statistics.cross, np.where(present, source, nowhere)),
        statistics.kl_divergence,
    )
