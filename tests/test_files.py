"""Files as people save them give the same data as a clean one, or a message that names the cause."""

import gzip
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import multistudy as ms
from multistudy.data.least_squares import learn_scaling

CLEAN = "id,batch,age,a,b\n007,NA,30.5,1.5,-2.25\n08,None,41,,3\n9,NA,52.5,0.125,4e-3\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
ALIKE = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs with decimal commas": SEMICOLONS.replace(";", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "semicolons with decimal commas": SEMICOLONS,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": "Expression, by batch\nExported today\n\n" + CLEAN,
    "title from a spreadsheet": "Expression;;;;\n;;;;\n" + SEMICOLONS,
    "separator line": "sep=;\n" + SEMICOLONS,
    "quoted": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", ", "),
    "spaces alone, as R writes": CLEAN.replace(",,", ",NA,").replace(",", " ").replace("None", '"None"'),
    "aligned": "Two genes\n" + "".join(f"{cell:>9}" for cell in re.split("(?<=\n)|,", CLEAN.replace(",,", ",.,"))),
    "spaces around empty cells": CLEAN.replace(",", " "),
    "spaces with decimal commas": SEMICOLONS.replace(";", " "),
    "spaces and tabs": CLEAN.replace(",,", ",NA,").replace(",", " ", 7).replace(",", " \t").replace("3\n", "3 \n"),
    "one stray separator": CLEAN.replace("25\n", "25,\n"),
    "separators that end the rows only": CLEAN.replace("\n", ",\n").replace("b,\n", "b\n"),
    "bars": CLEAN.replace(",", "|"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "NA": CLEAN.replace(",,", ",NA,"),
    "n/a with decimal commas": SEMICOLONS.replace(";;", ";n/a;"),
    "capitals": CLEAN.replace("id,batch,age", "ID,Batch,Age"),
    "minus sign": CLEAN.replace("-2", "−2"),
}


def read(tmp_path, content, name="table.csv", **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ms.read(path, **{"study": "batch", "covariates": ["age"], "id": "id"} | options)


def assert_clean(data):
    assert list(data.index) == ["007", "08", "9"]
    assert list(data.studies[data.study]) == ["NA", "None", "NA"]
    assert list(data.variables) == ["a", "b"]
    np.testing.assert_array_equal(
        np.c_[data.design, data.x], [[30.5, 1.5, -2.25], [41, np.nan, 3], [52.5, 0.125, 0.004]]
    )


@pytest.mark.parametrize("name", ALIKE)
def test_same_as_the_clean_file(tmp_path, name):
    assert_clean(read(tmp_path, ALIKE[name]))


@pytest.mark.parametrize("mark", [" ", "|"])
def test_spaces_and_bars_in_labels_are_no_separators(tmp_path, mark):
    text = "A title\nid,batch,age,a\n" + "".join(f"s{mark}{i},b{mark}1,{i},2\n" for i in range(3))
    assert list(read(tmp_path, text).index) == [f"s{mark}{i}" for i in range(3)]


@pytest.mark.parametrize("separator", ", ")
def test_a_stray_separator_shifts_nothing(tmp_path, separator):
    text = "n,a\n1,5,\n2,6\n3,7\n".replace(",", separator)
    np.testing.assert_array_equal(
        read(tmp_path, text, study=None, covariates=None, id=None).x, [[1, 5], [2, 6], [3, 7]]
    )


def test_commas_in_quoted_labels_are_no_separators(tmp_path):
    text = '"batch" "age" "a"\n' + "".join(f'"{i}" "Boston, MA" {i} 2\n' for i in range(3))
    assert list(read(tmp_path, text, id=None).studies) == ["Boston, MA"]


def test_compression_and_encodings(tmp_path):
    assert_clean(read(tmp_path, gzip.compress(CLEAN.encode()), "table.csv.gz"))
    assert_clean(read(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16"))


@pytest.mark.parametrize("header", [",batch", "batch"])
def test_an_unnamed_first_column_names_the_rows(tmp_path, header):
    assert_clean(read(tmp_path, CLEAN.replace("id,batch", header), id=None))


def test_row_names_beside_an_empty_column(tmp_path):
    data = read(tmp_path, "batch\ta\tage\n1\tp\t\t30\n2\tp\t\t40\n", id=None)
    assert (list(data.index), list(data.design["age"])) == (["1", "2"], [30, 40])


@pytest.mark.parametrize("options", [{"ignore": "note"}, {"variables": ["a", "b"]}])
@pytest.mark.parametrize(("table", "note"), [(SEMICOLONS, ";01.02.2020"), (CLEAN, ',"1,200"')])
def test_unused_columns_can_hold_anything(tmp_path, options, table, note):
    assert_clean(read(tmp_path, table.replace("\n", f"{note}\n").replace(note, f"{note[0]}note", 1), **options))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_an_empty_first_cell_shifts_nothing(tmp_path, end):
    text = "A title\na,b,c\n,01,1E+00\n1,,2\n".replace("\n", end)
    for coding in None, {1: 1, 2: 2}:
        data = read(tmp_path, text, study=None, covariates=None, id=None, coding=coding)
        np.testing.assert_array_equal(data.x, [[np.nan, 1, 1], [1, np.nan, 2]])


def test_a_row_of_na_keeps_its_place(tmp_path):
    data = read(tmp_path, "a,b\n1,0\nNA,NA\n\n,\n0,1\n", study=None, covariates=None, id=None)
    np.testing.assert_array_equal(data.x, [[1, 0], [np.nan, np.nan], [0, 1]])


def test_na_in_a_covariate_is_missing_unless_it_is_listed_as_a_category(tmp_path):
    text, roles = "v,a\n" + "EU,1\nNA,2\nAsia,3\n" * 2, {"study": None, "id": None, "covariates": "v"}
    assert list(read(tmp_path, text, **roles, drop_unlabelled=True).dropped) == [2, 5]
    assert "v[T.NA]" in read(tmp_path, text, **roles, categorical="v").design


def test_very_wide_lines(tmp_path):
    text = ",".join(f"probe_{j}" for j in range(15_000)) + "\n" + ("1.5," * 14_999 + "2\n") * 2
    assert read(tmp_path, text, study=None, covariates=None, id=None).x.shape == (2, 15_000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty|no table"),
        ("id,batch,age,a\n", "no rows"),
        ("words\nalone\n", "no table"),
        ("just some words\nand more\n", "Line 2 has 2 of the header's 3 cells"),
        ("body mass\n1.5\n2.5\n", "no table"),
        ("0.5,NA,2\n1.5,1,3\n", "header"),
        ("2 0 1\n1 1 0\n", "header"),
        ("bmi\n0,13\n1,25\n", "header"),
        ('"batch" "age" "a" "b"\n"1" 1 30 0.5 \n"2" 2 40 1.5 \n', "row names"),
        ('"batch" "age" "a" "b"\n"1" 1 30  0.5\n"2" 2 40  1.5\n', "row names"),
        ("1.5,2.5\n3.5,4.5\n", "header"),
        (CLEAN.replace("a,b", "a,a"), "more than once: 'a'"),
        (CLEAN.replace("a,b", ",b"), "no name"),
        (CLEAN.replace("-2.25", "oops"), "'oops' in row '007', column 'b'"),
        (SEMICOLONS.replace("-2,25", "oops"), "1 cell is not a number: 'oops'"),
        (CLEAN.replace("-2.25", "inf"), "infinite"),
        (CLEAN.replace("-2.25", '"1,234"'), "ambiguous: '1,234'"),
        (SEMICOLONS.replace("-2,25", "1.234"), "point.*'1.234'"),
        (CLEAN + "10,NA,1,2,3,4\n", "no name.*row '4'"),
        (CLEAN + "10,NA,1,2", "[Ll]ine 5"),
        (CLEAN.replace("None", "Málaga").encode("cp1252"), "UTF-8"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(ms.DataError, match=message):
        read(tmp_path, content)


CELLS = st.sampled_from(
    ["", " ", "NA", "x", "1e400", "1,5", "-0", '"', "=1", "é", "1e-320", "1e99", "7", "\n", ",", ";"]
)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 4), CELLS), max_size=4), st.sampled_from(",;\t| "))
def test_a_damaged_table_gives_finite_numbers_or_a_message(changes, separator):
    rows = [["id", "batch", "age", "a", "b"], *([f"r{i}", "pq"[i % 2], str(i), str(i**2), str(i**3)] for i in range(8))]
    for row, column, cell in changes:
        rows[row][column] = cell
    with tempfile.TemporaryDirectory() as folder:
        try:
            data = read(Path(folder), "\n".join(map(separator.join, rows)))
            x, observed = (scaling := learn_scaling(data)).standardise(data), ~np.isnan(data.x)
        except ms.DataError as error:
            assert len(str(error)) > 20
        else:
            assert np.isfinite(x[observed[:, scaling.modelled]]).all()


def test_unreadable_files(tmp_path):
    with pytest.raises(ms.DataError, match="No such file"):
        ms.read(tmp_path / "absent.csv")
    with pytest.raises(ms.DataError, match="Can't read"):
        read(tmp_path, gzip.compress(CLEAN.encode())[:-12], "cut.csv.gz")
