"""The factor models: one generative program, and the two models that switch its parts on."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import ClassVar, Self

import numpy as np
import numpyro

from multistudy.models.arrays import Array
from multistudy.models.base import Model
from multistudy.models.batch_effects import BatchPrior, StudyScales, sample_batch_effects
from multistudy.models.distributions.intervals import CensoredNormal
from multistudy.models.factor_marginal import observe_marginally
from multistudy.models.likelihoods import CountLikelihood, Likelihood, NormalLikelihood, OrdinalLikelihood
from multistudy.models.priors.base import Prior, require_hashable
from multistudy.models.priors.gamma_process import GammaProcessPrior
from multistudy.models.priors.normal import FlatPrior, NormalPrior
from multistudy.models.priors.scores import ScorePrior, StandardScores, StudyScores
from multistudy.models.priors.spike_slab import SLABS, SpikeSlabPrior
from multistudy.models.structure import Structure

MAX_FACTORS = 128
COEFFICIENT_SCALE = 100.0
LINK_SCALE = 5.0  # in its place for counts and answers, where a study with only zeros has no finite estimate
NAMED_PRIORS: dict[str, Prior] = {
    **{kind: SpikeSlabPrior(kind) for kind in SLABS},
    "mgp": GammaProcessPrior(),
    "flat": FlatPrior(),
}


@dataclass(frozen=True)
class FactorModel(Model):
    """What `FactorRegression` and `MultiStudyFactors` have in common. For row i of study s:

        x_i = μ_s + Θ v_i + Φ f_i + Λ_s l_i + e_i      f, l ~ N(0, I)      e_ij ~ N(0, 1/τ_sj)

    That is the plain model. By default each study also has gains and its own variances along the factors, and the
    studies pool what they know of the noise: see `batch_effects.py`, whose sites then take the place of `precision`.

    The programs have these sites, and those of the loadings' prior:

    ====================  ===========================  ======================
    Site                  Symbol                       Shape
    ====================  ===========================  ======================
    `means`               μ                            (S, p)
    `effects`             Θ'                           (C, p)
    `loadings`            Φ'                           (shared factor, p)
    `specific_loadings`   every study's Λ_s' in turn   (specific factor, p)
    `precision`           τ                            (S, p)
    `scores`              (f, l)                       (n, score)
    `x`                   x                            (n, p)
    ====================  ===========================  ======================
    """

    prior: str | Prior
    plain: bool = field(default=False, kw_only=True)
    composition: str = field(default="same", kw_only=True)
    oblique: bool = field(default=False, kw_only=True)
    likelihood: str = field(default="normal", kw_only=True)

    noise_prior: ClassVar[tuple[float, float]]  # the shape and rate of each noise precision

    def program(
        self,
        structure: Structure,
        study: Array,
        covariates: Array,
        x: Array | None = None,
        observed: Array | None = None,
        weight: Array | None = None,
        offset: Array | None = None,
        batch_prior: BatchPrior | None = None,
        dense: bool = False,
        *,
        censored: Array | None = None,
        likelihood: Likelihood | None = None,
        marginal: bool = False,
    ) -> None:
        """The generative NumPyro program.

        Parameters
        ----------
        structure : Structure
            The numbers of variables and of factors.
        study, covariates : arrays (n,) and (n, C)
            Each row's study, numbered from 0, and its covariates v.
        x, observed : arrays (n, p), optional
            The data, and which cells count. Without `x`, the program simulates it.
        weight, offset : arrays (n,) and (n, p), optional
            How many rows each one stands for, and a known part of the linear predictor.
        batch_prior : BatchPrior, optional
            The widths of the batch effects' prior, which a fit learns. By default they are wide.
        dense : bool, default False
            Whether the loadings have the prior of `with_dense_prior`, as they do in a fit that found a background.
        censored : array (n, p), optional
            Which cells of `x` hold a detection limit, below which their values lie.
        likelihood : Likelihood, optional
            For counts and ordinal answers: the likelihood, with the constants that a fit learns.
        marginal : bool, default False
            Whether to sum out any spike-and-slab indicators, as NUTS needs.
        """
        # The priors
        p = structure.variables
        means = self.coefficient_prior.sample_columns("means", np.arange(structure.studies), p)
        effects = self.coefficient_prior.sample_columns("effects", np.arange(covariates.shape[1]), p)
        loading_prior = (self.with_dense_prior() if dense else self).loading_prior
        shared = loading_prior.sample_columns("loadings", np.arange(structure.shared), p, marginal)
        specific = loading_prior.sample_columns("specific_loadings", structure.specific_order, p, marginal)
        likelihood = likelihood or self._default_likelihood(structure)
        scales = self._sample_scales(structure, covariates.shape[1], batch_prior, likelihood)

        with numpyro.handlers.scale(scale=1.0 if weight is None else weight):
            # The latent variables: each row's scores on the factors that its study has
            scores = structure.on_all_factors(self._score_prior(scales).sample(structure, study), study)

            # The likelihood
            predictor = (
                means[study] + scales.effect_of(covariates, effects, study) + (0.0 if offset is None else offset)
            )
            predictor += scales.gain(study) * (scores[:, : len(shared)] @ shared) + scores[:, len(shared) :] @ specific
            cells = likelihood.distribution(predictor, scales.noise, study)
            if censored is not None:
                cells = CensoredNormal(cells.loc, cells.scale, censored)
            with numpyro.plate("row", len(study)):
                numpyro.sample("x", cells.mask(True if observed is None else observed).to_event(1), obs=x)

    def marginal_program(
        self,
        structure: Structure,
        study: np.ndarray,
        covariates: Array,
        x: Array,
        observed: Array | None = None,
        weight: Array | None = None,
        offset: Array | None = None,
        batch_prior: BatchPrior | None = None,
    ) -> None:
        """The program with the scores and any spike-and-slab indicators integrated out, which NUTS samples.

        It takes the arguments of `program`. Here `x` is needed, and `study` sets shapes, so it can't be traced.
        """
        p = structure.variables
        means = self.coefficient_prior.sample_columns("means", np.arange(structure.studies), p)
        effects = self.coefficient_prior.sample_columns("effects", np.arange(covariates.shape[1]), p)
        shared = self.loading_prior.sample_columns("loadings", np.arange(structure.shared), p, marginal=True)
        specific = self.loading_prior.sample_columns("specific_loadings", structure.specific_order, p, marginal=True)
        scales = self._sample_scales(structure, covariates.shape[1], batch_prior, self.cell_likelihood)

        residuals = (
            x - means[study] - scales.effect_of(covariates, effects, study) - (0.0 if offset is None else offset)
        )
        shared = scales.standard_loadings(shared)
        with numpyro.handlers.scale(scale=1.0 if weight is None else weight):
            observe_marginally(structure, study, residuals, observed, shared, specific, 1 / scales.noise["precision"])

    def _sample_scales(
        self, structure: Structure, terms: int, prior: BatchPrior | None, likelihood: Likelihood
    ) -> StudyScales:
        """Declare the batch effects or, if the model has none, each study's own noise."""
        if not self.has_batch_effects(structure.studies):
            return StudyScales(likelihood.sample_parameters(structure.studies, structure.variables))
        if prior is None:
            prior = BatchPrior.wide(np.ones(structure.studies), np.zeros((terms, structure.variables)))
        batch = sample_batch_effects(prior, structure.shared, self.noise_prior)
        return StudyScales({"precision": numpyro.deterministic("precision", batch.precision)}, batch, prior.slope)

    def _default_likelihood(self, structure: Structure) -> Likelihood:
        if self.likelihood == "counts":
            return CountLikelihood.wide(structure.studies, np.ones(structure.variables))
        return self.cell_likelihood if self.is_normal else OrdinalLikelihood.binary(structure.variables)

    def _score_prior(self, scales: StudyScales) -> ScorePrior:
        return StandardScores() if scales.batch is None else StudyScores(scales.batch.score_precision)

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Prior) and self.prior not in list(NAMED_PRIORS):
            raise ValueError(f"prior must be a Prior object or one of {', '.join(NAMED_PRIORS)}, not {self.prior!r}.")
        require_hashable(self.loading_prior)
        for rank in self.ranks:
            if rank is not None and not (isinstance(rank, Integral) and 0 <= rank <= MAX_FACTORS):
                raise ValueError(f"A factor count is None or a whole number to {MAX_FACTORS}, not {rank!r}.")
        if self.composition not in ("same", "differs"):
            raise ValueError(f"composition must be 'same' or 'differs', not {self.composition!r}.")
        if self.oblique and self.loading_prior.sparse:
            raise ValueError("oblique=True needs a dense prior. Sparse ones learn correlations unless they are plain.")
        if self.likelihood not in ("normal", "counts", "ordinal"):
            raise ValueError(f"likelihood must be 'normal', 'counts' or 'ordinal', not {self.likelihood!r}.")
        if self.composition == "differs" and not self.is_normal:
            raise ValueError(f"composition='differs' can't go with likelihood={self.likelihood!r}.")
        if self.composition == "differs" and self.is_plain:
            raise ValueError("composition='differs' can't go with plain=True, the flat prior or a published one.")

    @property
    @abstractmethod
    def ranks(self) -> tuple[int | None, int | None]:
        """The numbers of shared and of study-specific factors that were asked for. None is learned."""

    @property
    def fitted_ranks(self) -> tuple[int | None, int | None]:
        """The `ranks` that bound the fit itself, background included."""
        return self.ranks

    def with_dense_prior(self) -> Self:
        """The model under the gamma process prior, which suits weak or correlated factors better than a sparse one."""
        return replace(self, prior="mgp")

    @property
    def loading_prior(self) -> Prior:
        """The prior on the shared and the specific loadings."""
        return NAMED_PRIORS[self.prior] if isinstance(self.prior, str) else self.prior

    @property
    def flat(self) -> bool:
        """Whether no parameter has a prior, so that the mode is the maximum likelihood estimate."""
        return isinstance(self.loading_prior, FlatPrior)

    @property
    def is_plain(self) -> bool:
        """Whether every extension is off: by request, or under the flat prior or one with its published constants."""
        return self.plain or self.flat or self.loading_prior.is_published

    @property
    def is_normal(self) -> bool:
        """Whether the cells are Normal about their linear predictor."""
        return self.likelihood == "normal"

    def has_batch_effects(self, studies: int) -> bool:
        """Whether so many `studies` get gains, their own variances along the factors, and pooled noise."""
        return studies > 1 and self.is_normal and not self.is_plain

    @property
    def coefficient_prior(self) -> Prior:
        """The prior on the study means and the covariates' effects."""
        return FlatPrior() if self.flat else NormalPrior(COEFFICIENT_SCALE if self.is_normal else LINK_SCALE)

    @property
    def cell_likelihood(self) -> NormalLikelihood:
        """The distribution of a Normal cell about its linear predictor."""
        return NormalLikelihood(None if self.flat else self.noise_prior)


@dataclass(frozen=True)
class FactorRegression(FactorModel):
    """Sparse factors common to all batches, with covariates and each batch's own means and noise.

        x_i = μ_s + Θ v_i + Φ f_i + e_i

    After Avalos-Pacheco, Rossell and Savage (2022), Bayesian Analysis 17:33. If batches differ in
    their correlations too, use `MultiStudyFactors`.

    Parameters
    ----------
    prior : str or Prior
        The prior on the loadings: "mom", "normal", "laplace", "laplace-mom", "mgp", "flat", or an object.
    factors : int, optional
        An upper bound on the number of factors, background included, or the exact number under "flat".
        None learns it.
    plain : bool, default False
        Whether to fit the published model: no gains, factor variances, pooled noise, outliers or background.
        "flat" and the priors' `published` presets imply it.
    composition : {"same", "differs"}, default "same"
        Whether the studies sample one population. If they don't, correction keeps each study's means and variances
        along the shared factors.
    oblique : bool, default False
        Under a dense prior, whether to rotate the named factors so that they may correlate.
    likelihood : {"normal", "counts", "ordinal"}, default "normal"
        The cells' distribution: Normal, negative binomial with each row's depth, or an ordered probit.

    Examples
    --------
    Simulate six rows of two batches from the model:

    >>> from numpyro import handlers
    >>> structure = Structure(variables=4, shared=2, specific=(0, 0))
    >>> program = handlers.seed(FactorRegression().program, rng_seed=0)
    >>> sites = handlers.trace(program).get_trace(structure, study=np.arange(6) % 2, covariates=np.zeros((6, 0)))
    >>> sites["loadings"]["value"].shape, sites["x"]["value"].shape
    ((2, 4), (6, 4))
    """

    prior: str | Prior = "mom"
    factors: int | None = None

    noise_prior = (0.5, 0.5)

    @property
    def ranks(self) -> tuple[int | None, int | None]:
        """The number of `factors`, and no specific ones."""
        return self.factors, 0


@dataclass(frozen=True)
class MultiStudyFactors(FactorModel):
    """Factors that all studies share, each study's own factors, and covariates.

        x_i = μ_s + Θ v_i + Φ f_i + Λ_s l_i + e_i

    After De Vito et al. (2019, 2021), and De Vito and Avalos-Pacheco (arXiv 2304.13077).

    Parameters
    ----------
    prior : str or Prior
        The prior on the loadings: "mgp", "mom", "normal", "laplace", "laplace-mom", "flat", or an object.
    shared : int, optional
        An upper bound on the number of named shared factors, which are then the broadest patterns. In a plain model
        it bounds the fit, and under "flat" it is the exact number. None learns it.
    specific : int, optional
        An upper bound on the number of each study's own factors, or the exact number under "flat".
        None learns it.
    plain : bool, default False
        Whether to fit the published model: no gains, factor variances, pooled noise, outliers or background.
        "flat" and the priors' `published` presets imply it.
    composition : {"same", "differs"}, default "same"
        Whether the studies sample one population. If they don't, correction keeps each study's means and variances
        along the shared factors.
    oblique : bool, default False
        Under a dense prior, whether to rotate the named factors so that they may correlate.
    likelihood : {"normal", "counts", "ordinal"}, default "normal"
        The cells' distribution: Normal, negative binomial with each row's depth, or an ordered probit.

    Examples
    --------
    Maximum likelihood with three shared factors, and each study's number chosen by BIC:

    >>> MultiStudyFactors("flat", shared=3).ranks
    (3, None)
    """

    prior: str | Prior = "mgp"
    shared: int | None = None
    specific: int | None = None

    noise_prior = (1.0, 0.3)

    @property
    def ranks(self) -> tuple[int | None, int | None]:
        """The numbers of `shared` and of `specific` factors."""
        return self.shared, self.specific

    @property
    def fitted_ranks(self) -> tuple[int | None, int | None]:
        """Shared structure beyond the bound goes to the background. Left out, it would become every study's own."""
        return self.ranks if self.is_plain else (None, self.specific)
