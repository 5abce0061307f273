"""Seconds from DataFrame to loadings, beside mofapy2: python benchmarks/speed.py [WORKLOAD ...]

Each of our fits runs in a fresh process, so that its first call and its peak memory are its own.
"""

import argparse
import contextlib
import io
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from threadpoolctl import threadpool_limits
from workloads import Workload, simulate

import multistudy as ms

DEFAULT = ["batch-250", "batch-500", "bands-1000", "bands-1500", "batch-5000", "msfa-100", "msfa-500", "msfr-42"]


def seconds(task: Callable[[], object]) -> float:
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def ours(name: str, seed: int) -> tuple[float, float, float]:
    """The first call, the median repeat, and the process's peak memory in GB."""
    work = simulate(name, seed)
    model = ms.FactorRegression()
    if work.specific.size:
        model = ms.MultiStudyFactors("flat") if name.startswith("msfr") else ms.MultiStudyFactors()
    frame, terms = work.frame, work.terms
    del work
    times = [seconds(lambda: ms.fit(model, ms.Studies(frame, "study", terms)).loadings) for _ in range(6)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    return times[0], statistics.median(times[1:]), peak


def mofa(work: Workload, residuals: np.ndarray) -> None:
    """mofapy2 at its fastest usual settings. It takes no covariates, so they are regressed out beforehand."""
    from mofapy2.run.entry_point import entry_point

    with contextlib.redirect_stdout(io.StringIO()):
        run = entry_point()
        run.set_data_matrix([[residuals[work.study == s] for s in range(len(work.noise))]], likelihoods=["gaussian"])
        run.set_model_options(factors=30 if work.specific.size else 20, spikeslab_weights=True, ard_factors=True)
        run.set_train_options(convergence_mode="fast", dropR2=0.005, seed=0, quiet=True)
        run.build()
        run.run()


def peer(name: str, seed: int) -> float:
    """The faster of a run on all cores and a run on one, which suits small matrices. A long run isn't repeated."""
    work = simulate(name, seed)
    residuals = work.residuals
    first = seconds(lambda: mofa(work, residuals))
    with threadpool_limits(1):
        return first if first > 100 else min(first, seconds(lambda: mofa(work, residuals)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT)
    parser.add_argument("--seed", type=int, default=1000)
    options = parser.parse_args()
    print(f"{'workload':12}{'first':>8}{'repeat':>8}{'peak GB':>9}{'mofapy2':>9}{'speed-up':>10}")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.workloads:
            first, repeat, peak = pool.submit(ours, name, options.seed).result()
            other = pool.submit(peer, name, options.seed).result()
            print(f"{name:12}{first:8.2f}{repeat:8.3f}{peak:9.2f}{other:9.2f}{other / repeat:10.1f}", flush=True)
