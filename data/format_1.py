"""The table of a fit that was saved in format 1. It is only ever read."""

from typing import Any

from multistudy.data.missing import MissingCodes
from multistudy.data.schema import Schema
from multistudy.data.stored import OnDisk
from multistudy.data.studies import Studies
from multistudy.data.terms import Terms, lay_out
from multistudy.data.transforms import Transform


def studies_from_format_1(record: dict[str, Any]) -> Studies:
    """The `Studies` whose attributes a format 1 file holds. It reads new rows as it did when it was saved.

    In `record`, arrays and labels have been decoded. `terms` is a dict of its fields, as is an `x` on disk.
    """
    fields = record["terms"]
    keep = [tuple(term) for term in fields["keep"]]
    remove = [tuple(term) for term in fields["remove"]]
    columns = [column for column in lay_out(fields["levels"], keep, remove) if column.name not in fields["redundant"]]
    schema = Schema(
        variables=record["variables"],
        studies=record["studies"],
        terms=Terms(fields["levels"], keep, remove, columns),
        study_column=record["study_column"],
        id_column=record["id_column"],
        reference=record["reference"],
        codes=record["codes"],
        codes_empty_cells=False,
        missing=MissingCodes(checked=False),
        transform=Transform(record["transform"]),
        layer=record["layer"],
        by_table=record["by_table"],
        library_size=False,
    )
    x = record["x"]
    covariates = record["covariates"].set_axis(record["index"])
    rows = schema.rows(
        OnDisk(tuple(x["shape"])) if isinstance(x, dict) else x,
        covariates,
        record["study"],
        dropped=record["dropped"],
        unmatched=record["unmatched"],
    )
    return Studies.from_parts(schema, rows)
