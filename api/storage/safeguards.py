"""The groups `safeguards` and `screened_rows`, which a saved factor fit has unless it is plain."""

from dataclasses import replace
from typing import Any

import numpy as np
from xarray import Dataset

from multistudy.data.ranges import Range
from multistudy.diagnostics.arviz import to_group
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.safeguards import RowRecord, Safeguards
from multistudy.diagnostics.factor.sample_types import SampleTypes
from multistudy.diagnostics.result import FEATURE
from multistudy.inference.factor.outliers import Outliers, Rules
from multistudy.inference.factor.transport import Calibration
from multistudy.storage.groups import Saved

DIMS = {
    "fence": (FEATURE,),
    "margin_of_zero": (FEATURE,),
    "margin_of_one": (FEATURE,),
    "counts": ("study", FEATURE),
    "shift": ("study", "modelled_feature"),
    "log_stretch": ("study", "modelled_feature"),
    "log_variance": ("modelled_feature",),
    "type_axes": ("column", "axis"),
    "type_centres": ("type", "column"),
    "type_shifts": ("study", "type", "column"),
    "type_shares": ("study", "type"),
    "used": ("row",),
    "weight": ("row",),
    **{f"outlier_{name}": ("outlier",) for name in Outliers._fields},
}


def to_groups(result: FactorResult, coords: dict[str, Any], rows: bool) -> dict[str, Dataset]:
    """The groups. Only `screened_rows` says anything about any one row."""
    guards = result.safeguards
    if guards is None:
        return {}
    arrays = {"fence": guards.rules.fences, "counts": guards.counts} | guards.range._asdict()
    if guards.types is not None:
        arrays |= {f"type_{name}": values for name, values in guards.types._asdict().items()}
    group = to_group(arrays | result.calibration._asdict(), DIMS, coords, drawn=False)
    group.attrs = {
        "row_fence": guards.rules.row_fence,
        "tail": guards.rules.tail,
        "skewness": guards.skewness,
        "bad_rows": guards.bad[0],
        "bad_cells": guards.bad[1],
    }
    if not rows or guards.rows is None:
        return {"safeguards": group}
    by_row = {f"outlier_{name}": values for name, values in guards.rows.outliers._asdict().items()}
    by_row |= {"used": guards.rows.used, "weight": guards.rows.weight}
    return {"safeguards": group, "screened_rows": to_group(by_row, DIMS, coords, drawn=False)}


def with_saved(result: FactorResult, saved: Saved) -> FactorResult:
    """`result` with what those groups hold, if the file has them."""
    if "safeguards" not in saved.groups:
        return result
    arrays = saved.arrays("safeguards")
    attributes = saved.groups["safeguards"].attrs
    record = None
    if by_row := saved.arrays("screened_rows"):
        outliers = Outliers.none()
        if "outlier_rows" in by_row:  # empty arrays aren't written
            outliers = Outliers(*(by_row[f"outlier_{name}"] for name in Outliers._fields))
        record = RowRecord(outliers, np.asarray(by_row["used"], bool), by_row["weight"])
    guards = Safeguards(
        rules=Rules(arrays["fence"], float(attributes["row_fence"]), float(attributes["tail"])),
        range=Range(arrays["margin_of_zero"], arrays["margin_of_one"]),
        skewness=float(attributes["skewness"]),
        counts=arrays["counts"],
        bad=(int(attributes["bad_rows"]), int(attributes["bad_cells"])),
        rows=record,
        types=SampleTypes(*(arrays[f"type_{name}"] for name in SampleTypes._fields)) if "type_axes" in arrays else None,
    )
    calibration = Calibration(*(arrays[name] for name in Calibration._fields))
    return replace(result, safeguards=guards, given_calibration=calibration)
