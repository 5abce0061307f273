"""The exact and the pseudo-likelihood along one parameter at a time, which is all that the engines need.

Raising a coupling by t adds t (z_a − c_ba)(z_b − c_ab) to the energy, where the c are pivots. Raising the
log odds of an item's step from level k adds t [z_a > k], and raising a covariate's effect adds t v z_a.
Each likelihood keeps a table from which it can follow K such lines in all S groups at once.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.graph.responses import Responses
from multistudy.models.arrays import Array
from multistudy.models.distributions.pairwise import states_of, symmetric
from multistudy.models.graph import MultiIsing

LONGEST_STEP = 1.5  # of Newton's method in a parameter's units, as it overshoots where the likelihood is nearly flat
HOPELESS = -1e6  # the log-likelihood of a change so large that the odds overflow

Table = Any  # what a likelihood keeps: an array for `Exact`, and `Odds` for `Pseudo`


class Line(NamedTuple):
    """The likelihood as functions of the change t, (S, K), in K parameters of each group."""

    log_likelihood: Callable[[Array], jax.Array]  # less its value at t = 0
    derivatives: Callable[[Array], tuple[jax.Array, jax.Array]]  # its gradient, and minus its second derivative
    table: Callable[[Array], Table]  # the table after the change


def _look_up(index: Array, values: list[Any]) -> jax.Array:
    """The one of the `values` that each entry of `index` points to. Among few values, this is quicker than a gather."""
    result = values[0]
    for place, value in enumerate(values[1:], 1):
        result = jnp.where(index == place, value, result)
    return result


def _pivots(data: Responses) -> jax.Array:
    groups, items = data.centre.shape
    return jnp.broadcast_to(data.centre[:, None] if data.pivots is None else data.pivots, (groups, items, items))


def _pivoted_products(data: Responses, weights: Array) -> tuple[jax.Array, jax.Array]:
    """The weighted sums over the rows of z_a (z_b − c_ab), (S, a, b), and of z_a, (S, a)."""
    weighted = weights[..., None] * jnp.asarray(data.z)
    sums = weighted.sum(0)
    return jnp.einsum("nsa,nsb->sab", weighted, data.z) - sums[..., None] * _pivots(data), sums


class Exact:
    """The exact likelihood, whose table is the probability of every state, (S, state).

    A line depends only on its two items' margin, and K is 1.
    """

    def __init__(self, data: Responses) -> None:
        above = data.z[:, :, None] > np.arange(data.steps)[:, None]
        self.data = data
        self.pivots = _pivots(data)
        self.size = data.counts.sum(0)[:, None]
        products, sums = _pivoted_products(data, data.counts)
        self.products = products - self.pivots.mT * (sums[:, None] - self.size[..., None] * self.pivots)
        self.totals = (data.counts[..., None, None] * above).sum(0).reshape(len(self.size), -1)
        self.states = states_of(data.levels).T
        self.main_rounds = jnp.arange(self.totals.shape[1])[:, None]

    def table(self, main: Array, coupling: Array) -> jax.Array:
        """The table at `main` (S, slot · p) and `coupling` (S, edge)."""
        return jnp.exp(self.data.field(main, coupling).log_table())

    def log_likelihood(self, main: Array, coupling: Array) -> jax.Array:
        """The log-likelihood at `main` and `coupling`."""
        return (self.data.counts * self.data.field(main, coupling).log_prob(self.data.z)).sum()

    def main_line(self, table: jax.Array, which: Array) -> Line:
        """The line along the main effect `which`."""
        step, item = jnp.divmod(which[0], len(self.states))
        return self._line(table, self.states[item] > step, jnp.arange(2.0)[None], jnp.asarray(self.totals)[:, which])

    def edge_line(self, table: jax.Array, a: Array, b: Array) -> Line:
        """The line along the coupling of items `a` and `b`."""
        levels = self.data.steps + 1
        first, second = np.divmod(np.arange(levels**2), levels)
        cell = levels * self.states[a[0]] + self.states[b[0]]
        feature = (first - self.pivots[:, b, a]) * (second - self.pivots[:, a, b])
        return self._line(table, cell, jnp.asarray(feature), self.products[:, a, b])

    def _line(self, table: jax.Array, cell: jax.Array, feature: jax.Array, total: jax.Array) -> Line:
        """Each state lies in one `cell` of the margin, where the statistic is `feature`. The data's sum is `total`."""
        margin = table @ (cell == np.arange(feature.shape[1])[:, None]).astype(float).T

        def tilt(t: Array) -> tuple[jax.Array, jax.Array]:
            """The factors by which each cell's probability, and the normaliser, change."""
            ratio = jnp.exp(t * feature)
            normaliser = (margin * ratio).sum(-1, keepdims=True)
            return ratio / normaliser, normaliser

        def log_likelihood(t: Array) -> jax.Array:
            return t * total - self.size * jnp.log(tilt(t)[1])

        def derivatives(t: Array) -> tuple[jax.Array, jax.Array]:
            probability = margin * tilt(t)[0]
            mean = (probability * feature).sum(-1, keepdims=True)
            variance = (probability * (feature - mean) ** 2).sum(-1, keepdims=True)
            return total - self.size * mean, self.size * variance

        def moved(t: Array) -> jax.Array:
            return table * _look_up(cell, [ratio[:, None] for ratio in tilt(t)[0].T])

        return Line(log_likelihood, derivatives, moved)


class Odds(NamedTuple):
    """The pseudo-likelihood's table. Given the other items, the odds of level k against 0 are own_k · rest^k."""

    own: jax.Array  # (L − 1, p, S, 1): from the item's main effects
    rest: jax.Array  # (p, S, row): from the other items and the covariates; zero in rows that only pad

    def weighted_sum(self, scores: Array) -> jax.Array:
        """Σ_k scores_k · own_k · rest^k over the levels k = 1, 2, …, by Horner's rule."""
        total: Any = 0.0
        for score, own in zip(scores[::-1], self.own[::-1], strict=True):
            total = (total + score * own) * self.rest
        return total

    def normaliser(self) -> jax.Array:
        """One, for level 0, plus the odds of the other levels."""
        return 1 + self.weighted_sum(np.ones(len(self.own)))


class Pseudo:
    """The pseudo-likelihood, whose table has the `Odds`. A line touches only its own items' odds."""

    def __init__(self, data: Responses) -> None:
        self.data = data
        self.z = jnp.asarray(data.z.T, jnp.int8)
        self.pivots = _pivots(data).transpose(1, 2, 0)
        self.weights = (data.counts * data.power).T
        self.bundle_weights = self.weights if data.bundle_counts is None else (data.bundle_counts * data.power).T
        self.products = _pivoted_products(data, self.weights.T)[0]
        slots = data.steps + (0 if data.covariates is None else data.covariates.shape[-1])
        self.main_rounds = jnp.arange(slots * len(self.z)).reshape(slots, -1)

    def table(self, main: Array, coupling: Array) -> Odds:
        """The table at `main` (S, slot · p) and `coupling` (S, edge)."""
        data = self.data
        steps, effects = data.split(main)
        rest = jnp.einsum("sab,nsb->san", symmetric(coupling, len(self.z)), data.z - data.centre)
        if data.covariates is not None:
            rest += jnp.einsum("sac,nsc->san", effects, data.covariates)
        has_level = np.arange(1, data.steps + 1) < np.array(data.levels)[:, None]
        own = jnp.exp(steps @ np.triu(np.ones((data.steps, data.steps)))) * has_level
        return Odds(own.T[..., None], jnp.where(self.weights > 0, jnp.exp(rest.transpose(1, 0, 2)), 0.0))

    def log_likelihood(self, main: Array, coupling: Array) -> jax.Array:
        """The log-likelihood at `main` and `coupling`."""
        odds = self.table(main, coupling)
        by_level = [own * odds.rest**level for level, own in enumerate(odds.own, 1)]
        probability = _look_up(self.z, [1.0, *by_level]) / odds.normaliser()
        return self._sum_of_logs(jnp.where(self.weights > 0, probability, 1.0)[None]).sum()

    def main_line(self, table: Odds, which: Array) -> Line:
        """The lines along the main effects `which`, which are one slot of every item."""
        steps = self.data.steps
        slot = which[0] // len(self.z)
        is_step = slot < steps
        levels = jnp.arange(1.0, steps + 1)
        is_above = (levels > slot).astype(float)
        covariate: Any = 1.0
        if self.data.covariates is not None:
            covariate = jnp.where(is_step, 1.0, jnp.asarray(self.data.covariates.T)[(slot - steps).clip(0)])

        def moved(t: Array) -> Odds:
            t = t.T[..., None]
            own = table.own * jnp.exp(t * is_above[:, None, None, None])
            return Odds(own, table.rest * jnp.exp(jnp.where(is_step, 0.0, t) * covariate))

        def tilted(t: Array) -> Odds:
            own, rest = moved(t)
            return Odds(own[:, None], rest[None])

        scores = jnp.where(is_step, is_above, levels)
        total = self._over_rows(covariate * _look_up(self.z, [0.0, *scores])[None])
        return self._line(Odds(table.own[:, None], table.rest[None]), tilted, moved, scores, covariate, total)

    def edge_line(self, table: Odds, a: Array, b: Array) -> Line:
        """The lines along the couplings of items `a` and `b`, each of which enters two conditionals."""
        levels = np.arange(self.data.steps + 1.0)
        items = jnp.stack([a, b])
        other = self.z[items[::-1]]
        pivot = self.pivots[items, items[::-1], :, None]
        odds = Odds(table.own[:, items], table.rest[items])

        def tilted(t: Array) -> Odds:
            factors = jnp.exp(t.T[..., None] * (levels.reshape(-1, 1, 1, 1, 1) - pivot))
            return odds._replace(rest=odds.rest * _look_up(other, list(factors)))

        def moved(t: Array) -> Odds:
            return table._replace(rest=table.rest.at[items].set(tilted(t).rest, unique_indices=True))

        total = self.products[:, a, b] + self.products[:, b, a]
        return self._line(odds, tilted, moved, levels[1:], other - pivot, total)

    def _over_rows(self, terms: Array) -> jax.Array:
        """The weighted sums (S, K) of `terms` (1 or 2, K, S, row)."""
        return jnp.einsum("sn,iksn->iks", self.weights, terms).sum(0).T

    def _sum_of_logs(self, terms: Array) -> jax.Array:
        """The weighted sums (S, K) of the logarithms of `terms` (1 or 2, K, S, row). A bundle needs only one."""
        sides, lines, groups, _ = terms.shape
        bundles = self.bundle_weights.shape[1]
        # One product over both sides and rows would compile into a loop that is several times slower.
        by_item = terms.reshape(sides * lines, groups, -1, bundles).prod(2)
        products: Any = math.prod(by_item.reshape(sides, lines, groups, bundles))
        return (self.bundle_weights * jnp.log(products)).sum(-1).T

    def _line(
        self,
        odds: Odds,
        tilted: Callable[[Array], Odds],
        moved: Callable[[Array], Odds],
        scores: Array,
        predictor: Array,
        total: jax.Array,
    ) -> Line:
        """The line along which the `odds` of (1 or 2, K) items become `tilted(t)`, and the whole table `moved(t)`.

        The log odds of level k gain t · `scores`[k − 1] · `predictor`, and `total` is the data's sum of that product.
        """
        inverse_normaliser = 1 / odds.normaliser()

        def log_likelihood(t: Array) -> jax.Array:
            gain = t * total - self._sum_of_logs(tilted(t).normaliser() * inverse_normaliser)
            return jnp.where(jnp.isfinite(gain), gain, HOPELESS)

        def derivatives(t: Array) -> tuple[jax.Array, jax.Array]:
            there = tilted(t)
            inverse = 1 / there.normaliser()
            mean = there.weighted_sum(scores) * inverse
            variance = there.weighted_sum(scores**2) * inverse - mean**2
            return total - self._over_rows(predictor * mean), self._over_rows(predictor**2 * variance)

        return Line(log_likelihood, derivatives, moved)


Likelihood = Exact | Pseudo


def likelihood_of(model: MultiIsing, data: Responses) -> Likelihood:
    """The likelihood that `model` takes for `data`."""
    return Exact(data) if data.is_exact(model) else Pseudo(data)


def follow_edges(
    model: MultiIsing, likelihood: Likelihood, table: Table, main: jax.Array, a: Array, b: Array
) -> tuple[Line, Callable[[Array], jax.Array]]:
    """The lines along the couplings of items `a` and `b`, and the `main` effects after a change t along them.

    Where the pivots aren't the items' means, the main effects move with a coupling, so the line includes their prior.
    """
    data = likelihood.data
    line = likelihood.edge_line(table, a, b)
    if data.pivots is None:
        return line, lambda _: main

    items = jnp.stack([a, b])
    slopes = (data.centre[:, items[::-1]] - data.pivots[:, items, items[::-1]])[:, None]  # (S, 1, 2, K)
    places = len(data.levels) * jnp.arange(data.steps)[:, None, None] + items  # (step, 2, K)
    prior_gradient = -(slopes * main[:, places]).sum((1, 2)) / model.prior.main_variance
    prior_curvature = data.steps * (slopes**2).sum((1, 2)) / model.prior.main_variance

    def log_likelihood(t: Array) -> jax.Array:
        return line.log_likelihood(t) + t * prior_gradient - t**2 * prior_curvature / 2

    def derivatives(t: Array) -> tuple[jax.Array, jax.Array]:
        gradient, curvature = line.derivatives(t)
        return gradient + prior_gradient - t * prior_curvature, curvature + prior_curvature

    return Line(log_likelihood, derivatives, line.table), lambda t: main.at[:, places].add(slopes * t[:, None, None])


def main_after(data: Responses, main: jax.Array, change: Array) -> jax.Array:
    """The `main` effects once all the couplings have moved by `change` (S, edge), each about its pivots."""
    shift = (symmetric(change, len(data.levels)) * (data.centre[:, None] - _pivots(data))).sum(-1)
    return main.at[:, : data.steps * len(data.levels)].add(jnp.tile(shift, data.steps))


class NormalPrior(NamedTuple):
    """The prior of a main effect, or of a coupling whose edge is present."""

    mean: Array | float
    variance: Array | float

    def log_prob(self, value: Array) -> jax.Array:
        """The log density at `value`."""
        return -(jnp.square(value - self.mean) / self.variance + jnp.log(2 * jnp.pi * self.variance)) / 2


def laplace(
    line: Line, current: Array, anchor: Array, prior: NormalPrior, unit: Array | float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """The mode and precision of a parameter's conditional, by one Newton step from `anchor`."""
    gradient, curvature = line.derivatives(anchor - current)
    precision = curvature + 1 / prior.variance
    step = (gradient - (anchor - prior.mean) / prior.variance) / precision
    return step.clip(-LONGEST_STEP * unit, LONGEST_STEP * unit) + anchor, precision
