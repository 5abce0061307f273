"""The learned slab, and the sampler's updates of its mean m, its scale τ and the departure rates π."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.graph.proposals import Logistic
from multistudy.inference.graph.likelihoods import Likelihood
from multistudy.inference.graph.state import Parameters, common_value, is_lone
from multistudy.inference.graph.vi import MeanField
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
from multistudy.models.graph import MultiIsing
from multistudy.models.priors.edges import SLAB_DEGREES, GraphPrior

SLAB_STEPS = 4  # of Metropolis in each sweep, for each of m and τ
STRETCH = 0.25  # the standard deviation of a step in log τ that the couplings follow
LOG_CONSTANT = (
    math.lgamma((SLAB_DEGREES + 1) / 2) - math.lgamma(SLAB_DEGREES / 2) - math.log(SLAB_DEGREES * math.pi) / 2
)


class StudentSlab(NamedTuple):
    """The prior of a common value, and of a group's own."""

    mean: Array
    scale: Array

    def log_prob(self, value: Array) -> jax.Array:
        """The log density at `value`."""
        distance = (value - self.mean) / self.scale
        return LOG_CONSTANT - jnp.log(self.scale) - (SLAB_DEGREES + 1) / 2 * jnp.log(1 + distance**2 / SLAB_DEGREES)

    def proposal(self, precision: Array, information: Array) -> Logistic:
        """A proposal for a value x whose log-likelihood is about `information` · x − `precision` · x² / 2."""
        # The slab is a scale mixture of Normals. Take the Normal that suits the data's own estimate.
        distance = (information - precision * self.mean) / (precision + 0.1 / self.scale**2)
        variance = (SLAB_DEGREES * self.scale**2 + distance**2) / SLAB_DEGREES
        total = precision + 1 / variance
        return Logistic.around(jnp.asarray((information + self.mean / variance) / total), jnp.asarray(total))


def draw_departure_rates(pool: RandomPool, prior: GraphPrior, now: Parameters) -> Parameters:
    """Draw each π_s from its Beta conditional, and then whether each edge that only one group has departs.

    The data say nothing about that, so only the edges that a group has with another inform π_s.
    """
    assert now.departs is not None
    assert now.hyper.departure_rate is not None
    lone = is_lone(now.coupling)
    informative = (now.coupling != 0) & ~lone
    counts = jnp.stack([(informative & now.departs).sum(1), (informative & ~now.departs).sum(1)])
    gammas, succeeded = pool.gamma(np.array(prior.departure)[:, None] + counts, *counts.shape)
    rate = jnp.where(succeeded.all(0), (gammas[0] / gammas.sum(0)).clip(max=1 - 1e-12), now.hyper.departure_rate)
    departs = jnp.where(lone, pool.uniform(lone.shape[1]) < rate[:, None], now.departs)
    return now._replace(departs=departs, hyper=now.hyper._replace(departure_rate=rate))


def draw_slab(pool: RandomPool, prior: GraphPrior, now: Parameters, signs: Array) -> tuple[jax.Array, jax.Array]:
    """Move the slab's mean m and scale τ by random-walk Metropolis, given the values that are in use."""
    assert now.departs is not None
    assert now.hyper.slab_scale is not None
    is_common = (now.coupling != 0) & ~now.departs
    values = jnp.vstack([common_value(now.coupling, is_common), now.coupling]) / signs
    in_use = jnp.vstack([is_common.any(0), now.departs])
    size = in_use.sum()

    def log_density(point: jax.Array) -> jax.Array:
        mean, log_scale = point
        of_values = jnp.where(in_use, StudentSlab(mean, jnp.exp(log_scale)).log_prob(values), 0.0).sum()
        return of_values + _log_hyperprior(prior, mean, log_scale)

    def step(carry: tuple[jax.Array, jax.Array], turn: tuple[Array, ...]) -> tuple[tuple[jax.Array, jax.Array], None]:
        point, density = carry
        coordinate, normal, uniform = turn
        # A step's size may depend on the other coordinate, which it leaves alone.
        of_mean = prior.lean_variance / (1 + prior.lean_variance * size * jnp.exp(-2 * point[1]))
        variance = jnp.where(coordinate == 0, of_mean, 1 / (size + 2))
        trial = point.at[coordinate].add(2.4 * jnp.sqrt(variance) * normal)
        trial_density = log_density(trial)
        accept = jnp.log(uniform) < trial_density - density
        return (jnp.where(accept, trial, point), jnp.where(accept, trial_density, density)), None

    start = jnp.stack([now.hyper.slab_mean, jnp.log(now.hyper.slab_scale)])
    turns = jnp.arange(2 * SLAB_STEPS) % 2, pool.normal(2 * SLAB_STEPS), pool.uniform(2 * SLAB_STEPS)
    (point, _), _ = jax.lax.scan(step, (start, log_density(start)), turns)
    return point[0], jnp.exp(point[1])


def _log_hyperprior(prior: GraphPrior, mean: Array, log_scale: Array) -> jax.Array:
    """The log prior of m and log τ, up to a constant. Where m is fixed it is zero, and any variance will do."""
    return prior.slab_scale().base_dist.log_prob(log_scale) - mean**2 / (2 * (prior.lean_variance or 1))


def move_slab_with_values(
    pool: RandomPool, model: MultiIsing, likelihood: Likelihood, now: Parameters, q: MeanField
) -> Parameters:
    """Propose a new m and τ, with every coupling keeping its place in the slab.

    Where the slab is narrower than the data can resolve, it and the couplings would otherwise hold each other fast.
    """
    prior = model.prior
    data = likelihood.data
    hyper = now.hyper
    assert hyper.slab_scale is not None
    included = now.coupling != 0
    precision = (included * q.slab.precision * data.signs**2).sum()
    shift, stretch = pool.normal(2)
    mean = hyper.slab_mean + shift * jnp.sqrt(prior.lean_variance / (1 + prior.lean_variance * precision))
    scale = hyper.slab_scale * jnp.exp(STRETCH * stretch)
    deviations = now.coupling - hyper.slab_mean * data.signs
    coupling = included * (mean * data.signs + scale / hyper.slab_scale * deviations)

    old, new = jax.lax.map(lambda own: likelihood.log_likelihood(now.main, own), jnp.stack([now.coupling, coupling]))
    new += _log_hyperprior(prior, mean, jnp.log(scale))
    old += _log_hyperprior(prior, hyper.slab_mean, jnp.log(hyper.slab_scale))
    accept = pool.accepts(new - old)
    hyper = hyper._replace(
        slab_mean=jnp.where(accept, mean, hyper.slab_mean), slab_scale=jnp.where(accept, scale, hyper.slab_scale)
    )
    return now._replace(coupling=jnp.where(accept, coupling, now.coupling), hyper=hyper)
