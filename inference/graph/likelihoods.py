"""The exact and the pseudo-likelihood along one parameter at a time, which is all that the engines need.

Raising a coupling by t adds t (z_a − c_a)(z_b − c_b) to the energy, and raising a main effect adds
t z_a. Each likelihood keeps a table from which it can follow K such lines in all S groups at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from multistudy.inference.graph.responses import Responses
from multistudy.models.arrays import Array
from multistudy.models.distributions.ising import all_states
from multistudy.models.graph import centred_ising

LONGEST_STEP = 1.5  # of Newton's method, which overshoots where the likelihood is nearly flat


class Line(NamedTuple):
    """The likelihood as functions of the change t, (S, K), in K parameters of each group."""

    log_likelihood: Callable[[Array], jax.Array]  # up to a constant
    derivatives: Callable[[Array], tuple[jax.Array, jax.Array]]  # its gradient, and minus its second derivative
    table: Callable[[Array], jax.Array]  # the table after the change


class Exact:
    """The exact likelihood, whose table is the probability of every state, (S, 2^p).

    A line depends only on its two items' 2 × 2 margin, and K is 1.
    """

    def __init__(self, data: Responses) -> None:
        items = data.z.shape[2]
        centred = data.z - data.centre
        self.centre = jnp.asarray(data.centre)
        self.size = data.counts.sum(0)[:, None]
        self.products = jnp.einsum("nsa,nsb->sab", data.counts[..., None] * centred, centred)
        self.totals = jnp.einsum("ns,nsa->sa", data.counts, data.z)
        self.states = all_states(items).T
        self.main_rounds = jnp.arange(items)[:, None]

    def table(self, main: Array, coupling: Array) -> jax.Array:
        """The table at `main` (S, p) and `coupling` (S, edge)."""
        return jnp.exp(centred_ising(main, coupling, self.centre).log_table())

    def main_line(self, table: jax.Array, a: Array) -> Line:
        """The line along the main effect of item `a`."""
        return self._line(table, self.states[a[0]], jnp.arange(2.0)[None], self.totals[:, a])

    def edge_line(self, table: jax.Array, a: Array, b: Array) -> Line:
        """The line along the coupling of items `a` and `b`."""
        cell = 2 * self.states[a[0]] + self.states[b[0]]
        feature = (jnp.arange(4) // 2 - self.centre[:, a]) * (jnp.arange(4) % 2 - self.centre[:, b])
        return self._line(table, cell, feature, self.products[:, a, b])

    def _line(self, table: jax.Array, cell: jax.Array, feature: jax.Array, total: jax.Array) -> Line:
        """Each state lies in one `cell` of the margin, where the statistic is `feature`. The data's sum is `total`."""
        members = [cell == k for k in range(feature.shape[1])]
        margin = table @ jnp.stack(members, 1).astype(float)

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
            return table * sum(ratio[:, None] * inside for ratio, inside in zip(tilt(t)[0].T, members, strict=True))

        return Line(log_likelihood, derivatives, moved)


class Pseudo:
    """The pseudo-likelihood, whose table is every answer's odds given the others, (p, S, row).

    A line touches only its own items' odds.
    """

    def __init__(self, data: Responses) -> None:
        self.data = data
        self.z = jnp.asarray(data.z.T)
        self.centre = jnp.asarray(data.centre.T)
        self.weights = (data.counts * data.power).T
        self.totals = (self.weights * self.z).sum(2)
        self.products = jnp.einsum("asn,bsn->abs", self.weights * self.z, self.z - self.centre[..., None])
        self.main_rounds = jnp.arange(len(self.z))[None]

    def table(self, main: Array, coupling: Array) -> jax.Array:
        """The table at `main` (S, p) and `coupling` (S, edge)."""
        return jnp.exp(centred_ising(main, coupling, self.data.centre).logits(self.data.z)).T

    def main_line(self, table: jax.Array, a: Array) -> Line:
        """The lines along the main effects of items `a`."""
        return self._line(table, jnp.asarray(a)[None], jnp.ones(()), jnp.zeros(()), self.totals[a].T)

    def edge_line(self, table: jax.Array, a: Array, b: Array) -> Line:
        """The lines along the couplings of items `a` and `b`, each of which enters two conditionals."""
        items = jnp.stack([a, b])
        total = (self.products[a, b] + self.products[b, a]).T
        return self._line(table, items, self.z[items[::-1]], self.centre[items[::-1], :, None], total)

    def _line(self, table: jax.Array, items: jax.Array, other: jax.Array, centre: jax.Array, total: jax.Array) -> Line:
        """The log odds of `items` gain t (`other` − `centre`), where `other` is 0 or 1."""
        odds = table[items]
        feature = other - centre

        def tilted_odds(t: Array) -> jax.Array:
            change = t.T[..., None]
            return odds * jnp.where(other > 0, jnp.exp(change * (1 - centre)), jnp.exp(-change * centre))

        def over_rows(terms: jax.Array) -> jax.Array:
            return (self.weights * terms).sum(2).T

        def log_likelihood(t: Array) -> jax.Array:
            return t * total - over_rows(jnp.log((1 + tilted_odds(t)).prod(0)))

        def derivatives(t: Array) -> tuple[jax.Array, jax.Array]:
            no = 1 / (1 + tilted_odds(t))
            return total - over_rows((feature * (1 - no)).sum(0)), over_rows((feature**2 * no * (1 - no)).sum(0))

        return Line(log_likelihood, derivatives, lambda t: table.at[items].set(tilted_odds(t), unique_indices=True))


Likelihood = Exact | Pseudo


def likelihood_of(exact: bool, data: Responses) -> Likelihood:
    """The exact or the pseudo-likelihood of `data`."""
    return Exact(data) if exact else Pseudo(data)


class NormalPrior(NamedTuple):
    """The prior of a main effect, or of a coupling whose edge is present."""

    mean: Array | float
    variance: float

    def log_prob(self, value: Array) -> jax.Array:
        """The log density at `value`."""
        return -(jnp.square(value - self.mean) / self.variance + math.log(2 * math.pi * self.variance)) / 2


def laplace(line: Line, current: Array, anchor: Array, prior: NormalPrior) -> tuple[jax.Array, jax.Array]:
    """The mode and precision of a parameter's conditional, by one Newton step from `anchor`."""
    gradient, curvature = line.derivatives(anchor - current)
    precision = curvature + 1 / prior.variance
    step = (gradient - (anchor - prior.mean) / prior.variance) / precision
    return step.clip(-LONGEST_STEP, LONGEST_STEP) + anchor, precision
