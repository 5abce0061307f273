"""Ranks and errors with default settings, over seeds: python benchmarks/accuracy.py [--seeds 20] [--first 1000]"""

import argparse

import numpy as np
import pandas as pd
from measures import against_oracle, covariance_errors, fit, has_true_ranks
from workloads import simulate

import multistudy as ms

REGRESSION = ["batch-250", "batch-500", "bands-1000", "bands-1500", "scattered-300", "scattered-40", "noise-300"]
MULTI_STUDY = [
    *[(name, prior, 0.0) for name in ("msfa-100", "msfa-500", "uneven-100") for prior in ("mgp", "mom")],
    ("many-200", "mgp", 0.0),
    ("msfr-42", "flat", 0.0),
    ("msfr-42", "mgp", 0.0),
    ("msfr-42", "mgp", 0.2),
]


def regression(name: str, seeds: range) -> dict[str, object]:
    right, ratios = 0, []
    for work in (simulate(name, seed) for seed in seeds):
        result = fit(ms.FactorRegression(), work)
        right += has_true_ranks(result, work)
        ratios.append(against_oracle(result.fitted().to_numpy(), work, unit_free=not name.startswith("ba")))
    return {"workload": name, "right rank": f"{right}/{len(seeds)}", "mean": np.mean(ratios), "worst": max(ratios)}


def multi_study(name: str, prior: str, missing: float, seeds: range) -> dict[str, object]:
    right, errors = 0, []
    for seed in seeds:
        work = simulate(name, seed).with_gaps(missing, seed)
        result = fit(ms.MultiStudyFactors(prior), work)
        right += has_true_ranks(result, work)
        errors.append(covariance_errors(result, work))
    shared, study = np.mean(errors, 0)
    row = {"workload": name, "prior": prior, "missing": f"{missing:.0%}", "right ranks": f"{right}/{len(seeds)}"}
    return row | {"shared": shared, "study": study}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first", type=int, default=1000)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    print("Factor regression: error of the fitted mean, as a multiple of the oracle's")
    print(pd.DataFrame([regression(name, seeds) for name in REGRESSION]).round(3).to_string(index=False))
    print("\nMulti-study factors: mean relative error of the covariances")
    print(pd.DataFrame([multi_study(*case, seeds[:5]) for case in MULTI_STUDY]).round(3).to_string(index=False))
