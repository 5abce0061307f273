"""Labelled draws, in the form that ArviZ reads."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from arviz_base import from_dict
from xarray import DataTree

FEATURE = "feature"  # the variables' dimension: ArviZ's summary fails on one called "variable"


class Labelled(NamedTuple):
    """An array, and the names of its axes after any chain and draw."""

    values: np.ndarray
    dims: tuple[str, ...]


def to_tree(
    groups: Mapping[str, Mapping[str, Labelled]], coords: Mapping[str, pd.Index], attrs: Mapping[str, str]
) -> DataTree:
    """Build the tree. Empty arrays are left out, and labels other than numbers become text, as netCDF needs."""
    kept = {group: {name: a for name, a in arrays.items() if a.values.size} for group, arrays in groups.items()}
    return from_dict(
        {group: {name: a.values for name, a in arrays.items()} for group, arrays in kept.items()},
        dims={name: list(a.dims) for arrays in kept.values() for name, a in arrays.items()},
        coords={
            dim: labels.to_numpy() if labels.dtype.kind in "iuf" else np.array([str(label) for label in labels], str)
            for dim, labels in coords.items()
        },
        attrs={"/": dict(attrs)},
    )
