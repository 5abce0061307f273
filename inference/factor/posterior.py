"""A fitted factor model, on the standardised scale."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from multistudy.inference.base import Posterior
from multistudy.inference.conjugate import Beta, Gamma
from multistudy.inference.factor.state import EFFECTS, MEANS, SHARED, SPECIFIC, StudyParameters
from multistudy.inference.factor.updates import Hyperparameters, NaturalParameters
from multistudy.models.batch_effects import BatchEffects, BatchPrior
from multistudy.models.factor import FactorModel
from multistudy.models.likelihoods import Constants
from multistudy.models.structure import Structure


class Naming(NamedTuple):
    """Which combinations of the K fitted shared factors are named. The others are the background."""

    rotation: np.ndarray  # (K, K), orthogonal: from the fitted loadings to the named ones, and then the background
    oblique: np.ndarray  # (k, k): from those named ones to their correlated form. It may be the identity.
    reliability: np.ndarray | None = None  # (k,), if naming took resampling
    dense: bool = False  # whether a sparse prior gave way to a dense one in the fit, and selects only afterwards

    @property
    def named(self) -> int:
        """k, the number of named factors."""
        return len(self.oblique)


@dataclass(frozen=True, kw_only=True)
class FactorPosterior(Posterior):
    """The posterior of a factor model. Arrays have the shapes of the program's sites.

    `variational` has the natural parameters of each weight's likelihood, as `loadings_likelihood_precision`
    and `loadings_likelihood_information`. It has each Gamma or Beta factor's parameters after its site's name,
    as `precision_shape` and `precision_rate`.

    Attributes
    ----------
    structure
        Which study has which factor.
    variance
        The variance of each weight. It is zero after EM.
    inclusion
        Each loading's probability of the slab. It is one under a dense prior.
    gram : array (S, M, M)
        Each study's Σ_i E uu', for u = (1, covariates, scores).
    capacity
        The numbers of shared and of specific columns that the search made room for. A fit that goes on
        from this one takes the same, and so reuses its compiled code and proposes as many columns at a time.
    at_bound
        The blocks of loadings that have as many factors as were allowed.
    stuck
        Whether NUTS failed to cross between the spike and the slab.
    batch_prior
        The learned prior of the batch effects, if there are any. Their sites are then in `estimate`.
    naming
        The named factors. Without it, all are named.
    cells
        The learned constants of the likelihood, for counts and ordinal answers.
    """

    structure: Structure
    variance: dict[str, np.ndarray]
    inclusion: dict[str, np.ndarray]
    gram: np.ndarray
    capacity: tuple[int, int]
    at_bound: tuple[str, ...] = ()
    stuck: bool = False
    batch_prior: BatchPrior | None = None
    naming: Naming | None = None

    @property
    def selects_afterwards(self) -> bool:
        """Whether the loadings were fitted under a dense prior in place of the model's sparse one."""
        return self.naming is not None and self.naming.dense

    cells: Constants = None

    @property
    def batch(self) -> BatchEffects | None:
        """The estimates of the batch effects, if there are any."""
        return BatchEffects.of(self.estimate)

    @property
    def is_point_estimate(self) -> bool:
        """Whether it comes from EM."""
        return self.variational is None and self.stats.convergence is None

    @property
    def score_covariance(self) -> np.ndarray:
        """The mean of E ff' over all the rows, for their shared scores f, (K, K)."""
        first = 1 + len(self.estimate[EFFECTS])
        shared = slice(first, first + self.structure.shared)
        gram = self.gram.sum(0)
        return gram[shared, shared] / gram[0, 0]

    def selected(self, name: str) -> np.ndarray:
        """The mean of a block of loadings, with zeros where the slab's probability is at most a half."""
        return np.where(self.inclusion[name] > 0.5, self.estimate[name], 0.0)

    def of_study(self, study: int) -> StudyParameters:
        """One study's parameters, with only the factors that it has."""
        return self.study_at(self.estimate, study, stack_weights(self.variance, self.structure, study))

    def study_at(self, sites: dict[str, np.ndarray], study: int, variance: np.ndarray | None = None) -> StudyParameters:
        """One study's parameters at other values of the `sites`, which may have leading axes of draws."""
        mean = stack_weights(sites, self.structure, study)
        variance = np.zeros_like(mean) if variance is None else variance
        parameters = StudyParameters(mean, variance, sites["precision"][..., study, :])
        batch = BatchEffects.of(sites)
        if batch is None or self.batch_prior is None:
            return parameters
        return parameters.with_batch_effects(batch.of_study(study), self.batch_prior.slope)

    def likelihood(self, name: str) -> NaturalParameters:
        """The likelihood that each weight of a block met in VI's last update."""
        assert self.variational is not None
        return NaturalParameters(*(self.variational[f"{name}_likelihood_{part}"] for part in NaturalParameters._fields))

    def hyperparameters(self, name: str) -> Hyperparameters:
        """The variational factors of a block's hyperparameters. A sampler and EM have none."""
        arrays = self.variational or {}
        factors = {}
        for family in Gamma, Beta:
            first, second = family._fields
            sites = [key.removesuffix(f"_{first}") for key in arrays if key.endswith(f"_{first}")]
            for site in sites:
                if site.startswith(f"{name}_"):
                    factors[site.removeprefix(f"{name}_")] = family(
                        arrays[f"{site}_{first}"], arrays[f"{site}_{second}"]
                    )
        return factors


def fitted_model(model: FactorModel, posterior: FactorPosterior) -> FactorModel:
    """The model that the engine was given for this `posterior`, and that any further run must have too."""
    return model.with_dense_prior() if posterior.selects_afterwards else model


def variational_arrays(site: str, factor: Gamma | Beta | NaturalParameters) -> dict[str, np.ndarray]:
    """A factor's parameters, under the names that they have in `FactorPosterior.variational`."""
    return {f"{site}_{part}": np.asarray(values) for part, values in factor._asdict().items()}


def stack_weights(sites: dict[str, np.ndarray], structure: Structure, study: int) -> np.ndarray:
    """One study's weights (…, M, p) on u = (1, v, f, l), from `sites` that may have leading axes."""
    own_mean = sites[MEANS][..., study : study + 1, :]
    own_loadings = sites[SPECIFIC][..., structure.own_factors(study), :]
    return np.concat([own_mean, sites[EFFECTS], sites[SHARED], own_loadings], axis=-2)


def free_parameters(structure: Structure, terms: int, measured: np.ndarray) -> int:
    """The number of means, noise variances, effects, and loadings up to their rotation, as AIC and BIC count them.

    `measured` (S,) is the number of variables that each study has data on.
    """
    ranks = np.array([structure.shared, *structure.specific])
    lengths = np.r_[structure.variables, measured]
    loadings = (ranks * lengths - ranks * (ranks - 1) // 2).sum()
    return int(2 * measured.sum() + terms * structure.variables + loadings)
