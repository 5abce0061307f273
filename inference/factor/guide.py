"""A variational fit as a NumPyro guide."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

from multistudy.inference import sites
from multistudy.inference.base import Draws
from multistudy.inference.conjugate import Gamma
from multistudy.inference.factor.average_study import PARAMETERS, as_fitted, completed
from multistudy.inference.factor.backend.padding import in_use, to_state
from multistudy.inference.factor.backend.sources import pieces
from multistudy.inference.factor.e_step import infer_scores
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.state import block_updates
from multistudy.models.arrays import Array
from multistudy.models.base import Observations
from multistudy.models.batch_effects import DEVIATIONS
from multistudy.models.factor import FactorModel


@dataclass(frozen=True, eq=False)
class Guide:
    """The variational factors as the sites of a guide for `model.program`. Its arguments are ignored.

    Without `observations` it declares the parameters alone, and leaves the scores to the program.
    """

    model: FactorModel
    posterior: FactorPosterior
    observations: Observations | None = None

    def __call__(self, *_args: Any, **_keywords: Any) -> None:
        """Declare the sites."""
        posterior = as_fitted(self.posterior)
        assert posterior.variational is not None
        for name, block in to_state(posterior).blocks.items():
            if not block.active.any():
                continue
            updates = block_updates(self.model, name)
            conditional = in_use(updates.conditional(block.hyper, block.active), block.active)
            with numpyro.plate(f"{name}_column", len(posterior.estimate[name])):
                for site, factor in updates.sites(name, posterior.hyperparameters(name)).items():
                    distribution = factor.distribution()
                    numpyro.sample(site, distribution.to_event(len(distribution.batch_shape) - 1))
                conditional.guide(name, posterior.likelihood(name))

        precision = Gamma(posterior.variational["precision_shape"], posterior.variational["precision_rate"])
        if posterior.batch is None:
            with numpyro.plate("study", posterior.structure.studies):
                numpyro.sample("precision", precision.distribution().to_event(1))
        else:
            _declare_batch_effects(posterior, precision.shape[0])

        if self.observations is not None and posterior.structure.scores:
            with numpyro.plate("row", len(self.observations.x)):
                numpyro.sample("scores", dist.MultivariateNormal(*_score_factors(posterior, self.observations)))

    def draws(self, size: int, seed: int) -> Draws:
        """One chain of `size` independent draws of the weights, the noise precisions and any batch effects."""
        drawn = sites.predict(sites.BoundProgram(self, {}), {}, size, PARAMETERS, seed)
        return completed(self.model, self.posterior, {name: values[None] for name, values in drawn.items()})


def _declare_batch_effects(posterior: FactorPosterior, precision_shape: Array) -> None:
    """Point masses for the gains, the noise ratios and the levels, a Gamma factor for τ, and a Wishart one for Ω."""
    batch = posterior.batch
    assert batch is not None and posterior.batch_prior is not None
    for name in DEVIATIONS:
        numpyro.sample(name, dist.Delta(getattr(batch, name), event_dim=2))
    precision = dist.Gamma(precision_shape, precision_shape / batch.variable_precision)
    numpyro.sample("variable_precision", precision.to_event(1))
    if factors := posterior.structure.shared:
        freedom = posterior.batch_prior.factor_rows + factors + posterior.gram[:, 0, 0]
        root = np.linalg.cholesky(batch.factor_precision / freedom[:, None, None])
        numpyro.sample("factor_precision", dist.Wishart(freedom, scale_tril=root).to_event(1))


def _score_factors(posterior: FactorPosterior, observations: Observations) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of each row's scores. Those that its study doesn't use keep their prior."""
    size = posterior.structure.scores
    means = np.zeros((len(observations.x), size))
    covariances = np.tile(np.eye(size), (len(means), 1, 1))
    for study, positions, rows in pieces(observations):
        scores = infer_scores(rows, posterior.of_study(study))
        used = scores.mean.shape[1]
        means[positions, :used] = scores.mean
        covariances[positions, :used, :used] = scores.covariance
    return means, covariances
