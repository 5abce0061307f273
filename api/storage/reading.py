"""Opening a saved fit of any format."""

import json
import os
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr

from multistudy.data import DataError
from multistudy.data import saved as saved_data
from multistudy.diagnostics.factor.draws import ESTIMATE
from multistudy.diagnostics.result import Result
from multistudy.fitting import labelled
from multistudy.inference.base import Convergence, FitStats
from multistudy.inference.options import Options
from multistudy.storage import checksum, format_1, settings
from multistudy.storage.families import FORMAT, family_of
from multistudy.storage.groups import Saved, with_saved_row_draws

DAMAGED = "{} is not a saved fit, or is damaged. Name a file that `save` wrote."


def load(path: str | os.PathLike[str]) -> Any:
    """Open a fit that `save` or the command line wrote, in this release or any earlier one.

    No code in the file is run. If the fit has a prior or a model of your own, define or import that class first.

    Parameters
    ----------
    path : str or path
        The file. A folder stands for the `fit.nc` in it.

    Returns
    -------
    FactorFit, GraphFit or ProgramFit
        The fit, with the results that it had.

    Raises
    ------
    DataError
        If the file is not a saved fit, has been changed or damaged, or comes from a later release.

    Examples
    --------
    Send a fit to another site, without the rows that it was fitted to:

    >>> import pathlib, tempfile, multistudy as ms
    >>> fit = ms.fit(ms.FactorRegression(factors=3), ms.datasets.bladder())
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fit.save(pathlib.Path(folder, "model.nc"), draws=False, rows=False)
    ...     model = ms.load(pathlib.Path(folder, "model.nc"))
    >>> model.loadings.equals(fit.loadings), len(model.data.index)
    (True, 0)
    """
    path = Path(path, "fit.nc") if Path(path).is_dir() else Path(path)
    if not path.exists():
        raise DataError(f"Can't read {path}: there is no such file.")
    try:
        version = _format_version(path)
        if version > 1 and not checksum.is_intact(path):
            raise DataError(f"{path} is damaged, or was changed after it was saved: its checksum is wrong.")
        with xr.open_datatree(path, engine="h5netcdf", decode_cf=True, mask_and_scale=False) as opened:
            tree = opened.load()
        groups = {name: child.to_dataset() for name, child in tree.children.items()}
        return labelled(format_1.read(groups) if version == 1 else _read(tree.attrs, groups))
    except (DataError, PermissionError):
        raise
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise DataError(DAMAGED.format(path)) from error


def _format_version(path: Path) -> int:
    """It lies in the file's first header, which HDF5 does check, and so is safe to read before the checksum."""
    with h5py.File(path, "r") as file:
        if "format_version" not in file.attrs:
            raise DataError(f"{path} is a netCDF file, but not a saved fit. Write one with `fit.save`.")
        version = int(np.ravel(file.attrs["format_version"])[0])
    if version > FORMAT:
        raise DataError(f"{path} has format {version}, from a later multistudy. Upgrade to open it.")
    return version


def _read(attributes: dict[Any, Any], groups: dict[str, xr.Dataset]) -> Result:
    model = settings.rebuild(json.loads(attributes["model_description"]))
    family = family_of(model)
    record = groups["fit_stats"]
    saved = Saved(
        model,
        attributes["method"],
        Options(**json.loads(attributes["options"])),
        saved_data.from_groups(groups, _cells(groups)),
        record["size"].to_numpy(),
        groups,
    )
    arrays = saved.arrays("fit_stats")
    convergence = None
    if "split_r_hat" in record.attrs:
        convergence = Convergence(float(record.attrs["split_r_hat"]), float(record.attrs["effective_size"]))
    stats = FitStats(
        bool(record.attrs["converged"]),
        int(record.attrs["iterations"]),
        arrays.get("objective", np.zeros(0)),
        convergence,
        arrays.get("diverging"),
    )
    result = family.from_groups(saved, stats)
    return result if attributes["draws_method"] == ESTIMATE else with_saved_row_draws(result, saved)


def _cells(groups: dict[str, xr.Dataset]) -> np.ndarray | None:
    """The training cells, which ArviZ's group has, unless they are coded in another way there."""
    if "cells" in groups:
        return groups["cells"]["x"].to_numpy()
    if "observed_data" not in groups:
        return None
    (cells,) = groups["observed_data"].data_vars.values()
    return cells.to_numpy()
