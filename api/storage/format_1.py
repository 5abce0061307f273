"""The one-way reader of format 1, which stored the fields of that release's classes as JSON.

Each old class is read as a plain dict of its fields, and then turned into today's result.
"""

import json
from dataclasses import fields
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
from xarray import Dataset

from multistudy.data.format_1 import studies_from_format_1
from multistudy.diagnostics.result import Result
from multistudy.inference.options import Options
from multistudy.storage import format_1_factor, graph, settings
from multistudy.storage.groups import Saved, with_saved_row_draws


class Record(dict[str, Any]):
    """The fields of an old class, and its `name`."""

    name: str


def read(groups: dict[str, Dataset]) -> Result:
    """The result in the `groups` of a format 1 file."""
    record = _decode(json.loads(groups["multistudy"]["record"].to_numpy().tobytes()), groups)
    data = studies_from_format_1(record["data"])
    saved = Saved(
        _model(record["model"]), record["method"], Options(**record["options"]), data, data.sizes.to_numpy(), groups
    )
    if record.name == "GraphFit":
        return with_saved_row_draws(graph.from_format_1(saved, record), saved)
    result = format_1_factor.read(saved, record)
    return result if result.given_sample is None else with_saved_row_draws(result, saved)


def _model(record: Any) -> Any:
    """A model or a prior. An old fit never acquires a later default, so it is `plain` where that is a choice."""
    if not isinstance(record, Record):
        return record
    kind = settings.class_named(record.name)
    keywords = {name: _model(value) for name, value in record.items()}
    if "plain" in (field.name for field in fields(kind)):
        keywords["plain"] = True
    return kind(**keywords)


def _decode(value: Any, groups: dict[str, Dataset]) -> Any:
    """Anything but a number, text, null or a list is an object with one key, which says what it is."""

    def decode(value: Any) -> Any:
        match value:
            case list():
                return [decode(part) for part in value]
            case {"array": [place, _]}:
                group, name = place.split("/")
                return groups[group][name].to_numpy()
            case {"empty": [shape, dtype]}:
                return np.zeros(shape, dtype)
            case {"record": [name, content]}:
                record = Record({key: decode(part) for key, part in content.items()})
                record.name = name
                return record
            case {"tuple": parts}:
                return tuple(decode(parts))
            case {"dict": pairs}:
                return dict(decode(pairs))
            case {"table": [cells, columns]}:
                return pd.DataFrame(decode(cells), columns=decode(columns), copy=False)
            case {"range": [start, stop, step, name]}:
                return pd.RangeIndex(start, stop, step, name=decode(name))
            case {"index": [labels, dtype, [name]]}:
                return _index(decode(labels), dtype, decode(name))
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


def _index(labels: list[Any], dtype: str, name: Any) -> pd.Index:
    """An Arrow dictionary's type can't be rebuilt from its name, so such labels keep their own types."""
    if dtype.startswith("dictionary"):
        return pd.Index(labels, name=name, tupleize_cols=False)
    return pd.Index(labels, dtype=dtype, name=name, tupleize_cols=False)
