"""The answers as the engines read them."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree

from multistudy.models.arrays import Array


class Responses(NamedTuple):
    """Every group's rows side by side. Identical complete rows are stored once."""

    z: Array  # (row, S, p): the answers, with the current imputation in missing cells
    missing: Array | None  # like z; None when no answer is missing
    counts: Array  # (row, S): how often each row occurs; 0 pads a smaller group
    centre: Array  # (S, p): each item's mean
    signs: Array  # (edge,): 1 between items that are keyed alike, and −1 between others
    power: Array  # (S,): to which the pseudo-likelihood is raised


def arrange(z: np.ndarray, group: np.ndarray, rng: np.random.Generator) -> Responses:
    """Lay out `z` (n, p; NaN where missing) in an order that doesn't depend on the rows' order."""
    blocks = [_distinct_rows(z[group == s]) for s in range(group.max() + 1)]
    cells = side_by_side([rows for rows, _ in blocks])
    counts = side_by_side([frequencies for _, frequencies in blocks])

    missing = cells < 0
    weights = counts[..., None] * ~missing
    centre = ((weights * cells).sum(0) + 0.5) / (weights.sum(0) + 1)
    signs = _keying_signs((np.sqrt(weights) * (cells - centre)).reshape(-1, z.shape[1]))
    cells = np.where(missing, rng.random(cells.shape) < centre, cells)
    return Responses(cells, missing if missing.any() else None, counts, centre, signs, np.full(len(blocks), 0.5))


def _distinct_rows(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One group's rows, with −1 where missing, and how often each occurs. Wholly empty rows say nothing."""
    answered = np.nan_to_num(z[~np.isnan(z).all(1)], nan=-1).astype(np.int8)
    rows, counts = np.unique(answered, axis=0, return_counts=True)
    # Each incomplete row needs its own imputation.
    copies = np.where((rows < 0).any(1), counts, 1)
    return rows.repeat(copies, 0), (counts // copies).repeat(copies)


def side_by_side(blocks: list[np.ndarray]) -> np.ndarray:
    """Each group's array (row, …) in one, (row, S, …), padded with zeros.

    The height is rounded up, so that similar data sets share one compiled program.
    """
    height = max(len(block) for block in blocks)
    step = max(1 << max(height.bit_length() - 3, 0), 32)
    result = np.zeros((math.ceil(height / step) * step, len(blocks), *blocks[0].shape[1:]))
    for s, block in enumerate(blocks):
        result[: len(block), s] = block
    return result


def _keying_signs(centred: np.ndarray) -> np.ndarray:
    """Key the items so that the strongest correlations, those of a spanning tree, are positive.

    Reversing an item's coding reverses its key, and so changes nothing but the signs of its couplings.
    """
    products = centred.T @ centred
    deviations = np.sqrt(products.diagonal().clip(1e-12))
    tree = minimum_spanning_tree(2 - abs(products) / np.outer(deviations, deviations))
    order, parents = breadth_first_order(tree, 0, directed=False)
    keys = np.ones(len(products))
    for item in order[1:]:
        keys[item] = keys[parents[item]] * np.copysign(1, products[parents[item], item])
    return np.outer(keys, keys)[np.triu_indices(len(keys), 1)]
