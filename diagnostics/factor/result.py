"""A fitted factor model with its draws, and the tables that its NumPyro program simulates from them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from multistudy.data import Studies
from multistudy.diagnostics.checks import continuous_plan
from multistudy.diagnostics.factor import draws, named_draws
from multistudy.diagnostics.factor.composition import draw_factor_means
from multistudy.diagnostics.factor.draws import Sample
from multistudy.diagnostics.factor.estimate import FactorEstimate
from multistudy.diagnostics.factor.rows import Prediction
from multistudy.diagnostics.result import CONTINUOUS_DENSITY, FEATURE, CheckPlan, RowDraws
from multistudy.inference import sites
from multistudy.inference.base import Draws, pooled
from multistudy.inference.compiling import float64
from multistudy.inference.factor import predict
from multistudy.inference.factor.average_study import PARAMETERS, completed
from multistudy.inference.factor.gibbs import short_runs
from multistudy.inference.factor.predict import RowsUnderDraws
from multistudy.inference.factor.state import EFFECTS, MEANS
from multistudy.inference.mcmc import Run
from multistudy.inference.options import SAMPLERS
from multistudy.models.structure import Structure

BATCH_CELLS = 2**22  # simulated at a time


@dataclass(frozen=True, eq=False, repr=False)
class FactorResult(FactorEstimate):
    """A fit of a `FactorModel`."""

    def log_density(self, rows: Studies) -> np.ndarray:
        """The log predictive density of each of the `rows`."""
        return self.density_of(self.predict(rows))

    def density_of(self, prediction: Prediction) -> np.ndarray:
        """The log predictive density of each row of a `prediction`."""
        sampled = pooled(self.site_draws) if self.method in SAMPLERS else None
        return prediction.log_density(self.predictive_posterior, sampled)

    # The draws

    def sample_of(self, method: str, site_draws: Draws, r_hat: float | None = None) -> Sample:
        """Draws of the program's sites, which are aligned with the estimate, as a `Sample`."""
        parameters = draws.to_parameters(site_draws, self.posterior.structure, self.shared, self.specific, self.scaling)
        if self.model.composition == "differs":
            parameters["factor_means"] = self._draws_of_factor_means(parameters)
        parameters = named_draws.split(parameters, self.shared, self.scaling)
        if self.posterior.selects_afterwards:
            axes = parameters["noise"].shape[:2]
            factors = [self.shared, *self.specific]
            parameters |= named_draws.indicators(
                axes, self.posterior.structure, factors, self.scaling, self.options.seed
            )
        return Sample(method, parameters, draws.hyperparameters_among(site_draws), r_hat)

    def _draws_of_factor_means(self, parameters: Draws) -> np.ndarray:
        axes = parameters["noise"].shape[:2]
        if axes == (1, 1):
            return self._all_factor_means[None, None]
        means, loadings = (self.scaling.to_standard(pooled(parameters[name]).mT) for name in ("means", "loadings"))
        drawn = draw_factor_means(self.posterior, self.scaling, self.population, means, loadings, self.options.seed)
        return drawn.reshape(*axes, *drawn.shape[1:]) - self._technical_shifts

    @property
    def _estimate_as_sample(self) -> Sample:
        one_draw = {name: values[None, None] for name, values in self.posterior.estimate.items() if name in PARAMETERS}
        return self.sample_of(draws.ESTIMATE, one_draw)

    @cached_property
    def sample(self) -> Sample:
        """The draws. Mean-field intervals are too narrow, so after VI they come from short Gibbs runs."""
        if self.given_sample is not None:
            return self.given_sample
        if self.posterior.is_point_estimate:
            return self._estimate_as_sample
        self.require_rows("draws, intervals and `idata`")
        with float64():
            run = self._short_runs()
        return self.sample_of(draws.SHORT_RUNS, run.draws, run.convergence.r_hat)

    def _short_runs(self) -> Run:
        return short_runs(self.fitted_model, self.source(), self.posterior, self.options)

    @property
    def can_draw(self) -> bool:
        """Whether the draws are there, or can be made."""
        return self.given_sample is not None or self.posterior.variational is None or self.has_rows

    @cached_property
    def without_new_draws(self) -> Self:
        """After VI, a result whose only draw is the estimate, unless a number of `draws` was asked for."""
        if self.posterior.variational is None or (self.options.draws and self.can_draw):
            return self
        return replace(self, given_sample=self._estimate_as_sample)

    @property
    def parameter_draws(self) -> Draws:
        """The draws in `idata.posterior` that don't belong to a row."""
        return self.sample.parameters

    @property
    def site_draws(self) -> Draws:
        """The draws of the weights and the noise precisions, with the factors in the order of the tables."""
        parameters = named_draws.joined(self.parameter_draws, self.shared)
        return draws.to_sites(parameters, self.posterior.structure, self.scaling, self.posterior.batch_prior)

    @property
    def draws_method(self) -> str:
        """How the draws were made, in words."""
        return self.sample.method

    @property
    def draws_attributes(self) -> dict[str, Any]:
        """How the draws were made, and the worst split R-hat among the quantities that their run monitored."""
        r_hat = self.sample.r_hat
        return super().draws_attributes | ({} if r_hat is None else {"draws_split_r_hat": r_hat})

    @property
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """The axes of each variable of `idata.posterior`, after chain and draw."""
        return draws.DIMS

    @property
    def coords(self) -> dict[str, pd.Index]:
        """The labels along those axes."""
        longest = max((own.names for own in self.specific), key=len)
        every = self.shared.all_names
        return super().coords | {
            "factor": self.shared.names,
            "background_factor": every[len(self.shared.names) :],
            "any_factor": every,
            "other_factor": every,
            "specific_factor": longest,
        }

    def _row_draws(self) -> RowDraws:
        """Each draw gets a draw of the scores. A lone estimate gets their means."""
        axes = self.parameter_draws["noise"].shape[:2]
        structure = self.posterior.structure
        rng = np.random.default_rng(self.options.seed)
        log_likelihood = np.empty((np.prod(axes), len(self.data.x)))
        scores = np.empty((*log_likelihood.shape, len(self.shared.names)))
        prediction = self.predict(self.data)
        for part in self._rows_under_draws(prediction):
            mean = part.scores.mean
            noisiness = self._row_precision[part.positions, None] ** -0.5
            drawn = mean if axes == (1, 1) else part.scores.draw(noisiness * rng.standard_normal(mean.shape))
            study = self.data.study[part.positions[0]]
            corrected = prediction.corrected_scores(study, np.asarray(drawn)[..., : structure.shared])
            log_likelihood[part.draws, part.positions] = part.log_likelihood
            scores[part.draws, part.positions] = self.shared.named_scores(corrected)
        return RowDraws(log_likelihood.reshape(*axes, -1), {"scores": scores.reshape(*axes, *scores.shape[1:])})

    def _rows_under_draws(self, prediction: Prediction) -> Iterator[RowsUnderDraws]:
        """What the draws say about the training rows, with log-likelihoods in the data's units."""
        rows, of_bad_cells = prediction.counted()
        beside = self.scaling.log_jacobian(self.data) + of_bad_cells
        for part in predict.rows_under_draws(pooled(self.site_draws), self.posterior, rows, prediction.tail):
            yield part._replace(log_likelihood=part.log_likelihood + beside[part.positions])

    @cached_property
    def _row_precision(self) -> np.ndarray:
        """Each training row's precision, against the others of its study."""
        if self.safeguards is None or self.safeguards.rows is None:
            return np.ones(len(self.data.x))
        return np.where(self.safeguards.rows.used, self.safeguards.rows.weight, 1.0)

    def _log_prior(self) -> Draws:
        """That of the means, the effects, the noise, and each column's hyperparameters."""
        if self.sample.method == draws.ESTIMATE:
            return {}
        site_draws = self.site_draws
        noise = "precision" if self.posterior.batch_prior is None else "variable_precision"
        top_level = {name: site_draws[name] for name in (MEANS, EFFECTS, noise) if site_draws[name].size}
        top_level |= self.sample.hyperparameters
        program = self._program_without_rows()
        with float64():
            names = [name for name in sites.latent_sites(program) if name in top_level]
            terms = sites.log_prior(program, pooled(top_level), names)
        return {name: values.reshape(site_draws[MEANS].shape[:2]) for name, values in terms.items()}

    # Simulation, by the NumPyro program

    def _program(
        self, structure: Structure, study: np.ndarray, covariates: np.ndarray, slope: np.ndarray
    ) -> sites.BoundProgram:
        prior = self.posterior.batch_prior
        arrays = {"study": study, "covariates": covariates, "batch_prior": prior and prior._replace(slope=slope)}
        return sites.BoundProgram(self.fitted_model.program, arrays, (("structure", structure),))

    def _program_without_rows(self) -> sites.BoundProgram:
        """The parameters don't depend on the rows, so one will do."""
        slope = self.scaling.to_standard(self.scaling.slope)
        return self._program(self.posterior.structure, np.zeros(1, int), np.zeros((1, len(slope))), slope)

    def prior_draws(self, size: int) -> Draws:
        """One chain of `size` independent draws from the program's prior, with the fit's numbers of factors."""
        if self.model.flat:
            raise ValueError("The flat prior is improper, so it has no draws. Pass prior=False.")
        with float64():
            drawn = sites.predict(self._program_without_rows(), {}, size, PARAMETERS, self.options.seed)
        one_chain = {name: values[None] for name, values in drawn.items()}
        return self.sample_of("prior", completed(self.fitted_model, self.posterior, one_chain)).parameters

    def simulate(self, parameters: Draws, rows: np.ndarray, columns: np.ndarray, seed: int) -> Iterator[np.ndarray]:
        """A table like `observed[rows][:, columns]`, with new scores, for each draw of the `parameters`."""
        scaling = self.scaling.of_variables(columns)
        data = self.data.subset(rows, np.empty((len(rows), 0)))
        noisiness = self._row_precision[rows, None] ** -0.5
        baseline = scaling.baseline(data)
        for table, means in self._simulated(parameters, data, columns, seed, {}):
            # Each row is as noisy as it was found to be.
            centre = means[data.study]
            yield baseline + scaling.to_units(
                table if (noisiness == 1).all() else centre + noisiness * (table - centre)
            )

    def _simulated(
        self, parameters: Draws, data: Studies, columns: np.ndarray, seed: int, arrays: dict[str, Any]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each draw, the program's table for the rows of `data`, given any further `arrays`; and its means."""
        scaling = self.scaling.of_variables(columns)
        structure = replace(self.posterior.structure, variables=int(scaling.modelled.sum()))
        program = self._program(structure, data.study, scaling.covariates(data), scaling.to_standard(scaling.slope))
        program = replace(program, arrays=program.arrays | arrays)

        size = len(parameters["noise"])
        batch = int(np.clip(BATCH_CELLS // (len(data.study) * len(columns)), 1, size))
        where = {name: np.s_[..., columns, :] if FEATURE in draws.DIMS[name] else ... for name in parameters}
        for start, own_seed in zip(
            range(0, size, batch), np.random.SeedSequence(seed).generate_state(size), strict=False
        ):
            chosen = np.arange(start, start + batch).clip(max=size - 1)  # one shape, and so one compile
            some = {name: np.stack([values[i][where[name]] for i in chosen]) for name, values in parameters.items()}
            site_draws = draws.to_sites(
                named_draws.joined(some, self.shared), structure, scaling, self.posterior.batch_prior
            )
            site_draws = {name: values for name, values in site_draws.items() if values.size}
            with float64():
                tables = sites.predict(program, site_draws, batch, ["x"], int(own_seed))["x"]
            yield from zip(tables[: size - start], site_draws[MEANS], strict=False)

    # Checks and comparisons

    def check_plan(self, rng: np.random.Generator) -> CheckPlan:
        """The correlations, variances and shapes of some of the modelled variables."""
        return continuous_plan(self, rng)

    @property
    def density_kind(self) -> str:
        """The kind of `log_density`, in words."""
        return CONTINUOUS_DENSITY

    @property
    def loo_obstacle(self) -> str | None:
        """Why LOO can't use the draws, if it can't."""
        if self.scaling.population is not None:
            return "has survey weights"
        return "is a point estimate" if self.posterior.is_point_estimate else None
