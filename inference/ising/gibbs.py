"""A Gibbs sampler for multiple Ising graphs, as a NumPyro kernel.

An edge's indicators are drawn for all groups at once, in the manner of Carlin and Chib (1995): a
group without the edge draws a spare coupling from a Laplace approximation, and each pattern of
indicators is weighed by the couplings' importance weights. The indicators' draw is never
rejected, and the approximation affects only the speed of mixing.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from numpyro.infer.mcmc import MCMCKernel

from multistudy.inference.ising.answers import Answers, Schedule
from multistudy.inference.ising.field import Field, lean_given, sparsity_error, weigh_link, weigh_sparsity
from multistudy.inference.ising.likelihood import Line, Slab, laplace, likelihood_of, main_rounds
from multistudy.inference.ising.vi import Approximation, impute, pattern_scores
from multistudy.models import MultiIsing
from multistudy.models.arrays import Array
from multistudy.models.binary import all_states
from multistudy.models.ising import centred_ising
from multistudy.models.variates import Variates

CANDIDATES = 32  # for each update of the field


class Draw(NamedTuple):
    """One value of the parameters."""

    main: jax.Array  # (S, p)
    coupling: jax.Array  # (S, edge): exactly zero where the edge is absent
    field: Field


class Chain(NamedTuple):
    draw: Draw
    z: Array  # the answers, with this chain's imputations
    sweeps: Array
    key: jax.Array


def _pick(weights: Array, uniform: Array) -> jax.Array:
    """An index along the last axis of log `weights`."""
    size, weights = weights.shape[-1], jnp.exp(weights - weights.max(-1, keepdims=True))
    totals = weights @ np.triu(np.ones((size, size))) if size <= 64 else weights.cumsum(-1)
    return (totals < uniform[..., None] * totals[..., -1:]).sum(-1)


def _refresh(line: Line, current: Array, anchor: Array, prior: Slab, noise: Array) -> tuple[jax.Array, jax.Array]:
    """A new value for a parameter, or a spare one if it is zero; and its log importance weight.

    The proposal is logistic, for its heavy tails. It is built at a fixed `anchor`, so it doesn't
    depend on the current value, and the update is an independence Metropolis step.
    """
    mode, precision = laplace(line, current, anchor, prior)
    scale = 0.6 * jax.lax.rsqrt(precision)

    def weight(value: Array) -> jax.Array:
        distance = jnp.abs(value - mode) / scale
        proposal = -distance - jnp.log(scale * (1 + jnp.exp(-distance)) ** 2)
        return line.value(value - current) + prior.log_prob(value) - proposal

    fresh = mode + scale * noise[0]
    new, old = weight(fresh), weight(current)
    accept = (current == 0) | (noise[1] < new - old)
    return jnp.where(accept, fresh, current), jnp.where(accept, new, old)


def _noise(variates: Variates, rounds: Array, groups: int) -> jax.Array:
    """For each round and parameter: a standard logistic and the log of a uniform for each group, and a uniform."""
    u = variates.uniform(len(rounds), 3, groups, rounds.shape[1])
    return jnp.stack([logit(u[:, 0]), jnp.log(u[:, 1]), u[:, 2]], 1)


def dispersed(q: Approximation, rng: np.random.Generator) -> Draw:
    """A start from the approximation, with twice its spread and with many more of the doubtful edges flipped."""
    q = jax.tree.map(np.asarray, q)
    main, slab = (rng.normal(f.mean, 2 * (f.precision**-0.5).clip(max=1)) for f in (q.main, q.slab))
    yes, no = (np.clip(chance, 0, 1) ** (1 / 1.3) for chance in (q.probability, 1 - q.probability))
    present = rng.random(slab.shape) * (yes + no) < yes
    values: Any = main, present * slab, q.field._replace(links=0 * q.field.links)
    return Draw(*values)


@dataclass(frozen=True)
class IsingGibbs(MCMCKernel):
    """The kernel. Its model arguments are the `Answers`, their `Approximation` and a `Schedule`."""

    graphs: MultiIsing

    sample_field = "draw"
    default_fields = ("draw",)
    model = None

    def init(self, rng_key: jax.Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any) -> Chain:
        """From the `Draw` in `init_params`, or else from the approximation's means."""
        answers, q, _ = model_args
        return Chain(init_params or Draw(q.main.mean, q.coupling, q.field), answers.z, jnp.zeros((), int), rng_key)

    def sample(self, state: Chain, model_args: Any, model_kwargs: Any) -> Chain:
        (answers, q, plan), key = model_args, state.key
        if answers.missing is not None:
            key, missing_key = jax.random.split(key)
            answers = impute(missing_key, answers._replace(z=state.z), state.draw.main, state.draw.coupling)

        def sweep(variates: Variates) -> Chain:
            draw = self._graphs(variates, answers, q, plan, state)
            draw = draw._replace(field=self._field(variates, draw, answers.signs))
            return Chain(draw, answers.z, state.sweeps + 1, variates.key)

        return Variates.supply(key, sweep)

    def _graphs(self, variates: Variates, answers: Answers, q: Approximation, plan: Schedule, state: Chain) -> Draw:
        (groups, items), prior, draw = answers.centre.shape, self.graphs.prior, state.draw
        exact, ends = self.graphs.is_exact(items), jnp.asarray(np.triu_indices(items, 1))
        likelihood, log_prior = likelihood_of(exact, answers), draw.field.log_table(groups)

        def update_main(done: tuple[jax.Array, jax.Array], turn: tuple[Array, Array]) -> tuple[Any, None]:
            (table, main), (which, noise) = done, turn
            line, current = likelihood.line(table, which, None), main[:, which]
            value, _ = _refresh(line, current, q.main.mean[:, which], Slab(0.0, prior.main_variance), noise)
            return (line.table(value - current), main.at[:, which].set(value)), None

        place = jnp.arange(len(plan.every))
        cold = (state.sweeps * (plan.rounds - plan.hot_rounds) + place - plan.hot_rounds) % len(place)
        rounds = jnp.where(place[:, None] < plan.hot_rounds, plan.hot, jnp.asarray(plan.every)[cold])
        noise = _noise(variates, rounds, groups)

        def update_edges(turn: Array, done: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (table, coupling), which = done, rounds[turn]
            line, current = likelihood.line(table, *ends[:, which]), coupling[:, which]
            slab = Slab(draw.field.lean * jnp.asarray(answers.signs)[which], prior.slab_variance)
            value, weight = _refresh(line, current, q.slab.mean[:, which], slab, noise[turn])
            scores = pattern_scores(log_prior[which] if prior.per_edge else log_prior, weight - line.value(-current))
            value *= all_states(groups)[_pick(scores, noise[turn, 2, 0])].T
            return line.table(value - current), coupling.at[:, which].set(value)

        table = likelihood.table(centred_ising(draw.main, draw.coupling, answers.centre))
        mains = main_rounds(exact, items)
        (table, main), _ = jax.lax.scan(update_main, (table, draw.main), (mains, _noise(variates, mains, groups)))
        _, coupling = jax.lax.fori_loop(0, plan.rounds, update_edges, (table, draw.coupling))
        return Draw(main, coupling, draw.field)

    def _field(self, variates: Variates, draw: Draw, signs: Array) -> Field:
        """Each update picks among fresh candidates and the current value, which leaves its conditional invariant."""
        prior, field, (groups, edges) = self.graphs.prior, draw.field, draw.coupling.shape
        patterns = 2 ** jnp.arange(groups)[::-1] @ (draw.coupling != 0)
        frequencies = jnp.bincount(patterns, length=2**groups) / edges
        mean, variance = lean_given(prior, signs, draw.coupling != 0, draw.coupling)
        field = field._replace(lean=mean + jnp.sqrt(variance) * variates.normal())

        def belief(_: jax.Array, ratio: jax.Array) -> jax.Array:
            return ratio[patterns]

        # Candidates scatter about a hidden centre, from which the current value is one more draw.
        scatter = 2 * sparsity_error(prior, frequencies, edges) * variates.normal(CANDIDATES)
        shifts = scatter - scatter[0]
        weights = weigh_sparsity(prior, field, belief, groups, shifts)
        chosen = _pick(weights, variates.uniform(len(field.sparsity)))
        field = field._replace(sparsity=field.sparsity + shifts[chosen])
        if not (self.graphs.linked and groups > 1):
            return field

        # A quarter of the candidates are no link. The others are wider than the prior, as strong links are rare in it.
        rate = prior.link_rate / 2.5
        uniforms = 1e-4 + (1 - 1e-4) * variates.uniform(len(field.links), CANDIDATES)
        fresh = (-jnp.log(uniforms[:, 1:] / 0.75) / rate).clip(0)

        def update_link(pair: Array, field: Field) -> Field:
            values = jnp.append(fresh[pair], field.links[pair])
            weights, moved = weigh_link(prior, field, belief, frequencies, pair, values)
            on = math.log(prior.link_probability * prior.link_rate / (0.75 * rate)) - (prior.link_rate - rate) * values
            weights += jnp.where(values > 0, on, math.log((1 - prior.link_probability) / 0.25))
            return moved(values[_pick(weights, uniforms[pair, 0])])

        return jax.lax.fori_loop(0, len(field.links), update_link, field)
