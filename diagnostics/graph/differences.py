"""How the groups' graphs relate to one another."""

from itertools import combinations

import numpy as np
import pandas as pd

from multistudy.diagnostics.graph.edges import by_edge
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.result import interval
from multistudy.models.distributions.ising import symmetric


def relatedness_table(result: GraphResult) -> pd.DataFrame:
    """Study × study: the probability of a link."""
    studies = result.data.studies.rename("study")
    matrix = symmetric(result.posterior.estimate["linked"], len(studies)) + np.eye(len(studies))
    return pd.DataFrame(matrix, studies, studies)


def difference_table(result: GraphResult) -> pd.DataFrame:
    """For each pair of groups and edge: the probability that just one has it, and the couplings' difference."""
    studies = result.data.studies
    draws = result.couplings
    parts = []
    for s, h in combinations(range(len(studies)), 2):
        only_one = (draws[:, s] != 0) != (draws[:, h] != 0)
        parts.append({"probability": only_one.mean(0)} | interval(draws[:, s] - draws[:, h], "difference"))
    names = ("probability", "difference", "lower", "upper")
    columns = {name: np.array([part[name] for part in parts]) for name in names}
    first, second = np.triu_indices(len(studies), 1)
    return by_edge(result.data.variables, {"study": studies[first], "other": studies[second]}, columns)
