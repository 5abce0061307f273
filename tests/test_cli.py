"""The command, run as a user runs it."""

import os
import subprocess
import sys
from inspect import signature
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from graphs import trees
from typer.testing import CliRunner
from workloads import studies

import multistudy as ms
from multistudy import cli

FRAME = studies(np.random.default_rng(0), [80, 90], variables=20, shared=2, specific=1, terms=1).frame
FRAME = FRAME.rename(columns={"x0": "=1+1", "x1": "<b>$\\x$"}).assign(id=[f"{i:03}" for i in range(170)])
FRAME["study"] = FRAME["study"].map({0: "<script>", 1: "@homeα"})
ARGUMENTS = ["table.csv", "--study", "study", "--covariates", "v0", "--id", "id", "--out", "out"]


@pytest.fixture
def run(tmp_path):
    FRAME.to_csv(tmp_path / "table.csv", index=False)
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }

    def command(*arguments, encoding="utf-8"):
        line = [sys.executable, "-m", "multistudy", *arguments]
        settings = environment | {"PYTHONIOENCODING": encoding}
        return subprocess.run(line, cwd=tmp_path, env=settings, capture_output=True, encoding=encoding)

    return command


@pytest.mark.ci
def test_demo(run, tmp_path):
    done = run("demo")
    assert done.returncode == 0, done.stderr
    assert "Fitting 57 rows" in done.stderr
    assert "Converged   yes" in done.stdout
    page = (tmp_path / "multistudy-demo/report.html").read_text()
    assert page.count("data:image/png") == 5
    assert "Dyrskjøt" in page
    assert pd.read_csv(tmp_path / "multistudy-demo/corrected.csv", index_col=0).shape == (57, 500)


@pytest.mark.ci
def test_fit_writes_the_librarys_results_with_labels_as_text(run, tmp_path):
    done = run("fit", "multi-study-factors", *ARGUMENTS, encoding="cp1252")
    assert done.returncode == 0, done.stderr
    assert "@home\\u03b1" in done.stdout
    expected = ms.fit(ms.MultiStudyFactors(), ms.Studies(FRAME, "study", "v0", id="id"))
    for name, table in {
        "loadings": expected.loadings,
        "scores": expected.scores(),
        "corrected": expected.corrected(),
    }.items():
        np.testing.assert_allclose(pd.read_csv(tmp_path / f"out/{name}.csv", index_col=0), table, atol=1e-6)
    assert (tmp_path / "out/corrected.csv").read_text().startswith('"id","\'=1+1",')
    assert '\n"\'@homeα","\'=1+1",' in (tmp_path / "out/specific_loadings.csv").read_text("utf-8")
    assert '\n"007",' in (tmp_path / "out/scores.csv").read_text()
    page = (tmp_path / "out/report.html").read_text()
    assert "Study-specific loadings" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page

    new = FRAME.iloc[60:100, ::-1].replace({"@homeα": "unseen"})
    new.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    done = run("apply", "out/model.nc", "new.csv", "--out", "applied")
    assert "New         unseen (20 rows)" in done.stdout, done.stderr
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "applied/corrected.csv", index_col=0), expected.corrected(new), atol=1e-4
    )
    assert "holds a fit" in run("apply", "out/fit.nc", "new.csv", "--out", "out").stderr

    assert not len(ms.load(tmp_path / "out/model.nc").data.index)

    (tmp_path / "out/edges.csv").write_text("mine")
    (tmp_path / "out/scores.csv").write_text("edited")
    assert run("fit", "factor-regression", *ARGUMENTS, "--factors", "0").returncode == 0
    assert not (tmp_path / "out/specific_loadings.csv").exists()
    assert (tmp_path / "out/edges.csv").read_text() == "mine"
    assert (tmp_path / "out/kept-1/scores.csv").read_text() == "edited"


def test_compare_ranks_saved_fits(run, tmp_path):
    for count in 0, 2:
        ms.fit(ms.FactorRegression("flat", count), ms.Studies(FRAME, "study", "v0", id="id")).save(
            tmp_path / f"{count}.nc"
        )
    done = run("compare", "0.nc", "2.nc", "--folds", "2")
    assert done.stdout.splitlines()[1].split()[:2] == ["2.nc", "0"], done.stderr
    assert "2-fold" in done.stdout


def test_multi_ising_with_a_coding(run, tmp_path):
    frame, _ = trees(np.random.default_rng(0), 5, 800, [0, 1])
    expected = ms.fit(ms.MultiIsing(), ms.Studies(frame, "group"), "vi").edges
    frame.iloc[:, :5] = 2 - frame.iloc[:, :5]
    frame.loc[len(frame)] = [9] * 5 + [0]
    frame.to_csv(tmp_path / "survey.csv", index=False)
    done = run(
        "fit",
        "multi-ising",
        "survey.csv",
        "--study",
        "group",
        "--coding",
        "1=1,2=0,9=",
        "--method",
        "vi",
        "--out",
        "out",
    )
    assert done.returncode == 0, done.stderr
    assert "2 is no and 1 is yes" in done.stdout
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out/edges.csv")[expected.columns], expected, atol=1e-6)


@pytest.mark.long
def test_ordinal_networks_with_covariates_and_weights_are_fitted_and_applied(run, tmp_path):
    frame, _ = trees(np.random.default_rng(0), 4, 300, [0, 0])
    frame = frame.assign(q0=frame["q0"] + frame.index % 2, sex=frame.index % 3 == 0, w=1 + frame.index % 5)
    frame.to_csv(tmp_path / "survey.csv", index=False)
    frame.drop(columns="w").head(9).to_csv(tmp_path / "new.csv", index=False)
    done = run(
        *[
            "fit",
            "multi-ising",
            "survey.csv",
            "--study",
            "group",
            "--ordinal",
            "--covariates",
            "sex",
            "--weights",
            "w",
            "--out",
            "out",
        ]
    )
    assert done.returncode == 0, done.stderr
    assert "3 levels from 0 to 2 in 1 item" in done.stdout
    assert len(pd.read_csv(tmp_path / "out/coefficients.csv")) == 8
    assert pd.read_csv(tmp_path / "out/different.csv").empty
    done = run(*["apply", "out/model.nc", "new.csv", "--out", "applied"])
    assert done.returncode == 0, done.stderr
    assert len(pd.read_csv(tmp_path / "applied/log_density.csv")) == 9


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--ignore", "nothing"], "no ignored column 'nothing'"),
        (["--ignore", "chr1:100:A:G [red]"], "'chr1:100:A:G [red]'"),
        (["--missing", "9,age=999"], "COLUMN=VALUE"),
        (["--prior", "horseshoe"], "one of mom"),
        (["--coding", "1=1,1=0"], "ANSWER=NUMBER"),
        (["--shared", "2"], "takes no"),
        (["--out", "table.csv"], "table.csv"),
    ],
)
def test_faults_end_with_a_message(run, extra, message):
    done = run("fit", "factor-regression", *ARGUMENTS, *extra)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ("--coding 1=1,=0,9=", {"coding": {"1": "1", "": "0", "9": None}}),
        ("--missing -99,999", {"missing": ["-99", "999"]}),
        ("--missing age=999,age=998 --missing bmi=", {"missing": {"age": ["999", "998"], "bmi": [""]}}),
        ("--missing none", {"missing": []}),
        ("--samples-in columns --numeric dose", {"samples_in": "columns", "numeric": ["dose"], "missing": None}),
        ("--samples a.csv --samples b.csv", {"samples": [Path("a.csv"), Path("b.csv")]}),
    ],
)
def test_options_become_the_librarys_keywords(options, keywords, monkeypatch):
    given = {}

    def read(files, study, **keywords):
        given.update(keywords)
        raise ms.DataError("That is all.")

    monkeypatch.setattr(ms, "read", read)
    CliRunner().invoke(cli.app, ["fit", "multi-ising", "table.csv", "--out", "out", *options.split()])
    assert {name: given[name] for name in keywords} == keywords


def test_every_keyword_of_a_table_is_an_option():
    assert set(signature(ms.Studies).parameters) - {"frame"} <= set(signature(cli.fit).parameters)


@pytest.mark.parametrize("command", ["fit", "apply", "compare", "demo"])
def test_help(command):
    done = CliRunner().invoke(cli.app, [command, "--help"])
    assert (done.exit_code, "Usage" in done.output) == (0, True)


def test_no_arguments_give_the_help_and_no_error():
    output = CliRunner().invoke(cli.app).output
    assert ("demo" in output, "Error" in output) == (True, False)
