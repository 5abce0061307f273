"""Batches with different mixes of cell types, beside Harmony: python benchmarks/cell_types.py FILE

FILE is a CSV table with the columns `batch`, `type` and `library_size`, and then each gene's counts. There are two
batches. The first keeps only ten cells of each type but the first, and the second only ten of the first type.
"""

import argparse
import logging

import numpy as np
import pandas as pd
from harmonypy import run_harmony
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

import multistudy as ms

RARE, COMPONENTS = 10, 20


def judge(points: np.ndarray, batch: np.ndarray, kind: np.ndarray) -> dict[str, float]:
    """How well each batch's types predict the other's, and the batches' share of the variance within types."""
    transfer = [
        KNeighborsClassifier(5).fit(points[known], kind[known]).score(points[~known], kind[~known])
        for known in (batch == batch[0], batch != batch[0])
    ]
    table = pd.DataFrame(points)
    within = table - table.groupby(kind).transform("mean")
    between = within.groupby([kind, batch]).transform("mean")
    return {"label transfer": np.mean(transfer), "batch share": (between**2).values.sum() / (within**2).values.sum()}


def contest(frame: pd.DataFrame, seed: int) -> pd.DataFrame:
    is_rare = (frame["batch"] == min(frame["batch"])) != (frame["type"] == min(frame["type"]))
    turn = frame.sample(frac=1, random_state=seed).groupby(["batch", "type"]).cumcount().sort_index()
    frame = frame[~is_rare | (turn < RARE)]
    logs = np.log1p(1e4 * frame.loc[:, "library_size":].iloc[:, 1:].div(frame["library_size"], axis=0))
    data = ms.Studies(logs.join(frame["batch"]), "batch")

    components = PCA(COMPONENTS, random_state=0).fit_transform
    points = {"uncorrected": components(scale(logs))}
    aligned = np.asarray(run_harmony(points["uncorrected"], frame[["batch"]], "batch", verbose=False).Z_corr)
    points["Harmony"] = aligned if len(aligned) == len(frame) else aligned.T  # its releases differ
    points["ours"] = components(scale(ms.fit(ms.FactorRegression(composition="differs"), data).corrected()))
    labels = frame["batch"].to_numpy(str), frame["type"].to_numpy(str)
    return pd.DataFrame({name: judge(own, *labels) for name, own in points.items()}).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--seeds", type=int, default=4)
    chosen = parser.parse_args()
    logging.disable(logging.INFO)
    cells = pd.read_csv(chosen.file)
    tables = pd.concat(contest(cells, 100 + seed) for seed in range(chosen.seeds))
    print(tables.groupby(level=0, sort=False).mean().round(3).to_string())
