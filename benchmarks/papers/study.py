"""What the published studies share: their options, and how they report."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--quick", action="store_true", help="one small case, to see that it runs")
    result.add_argument("--replicates", type=int, default=10)
    result.add_argument("--out", type=Path, default=Path("multistudy-papers"))
    return result


def report(rows: list[dict], name: str, measure: str, folder: Path) -> None:
    """Print and write the means by `design` and `method`, and draw `measure` with two standard errors."""
    groups = pd.DataFrame(rows).groupby(["design", "method"], sort=False)
    means, errors = groups.mean(), groups[measure].sem().fillna(0)
    folder.mkdir(parents=True, exist_ok=True)
    means.assign(**{f"{measure} se": errors}).to_csv(folder / f"{name}.csv", float_format="%.4g")
    designs = means.index.unique("design")
    figure = Figure((2 + 2.4 * len(designs), 1.2 + 0.3 * len(means.index.unique("method"))), layout="constrained")
    for ax, design in zip(figure.subplots(1, len(designs), sharey=True, squeeze=False)[0], designs, strict=True):
        values = means.loc[design, measure].dropna()
        ax.errorbar(values, values.index, xerr=2 * errors[design][values.index], fmt="o", color="#0072B2")
        ax.set(title=design, xlabel=measure)
        ax.grid(axis="y", color="0.9")
    ax.invert_yaxis()
    figure.savefig(folder / f"{name}.png", dpi=120)
    print(means.round(3).to_string(), f"Written to {folder / name}.csv and .png", sep="\n")
