"""Binary data as the engines read them, and the order in which they visit the edges."""

from typing import NamedTuple

import numpy as np

from multistudy.models.arrays import Array
from multistudy.models.binary import pair_numbers


class Answers(NamedTuple):
    """Every group's rows side by side. Identical complete rows are stored once."""

    z: Array  # (row, S, p): 0 or 1, with the current imputation in missing cells
    missing: Array | None  # like z; None when no answer is missing
    counts: Array  # (row, S): how often each row occurs; 0 pads a smaller group
    centre: Array  # (S, p): each item's mean
    signs: Array  # (edge,): 1 between items that are keyed alike, and −1 between others
    power: Array  # (S,): of the pseudo-likelihood


def arrange(z: np.ndarray, group: np.ndarray, rng: np.random.Generator) -> Answers:
    """Lay out `z` (n, p; NaN where missing) in an order of its own. Wholly empty rows say nothing."""
    blocks = []
    for own in (z[group == s] for s in range(group.max() + 1)):
        own = np.nan_to_num(own[~np.isnan(own).all(1)], nan=-1).astype(np.int8)
        rows, counts = np.unique(own, axis=0, return_counts=True)
        # Each incomplete row needs its own imputation.
        copies = np.where((rows < 0).any(1), counts, 1)
        blocks.append((rows.repeat(copies, 0), (counts // copies).repeat(copies)))
    # Rounding the height up lets similar data sets share one compiled program.
    height = max(len(rows) for rows, _ in blocks)
    step = max(1 << max(height.bit_length() - 3, 0), 32)
    cells = np.zeros((-(-height // step) * step, len(blocks), z.shape[1]))
    counts = np.zeros(cells.shape[:2])
    for s, (rows, weights) in enumerate(blocks):
        cells[: len(rows), s], counts[: len(rows), s] = rows, weights
    missing, weights = cells < 0, counts[..., None] * (cells >= 0)
    centre = ((weights * cells).sum(0) + 0.5) / (weights.sum(0) + 1)
    signs = _signs((np.sqrt(weights) * (cells - centre)).reshape(-1, z.shape[1]))
    cells = np.where(missing, rng.random(cells.shape) < centre, cells)
    return Answers(cells, missing if missing.any() else None, counts, centre, signs, np.full(len(blocks), 0.5))


def _signs(centred: np.ndarray) -> np.ndarray:
    """Key the items so that the strongest correlations, those of a spanning tree, are positive.

    Reversing an item's coding reverses its key, and so changes nothing but the signs of its couplings.
    """
    products = centred.T @ centred
    spread = np.sqrt(products.diagonal().clip(1e-12))
    strength, keys = abs(products) / spread / spread[:, None], np.eye(1, len(products))[0]
    for _ in range(len(keys) - 1):
        known, new = divmod(int(np.where((keys != 0)[:, None] & (keys == 0), strength, -1).argmax()), len(keys))
        keys[new] = keys[known] * np.copysign(1, products[known, new])
    return np.outer(keys, keys)[np.triu_indices(len(keys), 1)]


class Schedule(NamedTuple):
    """Rounds of edges that can be updated at once. A sweep takes the `hot` ones, and the next few of `every`."""

    every: Array  # (round, K): all the edges
    hot: Array  # like `every`; only the first `hot_rounds` count
    hot_rounds: Array | int
    rounds: Array | int  # in a sweep


def round_robin(items: int, exact: bool) -> np.ndarray:
    """Every edge once. Under the pseudo-likelihood, edges that share no item are independent given the rest."""
    if exact:
        return np.arange(items * (items - 1) // 2)[:, None]
    seats = items - 1 + items % 2  # odd, around a table; with an even number of items, the last sits in the middle
    turn, reach = np.arange(seats)[:, None], np.arange(items % 2, (seats + 1) // 2)
    return pair_numbers(items)[(turn + reach) % seats, np.where(reach, (turn - reach) % seats, seats)]


def schedule(items: int, exact: bool, hot: np.ndarray) -> Schedule:
    """Visit the `hot` edges in every sweep, and the others, which are far from entering, in about one of six."""
    every = round_robin(items, exact)
    rounds = list(np.flatnonzero(hot)[:, None]) if exact else _matchings(items, hot, len(every))
    total = len(rounds) + -(-len(every) // 6)
    if total >= len(every):
        return Schedule(every, every, 0, len(every))
    return Schedule(every, np.vstack([*rounds, every[len(rounds) :]]), len(rounds), total)


def _matchings(items: int, hot: np.ndarray, most: int) -> list[np.ndarray]:
    """Cover the `hot` edges greedily with rounds, each filled up with edges between its idle items."""
    ends, numbers = np.transpose(np.triu_indices(items, 1))[hot], pair_numbers(items)
    degree = np.bincount(ends.ravel(), minlength=items)
    waiting = ends[np.argsort(-degree[ends].sum(1), kind="stable")].tolist()
    rounds: list[np.ndarray] = []
    while waiting and len(rounds) < most:
        idle, taken, left = set(range(items)), [], []
        for pair in waiting:
            if idle.issuperset(pair):
                idle -= set(pair)
                taken += pair
            else:
                left.append(pair)
        order = (taken + sorted(idle))[: items // 2 * 2]
        waiting = left
        rounds.append(numbers[order[::2], order[1::2]])
    return rounds
