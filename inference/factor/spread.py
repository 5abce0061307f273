"""Rows that don't fit on one device: sharded over several, or streamed in chunks. The engines need only their sums."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .rows import AXIS, Rows, lay_out, tile_height
from .scores import Moments, expect
from .sources import Source, Table
from .state import State

SAMPLE, LEAST = 2**22, 1000  # the cells, and the fewest rows, from which new factors are proposed


def device_rows(rows: int, devices: Sequence[Any]) -> dict[Any, range]:
    """The rows of each of this process's devices. Each process's lie together."""
    ordered, size = sorted(devices, key=lambda device: (device.process_index, device.id)), -(-rows // len(devices))
    if len({device.process_index for device in devices}) != jax.process_count():
        raise ValueError("`devices` must have some of every process, as jax.devices() does.")
    parts = {device: range(min(i * size, rows), min((i + 1) * size, rows)) for i, device in enumerate(ordered)}
    return {device: part for device, part in parts.items() if device.process_index == jax.process_index()}


def total(values: Any, combine: np.ufunc) -> Any:
    """Arrays combined over all the processes."""
    return jax.tree.map(combine.reduce, process_allgather(values))


def sample_of(source: Source, seed: int) -> Source:
    """The same rows in every process: all of them if they are few, or else some of each study."""
    sizes, variables = source.sizes, source.counts.shape[1]
    quota = np.maximum(max(SAMPLE // variables, LEAST) * sizes // sizes.sum(), 20)
    rng = np.random.default_rng(seed)
    chosen = np.sort(np.concat([rng.permutation(np.flatnonzero(source.study == s))[:n] for s, n in enumerate(quota)]))
    x, covariates = np.zeros((len(chosen), variables)), np.zeros((len(chosen), source.terms))
    for start, table in source.read(source.part):
        own = slice(*np.searchsorted(chosen, [start, start + len(table.x)]))
        x[own], covariates[own] = table.x[chosen[own] - start], table.covariates[chosen[own] - start]
    x, covariates = source.total((x, covariates), np.add)
    return Source.of(Table(x, source.study[chosen], covariates))


def sharded(source: Source, devices: Sequence[Any]) -> Rows:
    """Each device lays out its own rows, in arrays of one shape."""
    parts, room = device_rows(len(source.study), devices), -(-len(source.study) // len(devices))
    mesh = Mesh(np.array(sorted(devices, key=lambda device: (device.process_index, device.id))), (AXIS,))
    height, tiles, squares = tile_height(room, *source.counts.shape), [], np.zeros(source.counts.shape)
    for device, part in parts.items():
        rows = lay_out(source, source.read(part), part, room, height)
        tiles.append(jax.device_put(rows.tiles, device))
        squares += rows.squares

    def joined(*pieces: jax.Array) -> jax.Array:
        shape = len(devices) * len(pieces[0]), *pieces[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, PartitionSpec(AXIS)), list(pieces))

    return replace(rows.with_tiles(jax.tree.map(joined, *tiles)), squares=source.total(squares, np.add), mesh=mesh)


def streamed(source: Source, sample: Source) -> tuple[Rows, Callable[[State], Moments]]:
    """The whole data's totals on the `sample`'s tiles, and the function that sums moments over a pass."""
    room, squares = 0, 0.0

    def chunks() -> Any:
        for start, table in source.read(source.part):
            size = max(room, len(table.x))
            part = range(start, start + len(table.x))
            yield lay_out(source, [(start, table)], part, size, tile_height(size, *source.counts.shape))

    for chunk in chunks():
        room, squares = max(room, len(chunk.x) - chunk.height), squares + chunk.squares

    def moments(state: State) -> Moments:
        whole: Any = None
        for chunk in chunks():
            part = jax.tree.map(np.asarray, _expect(chunk, state))  # waiting for each keeps just one in memory
            whole = part if whole is None else jax.tree.map(np.add, whole, part)
        return source.total(whole, np.add)

    everything = range(len(sample.study))
    rows = lay_out(source._replace(study=sample.study), sample.read(everything), everything)
    return replace(rows, squares=source.total(squares, np.add)), moments


_expect = jax.jit(expect)
