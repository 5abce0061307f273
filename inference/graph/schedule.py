"""The order in which the engines visit the edges.

Under the pseudo-likelihood, edges that share no item are independent given the rest, so a round of up
to p/2 of them is updated at once. Under the exact likelihood a round is one edge.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.models.arrays import Array
from multistudy.models.distributions.pairwise import pair_numbers

COLD_PERIOD = 6  # sweeps in which an unlikely edge is visited about once


class Schedule(NamedTuple):
    """Rounds of edges. A sweep takes those with the likely edges, and the next few of `every`."""

    every: Array  # (round, K): all the edges
    likely: Array  # like `every`; only the first `likely_rounds` count
    likely_rounds: Array | int
    rounds: Array | int  # in a sweep

    def for_sweep(self, sweep: Array) -> jax.Array:
        """The rounds of sweep number `sweep`, of which the first `rounds` count."""
        place = jnp.arange(len(self.every))
        in_turn = (sweep * (self.rounds - self.likely_rounds) + place - self.likely_rounds) % len(place)
        return jnp.where(place[:, None] < self.likely_rounds, self.likely, jnp.asarray(self.every)[in_turn])


def round_robin(items: int, exact: bool) -> np.ndarray:
    """Every edge once, (round, K), like the matches of a tournament."""
    if exact:
        return np.arange(items * (items - 1) // 2)[:, None]
    seats = items - 1 + items % 2  # odd, around a table; with an even number of items, the last sits in the middle
    turn = np.arange(seats)[:, None]
    distance = np.arange(items % 2, (seats + 1) // 2)
    return pair_numbers(items)[(turn + distance) % seats, np.where(distance, (turn - distance) % seats, seats)]


def schedule(items: int, exact: bool, likely: np.ndarray) -> Schedule:
    """Visit the `likely` edges in every sweep, and the others, which are far from entering, less often."""
    every = round_robin(items, exact)
    rounds = list(np.flatnonzero(likely)[:, None]) if exact else _matchings(items, likely, len(every))
    total = len(rounds) + math.ceil(len(every) / COLD_PERIOD)
    if total >= len(every):
        return Schedule(every, every, 0, len(every))
    return Schedule(every, np.vstack([*rounds, every[len(rounds) :]]), len(rounds), total)


def _matchings(items: int, likely: np.ndarray, most: int) -> list[np.ndarray]:
    """Cover the `likely` edges greedily with rounds, each filled up with edges between its idle items."""
    numbers = pair_numbers(items)
    ends = np.transpose(np.triu_indices(items, 1))[likely]
    degree = np.bincount(ends.ravel(), minlength=items)
    waiting = ends[np.argsort(-degree[ends].sum(1), kind="stable")].tolist()
    rounds: list[np.ndarray] = []
    while waiting and len(rounds) < most:
        idle = set(range(items))
        taken: list[int] = []
        left = []
        for pair in waiting:
            if idle.issuperset(pair):
                idle -= set(pair)
                taken += pair
            else:
                left.append(pair)
        order = (taken + sorted(idle))[: items // 2 * 2]
        rounds.append(numbers[order[::2], order[1::2]])
        waiting = left
    return rounds
