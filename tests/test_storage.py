"""Saved fits."""

import errno
import io
import json
import pickle
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from graphs import trees
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpyro import handlers
from workloads import studies

import multistudy as ms
from multistudy.inference.factor.search import rank_search

FRAME = (
    studies(np.random.default_rng(0), [60, 70], variables=20, shared=2, specific=1, terms=1).with_gaps(0.02, 0).frame
)
FRAME = FRAME.assign(id=[f"{i:03}" for i in range(130)], study=FRAME["study"].map({0: "s10", 1: "NA/=1"}))
FRAME = FRAME.assign(band=pd.cut(np.arange(130) % 7, 2)).sample(frac=1, random_state=0)
SURVEY = trees(np.random.default_rng(0), 5, 300, [0, 0])[0]
long = pytest.mark.long


def results(fit):
    tables = fit._tables() | {"log_density": fit.log_density().to_frame()}
    return tables, fit.summary(), fit.draws, fit.data.to_frame()


def assert_identical(first, second):
    for name, table in first[0].items():
        pd.testing.assert_frame_equal(second[0][name], table, check_exact=True)
    assert first[1] == second[1]
    np.testing.assert_equal(first[2], second[2])
    pd.testing.assert_frame_equal(first[3], second[3], check_exact=True)


def fitted(model, method):
    data = ms.Studies(FRAME, "study", "v0", id="id", remove="band", reference="s10")
    data = ms.Studies(SURVEY, "group") if isinstance(model, ms.MultiIsing) else data
    return ms.fit(model, data, method, chains=2, draws=25, warmup=25)


@pytest.mark.filterwarnings("ignore::multistudy.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "method"),
    [
        (ms.MultiStudyFactors("flat", 1, 1), "em"),
        (ms.FactorRegression(ms.SpikeSlabPrior(a=2.0)), "gibbs"),
        (ms.MultiIsing(), "vi"),
        *(pytest.param(ms.MultiStudyFactors(), method, marks=long) for method in ("vi", "svi", "em", "gibbs", "nuts")),
        *(pytest.param(ms.FactorRegression(), method, marks=long) for method in ("vi", "svi", "em", "nuts")),
        *(pytest.param(ms.MultiIsing("pseudo"), method, marks=long) for method in ("gibbs", "nuts")),
    ],
    ids=str,
)
def test_a_reloaded_fit_is_identical(model, method, tmp_path):
    fit = fitted(model, method)
    fit.save(tmp_path / "fit.nc")
    again = ms.load(tmp_path / "fit.nc")
    assert (again.model, again.options) == (fit.model, fit.options)
    assert_identical(results(fit), results(again))
    xr.testing.assert_equal(again.idata, fit.idata)
    again.save(tmp_path / "fit.nc")
    assert_identical(results(fit), results(ms.load(tmp_path / "fit.nc")))


def test_without_draws_arviz_sees_the_estimate_and_they_are_made_later(tmp_path):
    fit = ms.fit(ms.FactorRegression(factors=0), ms.Studies(FRAME, "study", "v0", ignore=["id", "band"]))
    fit.save(tmp_path / "fit.nc", draws=False)
    np.testing.assert_allclose(xr.load_datatree(tmp_path / "fit.nc")["posterior/coefficients"], [[fit.coefficients]])
    xr.testing.assert_equal(ms.load(tmp_path / "fit.nc").idata, fit.idata)


@pytest.fixture(scope="module")
def fit():
    return fitted(ms.MultiStudyFactors("flat", 1, 1), "em")


def test_it_is_identical_in_a_new_process(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    script = "import sys, pickle, multistudy as ms; pickle.dump(ms.load('fit.nc')._tables(), sys.stdout.buffer)"
    tables = pickle.loads(subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True).stdout)
    for name, table in fit._tables().items():
        pd.testing.assert_frame_equal(tables[name], table, check_exact=True)


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=130, tz="Europe/Rome"),
        pd.period_range("2020", periods=130, freq="D"),
        pd.MultiIndex.from_product([["a", "b"], range(65)], names=["site", "visit"]),
        pd.Index([1, "1", 2.5, date(2020, 1, 1), (1, "a"), *range(5, 130)]),
        pd.Index([7] * 130),
        pd.Index(pd.arrays.ArrowExtensionArray(pa.array([f"s{i}" for i in range(130)]).dictionary_encode())),
    ],
    ids=lambda index: type(index).__name__,
)
def test_labels_of_any_kind_survive(fit, index, tmp_path):
    ms.fit(fit.model, ms.Studies(FRAME.set_axis(index), "study", "v0", ignore="id", remove="band")).save(tmp_path / "f")
    pd.testing.assert_index_equal(ms.load(tmp_path / "f").scores().index, index)


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_leaves_the_earlier_file_whole(fit, fault, tmp_path, monkeypatch):
    (tmp_path / "fit.nc").write_text("earlier")

    def write_half(path, content):
        path.write_text("half")
        raise fault

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(type(fault)):
        fit.save(tmp_path / "fit.nc")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("fit.nc", "earlier")]


def test_other_files_get_a_message(fit, tmp_path):
    fit.save(path := tmp_path / "fit.nc")
    whole, tree = path.read_bytes(), xr.load_datatree(path)
    tree.attrs["format_version"] = 99
    cases = {"damaged": whole[:2000], "not a saved fit": fit.idata.to_netcdf(), "Upgrade": tree.to_netcdf()}
    for message, content in cases.items():
        path.write_bytes(content)
        with pytest.raises(ms.DataError, match=message):
            ms.load(path)


@pytest.fixture(scope="module")
def content(fit, tmp_path_factory):
    fit.save(path := tmp_path_factory.mktemp("saved") / "fit.nc")
    return path.read_bytes()


@settings(max_examples=150)
@given(place=st.floats(0, 1, exclude_max=True) | st.floats(0, 0.01), bit=st.integers(0, 8))
def test_a_flipped_bit_or_a_zeroed_block_is_refused(content, tmp_path_factory, place, bit):
    damaged, start = bytearray(content), int(place * len(content))
    if bit < 8:
        damaged[start] ^= 1 << bit
    else:
        damaged[start : start + 4096] = bytes(len(damaged[start : start + 4096]))
    assume(damaged != content)
    (path := tmp_path_factory.getbasetemp() / "damaged.nc").write_bytes(damaged)
    with pytest.raises(ms.DataError, match="damaged"):
        ms.load(path)


@pytest.mark.filterwarnings("ignore::multistudy.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "method"),
    [(ms.MultiStudyFactors("flat", 1, 1), "em"), (ms.FactorRegression(), "vi"), (ms.MultiIsing(), "vi")],
    ids=str,
)
def test_a_model_without_its_rows_applies_alike_and_runs_no_optimiser(model, method, tmp_path, monkeypatch):
    fit = fitted(model, method)
    fit.save(tmp_path / "model.nc", draws=False, rows=False)
    tree = xr.load_datatree(tmp_path / "model.nc")
    for group in tree.leaves:
        assert not {"row", "distinct_row"} & set(group.dims)
        assert len(fit.data.index) not in group.sizes.values()
        for values in group.data_vars.values() if model != ms.MultiIsing() else ():
            assert not np.isin(values, fit.data.x).any()
    assert b"127" not in json.dumps([dict(group.attrs) for group in tree["schema"].subtree]).encode()

    monkeypatch.setattr(rank_search, "ascend", None)
    again, new = ms.load(tmp_path / "model.nc"), fit.data.to_frame()[:20]
    for name, table in fit._row_tables(new).items():
        pd.testing.assert_frame_equal(again._row_tables(new)[name], table, check_exact=True)
    assert again.summary().splitlines()[:5] == fit.summary().splitlines()[:5]
    for needs_rows in again.log_density, again.check, again.predictive:
        with pytest.raises(ms.DataError, match="saved without"):
            needs_rows()


def test_other_readers_find_the_results_by_name(fit, content):
    tables = xr.load_datatree(io.BytesIO(content), engine="h5netcdf")["tables"]
    assert tables["loadings"].dims == ("feature", "factor")
    for name in "loadings", "means", "noise", "coefficients":
        np.testing.assert_array_equal(tables[name].to_pandas().loc[fit.loadings.index], getattr(fit, name))


def test_a_fit_can_be_pickled_with_its_guide():
    fit = fitted(ms.FactorRegression(), "vi")
    again, guide = pickle.loads(pickle.dumps((fit, fit.guide)))
    pd.testing.assert_frame_equal(again.corrected(), fit.corrected())
    assert "loadings" in handlers.trace(handlers.seed(guide, 0)).get_trace()
