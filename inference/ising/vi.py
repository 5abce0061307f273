"""Variational EM for multiple Ising graphs.

Each edge has one factor over its indicators in all groups and its couplings; ν, Θ and m are points.
No expectation of this likelihood has a closed form, so each factor takes Laplace's approximation
along its own line, with the other parameters at their means.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from multistudy.inference.ising.answers import Answers, round_robin
from multistudy.inference.ising.calibration import sandwich_power
from multistudy.inference.ising.field import Field, lean_given, sparsity_error, weigh_link, weigh_sparsity
from multistudy.inference.ising.likelihood import Line, Slab, laplace, likelihood_of, main_rounds
from multistudy.inference.loop import Budget
from multistudy.models import MultiIsing
from multistudy.models.arrays import Array
from multistudy.models.binary import all_states
from multistudy.models.ising import centred_ising

SETTLING = 8  # sweeps after which the pseudo-likelihood is calibrated, and imputed answers stay as they are


class Normals(NamedTuple):
    """Normal factors, (S, parameter)."""

    mean: jax.Array
    precision: jax.Array


class Approximation(NamedTuple):
    main: Normals
    slab: Normals  # each coupling, if its edge is present
    field: Field
    evidence: jax.Array  # (S, edge): the log Bayes factor of each edge, from its own group's data
    probability: jax.Array  # (S, edge)
    linked: jax.Array  # (pair,): the probability of each link
    surplus: jax.Array  # the ELBO given the field, less the log-likelihood at the means

    @property
    def coupling(self) -> jax.Array:
        return self.probability * self.slab.mean


def pattern_scores(log_prior: Array, evidence: Array) -> jax.Array:
    """The unnormalised log posterior (edge, 2^S) of each pattern of indicators, from `evidence` (S, edge)."""
    return (all_states(len(evidence)) @ evidence).T + log_prior


def _factor(line: Line, current: Array, anchor: Array, prior: Slab) -> tuple[Normals, jax.Array]:
    """A parameter's Normal factor, and the log of its likelihood averaged over its prior."""
    mean, precision = laplace(line, current, anchor, prior)
    evidence = line.value(mean - current) + prior.log_prob(mean) + jnp.log(2 * jnp.pi / precision) / 2
    return Normals(mean, precision), evidence


def _store(whole: Normals, where: Array, part: Normals) -> Normals:
    return jax.tree.map(lambda a, b: a.at[:, where].set(b), whole, part)


@partial(jax.jit, static_argnames="model")
def sweep(model: MultiIsing, answers: Answers, q: Approximation) -> Approximation:
    """Update the main effects, the edges and the field."""
    (groups, items), prior = answers.centre.shape, model.prior
    exact, ends = model.is_exact(items), jnp.asarray(np.triu_indices(items, 1))
    likelihood, log_prior = likelihood_of(exact, answers), q.field.log_table(groups)

    def update_main(done: tuple[jax.Array, Approximation], which: Array) -> tuple[Any, None]:
        table, q = done
        line, current = likelihood.line(table, which, None), q.main.mean[:, which]
        factor, evidence = _factor(line, current, current, Slab(0.0, prior.main_variance))
        surplus = q.surplus + (evidence - line.value(factor.mean - current)).sum()
        q = q._replace(main=_store(q.main, which, factor), surplus=surplus)
        return (line.table(factor.mean - current), q), None

    def update_edges(done: tuple[jax.Array, Approximation], which: Array) -> tuple[Any, None]:
        table, q = done
        line, anchor = likelihood.line(table, *ends[:, which]), q.slab.mean[:, which]
        current, slab = q.probability[:, which] * anchor, Slab(q.field.lean * answers.signs[which], prior.slab_variance)
        factor, present = _factor(line, current, anchor, slab)
        absent = line.value(-current)
        scores = pattern_scores(log_prior[which] if prior.per_edge else log_prior, present - absent)
        probability = (jax.nn.softmax(scores) @ all_states(groups)).T
        change = probability * factor.mean - current
        q = q._replace(
            slab=_store(q.slab, which, factor),
            evidence=q.evidence.at[:, which].set(present - absent),
            probability=q.probability.at[:, which].set(probability),
            surplus=q.surplus + logsumexp(scores, 1).sum() + (absent - line.value(change)).sum(),
        )
        return (line.table(change), q), None

    done = likelihood.table(centred_ising(q.main.mean, q.coupling, answers.centre)), q._replace(surplus=jnp.zeros(()))
    done, _ = jax.lax.scan(update_main, done, main_rounds(exact, items))
    (_, q), _ = jax.lax.scan(update_edges, done, round_robin(items, exact))
    lean, _ = lean_given(prior, answers.signs, q.probability, q.coupling)
    return _update_field(model, q._replace(field=q.field._replace(lean=lean)))


def _update_field(model: MultiIsing, q: Approximation) -> Approximation:
    """Move ν and each link to its mean, with the indicators summed out."""
    prior, (groups, edges) = model.prior, q.evidence.shape

    def belief(log_prior: jax.Array, ratio: jax.Array) -> jax.Array:
        return jax.nn.softmax(pattern_scores(log_prior, q.evidence)) @ ratio

    frequencies = jax.nn.softmax(pattern_scores(q.field.log_table(groups), q.evidence)).mean(0)
    shifts = np.linspace(-8, 8, 33) * sparsity_error(prior, frequencies, edges)
    shift = jax.nn.softmax(weigh_sparsity(prior, q.field, belief, groups, shifts)) @ shifts
    field = q.field._replace(sparsity=q.field.sparsity + shift)
    if not (model.linked and groups > 1):
        return q._replace(field=field)

    # No link, and then bins of the slab that are finest near zero.
    bounds = np.linspace(0, 1, 48) ** 2 * 14 / prior.link_rate
    values = np.r_[0, (bounds[1:] + bounds[:-1]) / 2]
    mass = np.r_[1 - prior.link_probability, -prior.link_probability * np.diff(np.exp(-prior.link_rate * bounds))]

    def update_link(field: Field, pair: Array) -> tuple[Field, jax.Array]:
        weights, moved = weigh_link(prior, field, belief, frequencies, pair, jnp.asarray(values))
        weights = jax.nn.softmax(weights + np.log(mass))
        return moved(weights @ values), 1 - weights[0]

    field, linked = jax.lax.scan(update_link, field, jnp.arange(len(field.links)))
    return q._replace(field=field, linked=linked)


@jax.jit
def impute(key: jax.Array, answers: Answers, main: Array, coupling: Array) -> Answers:
    """Draw each missing answer given the rest of its row."""
    if answers.missing is None:
        return answers
    return answers._replace(z=centred_ising(main, coupling, answers.centre).redraw(key, answers.z, answers.missing))


def approximate(
    model: MultiIsing, answers: Answers, budget: Budget, tolerance: float, seed: int
) -> tuple[Approximation, Answers, bool]:
    """Sweep until no mean or probability moves by `tolerance`.

    Also returns the answers, imputed and calibrated, and whether that happened within the budget.
    """
    q, before = _start(model, np.asarray(answers.centre)), np.zeros(())
    while not budget.spent:
        q, budget.used = sweep(model, answers, q), budget.used + 1
        probability, main = np.asarray(q.probability), np.asarray(q.main.mean)
        coupling = probability * np.asarray(q.slab.mean)
        now = np.c_[probability, coupling]
        change, before = abs(now - before).max(), now
        budget.report(f"iteration {budget.used}, {(probability > 0.5).sum():,} edges")
        if budget.used > SETTLING and change < tolerance:
            return q, answers, True
        if budget.used <= SETTLING and answers.missing is not None:
            answers = impute(jax.random.fold_in(jax.random.key(seed), budget.used), answers, main, coupling)
        if budget.used == SETTLING and not model.is_exact(main.shape[1]):
            answers = answers._replace(power=sandwich_power(answers, main, coupling))
    return q, answers, False


def _start(model: MultiIsing, centre: np.ndarray) -> Approximation:
    """Independent items, unrelated groups, and a prior of about one edge for each item."""
    groups, items = centre.shape
    zeros, pairs = np.zeros((groups, items * (items - 1) // 2)), np.zeros(groups * (groups - 1) // 2)
    sparsity = np.full(zeros.shape[1] if model.prior.per_edge else 1, -np.log(items))
    factors = (np.log(centre / (1 - centre)), np.ones_like(centre)), (zeros, zeros + 1), (sparsity, pairs, np.zeros(()))
    main, slab, field, *rest = jax.device_put((*factors, zeros, zeros, pairs, np.zeros(())))
    return Approximation(Normals(*main), Normals(*slab), Field(*field), *rest)
