"""Rows that don't fit on one device: sharded over several, or streamed in chunks. The engines need only their sums."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from multistudy.inference.factor.moments import Moments
from multistudy.inference.factor.passes import expect_within, pass_over, widths_for
from multistudy.inference.factor.rows import Rows, lay_out
from multistudy.inference.factor.sources import Source, Table
from multistudy.inference.factor.state import State
from multistudy.inference.factor.steps import Pass

AXIS = "rows"  # of the mesh of devices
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


def sharded(source: Source, devices: Sequence[Any]) -> tuple[Rows, Pass]:
    """The totals, and a pass in which each device takes its own rows. All lay them out in arrays of one shape."""
    parts, room = device_rows(len(source.study), devices), -(-len(source.study) // len(devices))
    mesh = Mesh(np.array(sorted(devices, key=lambda device: (device.process_index, device.id))), (AXIS,))
    tiles, squares = [], np.zeros(source.counts.shape)
    for device, part in parts.items():
        rows = lay_out(source, source.read(part), part, room)
        tiles.append(jax.device_put(rows.tiles, device))
        squares += rows.squares

    def joined(*pieces: jax.Array) -> jax.Array:
        shape = len(devices) * len(pieces[0]), *pieces[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, PartitionSpec(AXIS)), list(pieces))

    spread = replace(rows.with_tiles(jax.tree.map(joined, *tiles)), squares=source.total(squares, np.add))

    def moments(state: State) -> Moments:
        whole = _summed(mesh, widths_for(spread, state), spread, jax.tree.map(np.asarray, state))
        return jax.tree.map(np.asarray, whole)

    return spread.totals, moments


@partial(jax.jit, static_argnames=("mesh", "widths"))
def _summed(mesh: Mesh, widths: tuple[int, ...], rows: Rows, state: State) -> Moments:
    def own(tiles: Any, rest: Rows, state: State) -> Moments:
        return jax.lax.psum(expect_within(rest.with_tiles(tiles), state, widths), AXIS)

    specs = PartitionSpec(AXIS), PartitionSpec(), PartitionSpec()
    over_devices = jax.shard_map(own, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)
    return over_devices(rows.tiles, rows.with_tiles((None,) * len(rows.tiles)), state)


def streamed(source: Source, sample: Source) -> tuple[Rows, Pass]:
    """The whole data's totals on the `sample`'s tiles, and a pass that reads the rows a chunk at a time."""
    room, squares = 0, 0.0

    def chunks() -> Any:
        for start, table in source.read(source.part):
            yield lay_out(source, [(start, table)], range(start, start + len(table.x)), max(room, len(table.x)))

    for chunk in chunks():
        room, squares = max(room, len(chunk.x) - chunk.height), squares + chunk.squares

    def moments(state: State) -> Moments:
        whole = None
        for chunk in chunks():
            jax.block_until_ready(whole)  # each chunk is read while the one before is summed, and no sooner
            whole = pass_over(chunk, state) if whole is None else _add(whole, pass_over(chunk, state))
        return source.total(jax.tree.map(np.asarray, whole), np.add)

    everything = range(len(sample.study))
    rows = lay_out(source._replace(study=sample.study), sample.read(everything), everything)
    return replace(rows, squares=source.total(squares, np.add)), moments


_add = jax.jit(partial(jax.tree.map, jnp.add))
