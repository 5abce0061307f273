"""The ovarian survival table of Avalos-Pacheco, Rossell and Savage (2022), on a stand-in for their two cohorts.

Ten-fold concordance of a Cox model on each method's scores. Everything is fitted inside the folds.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from common import folds, ovarian
from methods import fast_bfa, flat, published
from rivals import combat, concordance, cox_risk
from study import parser, report

import multistudy as ms


def fits(train: pd.DataFrame, test: pd.DataFrame, genes: list[str], quick: bool) -> Iterator[tuple]:
    """Each method's name, its fit, and the held-out rows as it takes them."""
    terms = ["age"] if "age" in train and pd.concat([train, test])["age"].notna().all() else []
    data, correct = ms.Studies(train, "study", terms, genes), combat(train, genes, terms)
    known, new = (pd.concat([frame[terms], correct(frame)], axis=1) for frame in (train, test))
    pooled, most = ms.Studies(known, covariates=terms), 8 if quick else 100
    yield "Flat", (start := flat(data, most)), test
    for name in "Normal-SS", "MOM-SS":
        yield name, published(name, start), test
    if not quick:
        variances = np.linalg.svd(pooled.x - pooled.x.mean(0), compute_uv=False) ** 2
        for share in 0.9, 0.7:
            count = int(np.searchsorted(variances.cumsum() / variances.sum(), share)) + 1
            yield f"ComBat-MLE, {share:.0%}", flat(pooled, min(count, 128)), new
        yield "ComBat-FastBFA", fast_bfa(flat(pooled, most)), new
    yield "Our default", ms.fit(ms.FactorRegression(), data), test


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--data", type=Path, help="with study, os_days, os_event and then the genes; or SurvSet's")
    chosen, rows = arguments.parse_args(), []
    frame, genes = ovarian(chosen.data)
    fold = folds(frame["study"] + frame["os_event"].astype(str), 2 if chosen.quick else chosen.replicates)
    for k in np.unique(fold):
        train, test = frame[fold != k], frame[fold == k]
        for name, fit, new in fits(train, test, genes[:20] if chosen.quick else genes, chosen.quick):
            risk = cox_risk(train, fit.scores(background=True), fit.scores(new, background=True))
            row = {"design": "held out", "method": name, "factors": fit.loadings.shape[1]}
            row["concordance"] = concordance(test, risk, test["study"].to_numpy(object))
            rows.append(row | {"pooled concordance": concordance(test, risk, np.zeros(len(test)))})
    report(rows, "survival", "concordance", chosen.out)
