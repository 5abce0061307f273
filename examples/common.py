"""What the examples share: their options, their data, and somewhere to put a figure."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import multistudy as ms


def options(study: str = "study") -> argparse.Namespace:
    """From the command line. In a notebook these are the defaults, which you can change on the result."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, help="a table of your own, in place of the example's")
    parser.add_argument("--study", default=study, help="its column of studies")
    parser.add_argument("--first", help="its first variable, if all the columns from there on are variables")
    parser.add_argument("--quick", action="store_true", help="do less, to see that it runs")
    parser.add_argument("--out", type=Path, default=Path("multistudy-examples"), help="the folder for figures")
    return parser.parse_args([] if "ipykernel" in sys.modules else None)


def show(figure: Figure, name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := folder / f"{name}.png", dpi=120)
    print(f"Figure: {path}")
    if "ipykernel" in sys.modules:
        from IPython.display import Image, display

        display(Image(path))


def ovarian(path: Path | None, study: str = "study", first: str | None = None) -> tuple[pd.DataFrame, list[str]]:
    """A table with the columns `study`, `os_days` and `os_event`, and its genes: by default, those after `os_event`."""
    if path:
        frame = pd.read_csv(path).rename(columns={study: "study"})
        start = frame.columns.get_loc(first) if first else frame.columns.get_loc("os_event") + 1
        return frame, list(frame.columns[start:])
    from SurvSet.data import SurvLoader

    # From curatedOvarianData (Ganzfried et al. 2013), by way of joint.Cox (Emura et al.) and SurvSet (Drysdale 2022).
    frame = SurvLoader().load_dataset("dataOvarian1")["df"]
    genes = frame.filter(regex="^num_").rename(columns=lambda name: name.removeprefix("num_"))
    cohorts = frame["fac_group"].astype(int).map({4: "GSE17260", 9: "GSE30161", 13: "GSE9891", 16: "TCGA"})
    labels = pd.DataFrame({"study": cohorts, "os_days": frame["time"], "os_event": frame["event"]})
    return pd.concat([labels, genes], axis=1), list(genes)


def expression(chosen: argparse.Namespace, most: int) -> ms.Studies:
    """The `most` most variable columns of the table in `chosen`, or else of the bladder cancer study."""
    if chosen.data is None:
        frame = ms.datasets.bladder().to_frame()
        return ms.Studies(frame, "batch", "cancer", frame.iloc[:, 2:].var().nlargest(most).index)
    frame = pd.read_csv(chosen.data)
    variables = frame.loc[:, chosen.first :].drop(columns=chosen.study, errors="ignore").select_dtypes("float")
    return ms.Studies(frame, chosen.study, variables=variables.var().nlargest(most).index)


def folds(strata: pd.Series, count: int, seed: int = 0) -> np.ndarray:
    """Each row's fold, with every stratum spread evenly."""
    order = np.lexsort([np.random.default_rng(seed).random(len(strata)), pd.factorize(strata)[0]])
    return order.argsort() % count
