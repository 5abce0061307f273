"""A `Studies` as netCDF groups, for format 2 of saved fits.

The group `schema` has the coordinates `feature`, `study`, `covariate` and `term`, and in its attribute `description`
the JSON that says how the columns are read. The group `rows` has what belongs to single rows, except the variables'
cells. Labels are whole numbers or text there; the descriptions keep their exact types.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from multistudy.data.depths import Depths
from multistudy.data.labels import as_coordinate, index_from_json, index_to_json, label_from_json, label_to_json
from multistudy.data.missing import MissingCodes
from multistudy.data.schema import Schema
from multistudy.data.stored import OnDisk
from multistudy.data.studies import Studies
from multistudy.data.terms import DesignColumn, Multiplicand, Terms
from multistudy.data.transforms import Transform


def to_groups(data: Studies) -> dict[str, xr.Dataset]:
    """The groups `schema` and, unless `data` has no rows, `rows`."""
    groups = {"schema": _schema_group(data.schema)}
    if len(data.index):
        groups["rows"] = _rows_group(data)
    return groups


def from_groups(groups: Mapping[str, xr.Dataset], x: np.ndarray | None = None) -> Studies:
    """The `Studies` that `to_groups` wrote. `x` are its cells after any transform, or None if they were not saved."""
    schema = _read_schema(groups["schema"])
    names = pd.Index(list(schema.terms.levels), tupleize_cols=False)
    if "rows" not in groups:
        covariates = pd.DataFrame(columns=names, dtype=float)
        return Studies.from_parts(schema, schema.rows(None, covariates, np.zeros(0, int))).without_rows()
    group = groups["rows"]
    description = json.loads(group.attrs["description"])
    index = index_from_json(description["row"], group["row"].to_numpy())
    values = group["covariates"].to_numpy() if len(names) else np.empty((len(index), 0))
    rows = schema.rows(
        OnDisk((len(index), len(schema.variables))) if x is None else x,
        pd.DataFrame(values, index, names),
        group["study_index"].to_numpy().astype(int),
        weight=group["weight"].to_numpy() if "weight" in group else None,
        offset=group["offset"].to_numpy() if "offset" in group else None,
        censored=group["censored"].to_numpy().astype(bool) if "censored" in group else None,
        dropped=index_from_json(description["dropped"]),
        unmatched=index_from_json(description["unmatched"]),
        notes=tuple(description["notes"]),
    )
    return Studies.from_parts(schema, rows)


def _rows_group(data: Studies) -> xr.Dataset:
    row = as_coordinate(data.index)
    description = {
        "row": index_to_json(data.index, row),
        "dropped": index_to_json(data.dropped),
        "unmatched": index_to_json(data.unmatched),
        "notes": data.rows.notes,
    }
    group = xr.Dataset(coords={"row": row}, attrs={"description": json.dumps(description)})
    group["study_index"] = "row", data.study.astype(np.int32), {"long_name": "position in schema/study, from 0"}
    if data.terms.levels:
        meaning = {"long_name": "a number, or the position among the covariate's levels, from 0"}
        group["covariates"] = ("row", "covariate"), data.covariates.to_numpy(), meaning
        group.coords["covariate"] = as_coordinate(data.covariates.columns)
    for name, values in ("weight", data.weight), ("offset", data.offset):
        if values is not None:
            group[name] = "row", values
    if data.censored is not None:
        group["censored"] = ("row", "feature"), data.censored
    return group


def _schema_group(schema: Schema) -> xr.Dataset:
    coordinates = {"feature": as_coordinate(schema.variables), "study": as_coordinate(schema.studies)}
    description = {
        "feature": index_to_json(schema.variables, coordinates["feature"]),
        "study": index_to_json(schema.studies, coordinates["study"]),
        "study_column": label_to_json(schema.study_column),
        "id_column": label_to_json(schema.id_column),
        "weight_column": label_to_json(schema.weight_column),
        "reference": schema.reference,
        **_describe_terms(schema.terms),
        "coding": [
            {"column": label_to_json(name), "answers": {a: None if np.isnan(c) else c for a, c in codes.items()}}
            for name, codes in schema.codes.items()
        ],
        "codes_empty_cells": schema.codes_empty_cells,
        "missing": {
            "everywhere": [label_to_json(code) for code in schema.missing.everywhere],
            "by_column": [
                {"column": label_to_json(name), "codes": [label_to_json(code) for code in codes]}
                for name, codes in schema.missing.by_column.items()
            ],
            "checked": schema.missing.checked,
        },
        "transform": schema.transform.name,
        "layer": schema.layer,
        "by_table": schema.by_table,
        "samples_in": schema.samples_in,
        "library_size": label_to_json(schema.library_size),
        "typical_library_size": schema.depths and schema.depths.typical_size,
        "below_limit": schema.below_limit,
        "notes": schema.notes,
    }
    group = xr.Dataset(coords=coordinates, attrs={"description": json.dumps(description)})
    if schema.terms.levels:
        group.coords["covariate"] = as_coordinate(pd.Index(list(schema.terms.levels), tupleize_cols=False))
    if schema.terms.columns:
        group.coords["term"] = as_coordinate(pd.Index([column.name for column in schema.terms.columns]))
    if schema.transform.offset is not None:
        group["log_offset"] = "feature", schema.transform.offset, {"long_name": "c in log(x + c)"}
    if schema.depths is not None and schema.depths.profile is not None:
        group["depth_profile"] = "feature", schema.depths.profile, {"long_name": "the counts at a library size of one"}
    if schema.limits is not None:
        group["given_limit"] = "feature", schema.given_limits
        group["limit"] = ("study", "feature"), schema.limits, {"long_name": "the detection limit, after any transform"}
    return group


def _read_schema(group: xr.Dataset) -> Schema:
    description = json.loads(group.attrs["description"])
    missing = description["missing"]
    return Schema(
        variables=index_from_json(description["feature"], group["feature"].to_numpy()),
        studies=index_from_json(description["study"], group["study"].to_numpy()),
        terms=_read_terms(description),
        study_column=label_from_json(description["study_column"]),
        id_column=label_from_json(description["id_column"]),
        weight_column=label_from_json(description.get("weight_column")),
        reference=description["reference"],
        codes={
            label_from_json(entry["column"]): {a: np.nan if c is None else c for a, c in entry["answers"].items()}
            for entry in description["coding"]
        },
        codes_empty_cells=description["codes_empty_cells"],
        missing=MissingCodes(
            _labels(missing["everywhere"]),
            {label_from_json(entry["column"]): _labels(entry["codes"]) for entry in missing["by_column"]},
            missing["checked"],
        ),
        transform=Transform(
            description["transform"], group["log_offset"].to_numpy() if "log_offset" in group else None
        ),
        layer=description["layer"],
        by_table=description["by_table"],
        samples_in=description["samples_in"],
        library_size=label_from_json(description.get("library_size", False)),
        depths=_read_depths(group, description.get("typical_library_size")),
        below_limit=description.get("below_limit"),
        given_limits=group["given_limit"].to_numpy() if "limit" in group else None,
        limits=group["limit"].to_numpy() if "limit" in group else None,
        notes=tuple(description["notes"]),
    )


def _read_depths(group: xr.Dataset, typical_size: float | None) -> Depths | None:
    profile = group["depth_profile"].to_numpy() if "depth_profile" in group else None
    return None if typical_size is None else Depths(typical_size, profile)


def _describe_terms(terms: Terms) -> dict[str, Any]:
    return {
        "covariates": [
            {
                "name": label_to_json(name),
                "levels": None if known is None else index_to_json(known),
                "averages": terms.averages.get(name),
                "unrecorded_in": terms.unrecorded.get(name, []),
            }
            for name, known in terms.levels.items()
        ],
        "keep": [[label_to_json(name) for name in term] for term in terms.keep],
        "remove": [[label_to_json(name) for name in term] for term in terms.remove],
        "design": [
            {
                "name": column.name,
                "product": [
                    {"covariate": label_to_json(part.covariate), "level": part.level, "power": part.power}
                    for part in column.product
                ],
                "removed": column.removed,
                "study": column.study,
                "center": column.center,
            }
            for column in terms.columns
        ],
    }


def _read_terms(description: dict[str, Any]) -> Terms:
    covariates = {label_from_json(entry["name"]): entry for entry in description["covariates"]}
    columns = []
    for entry in description["design"]:
        parts = (Multiplicand(label_from_json(p["covariate"]), p["level"], p["power"]) for p in entry["product"])
        columns.append(DesignColumn(entry["name"], tuple(parts), entry["removed"], entry["study"], entry["center"]))
    return Terms(
        levels={name: entry["levels"] and index_from_json(entry["levels"]) for name, entry in covariates.items()},
        keep=[tuple(_labels(term)) for term in description["keep"]],
        remove=[tuple(_labels(term)) for term in description["remove"]],
        columns=columns,
        averages={name: entry["averages"] for name, entry in covariates.items() if entry["averages"]},
        unrecorded={name: entry["unrecorded_in"] for name, entry in covariates.items() if entry["unrecorded_in"]},
    )


def _labels(values: list[Any]) -> list[Any]:
    return [label_from_json(value) for value in values]
