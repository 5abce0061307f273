"""How the groups' graphs relate to one another."""

from itertools import combinations

import numpy as np
import pandas as pd

from multistudy.diagnostics.graph.edges import by_edge, within_fdr
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.result import interval
from multistudy.models.distributions.pairwise import symmetric

LOCAL_RATE = 4  # the most that one row's chance of being false can be, as a multiple of its list's rate


def relatedness_table(result: GraphResult) -> pd.DataFrame:
    """Study × study: the probability of a link."""
    studies = result.data.studies.rename("study")
    matrix = symmetric(result.posterior.estimate["linked"], len(studies)) + np.eye(len(studies))
    return pd.DataFrame(matrix, studies, studies)


def _differs(result: GraphResult, s: int, h: int) -> np.ndarray:
    """Where two groups' couplings differ, (draw, edge).

    In the plain model no two couplings are ever equal, so only an edge that just one group has counts.
    """
    first = result.couplings[:, s]
    second = result.couplings[:, h]
    return (first != 0) != (second != 0) if result.model.plain else first != second


def _pairs(result: GraphResult) -> dict[str, pd.Index]:
    studies = result.data.studies
    first, second = np.triu_indices(len(studies), 1)
    return {"study": studies[first], "other": studies[second]}


def _sized(result: GraphResult) -> np.ndarray:
    """For each pair of groups, the edges (pair, edge) that the data of both can size."""
    first, second = np.triu_indices(len(result.data.studies), 1)
    return ~(result.support.lacking[first] | result.support.lacking[second])


def difference_table(result: GraphResult) -> pd.DataFrame:
    """For each pair of groups and edge: how likely the couplings are to differ, and by how much they do."""
    draws = result.couplings
    parts = []
    for s, h in combinations(range(len(result.data.studies)), 2):
        only_one = (draws[:, s] != 0) != (draws[:, h] != 0)
        probabilities = {"probability": only_one.mean(0), "probability_differs": _differs(result, s, h).mean(0)}
        parts.append(probabilities | interval(draws[:, s] - draws[:, h], "difference"))
    names = ("probability", "difference", "lower", "upper", "probability_differs")
    columns = {name: np.array([part[name] for part in parts]) for name in names}
    return by_edge(result.data.variables, _pairs(result), columns)


def established(result: GraphResult, differences: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """The most rows of the `difference_table` that have the false discovery rate `fdr`.

    A doubtful row is never taken just because sure ones leave room for it. One edge that departs makes a row with
    every other group, so such rows are false together, and would often take a short list well past its rate.
    """
    most_doubt = min(LOCAL_RATE * fdr, 0.5)
    eligible = differences[_sized(result).ravel() & (differences["probability_differs"] > 1 - most_doubt)]
    return eligible[within_fdr(eligible["probability_differs"].to_numpy(), fdr)]


def network_table(result: GraphResult) -> pd.DataFrame:
    """For each pair of groups: whether any coupling differs, how many do, and how far apart the networks are."""
    rows = []
    for sized, (s, h) in zip(_sized(result), combinations(range(len(result.data.studies)), 2), strict=True):
        first, second = (result.couplings[:, group, sized] for group in (s, h))
        differing = _differs(result, s, h)[:, sized].sum(1)
        gap = np.linalg.norm(first - second, axis=1)
        size = np.linalg.norm(first, axis=1) + np.linalg.norm(second, axis=1)
        distance = {name: values[0] for name, values in interval(gap / size.clip(1e-300), "distance").items()}
        rows.append({"probability_differs": (differing > 0).mean(), "edges_differing": differing.mean()} | distance)
    columns = ["probability_differs", "edges_differing", "distance", "lower", "upper"]
    return pd.concat([pd.DataFrame(_pairs(result)), pd.DataFrame(rows, columns=columns)], axis=1)
