"""Seconds and errors on real tables, beside mofapy2: python benchmarks/real.py [FILE:STUDY:COLUMN ...]

A FILE is a further CSV table with its studies in STUDY, whose variables start at COLUMN. Times are for the whole table.
Errors are for a tenth of its cells, which are hidden and imputed, in standard deviations within the studies.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import ovarian
from peers import best_seconds, mofa
from timing import afresh, first_and_repeat, show

import multistudy as ms

MOFA_FACTORS = 30


def bladder() -> tuple[pd.DataFrame, pd.Series]:
    frame = ms.datasets.bladder().to_frame()
    return frame.iloc[:, 2:], frame["batch"]


def cohorts() -> tuple[pd.DataFrame, pd.Series]:
    frame, genes = ovarian(None)
    return frame[genes], frame["study"]


def from_file(path: str, study: str, first: str) -> tuple[pd.DataFrame, pd.Series]:
    frame = pd.read_csv(path)
    return frame.loc[:, first:], frame[study]


def contest(table: Callable[[], tuple[pd.DataFrame, pd.Series]], model: object | None) -> dict[str, float]:
    """A model's figures, or else mofapy2's. It gets the table centred within studies and scaled."""
    values, study = table()
    order = np.argsort(codes := pd.factorize(study)[0], kind="stable")
    values, study = values.iloc[order].reset_index(drop=True), codes[order]
    spread = (values - values.groupby(study).transform("mean")).std()
    hidden = np.random.default_rng(1000).random(values.shape) < 0.1

    def fitted(values: pd.DataFrame) -> pd.DataFrame:
        if model:
            return ms.fit(
                model, ms.Studies(pd.concat([values, pd.Series(study, name="study")], axis=1), "study")
            ).fitted()
        means = values.groupby(study).transform("mean").fillna(values.mean())
        return means + mofa(((values - means) / spread).to_numpy(), study, MOFA_FACTORS) * spread.to_numpy()

    task = partial(fitted, values)
    times = first_and_repeat(task) if model else {"repeat": best_seconds(task)}
    errors = ((fitted(values.mask(hidden)) - values) / spread).to_numpy()[hidden]
    return times | {"error": np.sqrt(np.nanmean(errors**2))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="FILE:STUDY:COLUMN")
    tables = {"bladder": bladder, "ovarian": cohorts}
    for path, *columns in (entry.rsplit(":", 2) for entry in parser.parse_args().tables):
        tables[Path(path).name] = partial(from_file, path, *columns)
    models = {"regression": ms.FactorRegression(), "multi-study": ms.MultiStudyFactors(), "mofapy2": None}
    for name, table in tables.items():
        show({(name, label): afresh(contest, table, model) for label, model in models.items()})
