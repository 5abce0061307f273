"""Saved fits: ArviZ's groups, and beside them the fit itself as plain data. docs/saved-fits.md has the format."""

import json
import os
from dataclasses import fields, is_dataclass, replace
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from multistudy import models
from multistudy.base import Fit
from multistudy.data import DataError, Studies
from multistudy.data.census import Census
from multistudy.data.covariates import Terms
from multistudy.data.scaling import Scaling
from multistudy.data.stored import OnDisk
from multistudy.factor.results import FactorFit
from multistudy.inference import chains, options
from multistudy.inference.factor import solution, state
from multistudy.inference.ising import answers, field, gibbs, posterior, vi
from multistudy.ising.results import GraphFit
from multistudy.models import beliefs
from multistudy.models.priors import gamma_process, spike_slab
from multistudy.output import staged

FORMAT, GROUP = 1, "multistudy"
# All that a file can ask for. These names, and the classes' fields, are part of the format.
RECORDS: dict[str, Any] = {
    "FactorFit": FactorFit,
    "GraphFit": GraphFit,
    "Studies": Studies,
    "Terms": Terms,
    "Scaling": Scaling,
    "Census": Census,
    "OnDisk": OnDisk,
    "Options": options.Options,
    "Mixing": chains.Mixing,
    "FactorRegression": models.FactorRegression,
    "MultiStudyFactors": models.MultiStudyFactors,
    "Solution": solution.Solution,
    "Approximation": solution.Approximation,
    "Sampled": solution.Sampled,
    "State": state.State,
    "Block": state.Block,
    "Gamma": beliefs.Gamma,
    "Beta": beliefs.Beta,
    "GammaProcessHyper": gamma_process.Hyper,
    "SpikeSlabHyper": spike_slab.Hyper,
    "MultiIsing": models.MultiIsing,
    "GraphPrior": models.GraphPrior,
    "Posterior": posterior.Posterior,
    "Answers": answers.Answers,
    "GraphDraw": gibbs.Draw,
    "Field": field.Field,
    "GraphApproximation": vi.Approximation,
    "Normals": vi.Normals,
}


def _records() -> dict[str, Any]:
    """Those, and every loading prior that has been defined. So a file can't cause an import."""
    priors: list[type] = [models.Prior]
    for prior in priors:
        priors += prior.__subclasses__()
    return {prior.__name__: prior for prior in priors} | RECORDS


def save(fit: Fit, path: Path, draws: bool) -> None:
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name a file, such as {path / 'fit.nc'}.")
    shown = fit if draws else fit.at_hand
    tree = shown.idata.copy() if fit.data.in_memory else xr.DataTree()
    if isinstance(fit, FactorFit):
        fit = replace(fit, kept=fit.draws if shown is fit and fit.data.in_memory else None)
    # Draws and data that ArviZ's groups already hold are not written twice.
    places = {id(a.data): f"{group.name}/{name}" for group in tree.leaves for name, a in group.data_vars.items()}
    arrays: dict[str, Any] = {}
    record = _Encoder(places, arrays).encode(fit)
    arrays["record"] = "byte", np.frombuffer(json.dumps(record).encode(), np.uint8)
    tree[GROUP] = xr.DataTree(xr.Dataset(arrays))
    tree.attrs = {**tree.attrs, "format_version": FORMAT, "multistudy_version": version("multistudy")}
    # HDF5 doesn't recover from a full disk, so it writes to memory.
    content = tree.to_netcdf(engine="h5netcdf")
    with staged(path.parent) as scratch:
        (scratch / path.name).write_bytes(content)


def load(path: str | os.PathLike[str]) -> Any:
    """The fit that `save` wrote. No code in the file is run. A folder stands for the `fit.nc` in it."""
    path = Path(path, "fit.nc") if Path(path).is_dir() else Path(path)
    try:
        with xr.open_datatree(path, engine="h5netcdf", decode_cf=True, mask_and_scale=False) as opened:
            tree = opened.load()
    except FileNotFoundError as error:
        raise DataError(f"Can't read {path}: there is no such file.") from error
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise DataError(f"{path} is not a saved fit, or is damaged. Name a file that `save` wrote.") from error
    if GROUP not in tree.children or "format_version" not in tree.attrs:
        raise DataError(f"{path} is a netCDF file, but not a saved fit. Write one with `fit.save`.")
    if tree.attrs["format_version"] > FORMAT:
        raise DataError(f"{path} is from multistudy {tree.attrs['multistudy_version']}. Upgrade to open it.")
    try:
        fit = _decode(json.loads(tree[GROUP]["record"].to_numpy().tobytes()), tree, _records())
    except (TypeError, KeyError, json.JSONDecodeError, UnicodeError) as error:
        raise DataError(f"{path} is damaged: {error!r}.") from error
    if isinstance(fit, GraphFit) or fit.kept:
        vars(fit)["idata"] = tree.drop_nodes(GROUP)
    return fit


class _Encoder:
    """Turns a fit into JSON, in which anything but a number, text, null or a list is {kind: content}."""

    def __init__(self, places: dict[int, str], arrays: dict[str, Any]) -> None:
        self.places, self.arrays, self.names = places, arrays, {kind: name for name, kind in _records().items()}

    def encode(self, value: Any) -> Any:
        match value:
            case np.generic():
                return self.encode(value.item())
            case None | bool() | int() | float() | str():
                return value
            case np.ndarray() | jax.Array():
                return self._array(value)
            case _ if type(value) in self.names:
                content = {name: self.encode(part) for name, part in _fields(value).items()}
                return {"record": [self.names[type(value)], content]}
            case list():
                return [self.encode(part) for part in value]
            case tuple() if not hasattr(value, "_fields"):
                return {"tuple": self.encode(list(value))}
            case dict():
                return {"dict": [self.encode([key, part]) for key, part in value.items()]}
            case pd.DataFrame():
                return {"table": self.encode([value.to_numpy(), value.columns])}
            case pd.RangeIndex():
                return {"range": self.encode([value.start, value.stop, value.step, value.name])}
            case pd.Index():
                return {"index": self.encode([value.tolist(), str(value.dtype), list(value.names)])}
            case pd.Interval():
                return {"interval": self.encode([value.left, value.right, value.closed])}
            case pd.Period() | pd.Timedelta():
                return str(value)  # the index's type brings it back
            case date():
                return {"time" if hasattr(value, "hour") else "date": value.isoformat()}
        raise ValueError(
            f"A {type(value).__name__} can't be saved. Use text or numbers as labels, and tuples in priors."
        )

    def _array(self, value: Any) -> Any:
        if not value.size:
            return {"empty": [value.shape, value.dtype.name]}
        # Sums depend on the layout in their last digit, so that is kept too.
        axes = np.argsort(-np.abs(np.asarray(value).strides), kind="stable").tolist()
        if id(value) in self.places:
            return {"array": [self.places[id(value)], axes]}
        name = f"array_{len(self.arrays)}"
        self.arrays[name] = [f"{name}_{axis}" for axis in range(value.ndim)], np.asarray(value)
        return {"array": [f"{GROUP}/{name}", axes]}


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, OnDisk):
        return {"file": None, "shape": value.shape}
    if not is_dataclass(value):
        return value._asdict() if hasattr(value, "_fields") else vars(value)
    return {entry.name: getattr(value, entry.name) for entry in fields(value) if entry.name != "progress"}


def _decode(value: Any, tree: xr.DataTree, records: dict[str, Any]) -> Any:
    def decode(value: Any) -> Any:
        match value:
            case list():
                return [decode(part) for part in value]
            case {"array": [place, axes]}:
                return np.asarray(tree[place].to_numpy().transpose(axes), order="C").transpose(np.argsort(axes))
            case {"empty": [shape, dtype]}:
                return np.zeros(shape, dtype)
            case {"record": [name, content]}:
                if name not in records:
                    raise DataError(f"This fit uses the prior {name}. Define or import that class before loading it.")
                content = {key: decode(part) for key, part in content.items()}
                return Studies.restored(content) if name == "Studies" else records[name](**content)
            case {"tuple": parts}:
                return tuple(decode(parts))
            case {"dict": pairs}:
                return dict(decode(pairs))
            case {"table": [cells, columns]}:
                return pd.DataFrame(decode(cells), columns=decode(columns), copy=False)
            case {"range": [start, stop, step, name]}:
                return pd.RangeIndex(start, stop, step, name=decode(name))
            case {"index": [labels, dtype, [name]]}:
                return pd.Index(decode(labels), dtype, name=decode(name), tupleize_cols=False)
            case {"index": [labels, _, names]}:
                return pd.MultiIndex.from_tuples(decode(labels), names=decode(names))
            case {"interval": ends}:
                return pd.Interval(*decode(ends))
            case {"time": text}:
                return pd.Timestamp(text)
            case {"date": text}:
                return date.fromisoformat(text)
        return value

    return decode(value)
