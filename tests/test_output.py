"""The output folder: nothing of the user's is lost, whatever happens to a run."""

import errno
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest

import multistudy as ms
from multistudy.output import staged
from multistudy.results_folder import SIGNATURE, ResultsFolder, write_table


def write(path, **files):
    """One run's results."""
    folder = ResultsFolder(path)
    folder.prepare()
    with folder.replacing() as scratch:
        (scratch / "report.html").write_bytes(SIGNATURE + repr(files).encode())
        for name, text in files.items():
            (scratch / f"{name}.csv").write_text(text)
    return folder


def tables(path):
    return {file.relative_to(path).as_posix(): file.read_text() for file in path.rglob("*.csv")}


def test_unchanged_results_are_replaced_or_removed_without_a_word(tmp_path):
    write(tmp_path, scores="first", inclusion="first")
    assert not write(tmp_path, scores="second").notes
    assert tables(tmp_path) == {"scores.csv": "second"}


def test_edited_and_foreign_files_survive_any_number_of_runs(tmp_path):
    write(tmp_path, scores="first", inclusion="first")
    for name in "scores", "inclusion", "edges":
        (tmp_path / f"{name}.csv").write_text("mine!")
        os.utime(tmp_path / f"{name}.csv", (0, 0))  # as a copy or an archive may leave it
    moved, left = write(tmp_path, scores="second").notes
    assert ("kept-1" in moved, "scores.csv" in moved, "edges.csv, inclusion.csv" in left) == (True, True, True)
    write(tmp_path, scores="third")
    write(tmp_path, scores="fourth", inclusion="fourth")
    mine = dict.fromkeys(["kept-1/scores.csv", "kept-2/inclusion.csv", "edges.csv"], "mine!")
    assert tables(tmp_path) == mine | {"scores.csv": "fourth", "inclusion.csv": "fourth"}


@pytest.mark.parametrize("manifest", [None, "{damaged", '{"sha256": {"../scores.csv": ""}}'])
def test_without_a_record_no_earlier_file_is_lost(tmp_path, manifest):
    (tmp_path / "report.html").write_bytes(SIGNATURE)
    for name in "scores", "inclusion":
        (tmp_path / f"{name}.csv").write_text("perhaps edited")
    if manifest:
        (tmp_path / ".multistudy.json").write_text(manifest)
    write(tmp_path, scores="new")
    write(tmp_path, scores="new")
    kept = dict.fromkeys(["kept-1/scores.csv", "inclusion.csv"], "perhaps edited")
    assert tables(tmp_path) == kept | {"scores.csv": "new"}


def test_a_strangers_folder_and_the_input_are_refused(tmp_path):
    (tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(ms.DataError, match="but no earlier report"):
        ResultsFolder(tmp_path).prepare()
    with pytest.raises(ms.DataError, match="replace the input"):
        ResultsFolder(tmp_path).prepare([tmp_path / "scores.csv"])


def test_a_model_can_be_applied_in_the_folder_that_it_was_sent_to(tmp_path):
    (tmp_path / "model.nc").write_text("sent")
    folder = ResultsFolder(tmp_path)
    folder.prepare([tmp_path / "model.nc"], saves_fit=False)
    with folder.replacing() as scratch:
        (scratch / "scores.csv").write_text("new")
    assert (folder.written, (tmp_path / "model.nc").read_text()) == (["scores.csv"], "sent")


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_earlier_output_whole_and_names_its_file(tmp_path, fault):
    (tmp_path / "scores.csv").write_text("earlier")
    with pytest.raises(type(fault)) as raised, staged(tmp_path) as outer, staged(outer) as inner:
        (inner / "scores.csv").write_text("half")
        raise fault
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("scores.csv", "earlier")]
    assert isinstance(fault, KeyboardInterrupt) or raised.value.filename == str(tmp_path / "scores.csv")


def test_a_table_that_is_too_large_for_the_disk_is_named(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large") as raised, ResultsFolder(tmp_path).replacing() as scratch:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write_table(pd.DataFrame({"a": range(100_000)}), scratch / "scores.csv")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.filename == str(tmp_path / "scores.csv")


WRITER = """
import gc, pathlib, signal, sys
from multistudy.console import running
from multistudy.output import staged

signal.signal(signal.SIGINT, signal.default_int_handler)
with running(), staged(pathlib.Path(sys.argv[1])) as scratch:
    (scratch / "scores.csv").write_text("new")
    print(flush=True)
    sys.stdin.readline()
    gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGINT))
    gc.collect()
    gc.callbacks.clear()
"""


@pytest.fixture
def writer(tmp_path):
    """A process in the middle of writing. Given a line, it gets Ctrl-C where Python would discard an exception."""
    (tmp_path / "scores.csv").write_text("earlier")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", WRITER, str(tmp_path)], cwd=tmp_path, text=True, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_an_interrupt_during_garbage_collection_stops_the_run(writer, tmp_path):
    assert (writer.communicate("\n")[1], writer.returncode) == ("Interrupted.\n", 128 + signal.SIGINT)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("scores.csv", "earlier")]


def test_a_killed_runs_leftovers_are_cleared_but_not_a_live_ones(writer, tmp_path):
    def hidden_after_a_write():
        with staged(tmp_path):
            pass
        return sorted(path.name for path in tmp_path.glob(".*/*") if path.suffix)

    for name in ".multistudy-a1b2c3d4/fit.nc", ".multistudy-settings/notes.txt":  # the first is an old release's
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("text")
    assert hidden_after_a_write() == ["notes.txt", "scores.csv"]
    writer.kill()
    writer.wait()
    assert hidden_after_a_write() == ["notes.txt"]


def test_an_interrupt_while_files_move_waits_until_all_have(tmp_path, monkeypatch):
    move = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (move(*paths), signal.raise_signal(signal.SIGINT)))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), staged(tmp_path) as scratch:
        for name in "ab":
            (scratch / name).write_text("new")
    signal.signal(signal.SIGINT, earlier)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_labels_that_a_spreadsheet_would_run_stay_text(tmp_path):
    labels = ["=23", "@1", "+a", " =1", "-5", "+1.5", "a=b"]
    table = pd.DataFrame({"=1": labels, "kind": pd.Categorical(labels), "value": -1.5}, labels)
    write_table(table, tmp_path / "table.csv")
    found = pd.read_csv(tmp_path / "table.csv", dtype=str).to_dict("list")
    expected = ["'=23", "'@1", "'+a", "' =1", "-5", "+1.5", "a=b"]
    assert found == {"row": expected, "'=1": expected, "kind": expected, "value": ["-1.5"] * 7}
