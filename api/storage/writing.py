"""Writing a fit in the current format."""

import json
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import numpy as np
from xarray import Dataset, DataTree

from multistudy.data import DataError, saved
from multistudy.diagnostics.arviz import CELLS, parameters_tree, to_group, to_idata
from multistudy.diagnostics.result import Result
from multistudy.output import staged
from multistudy.storage import checksum, settings
from multistudy.storage.families import FORMAT, family_of


def save(result: Result, path: Path, draws: bool, rows: bool) -> None:
    """Write `result` to `path`, with or without new `draws` and the training `rows`."""
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name a file, such as {path / 'fit.nc'}.")
    # HDF5 doesn't recover from a full disk, so it writes to memory.
    content = to_tree(result, draws, rows).to_netcdf(engine="h5netcdf")
    with staged(path.parent) as scratch:
        (scratch / path.name).write_bytes(content)
        with (scratch / path.name).open("ab") as file:
            file.write(checksum.trailer(content))


def to_tree(result: Result, draws: bool, rows: bool) -> DataTree:
    """ArviZ's groups, and beside them those that describe the data's columns and the result."""
    options = {field.name: getattr(result.options, field.name) for field in fields(result.options)}
    del options["progress"]
    attributes = {
        "format_version": FORMAT,
        "multistudy_version": version("multistudy"),
        "model_description": json.dumps(settings.describe(result.model)),
        "options": json.dumps({name: settings.describe(value) for name, value in options.items()}),
        "checksum": "the CRC-32 of all before it, in the last line of the file",
    }
    shown = result if draws and result.can_draw else result.without_new_draws
    tree = to_idata(shown) if rows and result.has_rows else parameters_tree(shown)
    groups = saved.to_groups(result.data if rows else result.data.without_rows())
    groups |= {"fit_stats": _fit_stats(result)} | family_of(result.model).to_groups(result, rows)
    if "observed_data" in tree.children and result.observed is not result.data.x:
        groups["cells"] = to_group({"x": result.data.x}, {"x": CELLS}, result.coords, drawn=False)
    for name, group in groups.items():
        tree[name] = DataTree(group)
    tree.attrs = {**tree.attrs, **attributes}
    return tree


def _fit_stats(result: Result) -> Dataset:
    stats = result.posterior.stats
    arrays = {"size": result.sizes, "objective": stats.objective}
    if stats.diverging is not None:
        arrays["diverging"] = stats.diverging
    dims = {"size": ("study",), "objective": ("iteration",), "diverging": ("chain", "draw")}
    group = to_group(arrays, dims, result.coords, drawn=False)
    group.attrs = {"converged": np.int8(stats.converged), "iterations": stats.iterations}
    if stats.convergence is not None:
        group.attrs |= {"split_r_hat": stats.convergence.r_hat, "effective_size": stats.convergence.effective_size}
    return group
