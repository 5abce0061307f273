"""How often 90% intervals hold the truth: python benchmarks/intervals.py [--seeds N]"""

import argparse
import warnings

import numpy as np
import pandas as pd
from workloads import Workload, simulate

import multistudy as ms

CASES = [
    ("msfa-100", ms.MultiStudyFactors()),
    ("msfa-100", ms.MultiStudyFactors("mom")),
    ("msfr-20", ms.MultiStudyFactors()),
    ("batch-250", ms.FactorRegression()),
    ("lopsided-200", ms.FactorRegression()),
]


def covered(table: pd.DataFrame, truth: np.ndarray, counted: np.ndarray | slice = slice(None)) -> float:
    hits = ((table["lower"] <= truth) & (truth <= table["upper"])).to_numpy()[counted]
    return hits.mean() if hits.size else np.nan


def coverage(fit: ms.FactorFit, work: Workload) -> dict[str, float]:
    """For the truly non-zero covariances of up to 50 variables, in ΦΦ' and in the first study's Σ; and for effects."""
    some = slice(None, None, -(-work.x.shape[1] // 50))
    shared, own, names = work.shared[:, some], work.specific[0][:, some], list(fit.data.variables[some])
    pairs = np.triu_indices(len(names))
    common = (shared.T @ shared)[pairs]
    whole = common + (own.T @ own + np.diag(work.noise[0, some]))[pairs]
    return {
        "shared": covered(fit.covariance(None, names), common, common != 0),
        "study": covered(fit.covariance(0, names), whole, whole != 0),
        "effects": covered(fit.intervals("coefficients"), work.effects.T.ravel()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(2000, 2000 + parser.parse_args().seeds)
    warnings.simplefilter("ignore", ms.ConvergenceWarning)  # short chains are enough for this
    for name, model in CASES:
        for method, draws in ("vi", None), ("gibbs", 250):
            results = []
            for work in (simulate(name, seed) for seed in seeds):
                results.append(
                    coverage(ms.fit(model, ms.Studies(work.frame, "study", work.terms), method, draws=draws), work)
                )
            table = pd.DataFrame(results).dropna(axis=1)
            shares = [f"{part} {hits.mean():.1%} ± {hits.sem():.1%}" for part, hits in table.items()]
            print(f"{name:14}{model.prior!s:5}{method:7}", "   ".join(shares), flush=True)
