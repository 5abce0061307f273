"""The same fits on the CPU and on a GPU: python benchmarks/gpu.py [WORKLOAD:METHOD:GAPS ...]

It needs JAX's CUDA plugin. `gap` is the largest difference in a fitted mean or an edge's probability.
"""

import argparse
import os
import warnings

import numpy as np
from speed import case
from timing import afresh, first_and_repeat, show

import multistudy as ms

CASES = [
    "batch-250:vi:0",
    "batch-5000:vi:0",
    "batch-5000:vi:0.2",
    "msfa-5000:vi:0",
    "msfa-5000:vi:0.1",
    "msfr-42:vi:0.2",
    "batch-5000:gibbs:0",
    "ising-50:vi:0",
]


def fit(name: str, method: str, gaps: str) -> tuple[dict[str, float], np.ndarray]:
    warnings.simplefilter("ignore", ms.ConvergenceWarning)
    (model, frame, roles), last = case(name, None, float(gaps)), {}
    data, length = ms.Studies(frame, **roles), {"draws": 50, "warmup": 25} if method == "gibbs" else {}
    times = first_and_repeat(lambda: last.update(fit=ms.fit(model, data, method, **length)))
    return times, (
        last["fit"].edges["probability"] if name.startswith("ising") else last["fit"].fitted()[:200]
    ).to_numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    for text in parser.parse_args().cases:
        row, results = {}, []
        for platform in "cpu", "cuda":
            os.environ["JAX_PLATFORMS"] = platform
            times, result = afresh(fit, *text.split(":"))
            row |= {f"{platform} {name}": times[name] for name in ("first", "repeat")}
            results.append(result)
        show({text: row | {"gap": abs(results[0] - results[1]).max()}})
