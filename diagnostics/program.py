"""A user's own NumPyro model, fitted by NUTS. Its program is all that is needed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpyro import handlers

from multistudy.data import DataError, Studies
from multistudy.data.errors import listing
from multistudy.diagnostics.checks import BINARY, continuous_plan
from multistudy.diagnostics.result import CONTINUOUS_DENSITY, CheckPlan, Result, RowDraws, spaced
from multistudy.diagnostics.summary import Description, data_facts, engine_facts, engine_notes
from multistudy.inference import nuts, sites
from multistudy.inference.base import Draws, pooled
from multistudy.inference.compiling import float64
from multistudy.inference.options import Options
from multistudy.inference.row_likelihood import row_log_likelihood
from multistudy.models.base import Model, Observations

PREDICTIVE_DRAWS = 400  # over which predictions are averaged


def bind(model: Model, data: Studies) -> sites.BoundProgram:
    """A model's program with those of the `data`'s arrays that it names. `study` may set shapes, so it isn't traced."""
    offset = None if data.offset is None or data.transform.name else data.offset[:, None]
    observations = Observations(data.x, data.study, data.design.to_numpy(), data.weight, offset)
    keywords = model.keywords()
    if "x" not in keywords:
        raise TypeError("A program must take the data as `x`. It may also take `study`, `covariates` and `observed`.")
    if "observed" not in keywords and not observations.mask.all():
        raise DataError("The data have missing cells, so the program must take `observed` and mask its likelihood.")
    arrays = observations.as_arguments() | {"observed": observations.mask}
    shapes = {"study": arrays.pop("study"), "studies": len(data.studies)}
    function = partial(model.program, **{name: value for name, value in shapes.items() if name in keywords})
    return sites.BoundProgram(function, {name: value for name, value in arrays.items() if name in keywords})


def fit_program(model: Model, data: Studies, options: Options) -> "ProgramResult":
    """Sample the posterior of a `model` of the `data`, which it gets in their own units after any transform."""
    with float64():
        posterior = nuts.sample(bind(model, data), options, extra_bytes=8 * len(data.x))
        # A site belongs to the rows if its shape changes with their number.
        every = np.arange(len(data.x))
        shapes, longer = (sites.all_sites(bind(model, data.subset(rows))) for rows in (every, np.r_[every, 0]))
    by_row = tuple(
        name for name, site in shapes.items() if site.kind != "observed" and site.shape != longer[name].shape
    )
    estimate = {name: values for name, values in posterior.estimate.items() if name not in by_row}
    return ProgramResult(model, "nuts", options, data, data.sizes.to_numpy(), replace(posterior, estimate=estimate))


@dataclass(frozen=True, eq=False, repr=False)
class ProgramResult(Result):
    """A fit of any `Model`. The posterior's `estimate` has the sites that don't belong to a row."""

    model: Model

    @cached_property
    def _program(self) -> sites.BoundProgram:
        return bind(self.model, self.data)

    @cached_property
    def _observed_sites(self) -> dict[str, sites.Site]:
        with float64():
            return {name: site for name, site in sites.all_sites(self._program).items() if site.kind == "observed"}

    @property
    def site_draws(self) -> Draws:
        """The draws of all the latent and deterministic sites."""
        assert self.posterior.draws is not None
        return self.posterior.draws

    @property
    def parameter_draws(self) -> Draws:
        """The draws of the sites that don't belong to a row."""
        return {name: self.site_draws[name] for name in self.posterior.estimate}

    @property
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Axes are numbered after their site, apart from the rows'."""
        dims = {}
        for name, values in self.site_draws.items():
            numbered = [f"{name}_dim_{axis}" for axis in range(values.ndim - 2)]
            by_row = name not in self.posterior.estimate and values.shape[2] == len(self.data.x)
            dims[name] = ("row", *numbered[1:]) if by_row else tuple(numbered)
        return dims

    def _log_likelihood(self, draws: Draws, rows: Studies) -> np.ndarray:
        """(draw, row), in the data's own units."""
        program = bind(self.model, rows)
        with float64():
            latent = {name: site for name, site in sites.latent_sites(program).items() if name not in draws}
            discrete = [name for name, site in latent.items() if site.is_discrete]
            if discrete:
                raise ValueError(f"Each row's {listing(discrete)} can't be integrated out. Sum it out in the program.")
            shapes = tuple((name, site.shape) for name, site in latent.items())
            log_likelihood = row_log_likelihood(program, draws, len(rows.x), shapes)
        return log_likelihood + np.nansum(rows.log_derivative(), 1)

    def _row_draws(self) -> RowDraws:
        log_likelihood = self._log_likelihood(pooled(self.parameter_draws), self.data)
        latent = {name: values for name, values in self.site_draws.items() if name not in self.posterior.estimate}
        return RowDraws(log_likelihood.reshape(self.options.chains, -1, len(self.data.x)), latent)

    def _log_prior(self) -> Draws:
        with float64():
            names = [name for name in sites.latent_sites(self._program) if name in self.posterior.estimate]
            terms = sites.log_prior(self._program, pooled(self.site_draws), names)
        return {name: values.reshape(self.options.chains, -1) for name, values in terms.items()}

    def log_density(self, rows: Studies) -> np.ndarray:
        """The log posterior predictive density of each of the `rows`."""
        unseen = rows.studies[len(self.sizes) :]
        if len(unseen):
            raise DataError(f"The fit never saw {listing(unseen)}. Leave those rows out, or fit again with them.")
        each = self._log_likelihood(spaced(self.parameter_draws, PREDICTIVE_DRAWS), rows)
        return np.logaddexp.reduce(each) - math.log(len(each))

    def prior_draws(self, size: int) -> Draws:
        """One chain of `size` independent draws from the prior."""
        with float64():
            drawn = sites.predict(self._program, {}, size, self.posterior.estimate, self.options.seed)
        return {name: values[None] for name, values in drawn.items()}

    def simulate(self, draws: Draws, rows: np.ndarray, columns: np.ndarray, seed: int) -> Iterator[np.ndarray]:
        """A table like `observed[rows][:, columns]` for each of the `draws`."""
        names = [name for name, site in self._observed_sites.items() if site.shape == self.data.x.shape]
        if len(names) != 1:
            raise ValueError("To simulate data, the program must observe all of `x` at one `sample` site.")
        program = replace(self._program, function=handlers.uncondition(self._program.function))
        with float64():
            tables = sites.predict(program, draws, len(next(iter(draws.values()))), names, seed)[names[0]]
        return (table[np.ix_(rows, columns)].astype(float) for table in tables)

    @property
    def _is_discrete(self) -> bool:
        return any(site.is_discrete for site in self._observed_sites.values())

    def check_plan(self, rng: np.random.Generator) -> CheckPlan:
        """The checks of binary data if that is what they are, and else those of continuous data."""
        plan = continuous_plan(self, rng)
        is_binary = np.isin(self.observed[~np.isnan(self.observed)], [0, 1]).all()
        return plan._replace(statistics=BINARY) if is_binary else plan

    @property
    def density_kind(self) -> str:
        """The kind of `log_density`, in words. A `numpyro.factor` is taken to describe all of a row."""
        values = sum(math.prod(site.shape[1:]) for site in self._observed_sites.values())
        if values not in (0, len(self.data.variables)):
            return f"a likelihood of {values} of each row's values"
        return "the exact likelihood" if self._is_discrete else CONTINUOUS_DENSITY


def describe(result: ProgramResult) -> Description:
    """The content of the summary."""
    facts = data_facts(result) | {"Model": repr(result.model)} | engine_facts(result)
    return Description("Your own NumPyro model", facts, [*engine_notes(result), *result.data.notes])
