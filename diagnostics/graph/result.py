"""Fitted graphs, as arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from multistudy.data import DataError, Studies
from multistudy.data.answers import binary
from multistudy.data.errors import listing
from multistudy.diagnostics.checks import BINARY
from multistudy.diagnostics.graph.support import Support
from multistudy.diagnostics.result import FEATURE, CheckPlan, Result, RowDraws, spaced
from multistudy.inference import sites
from multistudy.inference.base import Draws, pooled
from multistudy.inference.compiling import float64
from multistudy.inference.graph import predict
from multistudy.inference.graph.draws import simulating_program, to_sites, top_level_sites
from multistudy.inference.graph.responses import Responses
from multistudy.models.distributions.ising import MAX_EXACT
from multistudy.models.graph import MultiIsing

PREDICTIVE_DRAWS = 100  # over which predictions are averaged


def _pair_labels(labels: pd.Index) -> pd.Index:
    return pd.Index([f"{a} – {b}" for a, b in combinations(labels, 2)])


def _with_counts(draws: Draws) -> Draws:
    included = draws["coupling"] != 0
    return draws | {"included": included.view("int8"), "edge_count": included.sum(-1)}


@dataclass(frozen=True, eq=False, repr=False)
class GraphResult(Result):
    """A fit of `MultiIsing`. The posterior's `estimate` has the probabilities `included` (S, edge) and `linked`.

    Attributes
    ----------
    responses
        The answers as the engine read them. They have no rows in a fit that was saved without them.
    signed
        Which items were coded −1/+1.
    support
        The edges that the data can't size.
    missing
        How many answers were missing, in the rows that had any answer.
    """

    model: MultiIsing
    responses: Responses
    signed: np.ndarray
    support: Support
    missing: int

    site = "z"

    @property
    def exact(self) -> bool:
        """Whether the likelihood is the exact one."""
        return self.model.is_exact(len(self.data.variables))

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
        """The `draws`, with each edge's indicator and each group's number of edges."""
        return _with_counts(self.draws)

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
            "main": ("study", FEATURE),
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
            values = predict.log_likelihood(
                self.model, self.responses, pooled(self.draws), self.observed, self.data.study
            )
        return RowDraws(values.reshape(*self.draws["main"].shape[:2], -1), {})

    def _log_prior(self) -> Draws:
        draws = top_level_sites(self.model, self.draws, np.random.default_rng(self.options.seed))
        with float64():
            terms = sites.log_prior(simulating_program(self.model, self.responses, 1), pooled(draws), draws)
        return {name: values.reshape(self.draws["main"].shape[:2]) for name, values in terms.items()}

    def log_density(self, rows: Studies) -> np.ndarray:
        """The log predictive probability, or pseudo-probability, of each of the `rows`."""
        unseen = rows.studies[len(self.data.studies) :]
        if len(unseen):
            raise DataError(
                f"The fit has no graph for {listing(unseen)}. Leave those rows out, or fit again with them."
            )
        z, _ = binary(rows.x, rows.variables, self.signed)
        with float64():
            return predict.log_density(self.model, self.responses, spaced(self.draws, PREDICTIVE_DRAWS), z, rows.study)

    def prior_draws(self, size: int) -> Draws:
        """One chain of `size` independent draws from the program's prior."""
        with float64():
            program = simulating_program(self.model, self.responses, 1)
            draws = sites.predict(program, {}, size, self.draws, self.options.seed)
        return _with_counts({name: values[None] for name, values in draws.items()})

    def simulate(self, draws: Draws, rows: np.ndarray, columns: np.ndarray, seed: int) -> Iterator[np.ndarray]:
        """A table like `observed[rows][:, columns]` for each of the `draws`."""
        for table in predict.simulate(self.model, self.responses, draws, self.data.study[rows], seed):
            yield table[:, columns]

    def check_plan(self, rng: np.random.Generator) -> CheckPlan:
        """Every item's pairwise tables, and the sum scores."""
        items = len(self.data.variables)
        plan = CheckPlan(BINARY, np.arange(items))
        # With many items, each simulated row needs its own run of sweeps.
        return plan if items <= MAX_EXACT else plan._replace(most_rows=max(200_000 // items**2, 30))

    @property
    def density_kind(self) -> str:
        """The kind of `log_density`, in words."""
        return f"the {'exact' if self.exact else 'pseudo'} likelihood"

    @property
    def loo_obstacle(self) -> str | None:
        """Why LOO can't use the draws, if it can't."""
        return None if self.exact and self.method != "vi" else "has only approximate draws"

    @property
    def observed(self) -> np.ndarray:
        """The training answers as 0, 1 and NaN."""
        return self.data.x.clip(0)
