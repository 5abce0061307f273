"""Saved fits."""

import errno
import pickle
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from graphs import trees
from workloads import studies

import multistudy as ms

FRAME = studies(np.random.default_rng(0), [60, 70], variables=8, shared=1, specific=1, terms=1).with_gaps(0.02, 0).frame
FRAME = FRAME.assign(id=[f"{i:03}" for i in range(130)], study=FRAME["study"].map({0: "s10", 1: "NA/=1"}))
FRAME = FRAME.assign(band=pd.cut(np.arange(130) % 7, 2)).sample(frac=1, random_state=0)
SURVEY = trees(np.random.default_rng(0), 5, 300, [0, 0])[0]
SAVED = Path(__file__).with_name("saved")
long = pytest.mark.long


def results(fit):
    tables = fit.tables() | {"log_density": fit.log_density().to_frame()}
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
    script = "import sys, pickle, multistudy as ms; pickle.dump(ms.load('fit.nc').tables(), sys.stdout.buffer)"
    tables = pickle.loads(subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True).stdout)
    for name, table in fit.tables().items():
        pd.testing.assert_frame_equal(tables[name], table, check_exact=True)


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=130, tz="Europe/Rome"),
        pd.period_range("2020", periods=130, freq="D"),
        pd.MultiIndex.from_product([["a", "b"], range(65)], names=["site", "visit"]),
        pd.Index([1, "1", 2.5, date(2020, 1, 1), (1, "a"), *range(5, 130)]),
        pd.Index([7] * 130),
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


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.nc")), ids=lambda path: path.name)
def test_files_of_every_format_version_still_open(path):
    """Each file has beside it the first table and the rows' densities that it gave when it was written."""
    fit = ms.load(path)
    expected = pd.read_csv(path.with_suffix(".csv"))["value"]
    found = np.r_[next(iter(fit.tables().values())).select_dtypes("number").to_numpy().ravel(), fit.log_density()]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert "log_likelihood" in fit.idata.children
