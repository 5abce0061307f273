"""Fitted graphs, as arrays."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from multistudy.data import DataError, Studies
from multistudy.data.errors import listing
from multistudy.diagnostics.checks import BINARY, ORDINAL, like_the_population
from multistudy.diagnostics.graph.preprocessing import Preprocessing
from multistudy.diagnostics.graph.support import Support
from multistudy.diagnostics.result import FEATURE, CheckPlan, Result, RowDraws, spaced
from multistudy.inference import sites
from multistudy.inference.base import Draws, pooled
from multistudy.inference.compiling import float64
from multistudy.inference.graph import predict
from multistudy.inference.graph.draws import from_sites, simulating_program, to_sites, top_level_sites
from multistudy.inference.graph.responses import Responses
from multistudy.models.base import Observations
from multistudy.models.distributions.pairwise import MAX_STATES
from multistudy.models.graph import MultiIsing

PREDICTIVE_DRAWS = 100  # over which predictions are averaged


def _pair_labels(labels: pd.Index) -> pd.Index:
    return pd.Index([f"{a} – {b}" for a, b in combinations(labels, 2)])


@dataclass(frozen=True, eq=False, repr=False)
class GraphResult(Result):
    """A fit of `MultiIsing`. The posterior's `estimate` has the probabilities `included` (S, edge) and `linked`.

    Attributes
    ----------
    responses
        The answers as the engine read them. They have no rows in a fit that was saved without them.
    preprocessing
        How answers and covariates are read.
    support
        The edges that the data can't size.
    missing
        How many answers were missing, in the rows that had any answer.
    effective_sizes
        With survey weights, the number of unweighted rows that each group is worth.
    """

    model: MultiIsing
    responses: Responses
    preprocessing: Preprocessing
    support: Support
    missing: int
    effective_sizes: np.ndarray | None = None

    site = "z"

    @property
    def exact(self) -> bool:
        """Whether the likelihood is the exact one."""
        return self.responses.is_exact(self.model)

    @property
    def draws(self) -> Draws:
        """The draws of the couplings, the main effects and the hyperparameters."""
        assert self.posterior.draws is not None
        return self.posterior.draws

    @property
    def couplings(self) -> np.ndarray:
        """The couplings' draws, (draw, S, edge)."""
        return pooled(self.draws["coupling"])

    @property
    def probability(self) -> np.ndarray:
        """The probability of each edge, (S, edge)."""
        return self.posterior.estimate["included"]

    @cached_property
    def prior_probability(self) -> np.ndarray:
        """The probability of an edge given only the learned sparsity and links, (S, 1 or edge)."""
        with float64():
            return predict.prior_edge_probability(spaced(self.draws, PREDICTIVE_DRAWS))

    @cached_property
    def parameter_draws(self) -> Draws:
        """The `draws`, with each edge's indicator, each group's number of edges, and effects in the data's units."""
        return self._with_derived(self.draws)

    def _with_derived(self, draws: Draws) -> Draws:
        included = draws["coupling"] != 0
        derived = {"included": included.view("int8"), "edge_count": included.sum(-1)}
        if "effects" in draws:
            derived["coefficients"] = draws["effects"] @ self.preprocessing.whitening.T
        return draws | derived

    @cached_property
    def observations(self) -> Observations:
        """The training rows, as the engines take them."""
        return self.preprocessing.observations(self.data)

    @property
    def site_draws(self) -> Draws:
        """The `draws`, and every latent site of the program."""
        return self.draws | to_sites(self.model, self.responses, self.draws, np.random.default_rng(self.options.seed))

    @property
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """The axes of each variable of `idata.posterior`, after chain and draw."""
        return {
            "coupling": ("study", "edge"),
            "included": ("study", "edge"),
            "edge_count": ("study",),
            "departure": ("study", "edge"),
            "departure_rate": ("study",),
            "sparsity_offset": ("study",),
            "main": ("study", FEATURE, "step") if self.model.ordinal else ("study", FEATURE),
            "effects": ("study", FEATURE, "component"),
            "coefficients": ("study", FEATURE, "covariate"),
            "link": ("pair",),
            "sparsity": ("edge",) if self.model.prior.per_edge else (),
        }

    @property
    def coords(self) -> dict[str, pd.Index]:
        """The labels along those axes."""
        return super().coords | {"edge": _pair_labels(self.data.variables), "pair": _pair_labels(self.data.studies)}

    @property
    def draws_method(self) -> str:
        """How the draws were made, in words."""
        return "independent draws from the variational approximation" if self.method == "vi" else self.method

    def _row_draws(self) -> RowDraws:
        with float64():
            values = predict.log_likelihood(self.model, self.responses, pooled(self.draws), self.observations)
        return RowDraws(values.reshape(*self.draws["main"].shape[:2], -1), {})

    def _log_prior(self) -> Draws:
        draws = top_level_sites(self.model, self.draws, np.random.default_rng(self.options.seed))
        with float64():
            terms = sites.log_prior(simulating_program(self.model, self.responses), pooled(draws), draws)
        return {name: values.reshape(self.draws["main"].shape[:2]) for name, values in terms.items()}

    def log_density(self, rows: Studies) -> np.ndarray:
        """The log predictive probability, or pseudo-probability, of each of the `rows`."""
        unseen = rows.studies[len(self.data.studies) :]
        if len(unseen):
            raise DataError(
                f"The fit has no graph for {listing(unseen)}. Leave those rows out, or fit again with them."
            )
        observations = self.preprocessing.observations(rows)
        with float64():
            return predict.log_density(self.model, self.responses, spaced(self.draws, PREDICTIVE_DRAWS), observations)

    def prior_draws(self, size: int) -> Draws:
        """One chain of `size` independent draws from the program's prior."""
        with float64():
            program = simulating_program(self.model, self.responses)
            names = ["departs" if name == "departure" else name for name in self.draws]
            draws = from_sites(sites.predict(program, {}, size, names, self.options.seed))
        return self._with_derived({name: values[None] for name, values in draws.items()})

    def simulate(self, draws: Draws, rows: np.ndarray, columns: np.ndarray, seed: int) -> Iterator[np.ndarray]:
        """A table like `observed[rows][:, columns]` for each of the `draws`."""
        for table in predict.simulate(self.model, self.responses, draws, self.observations.take(rows), seed):
            yield table[:, columns]

    def check_plan(self, rng: np.random.Generator) -> CheckPlan:
        """How every two items go together, and the sum scores. Survey weights thin the rows to the population's."""
        levels = self.responses.levels
        kept = like_the_population(self.data, rng)
        plan = CheckPlan(ORDINAL if max(levels) > 2 else BINARY, np.arange(len(levels)), eligible=kept)
        if math.prod(levels) <= MAX_STATES and self.responses.covariates is None:
            return plan
        # Each simulated row needs its own run of sweeps.
        return plan._replace(most_rows=int(np.clip(400_000 // (len(levels) * sum(levels)), 30, 500)))

    @property
    def density_kind(self) -> str:
        """The kind of `log_density`, in words."""
        weighted = "" if self.effective_sizes is None else " with survey weights"
        return f"the {'exact' if self.exact else 'pseudo'} likelihood{weighted}"

    @property
    def loo_obstacle(self) -> str | None:
        """Why LOO can't use the draws, if it can't."""
        if self.effective_sizes is not None:
            return "has survey weights"
        return None if self.exact and self.method != "vi" else "has only approximate draws"

    @property
    def observed(self) -> np.ndarray:
        """The training answers as levels 0, 1, … and NaN."""
        return self.observations.x
