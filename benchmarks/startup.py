"""Whole processes, as a user waits for them: python benchmarks/startup.py [--bladder FILE]"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import seconds, show
from workloads import simulate

import multistudy as ms

OURS = "import multistudy as ms; ms.fit(ms.{model}(), ms.read('{file}', 'study', {terms})).loadings"
MOFA = """
import numpy as np, pandas as pd, peers
frame = pd.read_csv('{file}')
x, design = frame.filter(regex='^x').to_numpy(), np.c_[pd.get_dummies(frame['study']), frame[{terms}]].astype(float)
peers.mofa(x - design @ np.linalg.lstsq(design, x)[0], frame['study'].to_numpy(), {factors})
"""
LARGE = [
    ("batch-5000", "FactorRegression", "factor-regression", 20),
    ("msfa-500", "MultiStudyFactors", "multi-study-factors", 30),
]


def wait(folder: str, *arguments: object, fails: bool = False) -> float:
    """The compilation cache is the folder's own, so the first command of each shape is cold."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= {"XDG_CACHE_HOME": folder, "PYTHONPATH": str(Path(__file__).parent.resolve())}
    line = [sys.executable, *map(str, arguments)]
    return seconds(lambda: subprocess.run(line, cwd=folder, env=environment, capture_output=True, check=not fails))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bladder", type=Path, help="with the columns id, batch, cancer and outcome, then the probes")
    chosen = parser.parse_args()
    bladder = chosen.bladder.resolve() if chosen.bladder else Path(ms.datasets.__file__).with_name("bladder.csv.gz")
    roles = ["--study", "batch", "--covariates", "cancer", "--out", "out"]
    roles += ["--id", "id", "--ignore", "outcome"] if chosen.bladder else ["--id", "sample"]
    fit = "-m", "multistudy", "fit"
    commands = {
        "import NumPyro, pandas and pyplot": ("-c", "import numpyro, pandas, matplotlib.pyplot"),
        "--help": ("-m", "multistudy", "--help"),
        "an error in the input": (*fit, "factor-regression", bladder, *roles, "--variables", "absent"),
        "fit, with the report": (*fit, "factor-regression", bladder, *roles),
        "apply": ("-m", "multistudy", "apply", "out/model.nc", bladder, "--out", "applied"),
    }
    with tempfile.TemporaryDirectory() as folder:
        times = {
            name: [wait(folder, *line, fails="error" in name) for _ in range(4)] for name, line in commands.items()
        }
        show({name: {"first": own[0], "repeat": statistics.median(own[1:])} for name, own in times.items()})
        rows = {}
        for name, model, command, factors in LARGE:
            work = simulate(name, 1000)
            work.frame.to_csv(file := Path(folder, f"{name}.csv"), index=False, float_format="%.5f")
            covariates = [part for term in work.terms for part in ("--covariates", term)]
            rows[name] = {
                "script": wait(folder, "-c", OURS.format(model=model, file=file, terms=work.terms)),
                "command": wait(folder, *fit, command, file, "--study", "study", *covariates, "--out", name),
                "mofapy2 script": wait(folder, "-c", MOFA.format(file=file, terms=work.terms, factors=factors)),
            }
        show(rows)
