"""Rows that don't fit on one device: sharded over several, or streamed in chunks. The engines need only their sums."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from multistudy.inference.compiling import compiled
from multistudy.inference.factor.backend.passes import e_step, e_step_within, widths_for
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.backend.tiles import Tiles, lay_out
from multistudy.inference.factor.state import State
from multistudy.inference.factor.statistics import SufficientStats, Totals
from multistudy.inference.factor.updates.noise import working_response
from multistudy.models.base import Observations

AXIS = "rows"  # of the mesh of devices
SAMPLE_CELLS, FEWEST_SAMPLE_ROWS = 2**22, 1000  # from which new factors are proposed

EStep = Callable[[State], SufficientStats]


def _in_order(devices: Sequence[Any]) -> list[Any]:
    return sorted(devices, key=lambda device: (device.process_index, device.id))


def device_rows(rows: int, devices: Sequence[Any]) -> dict[Any, range]:
    """The rows of each of this process's devices. Each process's lie together."""
    if len({device.process_index for device in devices}) != jax.process_count():
        raise ValueError("`devices` must have some of every process, as jax.devices() does.")
    size = math.ceil(rows / len(devices))
    parts = {device: range(rows)[i * size : (i + 1) * size] for i, device in enumerate(_in_order(devices))}
    return {device: part for device, part in parts.items() if device.process_index == jax.process_index()}


def over_processes(values: Any, combine: np.ufunc) -> Any:
    """A pytree of arrays, combined over all the processes."""
    return jax.tree.map(combine.reduce, process_allgather(values))


def sample_of(source: Source, seed: int) -> Source:
    """The rows that new factors are proposed from."""
    size = max(SAMPLE_CELLS // source.counts.shape[1], FEWEST_SAMPLE_ROWS)
    return Source.of(gather_rows(source, choose_rows(source, size, seed)))


def choose_rows(source: Source, size: int, seed: int) -> np.ndarray:
    """The same positions in each process: all the rows if they are few, or else of about `size` from all studies."""
    lengths = source.lengths
    quota = np.maximum(size * lengths // lengths.sum(), 20)
    rng = np.random.default_rng(seed)
    return np.sort(np.concat([rng.permutation(np.flatnonzero(source.study == s))[:n] for s, n in enumerate(quota)]))


def gather_rows(source: Source, chosen: np.ndarray) -> Observations:
    """The rows at the `chosen` positions, in every process."""
    x = np.zeros((len(chosen), source.counts.shape[1]))
    weight = np.zeros(len(chosen))
    covariates = np.zeros((len(chosen), source.terms))
    for start, chunk in source.read(source.part):
        own = slice(*np.searchsorted(chosen, [start, start + len(chunk.x)]))
        taken = chunk.take(chosen[own] - start)
        x[own] = working_response(taken)
        covariates[own] = taken.covariates
        weight[own] = 1.0 if taken.weight is None else taken.weight
    x, covariates, weight = source.combine((x, covariates, weight), np.add)
    return Observations(x, source.study[chosen], covariates, None if (weight == 1).all() else weight)


def sharded(source: Source, devices: Sequence[Any]) -> tuple[Totals, EStep]:
    """The totals, and an E-step in which each device takes its own rows. All lay them out in arrays of one shape."""
    room = math.ceil(len(source.study) / len(devices))
    mesh = Mesh(np.array(_in_order(devices)), (AXIS,))
    shards = []
    squares = np.zeros(source.counts.shape)
    for device, part in device_rows(len(source.study), devices).items():
        tiles = lay_out(source, source.read(part), part, room)
        shards.append(jax.device_put((tiles.rows, tiles.bounds, tiles.splits), device))
        squares += tiles.totals.squares

    def joined(*pieces: jax.Array) -> jax.Array:
        shape = len(devices) * len(pieces[0]), *pieces[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, PartitionSpec(AXIS)), list(pieces))

    totals = replace(tiles.totals, squares=source.combine(squares, np.add))
    rows, bounds, splits = jax.tree.map(joined, *shards)
    everything = Tiles(rows, bounds, splits, totals, tiles.height)

    def sharded_e_step(state: State) -> SufficientStats:
        statistics = _sum_over_devices(mesh, widths_for(everything, state), everything, jax.tree.map(np.asarray, state))
        return jax.tree.map(np.asarray, statistics)

    return totals, sharded_e_step


@compiled("mesh", "widths")
def _sum_over_devices(mesh: Mesh, widths: tuple[int, int], tiles: Tiles, state: State) -> SufficientStats:
    def on_one_device(shard: Any, totals: Totals, state: State) -> SufficientStats:
        rows, bounds, splits = shard
        return jax.lax.psum(e_step_within(Tiles(rows, bounds, splits, totals, tiles.height), state, widths), AXIS)

    whole = PartitionSpec()
    specs = PartitionSpec(AXIS), whole, whole
    on_all = jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    return on_all((tiles.rows, tiles.bounds, tiles.splits), tiles.totals, state)


def streamed(source: Source, sample: Source) -> tuple[Tiles, EStep]:
    """The `sample`'s rows with the whole data's totals, and an E-step that reads all the rows a chunk at a time."""
    room = 0
    squares = np.zeros(source.counts.shape)

    def chunks() -> Iterator[Tiles]:
        for start, chunk in source.read(source.part):
            yield lay_out(source, [(start, chunk)], range(start, start + len(chunk.x)), max(room, len(chunk.x)))

    for tiles in chunks():
        room = max(room, len(tiles.rows.x) - tiles.height)
        squares += tiles.totals.squares

    def streamed_e_step(state: State) -> SufficientStats:
        total = None
        for tiles in chunks():
            jax.block_until_ready(total)  # each chunk is read while the one before is summed, and no sooner
            total = e_step(tiles, state) if total is None else _add(total, e_step(tiles, state))
        return source.combine(jax.tree.map(np.asarray, total), np.add)

    resident = lay_out(source._replace(study=sample.study), sample.read(sample.part), sample.part)
    totals = replace(resident.totals, squares=source.combine(squares, np.add))
    return replace(resident, totals=totals), streamed_e_step


@compiled()
def _add(first: SufficientStats, second: SufficientStats) -> SufficientStats:
    return jax.tree.map(jnp.add, first, second)
