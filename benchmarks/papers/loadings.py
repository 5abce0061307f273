"""Sparse loadings with and without batches (Avalos-Pacheco, Rossell and Savage 2022), with 10 true factors.

Every method is told the batches and the covariate, and is scored against the same truth.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from methods import PUBLISHED, fast_bfa, flat, lasso_bic, published
from rivals import combat
from study import parser, report
from workloads import Workload, simulate

import multistudy as ms


def combat_mle(work: Workload, factors: int) -> ms.FactorFit:
    frame = work.frame
    corrected = combat(frame, list(frame.filter(regex="^x")), work.terms)(frame)
    return flat(ms.Studies(pd.concat([frame[work.terms], corrected], axis=1), covariates=work.terms), factors)


def replicate(design: str, seed: int, quick: bool) -> list[dict]:
    work, rows, fits = simulate(design, seed), [], {}
    data, factors = ms.Studies(work.frame, "study", work.terms), 14 if quick else 100
    methods: dict[str, Callable[[], ms.FactorFit]] = {"Flat": partial(flat, data, factors)}
    for name in list(PUBLISHED)[: 2 if quick else None]:
        methods[name] = lambda name=name: published(name, fits["Flat"])
    methods["MOM-SS, run on"] = lambda: published("MOM-SS", fits["MOM-SS"], 25)
    if not quick:
        methods |= {"FastBFA": lambda: fast_bfa(fits["Flat"]), "LASSO-BIC": partial(lasso_bic, data)}
    if len(data.studies) > 1:
        methods["ComBat-MLE"] = partial(combat_mle, work, factors)
    methods["Our default"] = partial(ms.fit, ms.FactorRegression(), data)

    for name, method in methods.items():
        start = time.perf_counter()
        fits[name] = fit = method()
        seconds, signal = time.perf_counter() - start, (fit.scores() @ fit.loadings.T).to_numpy()
        noise, error = fit.noise.mean(axis=1), ms.measures.frobenius_error
        rows.append(
            {
                "design": design,
                "method": name,
                "factors": fit.loadings.shape[1],
                "selected": np.count_nonzero(fit.loadings),
                "mean error": error(work.x - work.residuals + signal, work.mean),
                "signal error": error(signal, work.scores @ work.shared),
                "covariance error": ms.measures.covariance_error(
                    fit.loadings, work.shared.T, noise, work.noise.mean(0)
                ),
                "seconds": seconds,
            }
        )
    return rows


if __name__ == "__main__":
    chosen = parser(__doc__).parse_args()
    designs = ["batch-250"] if chosen.quick else ["bands-1000", "bands-1500", "batch-250", "batch-500"]
    seeds = range(4000, 4000 + (1 if chosen.quick else chosen.replicates))
    rows = [row for design in designs for seed in seeds for row in replicate(design, seed, chosen.quick)]
    report(rows, "loadings", "mean error", chosen.out)
