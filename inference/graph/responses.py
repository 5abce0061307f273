"""The answers as the engines read them."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree

from multistudy.models.arrays import Array, places
from multistudy.models.base import Observations
from multistudy.models.distributions.pairwise import PairwiseMRF
from multistudy.models.graph import Levels, MultiIsing, centred_field

BUNDLE_SIZES = (1, 4, 8)
LOGARITHM_COST = 2  # in units of the other work on a row


class Responses(NamedTuple):
    """Every group's rows side by side. Identical complete rows are stored once.

    The engines keep all of an item's own parameters as "main effects", (S, slot · p): a slot for each of
    its L − 1 steps from one level to the next, and then one for each covariate.
    """

    z: Array  # (row, S, p): the answers 0, 1, …, with the current imputation in missing cells
    missing: Array | None  # like z; None when no answer is missing
    counts: Array  # (row, S): how often each row occurs, or its weight; 0 pads a smaller group
    centre: Array  # (S, p): each item's mean
    signs: Array  # (edge,): each coupling's unit, which is negative unless its items are keyed alike
    power: Array  # (S,): to which the pseudo-likelihood is raised
    levels: Levels
    covariates: Array | None = None  # (row, S, C)
    squared_weights: Array | None = None  # like counts, with survey weights: the sum of their squares
    pivots: Array | None = None  # (S, a, b): the z_b at which a step in λ_ab leaves item a's odds alone; else `centre`
    bundle_counts: Array | None = None  # (bundle, S): the count that each bundle's rows share; see `bundled`

    @property
    def steps(self) -> int:
        """L − 1, where L is the most levels that an item has."""
        return max(self.levels) - 1

    def is_exact(self, model: MultiIsing) -> bool:
        """Whether `model` takes the exact likelihood for these data."""
        return model.is_exact(self.levels, self.covariates is not None)

    def split(self, main: Array) -> tuple[Array, Array]:
        """The engines' `main` (…, slot · p) as the steps' log odds (…, p, L − 1) and the effects (…, p, C)."""
        slots = main.reshape(*main.shape[:-1], -1, len(self.levels)).mT
        return slots[..., : self.steps], slots[..., self.steps :]

    def field(self, main: Array, coupling: Array) -> PairwiseMRF:
        """The distribution of the answers at the engines' `main` and `coupling`."""
        steps, effects = self.split(main)
        shift = 0.0 if self.covariates is None else jnp.einsum("nsc,spc->nsp", self.covariates, effects)
        return centred_field(steps, coupling, self.centre, self.levels, shift)

    def main_variances(self, model: MultiIsing) -> np.ndarray:
        """The prior variance of each main effect, (slot · p,)."""
        of_steps = np.full(self.steps * len(self.levels), model.prior.main_variance)
        terms = 0 if self.covariates is None else self.covariates.shape[-1]
        return np.r_[of_steps, np.tile(model.prior.effect_variance * self.levels.units**2, terms)]


def arrange(rows: Observations, levels: Levels, rng: np.random.Generator) -> Responses:
    """Lay out the answers 0, 1, … in `rows.x`, in an order that doesn't depend on the rows' order."""
    items = len(levels)
    answered = rows.take(np.flatnonzero(rows.mask.any(1)))  # wholly empty rows say nothing
    blocks = [_distinct_rows(answered.take(answered.study == s)) for s in range(rows.study.max() + 1)]
    table, counts, squared_weights = (side_by_side(list(parts)) for parts in zip(*blocks, strict=True))
    cells = table[..., :items]

    missing = cells < 0
    weights = counts[..., None] * ~missing
    centre = ((weights * cells).sum(0) + (np.array(levels) - 1) / 2) / (weights.sum(0) + 1)
    signs = _keying_signs((np.sqrt(weights) * (cells - centre)).reshape(-1, items))
    units = np.outer(levels.units, levels.units)[np.triu_indices(items, 1)]
    guesses = np.floor(centre) + (rng.random(cells.shape) < centre % 1)
    return Responses(
        z=np.where(missing, guesses, cells),
        missing=missing if missing.any() else None,
        counts=counts,
        centre=centre,
        signs=signs * units,
        power=np.full(len(blocks), 0.5),
        levels=levels,
        covariates=table[..., items:] if rows.covariates.shape[1] else None,
        squared_weights=None if rows.weight is None else squared_weights,
    )


def _distinct_rows(rows: Observations) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One group's answers (−1 where missing) beside its covariates; and each such row's weights and their squares.

    Survey weights are scaled so that their sum is Kish's effective sample size.
    """
    weight = np.ones(len(rows.x)) if rows.weight is None else rows.weight * rows.weight.sum() / (rows.weight**2).sum()
    table = np.c_[np.nan_to_num(rows.x, nan=-1), rows.covariates]
    order = np.lexsort([weight, *table.T[::-1]])
    table = table[order]
    # Each incomplete row needs its own imputation.
    is_new = np.r_[True, (table[1:] != table[:-1]).any(1)] | (table[:, : rows.x.shape[1]] < 0).any(1)
    starts = np.flatnonzero(is_new)
    return table[starts], np.add.reduceat(weight[order], starts), np.add.reduceat(weight[order] ** 2, starts)


def side_by_side(blocks: list[np.ndarray], least_step: int = 32) -> np.ndarray:
    """Each group's array (row, …) in one, (row, S, …), padded with zeros.

    The height is rounded up, so that similar data sets share one compiled program.
    """
    height = max(len(block) for block in blocks)
    step = max(1 << max(height.bit_length() - 3, 0), least_step)
    result = np.zeros((math.ceil(height / step) * step, len(blocks), *blocks[0].shape[1:]))
    for s, block in enumerate(blocks):
        result[: len(block), s] = block
    return result


def bundled(data: Responses) -> Responses:
    """`data` with its rows in bundles that share one count. Row i is in bundle i mod B, where there are B.

    Logarithms take most of the pseudo-likelihood's time, and a bundle needs only that of its rows' product.
    Rows with no count fill the bundles up, so these are small where survey weights leave few equal counts.
    """
    counts = np.asarray(data.counts)
    by_size = {size: [_bundles(own, size) for own in counts.T] for size in BUNDLE_SIZES}
    size = min(by_size, key=lambda size: (size + LOGARITHM_COST) * max(map(len, by_size[size])))
    members = side_by_side([rows + 1 for rows in by_size[size]], 32 // size).astype(int) - 1
    rows = members.transpose(2, 0, 1).reshape(-1, counts.shape[1])

    def taken(values: Array | None) -> Any:
        """Row −1 is all zeros."""
        if values is None:
            return None
        return np.concat([values, np.zeros_like(values[:1])])[rows, np.arange(counts.shape[1])]

    by_row = {name: taken(getattr(data, name)) for name in ("z", "missing", "counts", "covariates", "squared_weights")}
    return data._replace(**by_row, bundle_counts=by_row["counts"][: len(members)])


def _bundles(counts: np.ndarray, size: int) -> np.ndarray:
    """The numbers (bundle, `size`) of one group's rows that have equal `counts`, filled up with −1."""
    rows = np.flatnonzero(counts)
    _, kind, totals = np.unique(counts[rows], return_inverse=True, return_counts=True)
    needed = -(-totals // size)
    result = np.full(needed.sum() * size, -1)
    result[(needed.cumsum() - needed)[kind] * size + places(kind)] = rows
    return result.reshape(-1, size)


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
