"""The learned slab, and the sampler's updates of its centre m, scale τ and agreement w, and of the departure rates."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.graph.edge_prior import Hyperparameters
from multistudy.inference.graph.likelihoods import Likelihood, main_after
from multistudy.inference.graph.proposals import Logistic
from multistudy.inference.graph.state import Parameters, Values, is_lone
from multistudy.inference.graph.vi import MeanField
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
from multistudy.models.priors.edges import SCALE_DEVIATION, SLAB_DEGREES, GraphPrior, slab_width

STEPS_ALONE = 4  # of Metropolis in each sweep, for each of m and τ
STEPS_WITH_VALUES = 1  # of those that the couplings follow
STRETCH = 0.2  # about how far log τ can move with the couplings, where that move is needed
LOG_CONSTANT = (
    math.lgamma((SLAB_DEGREES + 1) / 2) - math.lgamma(SLAB_DEGREES / 2) - math.log(SLAB_DEGREES * math.pi) / 2
)


def _student_kernel(squared_distance: Array) -> jax.Array:
    """Student's density as a share of its peak, at this `squared_distance` from its centre, in scales."""
    return jax.lax.rsqrt(1 + squared_distance / SLAB_DEGREES) ** (SLAB_DEGREES + 1)


class StudentSlab(NamedTuple):
    """The prior of a common value, and of a group's own: Student's t around `centre`, or else around −`centre`."""

    centre: Array
    scale: Array
    agreement: Array  # the probability of the first

    @classmethod
    def of(cls, hyper: Hyperparameters, signs: Array) -> "StudentSlab":
        """The slab of edges whose units are `signs`."""
        assert hyper.agreement is not None
        width = slab_width(hyper.slab_mean, hyper.slab_scale)
        return cls(hyper.slab_mean * signs, width * jnp.abs(signs), hyper.agreement)

    def _sides(self, value: Array, variance: Array) -> tuple[Any, Any]:
        """The weights of the two sides at `value`, if the squared scale were `variance`."""
        agreeing = self.agreement * _student_kernel((value - self.centre) ** 2 / variance)
        opposing = (1 - self.agreement) * _student_kernel((value + self.centre) ** 2 / variance)
        return agreeing, opposing

    def log_prob(self, value: Array) -> jax.Array:
        """The log density at `value`."""
        return LOG_CONSTANT + jnp.log(sum(self._sides(value, self.scale**2)) / self.scale)

    def agrees(self, value: Array, error_variance: Array | float = 0.0) -> jax.Array:
        """The probability that `value` came from the side of `centre`; only roughly, if it has an error."""
        agreeing, opposing = self._sides(value, self.scale**2 + error_variance)
        return agreeing / (agreeing + opposing)

    def proposal(self, precision: Array, information: Array) -> Logistic:
        """A proposal for a value x whose log-likelihood is about `information` · x − `precision` · x² / 2."""
        # The slab is a mixture of Normals. Take the Normal that suits the data's own estimate.
        error_variance = 1 / (precision + 0.1 / (self.scale**2 + self.centre**2))
        side = 2 * self.agrees(information * error_variance, error_variance) - 1
        mean = side * self.centre
        distance = (information - precision * mean) * error_variance
        variance = self.scale**2 + distance**2 / SLAB_DEGREES + (1 - side**2) * self.centre**2
        total = jnp.asarray(precision + 1 / variance)
        return Logistic.around((information + mean / variance) / total, total)


def _draw_share(pool: RandomPool, concentrations: Array, current: Any) -> jax.Array:
    """Beta draws with `concentrations` (2, …). Where the Gamma sampler's try fails, the `current` value stays."""
    gammas, succeeded = pool.gamma(concentrations, *concentrations.shape)
    return jnp.where(succeeded.all(0), (gammas[0] / gammas.sum(0)).clip(max=1 - 1e-12), current)


def draw_departure_rates(pool: RandomPool, prior: GraphPrior, now: Parameters) -> Parameters:
    """Draw each π_s from its Beta conditional, and then whether each edge that only one group has departs.

    The data say nothing about that, so only the edges that a group has with another inform π_s.
    """
    assert now.departs is not None
    lone = is_lone(now.coupling)
    informative = (now.coupling != 0) & ~lone
    counts = jnp.stack([(informative & now.departs).sum(1), (informative & ~now.departs).sum(1)])
    rate = _draw_share(pool, np.array(prior.departure)[:, None] + counts, now.hyper.departure_rate)
    departs = jnp.where(lone, pool.uniform(lone.shape[1]) < rate[:, None], now.departs)
    return now._replace(departs=departs, hyper=now.hyper._replace(departure_rate=rate))


def draw_slab(pool: RandomPool, prior: GraphPrior, likelihood: Likelihood, now: Parameters, q: MeanField) -> Parameters:
    """Draw which side of the slab each value in use is from and, given the sides, the slab's w, m and τ."""
    assert now.hyper.agreement is not None
    signs = likelihood.data.signs
    values = Values.of(now)
    agrees = pool.uniform(*values.value.shape) < StudentSlab.of(now.hyper, signs).agrees(values.value)
    units = jnp.where(agrees, signs, -signs)

    if prior.lean_variance:
        # The conditional of w is a Beta that is cut off at a half, so a draw below that is refused.
        counts = jnp.stack([(values.in_use & agrees).sum(), (values.in_use & ~agrees).sum()])
        fresh = _draw_share(pool, 1.0 + counts, now.hyper.agreement)
        now = now._replace(hyper=now.hyper._replace(agreement=jnp.where(fresh > 0.5, fresh, now.hyper.agreement)))

    now = now._replace(hyper=_move_slab_alone(pool, prior, now.hyper, values.value / units, values.in_use))
    return _move_slab_with_values(pool, prior, likelihood, now, q, values.by_group(units))


def _random_walk(
    pool: RandomPool,
    prior: GraphPrior,
    hyper: Hyperparameters,
    log_likelihood: Callable[[jax.Array, jax.Array], jax.Array],
    precisions: Callable[[jax.Array], tuple[Array, Array | float]],
    steps: int,
) -> Hyperparameters:
    """Move m and log τ in turn by random-walk Metropolis, `steps` times each.

    `log_likelihood(m, σ)` is all of their conditional but their prior. `precisions(τ)` is about its curvature in m
    and in log τ, which sizes the steps. The second must not depend on τ.
    """
    assert hyper.slab_scale is not None

    def step(carry: tuple[jax.Array, jax.Array], turn: tuple[Array, ...]) -> tuple[tuple[jax.Array, jax.Array], None]:
        point, density = carry
        direction, normal, uniform = turn
        of_mean, of_log_scale = precisions(jnp.exp(point[1]))
        variances = prior.lean_variance / (1 + prior.lean_variance * of_mean), 1 / (SCALE_DEVIATION**-2 + of_log_scale)
        trial = point + 2.4 * direction * jnp.sqrt(jnp.array(variances)) * normal
        mean, log_scale = trial
        # Where m is fixed it is zero, and any variance will do.
        log_prior = prior.slab_scale().base_dist.log_prob(log_scale) - mean**2 / (2 * (prior.lean_variance or 1))
        trial_density = log_likelihood(mean, slab_width(mean, jnp.exp(log_scale))) + log_prior
        accept = jnp.log(uniform) < trial_density - density
        return (jnp.where(accept, trial, point), jnp.where(accept, trial_density, density)), None

    # The first step goes nowhere. It only finds the density at the start.
    directions = np.array([[0, 0], *[[1, 0], [0, 1]] * steps])
    turns = directions, pool.normal(len(directions)), pool.uniform(len(directions))
    start = jnp.stack([hyper.slab_mean, jnp.log(hyper.slab_scale)]), jnp.array(-jnp.inf)
    (point, _), _ = jax.lax.scan(step, start, turns)
    return hyper._replace(slab_mean=point[0], slab_scale=jnp.exp(point[1]))


def _move_slab_alone(
    pool: RandomPool, prior: GraphPrior, hyper: Hyperparameters, values: Array, in_use: Array
) -> Hyperparameters:
    """Move m and τ, given those `values` ~ StudentT(4, m, σ) that are `in_use`."""
    size = in_use.sum()

    def log_likelihood(mean: jax.Array, width: jax.Array) -> jax.Array:
        kernels = _student_kernel(((values - mean) / width) ** 2)
        return jnp.log(jnp.where(in_use, kernels, 1.0).prod(0)).sum() - size * jnp.log(width)

    return _random_walk(pool, prior, hyper, log_likelihood, lambda scale: (size / scale**2, size), STEPS_ALONE)


def _move_slab_with_values(
    pool: RandomPool, prior: GraphPrior, likelihood: Likelihood, now: Parameters, q: MeanField, units: Array
) -> Parameters:
    """Move m and τ, with every coupling keeping its place in the slab around m times its `units` (S, edge).

    Where the slab is narrower than the data can resolve, it and the couplings would otherwise hold each other fast.
    """
    included = now.coupling != 0
    standardised = (now.coupling - now.hyper.slab_mean * units) / slab_width(now.hyper.slab_mean, now.hyper.slab_scale)

    def follow(mean: Array, width: Array) -> tuple[jax.Array, jax.Array]:
        coupling = included * (mean * units + width * standardised)
        return main_after(likelihood.data, now.main, coupling - now.coupling), coupling

    def log_likelihood(mean: jax.Array, width: jax.Array) -> jax.Array:
        main, coupling = follow(mean, width)
        return likelihood.log_likelihood(main, coupling) - ((main**2 - now.main**2) / prior.main_variance).sum() / 2

    precisions = (included * q.slab.precision * units**2).sum(), STRETCH**-2
    hyper = _random_walk(pool, prior, now.hyper, log_likelihood, lambda _: precisions, STEPS_WITH_VALUES)
    main, coupling = follow(hyper.slab_mean, slab_width(hyper.slab_mean, hyper.slab_scale))
    return now._replace(main=main, coupling=coupling, hyper=hyper)
