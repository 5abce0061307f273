"""Files from other programs, and tables in other layouts."""

import gzip
import re
import tracemalloc

import anndata
import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyreadstat
import pytest
import xlsxwriter
from scipy import sparse

import multistudy as ms
from multistudy.data import shapes
from multistudy.data.io.files import read_like

X = np.random.default_rng(0).normal(8, 1, (12, 4)).round(3)
GENES = pd.DataFrame(X, [f"s{i}" for i in range(12)], [f"g{j}" for j in range(4)])
BATCH = list("AABBBACCABCC")
SHEET = pd.DataFrame({"sample": GENES.index, "batch": BATCH})
TABLE = SHEET.join(GENES, on="sample")


def cells(data):
    return np.vstack([x for _, x in data.chunks()])


def assert_right(data, ids=GENES.index):
    assert [str(label) for label in data.index] == [str(label) for label in ids]
    assert list(data.variables) == list(GENES.columns)
    assert list(data.studies[data.study]) == BATCH
    np.testing.assert_array_equal(cells(data), X)


RANGES = [pd.RangeIndex(101, 113), pd.RangeIndex(1, 13), pd.RangeIndex(12, name="sample"), pd.RangeIndex(24, 0, -2)]


@pytest.mark.parametrize("ids", RANGES, ids=repr)
def test_consecutive_ids_stay_as_written(ids, tmp_path):
    sheet = SHEET[["batch", "sample"]].rename(columns={"sample": "donor"}).set_axis(ids)
    matrix = GENES.set_axis(ids)
    sheet.to_parquet(tmp_path / "sheet.parquet")
    matrix.to_parquet(tmp_path / "matrix.parquet")
    matrix.T.to_csv(tmp_path / "matrix.csv")
    sheet[["batch"]].join(matrix).to_parquet(tmp_path / "table.parquet")
    for name in "matrix.csv", "matrix.parquet":
        assert_right(ms.read(tmp_path / name, "batch", samples=tmp_path / "sheet.parquet"), ids)
    for turned in matrix, matrix.T:
        assert_right(ms.Studies(turned, "batch", samples=sheet[::-1]), ids)
    for on_disk in False, True:
        assert_right(ms.read(tmp_path / "table.parquet", "batch", id=ids.name, on_disk=on_disk), ids)


def test_pandas_own_row_numbers_join_nothing():
    with pytest.raises(ms.DataError, match="neither"):
        ms.Studies(GENES.reset_index(drop=True), "batch", samples=SHEET[["batch"]])


def test_ids_from_zero_join_only_columns_that_were_so_named(tmp_path):
    SHEET[["batch"]].to_parquet(tmp_path / "sheet.parquet")
    GENES.reset_index(drop=True).T.to_csv(tmp_path / "matrix.csv")
    assert_right(ms.read(tmp_path / "matrix.csv", "batch", samples=tmp_path / "sheet.parquet"), range(12))
    with pytest.raises(ms.DataError, match="neither"):
        ms.Studies(GENES.set_axis(range(1, 13)).T, "batch", samples=SHEET[["batch"]], drop_unlabelled=True)


@pytest.mark.parametrize("start", [0, 1])
def test_an_index_of_row_numbers_does_not_beat_a_column_of_numbered_ids(start):
    ids = np.arange(start, start + 12)
    sheet = SHEET[["batch"]].assign(number=ids)[::-1].set_axis(pd.RangeIndex(start, start + 12))
    matrix = GENES.set_axis(ids.astype(str)).T
    with pytest.raises(ms.DataError, match="with `id`"):
        ms.Studies(matrix, "batch", samples=sheet)
    assert_right(ms.Studies(matrix, "batch", id="number", samples=sheet), ids)


def test_names_that_match_come_before_numbers_that_do():
    sheet = pd.concat([SHEET, SHEET.replace("s", "other", regex=True)]).set_axis(range(1, 25))
    matrix = pd.concat([GENES.T] * 6).set_axis(range(1, 25))
    assert list(ms.Studies(matrix, "batch", samples=sheet).index) == list(GENES.index)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_parquet_folder_has_the_rows_that_arrow_reads(tmp_path, on_disk):
    labels = {"A": "St Mary's / east", "B": "007", "C": "50%=half"}
    table = pa.Table.from_pandas(TABLE.replace(labels).assign(year=[2020, 2021] * 6), preserve_index=False)
    ds.write_dataset(table, tmp_path, format="parquet", partitioning=["batch", "year"], partitioning_flavor="hive")
    first, second, third, *_ = sorted(tmp_path.glob("*/*/*.parquet"))
    first.rename(first.with_suffix(".pq"))
    second.rename(second.with_name("000000_0"))
    (spark := third.with_name("more.parquet")).mkdir()
    third.rename(spark / "part-00000.snappy.parquet")
    for name in "_SUCCESS", "README.md", ".part.crc":
        (tmp_path / name).write_text("no table")

    data = ms.read(tmp_path, "batch", id="sample", on_disk=on_disk)
    order = data.index.get_indexer(GENES.index)
    assert list(data.variables) == list(GENES.columns)
    assert list(data.studies[data.study[order]]) == [labels[batch] for batch in BATCH]
    np.testing.assert_array_equal(cells(data)[order], X)
    with_year = ms.read(tmp_path, "batch", "year", id="sample", on_disk=on_disk)
    assert with_year.design["year"].iloc[order].tolist() == [2020, 2021] * 6

    (spark / "part-00000.snappy.parquet").write_bytes(b"")
    with pytest.raises(ms.DataError, match="Can't read"):
        ms.read(tmp_path, "batch", id="sample", on_disk=on_disk)


def test_a_folder_may_have_more_parts_than_can_be_open(tmp_path):
    resource = pytest.importorskip("resource")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 2)), pd.RangeIndex(600, name="id"), ["a", "b"])
    for i in range(300):
        frame[2 * i : 2 * i + 2].to_parquet(tmp_path / f"part-{i}.parquet")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        for on_disk in False, True:
            data = ms.read(tmp_path, on_disk=on_disk)
            np.testing.assert_array_equal(np.c_[data.index, cells(data)], frame.reset_index())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_layers_stay_on_disk(tmp_path, form, write_h5ad):
    obs = SHEET.set_index("sample")
    ballast = np.ones((12, 4, 20_000))
    write_h5ad(tmp_path / "cells.h5ad", form(X * 0), obs, GENES.columns, layers={"logged": form(X)})
    with h5py.File(tmp_path / "cells.h5ad", "a") as file:
        anndata.io.write_elem(file["layers"], "other", ballast)
    tracemalloc.start()
    data = ms.read(tmp_path / "cells.h5ad", "batch", layer="logged", on_disk=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (data.in_memory, peak < ballast.nbytes / 2) == (False, True)
    assert_right(data)
    with pytest.raises(ms.DataError, match="no layer 'raw'; its layers are 'logged', 'other'"):
        ms.read(tmp_path / "cells.h5ad", layer="raw", on_disk=True)


def workbook(path, formula, value=0):
    """A table with a formula in one cell, and the `value` that was stored as its result."""
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for i, row in enumerate([TABLE.columns, *TABLE.to_numpy()]):
            sheet.write_row(i, 0, row)
        sheet.write_formula(2, 5, formula, None, value)
    return path


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!", "#VALUE!"])
def test_an_error_in_a_workbook_is_refused_as_in_text(tmp_path, error):
    with pytest.raises(ms.DataError, match=f"'{error}' in row 's1', column 'g3'"):
        ms.read(workbook(tmp_path / "book.xlsx", "=C3/0", error), "batch", id="sample")


def test_formulas_count_only_once_they_have_been_calculated(tmp_path):
    assert_right(ms.read(workbook(tmp_path / "book.xlsx", "=C3*2", X[1, 3]), "batch", id="sample"))
    assert np.isnan(ms.read(workbook(tmp_path / "book.xlsx", "=NA()", "#N/A"), "batch", id="sample").x[1, 3])
    workbook(tmp_path / "zero.xlsx", "=C3*2")
    openpyxl.load_workbook(tmp_path / "zero.xlsx").save(tmp_path / "empty.xlsx")
    for name in "zero.xlsx", "empty.xlsx":
        with pytest.raises(ms.DataError, match=r"=C3\*2 \(never calculated.*row 's1', column 'g3'"):
            ms.read(tmp_path / name, "batch", id="sample")
        assert ms.read(tmp_path / name, "batch", id="sample", ignore="g3").x.shape == (12, 3)


@pytest.mark.parametrize(("suffix", "writer"), [(".sav", "write_sav"), (".dta", "write_dta"), (".xpt", "write_xport")])
def test_files_of_spss_stata_and_sas(tmp_path, suffix, writer):
    path = str(tmp_path / f"table{suffix}")
    getattr(pyreadstat, writer)(TABLE.assign(sample=np.arange(7.0, 19), item=[0.0, 1, None] * 4), path)
    assert_right(ms.read(path, "batch", id="sample", ignore="item"), range(7, 19))
    np.testing.assert_array_equal(ms.read(path, variables="item").x[:3, 0], [0, 1, np.nan])


@pytest.mark.parametrize("suffix", [".sav", ".dta"])
def test_value_labels_and_declared_missing_codes(tmp_path, suffix):
    refused = 9 if suffix == ".sav" else "a"
    frame = pd.DataFrame({"site": [2, 1] * 4, "stage": [1, 1, 2, 3] * 2, "age": [30, 41, 55, 90, 28, 33, 61, 47]})
    frame = frame.assign(votes=[1, 2, 2, refused] * 2, trust=[1, 2, 3, refused] * 2)
    labels = {
        "site": {1: "South", 2: "North"},
        "stage": {1: "low", 2: "mid", 3: "high"},
        "age": {90: "90 or older"},
        "votes": {1: "Yes", 2: "No"},
        "trust": {1: "None", 2: "Some", 3: "Much"},
    }
    path = str(tmp_path / f"survey{suffix}")
    codes = {"votes": [refused], "trust": [refused]}
    if suffix == ".sav":
        pyreadstat.write_sav(frame, path, variable_value_labels=labels, missing_ranges=codes)
    else:
        pyreadstat.write_dta(frame, path, variable_value_labels=labels, missing_user_values=codes)
    data = ms.read(path, "site", ["stage", "age"])
    assert list(data.studies[data.study][:2]) == ["North", "South"]
    assert list(data.design) == ["stage[T.mid]", "stage[T.high]", "age"]
    np.testing.assert_array_equal(data.x[:4], [[1, 1], [0, 2], [0, 3], [np.nan, np.nan]])
    np.testing.assert_array_equal(read_like(data, path).x, data.x)
    for coding in {"None": 0, "Some": 1, "Much": 1}, {1: 0, 2: 1, 3: 1}, {1: 0, 2: 1, 3: 1, "": 0}:
        np.testing.assert_array_equal(ms.read(path, variables="trust", coding=coding).x[:4, 0], [0, 1, 1, np.nan])


def test_comments_around_a_series_matrix(tmp_path):
    above = '!Series_title\t"An "odd quote"\n' * 60 + "\n" + ("!Sample_title" + '\t"x"' * 12 + "\n") * 30
    text = above + "!series_matrix_table_begin\n" + GENES.T.to_csv(sep="\t", index_label="ID_REF")
    (tmp_path / "series.txt.gz").write_bytes(gzip.compress(f"{text}!series_matrix_table_end\n".encode()))
    assert_right(ms.read(tmp_path / "series.txt.gz", "batch", samples=SHEET))


@pytest.mark.parametrize("first", ["sample", "#sample"])
def test_comments_above_a_header(tmp_path, first):
    text = "# made by: a, b, c, d, e, f\n" * 70 + TABLE.rename(columns={"sample": first}).to_csv(index=False)
    (tmp_path / "table.csv").write_text(text)
    assert_right(ms.read(tmp_path / "table.csv", "batch", id=first))


def test_ids_that_start_like_comments_are_rows(tmp_path):
    ids = [f"#{i}" for i in range(11)] + ["last"]
    TABLE.assign(sample=ids).rename(columns={"sample": "#id"}).to_csv(tmp_path / "table.csv", index=False)
    assert_right(ms.read(tmp_path / "table.csv", "batch", id="#id"), ids)


def test_files_that_each_number_their_rows_are_not_transposed(tmp_path):
    for name in "AB":
        GENES.set_axis(range(1, 13)).to_csv(tmp_path / f"{name}.csv", index_label="participant")
    np.testing.assert_array_equal(ms.read([tmp_path / "A.csv", tmp_path / "B.csv"]).x, np.r_[X, X])


def test_a_matrix_for_each_study_takes_sheets_in_any_form(tmp_path):
    parts = {"north": slice(0, 5), "south": slice(5, 12)}
    for name, rows in parts.items():
        GENES[rows].T.to_csv(tmp_path / f"{name}.csv")
        SHEET[rows].to_csv(tmp_path / f"{name} sheet.csv", index=False)
    files = [tmp_path / f"{name}.csv" for name in parts]
    sheets = {name: tmp_path / f"{name} sheet.csv" for name in parts}
    for samples in sheets, list(sheets.values()), list(sheets.values())[::-1], SHEET, [SHEET[:5], SHEET[5:]]:
        assert_right(data := ms.read(files, "batch", samples=samples))
        assert not data.notes
    assert_right(ms.Studies(GENES.T, "batch", samples=[SHEET[:5], SHEET[5:]]))


def test_sheets_with_the_same_ids_go_with_their_own_matrices():
    sheets = {"south": SHEET.assign(age=np.arange(12) + 50.5), "north": SHEET.assign(age=np.arange(12) + 0.5)}
    data = ms.Studies({"north": GENES.T, "south": GENES.T}, covariates="age", samples=sheets)
    assert data.design["age"].groupby(data.studies[data.study]).min().to_dict() == {"north": 0.5, "south": 50.5}


@pytest.mark.parametrize(
    ("label", "names"),
    [(label, names) for label in (None, "gene") for names in (GENES.columns, ["7157", "672", "56", "460"])],
)
def test_tables_with_the_same_row_names_must_say_which_way_round_they_are(tmp_path, label, names):
    files = [tmp_path / "A.csv", tmp_path / "B.csv"]
    for file, rows in zip(files, np.split(X, 2), strict=True):
        pd.DataFrame(rows.T, names, [f"well{i}" for i in range(6)]).to_csv(file, index_label=label)
    with pytest.raises(ms.DataError, match=r"likely transposed.*samples_in='columns'"):
        ms.read(files)
    data = ms.read(files, samples_in="columns")
    assert (list(data.variables), data.index[6]) == (list(names), "B:well0")
    np.testing.assert_array_equal(data.x, X)
    np.testing.assert_array_equal(read_like(data, files[1]).x, X[6:])
    assert ms.read(files, samples_in="rows", ignore=label).x.shape == (8, 6)


def test_samples_in_columns_above_a_row_of_labels(tmp_path):
    TABLE.set_index("sample").T.to_csv(tmp_path / "table.csv", sep=";", decimal=",")
    with pytest.raises(ms.DataError, match=r"'batch' names a row.*samples_in='columns'"):
        ms.read(tmp_path / "table.csv", "batch")
    assert_right(data := ms.read(tmp_path / "table.csv", "batch", samples_in="columns"))
    assert_right(read_like(data, tmp_path / "table.csv"))


def test_a_qualtrics_export_is_read(tmp_path):
    header = pd.DataFrame([["How much,\nin all?"] * 6, ['{"ImportId":"QID1"}'] * 6], columns=TABLE.columns)
    pd.concat([header, TABLE]).to_csv(tmp_path / "survey.csv", index=False)
    assert_right(ms.read(tmp_path / "survey.csv", "batch", id="sample"))


def suggestion(read, **names):
    """What the line of pandas in a refusal gives."""
    with pytest.raises(ms.DataError) as refusal:
        read()
    line = re.search(r"(?:pd|frame)\.\w+\(.*\)(?=[.,]( [A-Z]|$| and))", re.split(" If such|\n", str(refusal.value))[0])
    return eval(line[0], {"pd": pd, **names})


def test_more_header_rows_are_refused_with_the_line_that_skips_them(tmp_path):
    path = tmp_path / "table.csv"
    pd.concat([pd.DataFrame([["", "", *["mg/l"] * 4]], columns=TABLE.columns), TABLE]).to_csv(path, index=False)
    frame = suggestion(lambda: ms.read(path, "batch", id="sample"), path=path)
    assert_right(ms.Studies(frame, "batch", id="sample"))


def test_labels_above_the_names_are_refused_with_the_line_that_reads_them(tmp_path):
    path = tmp_path / "table.csv"
    TABLE.set_index(["batch", "sample"]).T.to_csv(path)
    assert_right(ms.Studies(suggestion(lambda: ms.read(path, "batch"), path=path), "batch"))


@pytest.mark.parametrize("id", [None, "sample"])
def test_long_format_is_refused_with_the_line_that_widens_it(id):
    frame = TABLE.melt(["sample", "batch"])[["variable", "value", "sample", "batch"]]
    wide = suggestion(lambda: ms.Studies(frame, "batch", id=id), frame=frame)
    assert_right(ms.Studies(wide.set_index("sample").loc[GENES.index], "batch"))


@pytest.mark.parametrize("samples", [None, SHEET])
def test_a_file_for_each_sample_is_refused_with_the_line_that_joins_them(tmp_path, samples):
    paths = [tmp_path / f"{name}.tsv" for name in GENES.index]
    for path, (_, counts) in zip(paths, GENES.iterrows(), strict=True):
        counts.to_csv(path, sep="\t", header=False)
    matrix = suggestion(lambda: ms.read(paths, samples=samples), paths=paths)
    assert_right(ms.Studies(matrix, "batch", samples=SHEET))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 1_000_001), "too many columns: the limit is 1,000,000. Keep"),
        ((50_000_001, 2), "too many rows: the limit is 50,000,000. Keep"),
        ((10**6, 2000), "too many cells: the limit is 1,000,000,000. They would need about 48 GB"),
    ],
)
def test_a_size_refusal_names_the_limit_that_was_passed(shape, message):
    with pytest.raises(ms.DataError, match=message):
        shapes.require_size(*shape)
