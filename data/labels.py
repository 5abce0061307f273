"""Labels of any kind as JSON, so that they come back from a saved fit exactly as they were."""

from datetime import date, time
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from multistudy.data.errors import DataError


def label_to_json(label: Any) -> Any:
    """Text, finite numbers, booleans and None as they are; any other label as an object with one key, its kind."""
    match label:
        case np.datetime64() | np.timedelta64():
            return label_to_json(pd.Index([label])[0])
        case np.generic():
            return label_to_json(label.item())
        case float() if not np.isfinite(label):
            return {"float": str(label)}
        case None | bool() | int() | float() | str():
            return label
        case _ if label is pd.NA or label is pd.NaT:
            return {"empty": str(label)}
        case tuple():
            return {"tuple": [label_to_json(part) for part in label]}
        case pd.Interval():
            return {"interval": [label_to_json(label.left), label_to_json(label.right), label.closed]}
        case pd.Period():
            return {"period": [str(label), label.freqstr]}
        case pd.Timedelta():
            return {"duration": label.isoformat()}
        case time():
            return {"time_of_day": label.isoformat()}
        case date():
            return {"time" if hasattr(label, "hour") else "date": label.isoformat()}
        case Decimal():
            return {"decimal": str(label)}
        case bytes():
            return {"bytes": label.hex()}
    raise DataError(f"A label of type {type(label).__name__} can't be saved: {label!r}. Use text or numbers as labels.")


def label_from_json(value: Any) -> Any:
    """The label that `label_to_json` wrote as `value`."""
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    readers: dict[str, Any] = {
        "float": float,
        "empty": {str(pd.NA): pd.NA, str(pd.NaT): pd.NaT}.get,
        "tuple": lambda parts: tuple(map(label_from_json, parts)),
        "interval": lambda parts: pd.Interval(*map(label_from_json, parts)),
        "period": lambda parts: pd.Period(*parts),
        "duration": pd.Timedelta,
        "time_of_day": time.fromisoformat,
        "time": pd.Timestamp,
        "date": date.fromisoformat,
        "decimal": Decimal,
        "bytes": bytes.fromhex,
    }
    return readers[kind](content)


def as_coordinate(index: pd.Index) -> np.ndarray:
    """An index as whole numbers or as text, which any reader of netCDF can show."""
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "iu":
        return index.to_numpy()
    return np.array([str(label).replace("\0", "").encode(errors="replace").decode() for label in index], object)


def index_to_json(index: pd.Index, coordinate: np.ndarray | None = None) -> dict[str, Any]:
    """An index's names, type and labels. The labels are left out if its stored `coordinate` has them exactly."""
    description: dict[str, Any] = {"names": [label_to_json(name) for name in index.names]}
    if isinstance(index, pd.RangeIndex):
        return description | {"range": [index.start, index.stop, index.step]}
    if isinstance(index, pd.MultiIndex):
        return description | {"levels": [index_to_json(index.get_level_values(i)) for i in range(index.nlevels)]}
    if isinstance(index.dtype, pd.CategoricalDtype):
        description |= {"categories": index_to_json(index.dtype.categories), "ordered": index.dtype.ordered}
    elif isinstance(index.dtype, pd.ArrowDtype):
        # Not every Arrow type can be rebuilt from its name.
        import pyarrow as pa

        description["arrow_schema"] = pa.schema([("label", index.dtype.pyarrow_dtype)]).serialize().to_pybytes().hex()
    else:
        description["dtype"] = str(index.dtype)
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freq is not None:
        description["frequency"] = index.freqstr
    labels = [label_to_json(label) for label in index]
    if coordinate is None or labels != coordinate.tolist():
        description["labels"] = labels
    return description


def index_from_json(description: dict[str, Any], coordinate: np.ndarray | None = None) -> pd.Index:
    """The index that `index_to_json` described, given the same `coordinate`."""
    names = [label_from_json(name) for name in description["names"]]
    if "range" in description:
        return pd.RangeIndex.from_range(range(*description["range"]), name=names[0])
    if "levels" in description:
        return pd.MultiIndex.from_arrays([index_from_json(level) for level in description["levels"]], names=names)
    stored = description["labels"] if "labels" in description else np.asarray(coordinate).tolist()
    labels = [label_from_json(label) for label in stored]
    if "categories" in description:
        dtype = pd.CategoricalDtype(index_from_json(description["categories"]), description["ordered"])
        return pd.CategoricalIndex(pd.Index(labels, dtype="object", tupleize_cols=False), dtype=dtype, name=names[0])
    if "arrow_schema" in description:
        import pyarrow as pa

        kind = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(description["arrow_schema"]))).field(0).type
        array = pa.array(labels, kind, from_pandas=True)
        return pd.Index(pd.arrays.ArrowExtensionArray(array), name=names[0])
    index = pd.Index(labels, description["dtype"], name=names[0], tupleize_cols=False)
    return type(index)(index, freq=description["frequency"]) if "frequency" in description else index  # type: ignore[call-overload]
