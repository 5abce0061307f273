"""What a fit says about each edge: whether to select it, and how strong the evidence is."""

import numpy as np
import pandas as pd

from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.result import interval

DECISIVE = 3  # the Bayes factor, either way, at which the data have spoken


def within_fdr(probability: np.ndarray, fdr: float) -> np.ndarray:
    """The longest list of the most probable claims whose expected share of false ones is at most `fdr`.

    Claims with equal `probability` go in or stay out together.
    """
    if not 0 < fdr < 1:
        raise ValueError(f"fdr must lie between 0 and 1, not {fdr}.")
    doubt = np.sort(1 - probability, axis=None)
    length = np.searchsorted(doubt, 1 - probability, side="right")  # of the list that ends with each claim
    return doubt.cumsum()[length - 1] <= fdr * length


def selection(result: GraphResult, fdr: float | None = None) -> np.ndarray:
    """Which edges (S, edge) have probability above a half, or make the longest list within `fdr`.

    A pair of answers that the questionnaire rules out says nothing about the respondents, so it selects no edge.
    """
    eligible = ~result.support.ruled_out
    chosen = np.zeros_like(eligible)
    probability = result.probability[eligible]
    chosen[eligible] = probability > 0.5 if fdr is None else within_fdr(probability, fdr)
    return chosen


def bayes_factors(result: GraphResult) -> np.ndarray:
    """Each edge's posterior odds over the odds of any edge in its group, (S, edge)."""
    prior = result.prior_probability
    # Draws can't show a probability to be closer to 0 or 1 than their own number allows.
    resolution = 0.5 / len(result.couplings)
    probability = result.probability.clip(np.minimum(prior / 100, resolution), 1 - resolution)
    return probability / (1 - probability) * (1 - prior) / prior


def verdicts(result: GraphResult) -> np.ndarray:
    """For each edge (S, edge): "present", "absent", "undecided", or "prior" where the data can't size it."""
    factor = bayes_factors(result)
    # A common value can be about zero, for the sake of a group that departs from it. That is no edge.
    likeliest_sign = np.maximum((result.couplings > 0).mean(0), (result.couplings < 0).mean(0))
    likely = result.probability if result.model.plain else likeliest_sign
    cases = {
        "prior": result.support.lacking,
        "present": (factor > DECISIVE) & (likely > 0.5),
        "absent": factor < 1 / DECISIVE,
    }
    return np.select(list(cases.values()), list(cases), "undecided")


def by_edge(items: pd.Index, blocks: dict[str, pd.Index], columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """A long table of `columns` (block, edge), with a row for each pair of `items` within each of the `blocks`."""
    first, second = np.triu_indices(len(items), 1)
    size = len(next(iter(blocks.values())))
    labels = {name: index.repeat(len(first)) for name, index in blocks.items()}
    labels |= {"a": items[np.tile(first, size)], "b": items[np.tile(second, size)]}
    return pd.DataFrame(labels | {name: values.ravel() for name, values in columns.items()})


def edge_table(result: GraphResult) -> pd.DataFrame:
    """Each group's edges, with their probabilities and their couplings' means and 90% intervals."""
    columns = {"probability": result.probability} | interval(result.couplings, "coupling")
    return by_edge(result.data.variables, {"study": result.data.studies}, columns)
