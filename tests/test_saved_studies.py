"""A table's schema and labels, as a saved fit holds them."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import multistudy as ms
from multistudy.data.saved import from_groups, to_groups

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.lognormal(size=(24, 2)), columns=["a/b", 7]).assign(
    id=[f"patient{i}" for i in range(24)],
    site=["s10", "NA", "s2"] * 8,
    age=RNG.uniform(20, 70, 24),
    order=RNG.permutation(24),
    band=pd.cut(np.arange(24) % 7, 2),
    smokes=["yes", None, "refused", "no"] * 6,
)
FRAME.loc[FRAME["site"] == "s2", "age"] = np.nan
FRAME.loc[0, "site"] = None
OPTIONS = {"remove": "order:site + band", "reference": "NA", "missing": ["refused"], "transform": "log"}
DATA = ms.Studies(FRAME, "site", "age + age^2", id="id", drop_unlabelled=True, **OPTIONS)


def through_a_file(data, tmp_path, x=None):
    xr.DataTree.from_dict(to_groups(data)).to_netcdf(tmp_path / "data.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "data.nc", engine="h5netcdf") as tree:
        return from_groups({name: group.to_dataset().load() for name, group in tree.children.items()}, x)


def assert_reads_alike(first, second):
    first, second = first.like(FRAME[1:]), second.like(FRAME[1:])
    np.testing.assert_array_equal(first.x, second.x)
    pd.testing.assert_frame_equal(first.design, second.design, check_exact=True)
    pd.testing.assert_frame_equal(first.to_frame(), second.to_frame(), check_exact=True)


def test_a_table_comes_back_whole(tmp_path):
    again = through_a_file(DATA, tmp_path, DATA.x)
    pd.testing.assert_frame_equal(again.to_frame(), DATA.to_frame(), check_exact=True)
    pd.testing.assert_frame_equal(again.design, DATA.design, check_exact=True)
    assert (again.notes, again.reference, list(again.removed)) == (DATA.notes, DATA.reference, list(DATA.removed))
    assert_reads_alike(again, DATA)


def test_rows_that_were_on_disk_keep_their_labels(tmp_path):
    again = through_a_file(DATA, tmp_path)
    assert (again.in_memory, again.x.shape, list(again.index)) == (False, DATA.x.shape, list(DATA.index))


def test_without_rows_no_id_is_left_and_new_rows_are_read_alike(tmp_path):
    again = through_a_file(DATA.without_rows(), tmp_path)
    assert b"patient" not in (tmp_path / "data.nc").read_bytes()
    assert (again.x.shape, len(again.dropped)) == ((0, 3), 0)
    assert_reads_alike(again, DATA)


def test_the_descriptions_are_strict_json():
    for group in to_groups(DATA).values():
        assert json.loads(group.attrs["description"], parse_constant=pytest.fail)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(101, 107, name="id"),
        pd.Index([7] * 6),
        pd.Index(["", "NA", "é", "a\0", " b", "007"]),
        pd.Index([0.5, np.nan, 1, 2, 3, 4]),
        pd.Index([1, "1", 2.5, date(2020, 1, 1), (1, "a"), None]),
        pd.Index([1, 2, 3, None, 5, 6], "Int64"),
        pd.date_range("2020", periods=6, tz="Europe/Rome"),
        pd.period_range("2020", periods=6, freq="D"),
        pd.timedelta_range("1s", periods=6),
        pd.interval_range(0, 6),
        pd.CategoricalIndex(list("abcabc"), list("cbad"), ordered=True),
        pd.MultiIndex.from_product([["a", "b"], range(3)], names=["site", "visit"]),
        pd.Index(pd.arrays.ArrowExtensionArray(pa.array(list("abcdef")).dictionary_encode())),
        pd.Index(list("abcdef"), pd.ArrowDtype(pa.string())),
    ],
    ids=lambda index: str(index.dtype)[:20],
)
def test_labels_of_any_kind_come_back_exactly(index, tmp_path):
    data = ms.Studies(pd.DataFrame(RNG.normal(size=(6, 2)), index))
    pd.testing.assert_index_equal(through_a_file(data, tmp_path, data.x).index, index)


def test_weights_follow_their_rows(tmp_path):
    frame = FRAME[["a/b", "order"]].assign(w=[None, *np.arange(1, 24) / 4])
    frame.to_csv(tmp_path / "table.csv", sep=";", decimal=",", index=False)
    data = ms.read(tmp_path / "table.csv", variables="a/b", weights="W", drop_unlabelled=True)
    for same in data, through_a_file(data, tmp_path, data.x):
        np.testing.assert_array_equal(same.subset(slice(2, 5)).weight, frame["w"][3:6])
        np.testing.assert_array_equal(same.to_frame()["w"], frame["w"][1:])
    assert data.like(frame.drop(columns="w")).weight is None
    assert data.without_rows().weight is None
    assert list(ms.Studies(frame[1:], weights="w").variables) == ["a/b", "order"]
    for weight, message in (0, "not a positive weight"), (np.inf, "infinite"), (np.nan, "'w' is empty"):
        with pytest.raises(ms.DataError, match=message):
            ms.Studies(frame.fillna({"w": weight}), weights="w")
