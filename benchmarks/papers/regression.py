"""The three scenarios of multi-study factor regression (De Vito and Avalos-Pacheco), with counts chosen by BIC."""

import numpy as np
import pandas as pd
from study import parser, report
from workloads import DIET_SIZES, Workload, studies

import multistudy as ms

SCENARIOS = {
    "2 studies, 2 covariates": {"sizes": [500, 500], "variables": 20, "shared": 3, "specific": 1, "terms": 2},
    "6 studies, 7 covariates": {"sizes": DIET_SIZES, "variables": 42, "shared": 4, "specific": 1, "terms": 7},
    "6 studies, 9 covariates": {"sizes": DIET_SIZES, "variables": 42, "shared": 4, "specific": 1, "terms": 9},
}


def scores(fit: ms.FactorFit, effects: np.ndarray | None, work: Workload) -> dict[str, float]:
    """RV coefficients with the truth. Those of Λ and Σ are averaged over the studies."""
    rv, own = ms.measures.rv, list(fit.specific_loadings.values())
    whole = []
    for s, noise in enumerate(work.noise):
        ours, true = np.c_[fit.loadings, own[s]], np.c_[work.shared.T, work.specific[s].T]
        whole.append(rv(ours @ ours.T + np.diag(fit.noise[s]), true @ true.T + np.diag(noise)))
    return {
        "shared": fit.loadings.shape[1],
        "specific": np.mean([table.shape[1] for table in own]),
        "RV shared": rv(fit.loadings, work.shared.T),
        "RV specific": np.mean([rv(table, true.T) for table, true in zip(own, work.specific, strict=True)]),
        "RV coefficients": np.nan if effects is None else rv(effects, work.effects.T),
        "RV covariance": np.mean(whole),
    }


def replicate(design: str, seed: int) -> list[dict]:
    work, model = studies(np.random.default_rng(seed), **SCENARIOS[design]), ms.MultiStudyFactors("flat")
    data, known = ms.Studies(work.frame, "study", work.terms), np.c_[work.covariates, np.ones(len(work.x))]
    regression = np.linalg.lstsq(known, work.x)[0]
    residuals = pd.DataFrame(work.x - known @ regression).assign(study=work.study)
    msfr, pooled = ms.fit(model, data), ms.fit(ms.FactorRegression("flat"), data)
    fits = {
        "MSFR": (msfr, msfr.coefficients),
        "MSFA&LR": (ms.fit(model, ms.Studies(residuals, "study")), regression[:-1].T),
        "MSFA": (ms.fit(model, ms.Studies(work.frame, "study", ignore=work.terms)), None),
        "FR": (pooled, pooled.coefficients),
    }
    return [{"design": design, "method": name} | scores(*found, work) for name, found in fits.items()]


if __name__ == "__main__":
    chosen = parser(__doc__).parse_args()
    designs, replicates = (list(SCENARIOS)[:1], 1) if chosen.quick else (SCENARIOS, chosen.replicates)
    rows = [row for design in designs for seed in range(4000, 4000 + replicates) for row in replicate(design, seed)]
    report(rows, "regression", "RV covariance", chosen.out)
