"""The exact and the pseudo-likelihood along one parameter at a time, which is all that the engines need.

Raising a coupling by t adds t (z_a − c_a)(z_b − c_b) to the energy, and raising a main effect adds
t z_a. Each likelihood keeps a table from which it can follow K such lines in all S groups at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from multistudy.inference.ising.answers import Answers
from multistudy.models.arrays import Array
from multistudy.models.binary import Ising, all_states


class Line(NamedTuple):
    """Functions of the change t, (S, K)."""

    value: Callable[[Array], jax.Array]  # the log-likelihood, up to a constant
    bend: Callable[[Array], tuple[jax.Array, jax.Array]]  # its slope, and minus its second derivative
    table: Callable[[Array], jax.Array]  # the table after the change


class Exact:
    """Its table is the probability of every state. A line depends only on two items' 2 × 2 margin, and K is 1."""

    def __init__(self, answers: Answers) -> None:
        self.centre, self.size = jnp.asarray(answers.centre), answers.counts.sum(0)[:, None]
        centred = answers.z - answers.centre
        self.products = jnp.einsum("nsa,nsb->sab", answers.counts[..., None] * centred, centred)
        self.totals = jnp.einsum("ns,nsa->sa", answers.counts, answers.z)
        self.bits = all_states(answers.z.shape[2]).T

    def table(self, graphs: Ising) -> jax.Array:
        return jnp.exp(graphs.log_table())

    def line(self, table: jax.Array, a: Array, b: Array | None) -> Line:
        """Along the coupling of items `a` and `b` or, without `b`, the main effect of `a`."""
        if b is None:
            cell, total, feature = self.bits[a[0]], self.totals[:, a], jnp.arange(2.0)[None]
        else:
            cell, total = 2 * self.bits[a[0]] + self.bits[b[0]], self.products[:, a, b]
            feature = (jnp.arange(4) // 2 - self.centre[:, a]) * (jnp.arange(4) % 2 - self.centre[:, b])
        members = [cell == k for k in range(feature.shape[1])]
        margin = table @ jnp.stack(members, 1).astype(float)

        def tilted(t: Array) -> tuple[jax.Array, jax.Array]:
            """How each cell's probability changes, and the change in the normaliser."""
            ratio = jnp.exp(t * feature)
            normaliser = (margin * ratio).sum(-1, keepdims=True)
            return ratio / normaliser, normaliser

        def bend(t: Array) -> tuple[jax.Array, jax.Array]:
            weights = margin * tilted(t)[0]
            mean = (weights * feature).sum(-1, keepdims=True)
            return total - self.size * mean, self.size * (weights * (feature - mean) ** 2).sum(-1, keepdims=True)

        def moved(t: Array) -> jax.Array:
            return table * sum(ratio[:, None] * inside for ratio, inside in zip(tilted(t)[0].T, members, strict=True))

        return Line(lambda t: t * total - self.size * jnp.log(tilted(t)[1]), bend, moved)


class Pseudo:
    """Its table is every answer's odds given the others, (p, S, row). A line touches only its own items' odds."""

    def __init__(self, answers: Answers) -> None:
        self.answers, self.z, self.centre = answers, jnp.asarray(answers.z.T), jnp.asarray(answers.centre.T)
        self.weights = (answers.counts * answers.power).T
        self.totals = (self.weights * self.z).sum(2)
        self.products = jnp.einsum("asn,bsn->abs", self.weights * self.z, self.z - self.centre[..., None])

    def table(self, graphs: Ising) -> jax.Array:
        return jnp.exp(graphs.logits(self.answers.z)).T

    def line(self, table: jax.Array, a: Array, b: Array | None) -> Line:
        """Along the couplings of items `a` and `b` or, without `b`, the main effects of `a`."""
        if b is None:
            items, other, centre, total = jnp.asarray(a)[None], jnp.ones(()), jnp.zeros(()), self.totals[a].T
        else:
            items, total = jnp.stack([a, b]), (self.products[a, b] + self.products[b, a]).T
            other, centre = self.z[items[::-1]], self.centre[items[::-1], :, None]
        odds, feature = table[items], other - centre

        def tilted(t: Array) -> jax.Array:
            change = t.T[..., None]
            return odds * jnp.where(other > 0, jnp.exp(change * (1 - centre)), jnp.exp(-change * centre))

        def over_rows(terms: jax.Array) -> jax.Array:
            return (self.weights * terms).sum(2).T

        def bend(t: Array) -> tuple[jax.Array, jax.Array]:
            no = 1 / (1 + tilted(t))
            return total - over_rows((feature * (1 - no)).sum(0)), over_rows((feature**2 * no * (1 - no)).sum(0))

        def value(t: Array) -> jax.Array:
            return t * total - over_rows(jnp.log((1 + tilted(t)).prod(0)))

        return Line(value, bend, lambda t: table.at[items].set(tilted(t), unique_indices=True))


def likelihood_of(exact: bool, answers: Answers) -> Exact | Pseudo:
    return Exact(answers) if exact else Pseudo(answers)


class Slab(NamedTuple):
    """The Normal prior of a main effect, or of a coupling that is present."""

    mean: Array | float
    variance: float

    def log_prob(self, value: Array) -> jax.Array:
        return -(jnp.square(value - self.mean) / self.variance + math.log(2 * math.pi * self.variance)) / 2


def laplace(line: Line, current: Array, anchor: Array, prior: Slab) -> tuple[jax.Array, jax.Array]:
    """A parameter's conditional mode and precision, by one Newton step from `anchor`."""
    slope, curvature = line.bend(anchor - current)
    precision = curvature + 1 / prior.variance
    return ((slope - (anchor - prior.mean) / prior.variance) / precision).clip(-1.5, 1.5) + anchor, precision


def main_rounds(exact: bool, items: int) -> jax.Array:
    """The main effects, in rounds that can be updated at once."""
    return jnp.arange(items).reshape((items, 1) if exact else (1, items))
