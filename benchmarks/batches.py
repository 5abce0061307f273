"""Batch correction beside ComBat: python benchmarks/batches.py [--ovarian FILE] [--bladder FILE]

The ovarian table has study, os_days, os_event and then the genes. The bladder table has batch, cancer and the probes.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from common import folds, ovarian
from faults import FAULTS, batches
from rivals import combat, concordance, cox_risk
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from workloads import bands

import multistudy as ms

MODELS = ms.FactorRegression(), ms.MultiStudyFactors()
LEARNERS = {
    "linear": make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=500)),
    "neighbours": KNeighborsClassifier(5),
    "forest": RandomForestClassifier(100, class_weight="balanced", random_state=0),
}


def classes(labels: pd.Series) -> pd.Series:
    """Labels as text that can't be read as numbers, which a forest's class weights would stumble on."""
    return "class " + labels.astype(str)


def held_out(frame: pd.DataFrame, genes: list[str], seed: int) -> list[dict]:
    """Correction and prediction are both fitted inside four folds. Neither correction is told the outcome."""
    fold, guesses = folds(frame["study"], 4, seed), {}
    for k in range(4):
        train, test = frame[fold != k], frame[fold == k]
        fit = ms.fit(ms.FactorRegression(), ms.Studies(train, "study", variables=genes))
        mixed = ms.fit(ms.FactorRegression(composition="differs"), fit.data)
        methods = {"none": lambda rows: rows[genes], "ComBat": combat(train, genes)}
        methods |= {"ours": fit.corrected, "ours, differs": mixed.corrected}
        for name, correct in methods.items():
            known, new = correct(train), correct(test)
            known, new = known.fillna(known.mean()), new.fillna(known.mean())
            found = {
                f"{target}, {kind}": learner.fit(known, classes(train[target])).predict(new)
                for target in train.filter(["study", "cancer"])
                for kind, learner in LEARNERS.items()
            }
            found |= {"survival": cox_risk(train, known, new, ridge=300)} if "os_days" in frame else {}
            guesses.setdefault(name, []).append(pd.DataFrame(found, test.index))
    groups = frame.groupby(["study", fold]).ngroup().to_numpy()

    def score(guess: pd.Series) -> float:
        if guess.name == "survival":
            return concordance(frame, guess.to_numpy(), groups)
        return balanced_accuracy_score(classes(frame[guess.name.split(",")[0]]), guess)

    return [{"method": name, **pd.concat(parts).loc[frame.index].apply(score)} for name, parts in guesses.items()]


def faulty(fault: str, seed: int) -> dict[str, float]:
    """Each correction's distance from the clean data, and what the default fit found."""
    truth = batches(fault, seed)
    data = ms.Studies(truth.frame, "study")
    fit = ms.fit(ms.FactorRegression(composition="differs" if fault == "composition" else "same"), data)
    return {
        "ComBat": truth.error(combat(truth.frame, list(data.variables))(truth.frame)),
        "plain": truth.error(ms.fit(ms.FactorRegression(plain=True), data).corrected()),
        "ours": truth.error(fit.corrected()),
        "factors": fit.loadings.shape[1],
        "bad rows": fit.outliers["variable"].isna().sum(),
        "bad cells": fit.outliers["variable"].notna().sum(),
    }


def what_is_left(frame: pd.DataFrame, genes: list[str]) -> pd.DataFrame:
    """How alike the batches are after each correction of the complete rows, and how much is changed."""
    frame = frame.dropna(subset=genes)
    data = ms.Studies(frame, "study", variables=genes)
    tables = {"ComBat": combat(frame, genes)(frame)}
    tables |= {type(model).__name__: ms.fit(model, data).corrected() for model in MODELS}

    def within_batches(table: pd.DataFrame) -> pd.DataFrame:
        groups = table.groupby(frame["study"])
        return (table - groups.transform("mean")) / groups.transform("std")

    measures = {
        name: {
            "separation": ms.measures.batch_separation(table, frame["study"]),
            "uneven": ms.measures.uneven_variances(table, frame["study"]),
            "correlation with the original": within_batches(table).corrwith(within_batches(frame[genes])).mean(),
        }
        for name, table in tables.items()
    }
    return pd.DataFrame(measures).T


def unseen(seed: int) -> dict[str, float]:
    """A batch of 30 that is shifted by N(0, 3²) in each variable, after a fit of `batch-250`."""
    rng = np.random.default_rng(seed)
    work, shift = bands(rng, 230, 250, batches=2), rng.normal(0, 3, 250)
    train, new = work.frame[:200], work.frame[200:].assign(study="new")
    fit = ms.fit(ms.FactorRegression(), ms.Studies(train, "study", "v0"))
    clean = work.x[200:] - 2 * (work.study[200:, None] == 0) + 2 * (work.study[:200] == 0).mean()
    new[fit.data.variables] = clean + shift
    after, effects = fit.corrected(new).mean(), fit.coefficients["v0"]
    gaps = {
        "from the training rows' mean": after
        - fit.corrected().mean()
        - effects * (new["v0"].mean() - train["v0"].mean()),
        "from its own mean before the shift": after - clean.mean(0),
    }
    return {name: np.linalg.norm(gap) / np.linalg.norm(shift) for name, gap in gaps.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ovarian", type=Path)
    parser.add_argument("--bladder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    chosen = parser.parse_args()
    seeds = range(100, 100 + chosen.seeds)
    errors = {fault: pd.DataFrame(faulty(fault, seed) for seed in seeds).mean() for fault in FAULTS}
    print("Distance from the clean data:", pd.DataFrame(errors).T.round(3).to_string(), sep="\n", flush=True)
    print("What remains of an unseen batch's shift:", pd.DataFrame(map(unseen, range(10))).mean().round(4), sep="\n")
    bladder = pd.read_csv(chosen.bladder) if chosen.bladder else ms.datasets.bladder().to_frame()
    tables = {"bladder": (bladder.rename(columns={"batch": "study"}), list(bladder.select_dtypes("float")))}
    for name, (frame, genes) in (tables | {"ovarian": ovarian(chosen.ovarian)}).items():
        print(name, what_is_left(frame, genes).round(2).to_string(), sep="\n")
        table = pd.DataFrame([row for seed in range(chosen.seeds) for row in held_out(frame, genes, seed)])
        print(name, table.groupby("method", sort=False).agg(["mean", "sem"]).round(3).to_string(), sep="\n", flush=True)
