"""The updates of the spike-and-slab priors, the MOM prior among them.

The hyperparameters are each column's "inclusion_probability" ζ and "slab_precision" 1/λ1, (G, K).
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import ndtr

from multistudy.inference.conjugate import Beta, Gamma
from multistudy.inference.factor.updates.base import Column, Hyperparameters, NaturalParameters, PriorUpdates, register
from multistudy.inference.factor.updates.tilted import Tilted, TiltedMoments, normals_needed, tilt
from multistudy.models.arrays import Array
from multistudy.models.distributions.spike_slab import SpikeAndSlab, mixture_moments
from multistudy.models.priors.spike_slab import SpikeSlabPrior


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SpikeSlabConditional:
    """One loading's prior given its column's hyperparameters: the two components' log weights, and λ1."""

    log_spike_weight: Array
    log_slab_weight: Array
    slab_dispersion: Array
    prior: SpikeSlabPrior = field(metadata={"static": True})

    def map_update(self, likelihood: NaturalParameters, previous: Array) -> Column:
        """EM's update. Under the Normal MOM slab it is that of Avalos-Pacheco, Rossell and Savage (2022).

        The E-step takes g = P(γ = 1) = ζ slab(φ) / (ζ slab(φ) + (1 − ζ) spike(φ)) at the `previous` value.
        The M-step maximises

            bφ − aφ²/2 − t T(φ) + 2g log|φ|      t = (1 − g)/λ0 + g/λ1

        where T is φ²/2 or |φ|, and only a MOM slab has the last term. The maximum has the sign of b,
        and its size is the positive root of curvature · |φ|² − slope · |φ| − repulsion. For the Normal MOM slab:

            φ = (b + sign(b) √(b² + 8(a + t)g)) / 2(a + t)
        """
        a, b = likelihood
        family = self.prior.slab_family
        variables = b.shape[-1]
        mixture = self.prior.mixture(jnp.exp(self.log_slab_weight), self.slab_dispersion, variables)
        inclusion = mixture.inclusion(previous)

        shrinkage = (1 - inclusion) / self.prior.spike_dispersion(variables) + inclusion / self.slab_dispersion
        curvature = a + 1e-12 if family.laplace else a + shrinkage
        slope = jnp.abs(b) - shrinkage if family.laplace else jnp.abs(b)
        repulsion = 2 * inclusion * family.moment
        discriminant_root = jnp.sqrt(slope**2 + 4 * curvature * repulsion) + 1e-100
        # The two forms of the root are equal. Each is free of cancellation on its own side.
        size = jnp.where(
            slope > 0, (discriminant_root + slope) / (2 * curvature), 2 * repulsion / (discriminant_root - slope)
        )
        mode = jnp.where(jnp.where(b == 0, previous, b) < 0, -size, size)

        statistic = inclusion * family.statistic(mode)
        neg_log_prior = -mixture.log_prob(previous).sum(-1)
        sensitivity = size / discriminant_root  # dφ/db
        return Column(mode, jnp.zeros_like(mode), sensitivity, inclusion, statistic, neg_log_prior)

    def cavi_update(self, likelihood: NaturalParameters) -> Column:
        """The joint factor of a loading and its indicator. Updated apart, neither would ever move."""
        spike, slab, log_odds = self._components(likelihood)
        inclusion = jax.nn.sigmoid(log_odds)
        mean, variance = mixture_moments(inclusion, spike, slab)

        # This is softplus(log_odds), for which XLA takes five times as long.
        softplus = log_odds.clip(0) - jnp.log(0.5 + abs(inclusion - 0.5))
        log_evidence = self.log_spike_weight + spike.log_evidence + softplus
        expected_log_likelihood = likelihood.information * mean - likelihood.precision * (mean**2 + variance) / 2
        kl_divergence = (expected_log_likelihood - log_evidence).sum(-1)
        return Column(mean, variance, variance, inclusion, inclusion * slab.statistic, kl_divergence)

    def gibbs_update(self, likelihood: NaturalParameters, normals: Array) -> Column:
        """Draw the indicator with the loading integrated out, and then the loading."""
        _, _, log_odds = self._components(likelihood)
        included = ndtr(normals[0]) < jax.nn.sigmoid(log_odds)
        spike, slab = self._distributions(likelihood)
        value = jnp.where(included, slab.from_normals(normals[1:]), spike.from_normals(normals[1:]))
        return Column.drawn(value, included * 1.0, included * self.prior.slab_family.statistic(value))

    @property
    def normals_needed(self) -> int:
        """One number for the indicator, and those that the slab needs."""
        return 1 + normals_needed(self.prior.slab_family)

    def guide(self, name: str, likelihood: NaturalParameters) -> Array:
        """Declare the indicators and the loadings."""
        _, _, log_odds = self._components(likelihood)
        included = numpyro.sample(f"{name}_included", dist.Bernoulli(logits=log_odds).to_event(1))
        return numpyro.sample(name, SpikeAndSlab(included, *self._distributions(likelihood)).to_event(1))

    def log_prob(self, weights: Array, included: Array) -> Array:
        """The log density of a column's `weights`, each under its own component."""
        mixture = self.prior.mixture(included, self.slab_dispersion, weights.shape[-1])
        return jnp.where(included, mixture.slab.log_prob(weights), mixture.spike.log_prob(weights)).sum(-1)

    def normal_precision(self, included: Array) -> Array:
        """The inverse variance of each loading's component."""
        return 1 / self.prior.mixture(included, self.slab_dispersion, included.shape[-1]).variance

    def _components(self, likelihood: NaturalParameters) -> tuple[TiltedMoments, TiltedMoments, Array]:
        """The spike and the slab times the likelihood, and the slab's posterior log odds."""
        spike_dispersion = self.prior.spike_dispersion(likelihood.information.shape[-1])
        spike = tilt(self.prior.spike_family, spike_dispersion, likelihood)
        slab = tilt(self.prior.slab_family, self.slab_dispersion, likelihood)
        return spike, slab, self.log_slab_weight + slab.log_evidence - self.log_spike_weight - spike.log_evidence

    def _distributions(self, likelihood: NaturalParameters) -> tuple[Tilted, Tilted]:
        spike_dispersion = self.prior.spike_dispersion(likelihood.information.shape[-1])
        spike = Tilted(self.prior.spike_family, spike_dispersion, likelihood)
        return spike, Tilted(self.prior.slab_family, self.slab_dispersion, likelihood)


@register(SpikeSlabPrior)
class SpikeSlabUpdates(PriorUpdates):
    """The updates of a `SpikeSlabPrior`. A column's statistic is E γ T(φ)."""

    prior: SpikeSlabPrior

    def conditional(self, hyper: Hyperparameters, active: Array) -> SpikeSlabConditional:
        """The mixture with weights exp E log(1 − ζ) and exp E log ζ."""
        log_slab, log_spike = hyper["inclusion_probability"].expected_logs
        dispersion = jnp.full(active.shape, self.prior.slab_dispersion)
        if self.prior.learn_slab:
            precision = hyper["slab_precision"]
            dispersion = 1 / jnp.asarray(precision.mean)
            # The slab's constant has E log(1/λ1), where its density at E(1/λ1) would have log E(1/λ1).
            log_slab += self.prior.slab_family.power * (precision.expected_log + jnp.log(dispersion))
        return SpikeSlabConditional(log_spike[..., None], log_slab[..., None], dispersion[..., None], self.prior)

    def _factors(self, inclusion: Array, statistic: Array) -> Hyperparameters:
        """The conjugate updates of ζ and 1/λ1."""
        _, columns, variables = inclusion.shape
        selected = inclusion.sum(-1)
        successes, failures = self.prior.inclusion_prior(np.arange(columns))
        shape, rate = self.prior.slab_precision_prior
        return {
            "inclusion_probability": Beta(successes + selected, failures + (variables - selected)),
            "slab_precision": Gamma(shape + self.prior.slab_family.power * selected, rate + statistic.sum(-1)),
        }

    def init(self, weights: Array, error: Array) -> Hyperparameters:
        """As if the weights beyond two standard errors were in the slab."""
        clear = weights**2 > 4 * error
        return self._factors(clear, clear * self.prior.slab_family.statistic(weights))

    def update(self, hyper: Hyperparameters, columns: Column, active: Array) -> Hyperparameters:
        """ζ counts the loadings in the slab, and λ1 follows their size."""
        return self._factors(columns.inclusion, columns.statistic)

    def kl_divergence(self, hyper: Hyperparameters, active: Array) -> Array:
        """That of each column's ζ and, if it is learned, of its 1/λ1."""
        order = np.arange(active.shape[-1])
        divergence = hyper["inclusion_probability"].kl_divergence(*self.prior.inclusion_prior(order))
        if self.prior.learn_slab:
            divergence += hyper["slab_precision"].kl_divergence(*self.prior.slab_precision_prior)
        return divergence

    def sites(self, name: str, hyper: Hyperparameters) -> Hyperparameters:
        """A slab that is not learned has no site."""
        keys = hyper if self.prior.learn_slab else ["inclusion_probability"]
        return super().sites(name, {key: hyper[key] for key in keys})

    def scale_gradient_change(self, before: Hyperparameters, after: Hyperparameters, columns: Column) -> Array | None:
        """The change in Σ_j γ T(φ) / λ1, times the degree of T."""
        if not self.prior.learn_slab:
            return None
        change = after["slab_precision"].mean - before["slab_precision"].mean
        return self.prior.slab_family.degree * change * columns.statistic.sum(-1)

    def rescale(self, hyper: Hyperparameters, factor: Array) -> Hyperparameters:
        """Widen each slab with its column."""
        shape, rate = hyper["slab_precision"]
        return hyper | {"slab_precision": Gamma(shape, rate * factor**self.prior.slab_family.degree)}
