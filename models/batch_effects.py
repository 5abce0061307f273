"""How a study (or batch) scales the signal and the noise: the part of the factor models that `plain=True` leaves out.

    x_ij = μ_sj + g_sj (a_s Θ_j v_i + Φ_j f_i) + Λ_sj l_i + e_ij

    f_i ~ N(0, c_s Ω_s⁻¹)      Ω_s ~ Wishart(ν, I/ν)      e_ij ~ N(0, g_sj² b_s r_sj / τ_j)

g is a study's gain for one variable, and r the further ratio of its noise. The levels a, b and c are its overall
scale in the covariates' effects, the noise and the factors, and Ω gives it its own variance along each factor.

The logarithms of g, r, a, b and c are Normal about zero. They average to zero over the studies, so Θ, Φ and τ
describe an average study. The priors' widths are estimated from the data, and are narrow where studies are alike.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array

DEVIATIONS = ("log_gain", "log_noise", "effect_level", "noise_level", "factor_level")
RIGID = 1e5  # rows, which keep Ω at I


class BatchPrior(NamedTuple):
    """The constants of the batch effects' prior. The first five are the standard deviations of the sites so named."""

    log_gain: Any
    log_noise: Any
    effect_level: Any
    noise_level: Any
    factor_level: Any
    factor_rows: Any  # ν less the number of factors: how many rows the prior on Ω is worth
    shares: Array  # (S, 1): each study's weight in the average. All zero leaves the deviations free.
    slope: Array  # (C, p): effects that were taken out of the data before the fit, and which the gains scale too

    @classmethod
    def wide(cls, sizes: np.ndarray, slope: np.ndarray) -> Self:
        """A prior that lets the data speak, for studies of these `sizes`. Only Ω stays near I."""
        widths = np.array([0.3, 0.5, 1.0, 1.0, 1.0, RIGID])
        return cls._make([*widths, (sizes / sizes.sum())[:, None], slope])


class BatchEffects(NamedTuple):
    """Values of the sites, as NumPy or JAX arrays. Draws add leading axes."""

    log_gain: Array  # (S, p): log g
    log_noise: Array  # (S, p): log r
    effect_level: Array  # (S, 1): log a
    noise_level: Array  # (S, 1): log b
    factor_level: Array  # (S, 1): log c
    factor_precision: Array  # (S, K, K): Ω
    variable_precision: Array  # (p,): τ

    @classmethod
    def of(cls, sites: Mapping[str, Array]) -> Self | None:
        """The batch effects among some `sites`, if they have any."""
        return cls(*(sites[name] for name in cls._fields)) if "log_gain" in sites else None

    def of_study(self, study: Any) -> Self:
        """The values of one study, which keep a study axis of length one."""
        deviations = {name: getattr(self, name)[..., study, None, :] for name in DEVIATIONS}
        return self._replace(**deviations, factor_precision=self.factor_precision[..., study, None, :, :])

    def _exp(self, values: Array) -> Array:
        return self.log_gain.__array_namespace__().exp(values)

    @property
    def gain(self) -> Array:
        """g, (S, p)."""
        return self._exp(self.log_gain)

    @property
    def effect_gain(self) -> Array:
        """g a, (S, p)."""
        return self._exp(self.log_gain + self.effect_level)

    @property
    def relative_precision(self) -> Array:
        """1 / (g² b r): each study's noise precision over τ, (S, p)."""
        return self._exp(-2 * self.log_gain - self.noise_level - self.log_noise)

    @property
    def precision(self) -> Array:
        """The precision of the noise e, (S, p)."""
        return self.variable_precision[..., None, :] * self.relative_precision

    @property
    def score_precision(self) -> Array:
        """Ω / c: the precision of each study's shared scores, (S, K, K)."""
        return self.factor_precision * self._exp(-self.factor_level)[..., None]


def balanced(values: Array, shares: Array) -> Array:
    """The nearest `values` (…, S, m) whose average over the studies, weighted by `shares`, is zero."""
    return values - shares * (shares * values).sum(-2, keepdims=True) / (shares**2).sum().clip(1e-30)


def sample_batch_effects(prior: BatchPrior, factors: int, precision_prior: tuple[float, float]) -> BatchEffects:
    """Declare the sites of the batch effects, for a model with so many shared `factors`."""
    studies = len(prior.shares)
    variables = prior.slope.shape[1]

    def deviations(name: str, columns: int) -> Array:
        values = numpyro.sample(name, dist.Normal(0.0, getattr(prior, name)).expand([studies, columns]).to_event(2))
        return balanced(values, prior.shares)

    factor_precision: Array = jnp.zeros((studies, 0, 0))
    if factors:
        freedom = prior.factor_rows + factors
        wishart = dist.Wishart(freedom, scale_tril=jnp.eye(factors) / jnp.sqrt(freedom))
        factor_precision = numpyro.sample("factor_precision", wishart.expand([studies]).to_event(1))
    noise = dist.Gamma(*precision_prior).expand([variables]).to_event(1)
    return BatchEffects(
        log_gain=deviations("log_gain", variables),
        log_noise=deviations("log_noise", variables),
        effect_level=deviations("effect_level", 1),
        noise_level=deviations("noise_level", 1),
        factor_level=deviations("factor_level", 1),
        factor_precision=factor_precision,
        variable_precision=numpyro.sample("variable_precision", noise),
    )


class StudyScales(NamedTuple):
    """What the programs need of each study: the batch effects or, in a plain model, only its noise."""

    noise: dict[str, Array]  # the likelihood's parameters
    batch: BatchEffects | None = None
    slope: Array | float = 0.0

    def effect_of(self, covariates: Array, effects: Array, study: Array) -> Array:
        """The covariates' part of each row, (n, p), less what was taken out of the data before."""
        if self.batch is None:
            return covariates @ effects
        return self.batch.effect_gain[study] * (covariates @ (effects + self.slope)) - jnp.matmul(
            covariates, self.slope
        )

    def gain(self, study: Array) -> Array | float:
        """What each row's shared factors are multiplied by, (n, p)."""
        return 1.0 if self.batch is None else self.batch.gain[study]

    def standard_loadings(self, shared: Array) -> Array:
        """Each study's loadings (S, K, p) on standard Normal scores, or the `shared` ones if all are alike."""
        if self.batch is None or not len(shared):
            return shared
        root = jnp.linalg.cholesky(self.batch.score_precision)
        return jnp.linalg.solve(root, shared * self.batch.gain[:, None])
