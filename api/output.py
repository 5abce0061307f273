"""Writing files so that no failure, interrupt or crash can leave one half written."""

import os
import re
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = ".multistudy-"  # of a scratch folder
LOCK = ".lock"  # held for as long as its scratch folder is in use. The system releases it if the process is killed.
OURS = rf"{re.escape(PREFIX)}\w+|.*\.(csv|html|nc)"
_in_use: set[Path] = set()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files move into `folder` once all are whole.

    If the block fails, `folder` stays as it was, and an `OSError` names the file that could not be written. Scratch
    folders that a killed process left in `folder` are cleared.
    """
    with scratch_folder(folder) as scratch:
        yield scratch
        files = flushed(scratch)
        with uninterrupted():
            for path in files:
                path.replace(folder / path.name)


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`, and so on the same disk, that is removed at the end of the block."""
    folder.mkdir(parents=True, exist_ok=True)
    _clear_leftovers(folder)
    scratch = None
    try:
        scratch = Path(tempfile.mkdtemp(prefix=PREFIX, dir=folder))
        _in_use.add(scratch)
        with _locked(scratch):
            yield scratch
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(_destination(error, scratch, folder))) from error
    finally:
        if scratch is not None:
            shutil.rmtree(scratch, ignore_errors=True)
            _in_use.discard(scratch)


def flushed(scratch: Path) -> list[Path]:
    """The files in a `scratch` folder, once the disk has them. It may only now say that it is full."""
    files = _contents(scratch)
    for path in files:
        with naming(path), path.open("rb+") as file:
            os.fsync(file.fileno())
    return files


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Give the name `path` to an `OSError` that has none, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the end of the block, so that a set of files is replaced as a whole."""
    if threading.current_thread() is not threading.main_thread():  # signals reach only that one
        yield
        return
    held: list[int] = []
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if callable(signal.getsignal(number))]
    handlers = {number: signal.signal(number, lambda number, _: held.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


def abandon() -> None:
    """Remove the scratch folders in use, for a process that is about to end without unwinding."""
    for scratch in list(_in_use):
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _locked(scratch: Path) -> Iterator[None]:
    lock = FileLock(scratch / LOCK)
    with suppress(OSError, NotImplementedError):  # some clusters' file systems have no locks
        lock.acquire(timeout=1)
    try:
        yield
    finally:
        lock.release()


def _contents(scratch: Path) -> list[Path]:
    return [path for path in scratch.iterdir() if path.name != LOCK]


def _destination(error: OSError, scratch: Path | None, folder: Path) -> Path:
    """The file that `error` is about, by the name that it was meant to get."""
    if scratch is None:
        return folder
    if error.filename is None:
        latest = max(_contents(scratch), key=lambda path: path.stat().st_mtime_ns, default=None)
        return folder if latest is None else folder / latest.name
    path = Path(os.fsdecode(error.filename))
    return folder / path.name if path.parent == scratch else path


def _clear_leftovers(folder: Path) -> None:
    """Remove the scratch folders in `folder` that no live process is using."""
    for scratch in folder.glob(f"{PREFIX}*/"):
        with suppress(OSError, NotImplementedError):  # another process holds its lock, or has removed it
            files = _contents(scratch)
            if not files and time.time() - scratch.stat().st_mtime < 60:
                continue  # its process may be about to lock it
            if (scratch / LOCK).exists():
                with FileLock(scratch / LOCK, timeout=0):
                    pass
            elif not all(re.fullmatch(OURS, path.name) for path in files):
                continue
            shutil.rmtree(scratch)
