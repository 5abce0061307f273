"""Multiple Ising graphs (Avalos-Pacheco, Lazzerini, Lupparelli and Stingo): four groups of 100 rows, with 10 items."""

import time
from collections.abc import Callable

import numpy as np
import pandas as pd
from graphs import SCENARIOS, elasso, shared_lasso, trees
from study import parser, report

import multistudy as ms


def bayesian(*arguments: object, **keywords: object) -> Callable[[pd.DataFrame], np.ndarray]:
    model = ms.MultiIsing(*arguments, **keywords)
    return lambda frame: ms.fit(model, ms.Studies(frame, "group")).edges["probability"].to_numpy() > 0.5


def groups(frame: pd.DataFrame) -> list[np.ndarray]:
    return [block.drop(columns="group").to_numpy() for _, block in frame.groupby("group")]


PAPER = ms.GraphPrior.published()
METHODS = {
    "Exact, linked": bayesian("exact", prior=PAPER),
    "Separate lasso": lambda frame: np.concat([elasso(z) for z in groups(frame)]),
    "Data-shared lasso": lambda frame: shared_lasso(groups(frame)).ravel(),
    "Exact, unlinked": bayesian("exact", linked=False, prior=PAPER),
    "Pseudo, linked": bayesian("pseudo", prior=PAPER),
    "Pseudo, unlinked": bayesian("pseudo", linked=False, prior=PAPER),
    "Our default": bayesian(),
}

if __name__ == "__main__":
    chosen, rows = parser(__doc__).parse_args(), []
    for design in list(SCENARIOS)[: 1 if chosen.quick else None]:
        for seed in range(4000, 4000 + (1 if chosen.quick else chosen.replicates)):
            frame, truth = trees(np.random.default_rng(seed), 10, 100, SCENARIOS[design])
            for name in list(METHODS)[: 3 if chosen.quick else None]:
                start, selected, true = time.perf_counter(), METHODS[name](frame), truth.ravel()
                scores = {"MCC": ms.measures.mcc(selected, true), "F1": ms.measures.f1(selected, true)}
                scores |= {"wrong": (selected != true).sum(), "seconds": time.perf_counter() - start}
                rows.append({"design": design, "method": name} | scores)
    report(rows, "networks", "MCC", chosen.out)
