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
from multistudy.models.distributions.ising import Ising
from multistudy.models.distributions.pairwise import states_of
from multistudy.models.graph import MultiIsing

LONGEST_STEP = 1.5  # of Newton's method in a parameter's units, as it overshoots where the likelihood is nearly flat


class Line(NamedTuple):
    """The likelihood as functions of the change t, (S, K), in K parameters of each group."""

    log_likelihood: Callable[[Array], jax.Array]  # less its value at t = 0
    derivatives: Callable[[Array], tuple[jax.Array, jax.Array]]  # its gradient, and minus its second derivative
    table: Callable[[Array], jax.Array]  # the table after the change


def _look_up(index: Array, values: list[Any]) -> jax.Array:
    """The one of the `values` that each entry of `index` points to. Among few values, this is quicker than a gather."""
    result = values[0]
    for place, value in enumerate(values[1:], 1):
        result = jnp.where(index == place, value, result)
    return result


def _normaliser(odds: Any) -> Any:
    """One, for level 0, plus the `odds` of the other levels."""
    return 1 + sum(odds)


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
        margin = table @ (cell[:, None] == np.arange(feature.shape[1])).astype(float)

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


class Pseudo:
    """The pseudo-likelihood. Its table (L − 1, p, S, row) has the odds of each level against level 0, given the others.

    A line touches only its own items' odds.
    """

    def __init__(self, data: Responses) -> None:
        self.data = data
        self.z = jnp.asarray(data.z.T)
        self.pivots = _pivots(data).transpose(1, 2, 0)
        self.weights = (data.counts * data.power).T
        self.products = _pivoted_products(data, self.weights.T)[0]
        slots = data.steps + (0 if data.covariates is None else data.covariates.shape[-1])
        self.main_rounds = jnp.arange(slots * len(self.z)).reshape(slots, -1)

    def table(self, main: Array, coupling: Array) -> jax.Array:
        """The table at `main` (S, slot · p) and `coupling` (S, edge)."""
        field: Any = self.data.field(main, coupling)
        if isinstance(field, Ising):
            return jnp.exp(field.logits(self.data.z)).T[None]
        return jnp.exp(field.log_weights(self.data.z)[..., 1:]).T

    def main_line(self, table: jax.Array, which: Array) -> Line:
        """The lines along the main effects `which`, which are one slot of every item."""
        steps = self.data.steps
        slot = which[0] // len(self.z)
        statistics = [jnp.where(level > slot, 1.0, 0.0) for level in range(1, steps + 1)]
        if self.data.covariates is not None:
            covariate = jnp.asarray(self.data.covariates.T)[(slot - steps).clip(0)]
            statistics = [jnp.where(slot < steps, own, k * covariate) for k, own in enumerate(statistics, 1)]

        def factors(t: Array) -> list[jax.Array]:
            return [jnp.exp(t.T[..., None] * statistic) for statistic in statistics]

        total = self._over_rows(_look_up(self.z, [0.0, *statistics]))
        return self._line(table, jnp.arange(len(self.z))[None], statistics, factors, total)

    def edge_line(self, table: jax.Array, a: Array, b: Array) -> Line:
        """The lines along the couplings of items `a` and `b`, each of which enters two conditionals."""
        levels = range(self.data.steps + 1)
        items = jnp.stack([a, b])
        other = self.z[items[::-1]]
        pivot = self.pivots[items, items[::-1], :, None]

        def factors(t: Array) -> list[jax.Array]:
            factor = _look_up(other, [jnp.exp(t.T[..., None] * (level - pivot)) for level in levels])
            return [factor**level for level in levels[1:]]

        total = self.products[:, a, b] + self.products[:, b, a]
        return self._line(table, items, [level * (other - pivot) for level in levels[1:]], factors, total)

    def _over_rows(self, terms: Any) -> jax.Array:
        return (self.weights * terms).sum(2).T

    def _line(
        self,
        table: jax.Array,
        items: jax.Array,
        statistics: list[jax.Array],
        factors: Callable[[Array], list[jax.Array]],
        total: jax.Array,
    ) -> Line:
        """The log odds of each level of the `items` (1 or 2, K) gain t times that level's entry in `statistics`.

        `factors(t)` are the exponentials of those gains, and `total` is the data's sum of the statistic.
        """
        # Sums over the few levels and items are Python's, which compile into one loop over the rows.
        odds: Any = table[:, items]
        inverse_normaliser = 1 / math.prod(_normaliser(odds))

        def tilted(t: Array) -> list[Any]:
            return [own * factor for own, factor in zip(odds, factors(t), strict=True)]

        def log_likelihood(t: Array) -> jax.Array:
            return t * total - self._over_rows(jnp.log(math.prod(_normaliser(tilted(t))) * inverse_normaliser))

        def derivatives(t: Array) -> tuple[jax.Array, jax.Array]:
            weights = tilted(t)
            inverse = 1 / _normaliser(weights)
            mean: Any = sum(w * s for w, s in zip(weights, statistics, strict=True)) * inverse
            second_moment = sum(w * s**2 for w, s in zip(weights, statistics, strict=True)) * inverse
            return total - self._over_rows(sum(mean)), self._over_rows(sum(second_moment - mean**2))

        def moved(t: Array) -> jax.Array:
            return table.at[:, items].set(jnp.stack(tilted(t)), unique_indices=True)

        return Line(log_likelihood, derivatives, moved)


Likelihood = Exact | Pseudo


def likelihood_of(model: MultiIsing, data: Responses) -> Likelihood:
    """The likelihood that `model` takes for `data`."""
    return Exact(data) if data.is_exact(model) else Pseudo(data)


def follow_edges(
    model: MultiIsing, likelihood: Likelihood, table: jax.Array, main: jax.Array, a: Array, b: Array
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
