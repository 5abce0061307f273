"""The command's dealings with the terminal: progress, errors and interrupts."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from multistudy.output import abandon

Show = Callable[..., None]
SHOW_CURSOR = b"\x1b[?25h"


@contextmanager
def running() -> Iterator[Show]:
    """Run a command. It ends on a message, and not a traceback, if the input is at fault or the user interrupts.

    Yields a function that shows a line of progress on standard error. Off a terminal, lines with `stage=False` are
    left out.
    """
    # Users' text is printed as it is: "chr1:100:A:G" holds no emoji, and "[T.II]" is no markup.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    spinner = SpinnerColumn("dots" if console.encoding.startswith("utf") else "line")
    columns = spinner, TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = progress.add_task("Starting")

    def show(text: str, stage: bool = True) -> None:
        progress.update(task, description=text)
        if stage and not console.is_terminal:
            console.print(text)

    try:
        with _ending_on_signals(), progress:
            yield show
    except (ValueError, OSError, MemoryError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        echo(f"Error: {cause}", error=True)
        raise typer.Exit(1) from error


def echo(text: str, error: bool = False) -> None:
    """Print `text`. A character that the console's encoding lacks is written as its escape, such as \\u03b1."""
    encoding = getattr(sys.stderr if error else sys.stdout, "encoding", None) or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding), err=error)


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """End the process on Ctrl-C, or when it is asked to terminate.

    A KeyboardInterrupt would not do. Python discards one that is raised during a garbage collector's callback, such as
    JAX's, and the run would go on to replace earlier results.
    """
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
    if threading.current_thread() is not threading.main_thread():  # signals reach only that one
        numbers = []
    handlers = {number: signal.signal(number, _end) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _end(number: int, _: FrameType | None) -> None:
    abandon()
    with suppress(OSError):
        # The progress bar hid the cursor, and may hold the lock of Python's own stream.
        os.write(2, (SHOW_CURSOR + b"\n" if os.isatty(2) else b"") + b"Interrupted.\n")
    os._exit(128 + number)
