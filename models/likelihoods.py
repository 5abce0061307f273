"""Likelihoods: the distribution of each cell of a factor model, given its linear predictor."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array
from multistudy.models.distributions.intervals import FAR, OrderedProbit

LARGEST_LOG_MEAN = 35.0  # of a count


class Likelihood(ABC):
    """The distribution of the cells, and the prior of its own parameters."""

    @abstractmethod
    def sample_parameters(self, studies: int, variables: int) -> dict[str, Array]:
        """Declare the likelihood's own sites, and return their values by name."""

    @abstractmethod
    def distribution(self, predictor: Array, parameters: dict[str, Array], study: Array) -> dist.Distribution:
        """The distribution of independent cells (n, p), given their linear `predictor` and each row's `study`."""


@dataclass(frozen=True)
class NormalLikelihood(Likelihood):
    """Normal noise, with its own precision in each study and variable.

        x_ij ~ N(η_ij, 1/τ_sj)      τ_sj ~ Gamma(shape, rate)

    Parameters
    ----------
    precision_prior : (float, float) or None
        The shape and rate of the site `precision`. None is a flat prior, for maximum likelihood.
    """

    precision_prior: tuple[float, float] | None

    def sample_parameters(self, studies: int, variables: int) -> dict[str, Array]:
        """Declare the site `precision`, (S, p)."""
        if self.precision_prior is None:
            prior = dist.ImproperUniform(dist.constraints.positive, (), ())
        else:
            prior = dist.Gamma(*self.precision_prior)
        with numpyro.plate("study", studies):
            return {"precision": numpyro.sample("precision", prior.expand([variables]).to_event(1))}

    def distribution(self, predictor: Array, parameters: dict[str, Array], study: Array) -> dist.Distribution:
        """Normal cells whose mean is the `predictor`."""
        return dist.Normal(predictor, (parameters["precision"] ** -0.5)[study])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CountLikelihood(Likelihood):
    """Negative binomial counts, whose dispersions φ scatter about a trend that a fit learns from all the variables.

        E x_ij = exp(scale_j η_ij)      Var x_ij = E x_ij + φ_sj (E x_ij)²
        log φ_sj = d_j + level_s        d_j ~ N(trend_j, width²)

    The offset in η has each row's depth. On the scale of η, φ acts like a noise variance: `precision` is scale² / φ.

    Parameters
    ----------
    scale : array (p,)
        What one unit of the linear predictor is in the logarithm of the mean.
    trend, width : array (p,), and a number
        The prior mean and standard deviation of the site `log_dispersion`, d.
    level : array (S, 1)
        What each study adds to all its log dispersions.
    """

    scale: Array
    trend: Array
    width: Array
    level: Array

    @classmethod
    def wide(cls, studies: int, scale: Array) -> Self:
        """A prior for variables of this `scale`, before anything is known of their dispersions."""
        return cls(scale, np.full(len(scale), math.log(0.1)), np.ones(()), np.zeros((studies, 1)))

    def sample_parameters(self, studies: int, variables: int) -> dict[str, Array]:
        """Declare the site `log_dispersion`, (p,), and the `precision` (S, p) that follows from it."""
        own = numpyro.sample("log_dispersion", dist.Normal(self.trend, self.width).to_event(1))
        return {"precision": numpyro.deterministic("precision", self.scale**2 * jnp.exp(-own - self.level))}

    def distribution(self, predictor: Array, parameters: dict[str, Array], study: Array) -> dist.Distribution:
        """Negative binomial cells whose log mean is the `predictor` times the scale."""
        size = (parameters["precision"] / self.scale**2)[study]
        log_mean = jnp.minimum(self.scale * predictor, LARGEST_LOG_MEAN)
        return dist.GammaPoisson(size, size * jnp.exp(-log_mean))

    @property
    def free_parameters(self) -> int:
        """The number of dispersions and levels, as AIC and BIC count them."""
        return len(self.trend) + len(self.level) - 1

    def of_variables(self, columns: np.ndarray) -> Self:
        """The likelihood of some of the variables."""
        return replace(self, scale=self.scale[columns], trend=self.trend[columns])

    def for_a_new_study(self) -> Self:
        """The likelihood of one further study, whose level is not known yet."""
        return replace(self, level=np.zeros((1, 1)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OrdinalLikelihood(Likelihood):
    """The ordered probit: an answer is the number of its item's thresholds that a latent Normal value exceeds.

        x_ij = #{l : z_ij > c_jl}      z_ij ~ N(η_ij, 1/τ_j)

    Answers show neither the origin nor the scale of z. So τ is a constant, as is each item's threshold nearest zero.
    Each gap between thresholds is that in `thresholds` times the exponential of a standard Normal site.

    Parameters
    ----------
    thresholds : array (p, L − 1)
        Rising values. An item with fewer than L levels ends in thresholds of `FAR`.
    precision : array (p,)
        τ.
    """

    thresholds: Array
    precision: Array

    @classmethod
    def binary(cls, variables: int) -> Self:
        """Items with two levels, a threshold of zero and unit noise."""
        return cls(np.zeros((variables, 1)), np.ones(variables))

    def sample_parameters(self, studies: int, variables: int) -> dict[str, Array]:
        """Declare the site `log_gap_ratio`, (p, L − 2), and the `thresholds` and `precision` (S, p)."""
        log_ratio = jnp.zeros(self.thresholds[:, 1:].shape)
        if log_ratio.size:
            log_ratio = numpyro.sample("log_gap_ratio", dist.Normal(log_ratio).to_event(2))
        precision = jnp.broadcast_to(self.precision, (studies, variables))
        return {
            "thresholds": numpyro.deterministic("thresholds", self.thresholds_at(log_ratio)),
            "precision": numpyro.deterministic("precision", precision),
        }

    def thresholds_at(self, log_gap_ratio: Array) -> Array:
        """The thresholds, with their gaps multiplied by the exponentials of `log_gap_ratio` (p, L − 2)."""
        centre = jnp.asarray(self.thresholds)
        if not log_gap_ratio.size:
            return centre
        gaps = jnp.where(centre[:, 1:] < FAR, jnp.diff(centre), 0.0)
        moves = jnp.cumulative_sum(gaps * jnp.expm1(log_gap_ratio), axis=1, include_initial=True)
        moves -= jnp.take_along_axis(moves, abs(centre).argmin(1, keepdims=True), 1)
        return jnp.where(centre < FAR, centre + moves, FAR)

    def distribution(self, predictor: Array, parameters: dict[str, Array], study: Array) -> dist.Distribution:
        """Answers, numbered from 0, whose latent values have the `predictor` as their mean."""
        return OrderedProbit(predictor, (parameters["precision"] ** -0.5)[study], parameters["thresholds"])

    @property
    def free_parameters(self) -> int:
        """The number of gaps between thresholds, as AIC and BIC count them."""
        return int((self.thresholds[:, 1:] < FAR).sum())

    def of_variables(self, columns: np.ndarray) -> Self:
        """The likelihood of some of the variables."""
        return replace(self, thresholds=self.thresholds[columns], precision=self.precision[columns])

    def for_a_new_study(self) -> Self:
        """The likelihood of one further study, which is the same."""
        return self


Constants = CountLikelihood | OrdinalLikelihood | None  # what a fit learns of its likelihood. The Normal needs nothing.
