"""Fits that a release saved open whole, and give the results that they gave then."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from golden import CASES, SAVED, fitted, results

import multistudy as ms

QUICK = {"regression-vi", "regression-svi-on-disk", "factors-gibbs", "factors-em", "graphs-gibbs", "graphs-vi"}
FIRST_NAMES = [name for name in CASES if not name.endswith("extended")]
FILES = [
    pytest.param(path, id=f"{path.parent.name}/{name}", marks=[pytest.mark.ci] * (name not in QUICK))
    for path in sorted(SAVED.glob("*/*.nc.gz"))
    for name in [path.name.removesuffix(".nc.gz")]
]


def opened(path, folder):
    (folder / "fit.nc").write_bytes(gzip.decompress(path.read_bytes()))
    return ms.load(folder / "fit.nc")


def assert_as_recorded(found, path, random=()):
    recorded = json.loads(gzip.decompress(path.with_name(path.name.replace(".nc", ".json")).read_bytes()))
    assert found.keys() == recorded.keys()
    for name, table in recorded.items():
        if not name.startswith(random):
            expected = pd.DataFrame(table["data"], map(str, table["index"]), table["columns"])
            actual = pd.DataFrame(found[name]["data"], map(str, found[name]["index"]), found[name]["columns"])
            pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=1e-6, atol=1e-7, obj=name)


@pytest.mark.parametrize("path", FILES)
def test_an_old_file_gives_its_recorded_results_also_once_saved_again(path, tmp_path):
    name = path.name.removesuffix(".nc.gz")
    fit = opened(path, tmp_path)
    assert_as_recorded(results(fit, name), path)
    assert "Converged" in fit.summary()

    fit.save(tmp_path / "again.nc", draws=CASES[name][3])
    assert_as_recorded(results(ms.load(tmp_path / "again.nc"), name), path)


@pytest.mark.ci
def test_an_old_variational_fit_still_has_its_guide_and_makes_its_draws(tmp_path):
    fit = opened(SAVED / "format-1" / "factors-vi-sparse.nc.gz", tmp_path)
    table = fit.intervals("loadings")
    strong = fit.loadings.stack().abs() > fit.loadings.abs().max(axis=None) / 2
    np.testing.assert_allclose(table["mean"][strong], fit.loadings.stack()[strong], rtol=0.3)
    assert callable(fit.guide)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in FIRST_NAMES if CASES[name][1] in ("vi", "svi", "em")])
def test_the_optimisers_find_what_they_found_in_format_1(name, tmp_path):
    path = SAVED / "format-1" / f"{name}.nc.gz"
    assert_as_recorded(results(fitted(name, tmp_path), name), path)
