"""Where the rows are kept during a fit. To an engine it makes no difference."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax

from multistudy.inference.factor.backend.passes import e_step
from multistudy.inference.factor.backend.sharding import EStep, sample_of, sharded, streamed
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.backend.tiles import Tiles, arrange
from multistudy.inference.factor.statistics import Totals


class Backend(NamedTuple):
    """An engine's view of the data."""

    e_step: EStep  # over all the rows
    totals: Totals  # in NumPy
    device_totals: Totals  # the same numbers, for compiled code
    sample: Tiles  # in NumPy: the rows that new factors are proposed from, which is all of them if they are at hand
    resident: Tiles | None  # the rows that minibatches can be drawn from


def local_backend(source: Source, compress: bool = True, room: int = 0) -> Backend:
    """All the rows on one device. On a CPU, that shares its memory with NumPy."""
    tiles = arrange(source, compress, room)
    on_device = jax.device_put(tiles)
    return Backend(partial(e_step, on_device), tiles.totals, on_device.totals, tiles, on_device)


def backend_for(source: Source, seed: int, devices: Sequence[Any] | None) -> Backend:
    """The rows on one device, or sharded over the `devices`, unless they can be compressed."""
    if devices is None or source.compressible:
        return local_backend(source)
    sample = arrange(sample_of(source, seed), compress=False)
    totals, sharded_e_step = sharded(source, devices)
    return Backend(sharded_e_step, totals, totals, sample, None)


def streaming_backend_for(source: Source, seed: int, devices: Sequence[Any] | None) -> Backend:
    """For minibatches: the rows as they are if they are in memory, and else compressed or streamed."""
    if devices is None and not source.streams:
        return local_backend(source, compress=False)
    if source.compressible:
        return local_backend(source)
    sample = sample_of(source, seed)
    resident, streamed_e_step = streamed(source, sample)
    return Backend(streamed_e_step, resident.totals, resident.totals, arrange(sample, compress=False), resident)
