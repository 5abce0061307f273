"""Labelled draws, in the form that ArviZ reads."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from xarray import Dataset

FEATURE = "feature"  # the variables' dimension: ArviZ's summary fails on one called "variable"


class Contents(NamedTuple):
    """A family's part of the tree."""

    name: str  # of the observed variable
    observed: np.ndarray  # (row, feature)
    posterior: Mapping[str, np.ndarray]  # (chain, draw, …)
    log_likelihood: np.ndarray  # (chain, draw, row)
    diverging: np.ndarray | None  # (chain, draw)
    dims: Mapping[str, tuple[str, ...]]  # of the posterior's arrays, after chain and draw
    coords: Mapping[str, pd.Index]


def to_group(
    arrays: Mapping[str, np.ndarray], dims: Mapping[str, Sequence[str]], coords: Mapping[str, Any], drawn: bool = True
) -> Dataset:
    """One group. Empty arrays are left out, and labels other than numbers become text, as netCDF needs."""
    lead = ("chain", "draw") if drawn else ()
    group = Dataset({name: ((*lead, *dims.get(name, ())), a) for name, a in arrays.items() if a.size})
    labels = {dim: np.asarray(coords.get(dim, range(size))) for dim, size in group.sizes.items()}  # type: ignore[call-overload]
    return group.assign_coords(
        {dim: own if own.dtype.kind in "iuf" else np.array(list(map(str, own)), str) for dim, own in labels.items()}
    )
