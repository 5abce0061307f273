"""Excel and OpenDocument workbooks. A sheet is read as the text that its own program would export."""

from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pandas as pd

from multistudy.data.errors import DataError, listing

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def sheet_as_text(path: Path, sheet: str | None, taken: str | None = None) -> bytes:
    """The `sheet`, or else the only one that has cells and is not `taken`, as tab-separated UTF-8.

    As text, it gets the same care for titles, blank rows and labels as any other table. An error such as #DIV/0!
    stays what it is, and so is refused among numbers.
    """
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    with CalamineWorkbook.from_path(path) as book:
        names = [entry.name for entry in book.sheets_metadata if entry.typ == SheetTypeEnum.WorkSheet]
        wanted = [name for name in names if name == (sheet or name) and name != taken]
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in wanted}
    filled = [name for name, cells in sheets.items() if cells.start is not None]
    if len(filled) != 1:
        raise DataError(
            f"{path} has the sheets {listing(names)}. Name the data's with `sheet`. Samples can be in one other."
        )
    rows = sheets[filled[0]].to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    cells = [[_as_written(cell) for cell in row] for row in rows]
    table = pd.DataFrame(cells, dtype=object)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        table = _with_uncalculated_formulas(table, path, filled[0])
    return table.to_csv(sep="\t", header=False, index=False).encode()


def _as_written(cell: Any) -> Any:
    """A workbook has only floats, so the label 7 would be "7.0". An error has its text as its `value`."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else getattr(cell, "value", cell)


def _with_uncalculated_formulas(table: pd.DataFrame, path: Path, sheet: str) -> pd.DataFrame:
    """A sheet's `table`, in which formulas that have no result are text.

    A script that writes formulas leaves their results empty, or sets them all to zero, until Excel calculates them.
    """
    with ZipFile(path) as archive:
        # openpyxl can show formulas but is slow, so it is spared workbooks that have none.
        if not any(b"f>" in archive.read(name) for name in archive.namelist() if "/worksheets/" in name):
            return table
    from openpyxl import load_workbook

    with path.open("rb") as file:
        cells = load_workbook(file, read_only=True)[sheet]
        cells.reset_dimensions()
        formulas = {(c.row - 1, c.column - 1): c.value for row in cells.iter_rows() for c in row if c.data_type == "f"}
        never_opened = b'fullCalcOnLoad="1"' in ZipFile(file).read("xl/workbook.xml")
    if not formulas:
        return table
    height = max(len(table), 1 + max(i for i, _ in formulas))
    width = max(table.shape[1], 1 + max(j for _, j in formulas))
    values = table.reindex(index=range(height), columns=range(width)).to_numpy(object, copy=True)
    all_zero = never_opened and all(values[place] == 0 for place in formulas)
    for place, formula in formulas.items():
        if all_zero or pd.isna(values[place]):
            values[place] = f"{getattr(formula, 'text', formula)} (never calculated: open and save the workbook)"
    return pd.DataFrame(values)
