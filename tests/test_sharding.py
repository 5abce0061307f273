"""Rows on disk, and rows sharded over processes, give the fit that rows in memory give."""

import os
import socket
import subprocess
import sys
from functools import cache

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from workloads import studies

import multistudy as ms
from multistudy.data import stored
from multistudy.inference.factor.backend import sharding

WORK = studies(np.random.default_rng(1), [400, 1100], variables=12, shared=2, specific=0, terms=1)
MODEL = ms.FactorRegression(factors=3)


@cache
def table(gaps):
    return WORK.with_gaps(gaps, 0).frame.sample(frac=1, random_state=0).reset_index(drop=True)


@cache
def expected(gaps):
    return ms.fit(MODEL, ms.Studies(table(gaps), "study", "v0"), tolerance=1e-9)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(stored, "CHUNK", 12 * 400)
    monkeypatch.setattr(sharding, "SAMPLE_CELLS", 0)
    monkeypatch.setattr(sharding, "FEWEST_SAMPLE_ROWS", 500)


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_svi_streams_parquet(gaps, tmp_path, small_chunks):
    unlabelled = table(gaps)[:3].assign(v0=np.nan)
    pd.concat([unlabelled, table(gaps)], ignore_index=True).to_parquet(tmp_path / "rows.parquet", row_group_size=700)
    data = ms.read(tmp_path / "rows.parquet", "study", "v0", on_disk=True, drop_unlabelled=True)
    result = ms.fit(MODEL, data, "svi", tolerance=1e-9, batch_size=300)
    # Each learns the widths of the batch effects' prior along its own path, which shifts the objective a little.
    assert result.objective.iloc[-1] == pytest.approx(expected(gaps).objective.iloc[-1], abs=2)
    np.testing.assert_allclose(result.corrected(), expected(gaps).corrected(), atol=5e-3)
    assert "1,500 rows" in result.summary()
    with pytest.raises(ms.DataError, match="need the rows in memory"):
        _ = result.idata

    table(gaps)[::-1].to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(ms.DataError, match="has changed"):
        result.scores()

    result.save(tmp_path / "fit.nc")
    again = ms.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(again.scores(table(gaps)), result.scores(table(gaps)))
    with pytest.raises(ms.DataError, match="Pass the rows as `new`"):
        again.scores()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_backed_anndata_is_read_in_chunks(form, tmp_path, small_chunks, write_h5ad):
    cells, labels = table(0).filter(regex="^x"), table(0)[["study", "v0"]].rename(str)
    write_h5ad(tmp_path / "cells.h5ad", form(cells.to_numpy()), labels, cells.columns)
    data = ms.read(tmp_path / "cells.h5ad", "study", "v0", on_disk=True)
    assert [len(x) for _, x in data.chunks(range(100, 1000))] == [400, 400, 100]
    np.testing.assert_allclose(ms.fit(MODEL, data, "svi", tolerance=1e-9).loadings, expected(0).loadings, atol=1e-6)
    if form is np.asarray or sys.version_info >= (3, 12):  # on 3.11, AnnData itself can't read a backed sparse subset
        subset = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")[:, ["x3", "x1"]]
        np.testing.assert_array_equal(ms.Studies(subset, "study", "v0").x, cells[["x3", "x1"]])


@pytest.mark.parametrize("on_disk", [False, True])
def test_folders_of_parquet_files(tmp_path, on_disk):
    def read(name):
        data = ms.read(tmp_path / name, "study", "v0", on_disk=on_disk)
        return list(data.studies[data.study]), np.vstack([x for _, x in data.chunks()])

    frame = table(0)[:60].assign(study=lambda rows: "site " + rows["study"].astype(str)).sort_values("study")
    frame.to_parquet(tmp_path / "by study", partition_cols=["study"])
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "._part-0.parquet").write_text("what macOS adds")
    for i in range(12):
        frame[5 * i : 5 * i + 5].to_parquet(tmp_path / "parts" / f"part-{i}.parquet", index=i % 2 == 0)
    for name in "by study", "parts":
        np.testing.assert_equal(read(name), (list(frame["study"]), frame.filter(regex="^x").to_numpy()))

    assert len(ms.read(tmp_path / "parts", variables=["x0"], on_disk=on_disk).index) == 60

    frame.assign(extra=1).to_parquet(tmp_path / "parts" / "part-12.parquet")
    with pytest.raises(ms.DataError, match=r"part-12\.parquet has the columns 'extra'"):
        read("parts")


WORKER = """
import os, sys, jax, multistudy as ms
from multistudy.data.io.parquet import ParquetRows
address, process, dies, method = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "dies", sys.argv[4]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate",
                           initialization_timeout=60, heartbeat_timeout_seconds=10)
data = ms.read("rows.parquet", "study", "v0", on_disk=True)
batches = ParquetRows.batches
def own_rows_only(self, columns, start, stop):
    assert 750 * process <= start and stop <= 750 * (process + 1)
    return batches(self, columns, start, stop)
ParquetRows.batches = own_rows_only
def progress(line):
    if dies and process == 1 and line.startswith("iteration 3,"):
        os._exit(3)
fit = ms.fit(ms.FactorRegression(factors=3), data, method, tolerance=1e-9, devices=jax.devices(), progress=progress)
fit.save(f"fit{process}.nc")
"""


def two_processes(folder, gaps, fate, method="vi"):
    table(gaps).to_parquet(folder / "rows.parquet", row_group_size=250)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    settings = {"cwd": folder, "env": environment, "stderr": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, str(i), fate, method], **settings) for i in (0, 1)
    ]
    try:
        return [(worker.communicate(timeout=240)[1], worker.returncode) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize("gaps", [0.1, pytest.param(0, marks=pytest.mark.long)])
def test_two_processes_give_the_fit_of_one(gaps, tmp_path):
    for errors, status in two_processes(tmp_path, gaps, "lives"):
        assert status == 0, errors
    for name in "fit0.nc", "fit1.nc":
        result = ms.load(tmp_path / name)
        np.testing.assert_allclose(result.objective, expected(gaps).objective, rtol=1e-9)
        np.testing.assert_allclose(result.corrected(table(gaps)), expected(gaps).corrected(), atol=1e-6)


@pytest.mark.long
def test_two_processes_can_each_stream_their_rows(tmp_path):
    for errors, status in two_processes(tmp_path, 0.1, "lives", "svi"):
        assert status == 0, errors
    np.testing.assert_allclose(ms.load(tmp_path / "fit1.nc").loadings, expected(0.1).loadings, atol=1e-3)


@pytest.mark.ci
def test_a_process_that_dies_gives_an_error(tmp_path):
    (errors, survivor), (_, casualty) = two_processes(tmp_path, 0.1, "dies")
    assert (casualty, survivor != 0) == (3, True)
    assert errors
    assert not list(tmp_path.glob("*.nc"))
