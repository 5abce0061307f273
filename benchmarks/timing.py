"""Clocks for the benchmarks. Each case runs in a fresh process, so its first call and peak memory are its own."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import pandas as pd


def seconds(task: Callable[[], object]) -> float:
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def first_and_repeat(task: Callable[[], object]) -> dict[str, float]:
    """The first call, its time in tracing and compiling, and its peak memory; and the median of up to five more."""
    import jax.monitoring

    spans: list[tuple[float, float]] = []
    jax.monitoring.register_event_time_span_listener(lambda _, start, end, **__: spans.append((start, end)))
    first, peak, compiling, reached = seconds(task), peak_gb(), 0.0, 0.0
    for start, end in sorted(spans):  # they nest, and threads overlap
        compiling, reached = compiling + max(end - max(start, reached), 0), max(reached, end)
    repeats = [seconds(task)]
    repeats += [seconds(task) for _ in range(min(int(2 / repeats[0]), 4))]
    return {"first": first, "compile": compiling, "repeat": statistics.median(repeats), "peak GB": peak}


def afresh(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def show(rows: dict[Any, dict[str, float]]) -> None:
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(table.to_string(float_format="{:.3g}".format, na_rep=""), end="\n\n", flush=True)
