"""The factor family: one linear-Gaussian program, and the models that switch its parts on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.models.arrays import Array, places
from multistudy.models.priors import NAMED_PRIORS, FlatPrior, NormalPrior, Prior

MAX_FACTORS = 128
COEFFICIENT_SCALE = 100.0


@dataclass(frozen=True)
class FactorModel:
    """What `FactorRegression` and `MultiStudyFactors` have in common."""

    prior: str | Prior

    noise_prior: ClassVar[tuple[float, float]]  # shape and rate of each noise precision

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Prior) and self.prior not in list(NAMED_PRIORS):
            raise ValueError(f"prior must be a Prior or one of {', '.join(NAMED_PRIORS)}, not {self.prior!r}.")
        for count in self.counts:
            if count is not None and not (isinstance(count, Integral) and 0 <= count <= MAX_FACTORS):
                raise ValueError(f"A factor count is None or a whole number to {MAX_FACTORS}, not {count!r}.")

    @property
    def counts(self) -> tuple[int | None, int | None]:
        """The numbers of shared and of study-specific factors that were asked for."""
        raise NotImplementedError

    @property
    def loading_prior(self) -> Prior:
        return NAMED_PRIORS[self.prior] if isinstance(self.prior, str) else self.prior

    @property
    def flat(self) -> bool:
        return isinstance(self.loading_prior, FlatPrior)

    @property
    def coefficient_prior(self) -> Prior:
        """The prior on study means and covariate effects."""
        return FlatPrior() if self.flat else NormalPrior(COEFFICIENT_SCALE)

    def program(
        self,
        study: Array,
        covariates: Array | None = None,
        x: Array | None = None,
        *,
        variables: int | None = None,
        shared: int | None = None,
        specific: int | Sequence[int] | None = None,
        observed: Array | None = None,
        integrate: bool = False,
        counts: Array | None = None,
    ) -> None:
        """The NumPyro program. For row i of study s:

            x_i = μ_s + Θ v_i + Φ f_i + Λ_s l_i + e_i      f, l ~ N(0, I)      e_ij ~ N(0, 1/τ_sj)

        The sites are `means` μ (S, p), `effects` Θ' (C, p), `loadings` Φ' (factor, p),
        `specific_loadings` (every study's Λ_s' in turn, p), `precision` τ (S, p), `scores` (f, l)
        and `x`, with those of the prior.

        Args:
            study: Each row's study, numbered from 0. It sets shapes, so it can't be traced.
            covariates: v, (n, C).
            x: The data, (n, p). Leave it out to simulate `variables` columns.
            variables: p, when there is no `x`.
            shared: The number of shared factors; by default, the model's.
            specific: The number of each study's own factors, or one number for all.
            observed: Which cells count, (n, p). `x` must still be finite in the others.
            integrate: Whether to integrate out the scores and the spike-and-slab indicators.
            counts: With `integrate`, how many rows each one stands for, (n,).
        """
        variables = variables if x is None else x.shape[1]
        shared = self.counts[0] if shared is None else shared
        specific = self.counts[1] if specific is None else specific
        if variables is None or shared is None or specific is None:
            raise ValueError("The program needs `x` or `variables`, and the number of factors.")
        study = np.asarray(study)
        rows, studies = len(study), int(study.max()) + 1
        covariates = np.zeros((rows, 0)) if covariates is None else covariates
        owner, place = np.nonzero(np.arange(np.max(specific)) < np.broadcast_to(specific, studies)[:, None])

        def weights(name: str, prior: Prior, rank: Array) -> Array:
            if len(rank) == 0:
                return jnp.zeros((0, variables))
            with numpyro.plate(f"{name}_column", len(rank)):
                return prior.sample(name, rank, variables, integrate)

        means = weights("means", self.coefficient_prior, np.zeros(studies, int))
        effects = weights("effects", self.coefficient_prior, np.arange(covariates.shape[1]))
        common = weights("loadings", self.loading_prior, np.arange(shared))
        own = weights("specific_loadings", self.loading_prior, place)
        with numpyro.plate("study", studies):
            positive = dist.ImproperUniform(dist.constraints.positive, (), ())
            noise = positive if self.flat else dist.Gamma(*self.noise_prior)
            precision = numpyro.sample("precision", noise.expand([variables]).to_event(1))

        loadings = jnp.zeros((studies, shared + np.max(specific), variables))
        loadings = loadings.at[:, :shared].set(common).at[owner, shared + place].set(own)
        with numpyro.plate("row", rows), numpyro.handlers.scale(scale=1.0 if counts is None else counts):
            location = means[study] + covariates @ effects
            if integrate and loadings.size and x is not None and observed is None:
                numpyro.factor("x", _by_study(study, x - location, loadings, 1 / precision))
            else:
                _observe(location, loadings[study], 1 / precision[study], x, observed, integrate)


def _by_study(study: np.ndarray, residuals: Array, loadings: Array, noise: Array) -> Array:
    """The log density of complete rows. Laid out as (place, study), they share each study's factorisation."""
    place = places(study)
    table = jnp.zeros((place.max() + 1, *noise.shape)).at[place, study].set(residuals)
    return dist.LowRankMultivariateNormal(jnp.zeros(noise.shape), loadings.mT, noise).log_prob(table)[place, study]


def _observe(
    location: Array, loadings: Array, noise: Array, x: Array | None, observed: Array | None, integrate: bool
) -> None:
    """The sites of each row, given its mean (n, p), loadings (n, factor, p) and noise variances."""
    if observed is not None:
        # A cell with no loadings, centred on its value, with variance 1/2π has density one.
        location = location if x is None else jnp.where(observed, location, x)
        loadings, noise = loadings * observed[:, None], jnp.where(observed, noise, 1 / (2 * math.pi))
    factors = loadings.shape[1]
    if factors and integrate:
        numpyro.sample("x", dist.LowRankMultivariateNormal(location, loadings.mT, noise), obs=x)
        return
    if factors:
        scores = numpyro.sample("scores", dist.Normal().expand([factors]).to_event(1))
        location += jnp.einsum("nk,nkp->np", scores, loadings)
    numpyro.sample("x", dist.Normal(location, jnp.sqrt(noise)).to_event(1), obs=x)


@dataclass(frozen=True)
class FactorRegression(FactorModel):
    """Sparse factors common to all batches, with covariates and each batch's own means and noise.

        x_i = μ_s + Θ v_i + Φ f_i + e_i

    After Avalos-Pacheco, Rossell and Savage (2022), Bayesian Analysis 17:33. If batches differ in
    their correlations too, use `MultiStudyFactors`.

    Args:
        prior: "mom", "normal", "laplace", "laplace-mom", "mgp", "flat", or a `Prior`.
        factors: None learns the number. A number is an upper bound, but exact under "flat".
    """

    prior: str | Prior = "mom"
    factors: int | None = None

    noise_prior = (0.5, 0.5)

    @property
    def counts(self) -> tuple[int | None, int | None]:
        return self.factors, 0


@dataclass(frozen=True)
class MultiStudyFactors(FactorModel):
    """Factors that all studies share, each study's own factors, and covariates.

        x_i = μ_s + Θ v_i + Φ f_i + Λ_s l_i + e_i

    After De Vito et al. (2019, 2021), and De Vito and Avalos-Pacheco (arXiv 2304.13077).

    Args:
        prior: As for `FactorRegression`.
        shared: The number of shared factors. None learns it; a number is an upper bound, but
            exact under "flat".
        specific: The same, for the number of factors that each study has to itself.
    """

    prior: str | Prior = "mgp"
    shared: int | None = None
    specific: int | None = None

    noise_prior = (1.0, 0.3)

    @property
    def counts(self) -> tuple[int | None, int | None]:
        return self.shared, self.specific
