"""The results of a multiple Ising model, labelled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from multistudy.base import Fit, NewRows, cached_table, interval
from multistudy.data.answers import binary
from multistudy.data.errors import DataError, listing
from multistudy.describing import Description
from multistudy.diagnostics.checks import BINARY, CheckPlan
from multistudy.inference.chains import pooled
from multistudy.inference.ising import Posterior, program_arguments
from multistudy.models import MultiIsing
from multistudy.models.binary import MAX_EXACT, symmetric

if TYPE_CHECKING:
    from multistudy.diagnostics.idata import Contents
    from multistudy.diagnostics.page import Section

DECISIVE = 3  # the Bayes factor, either way, at which the data have spoken


@dataclass(frozen=True, eq=False, repr=False)
class GraphFit(Fit):
    """Fitted Ising graphs. A coupling is the log odds ratio of two items, given all the others."""

    model: MultiIsing
    signed: np.ndarray  # which items were coded −1/+1
    posterior: Posterior

    @property
    def converged(self) -> bool:
        """For "vi", whether it came to rest; for a sampler, whether the chains agree and none diverged."""
        return self.posterior.converged

    @property
    def likelihood(self) -> str:
        """Which likelihood was used: "exact" or "pseudo"."""
        return "exact" if self.posterior.exact else "pseudo"

    @property
    def observed(self) -> np.ndarray:
        """The training data as 0, 1 and NaN."""
        return self.data.x.clip(0)

    @property
    def coding(self) -> pd.DataFrame:
        """Item × (0, 1): the answers that were read as each."""

        def read_as(item: Any, signed: bool, value: int) -> str:
            codes = self.data.codes.get(item, {"-1" if signed else "0": 0, "1": 1})
            return ", ".join(answer for answer, code in codes.items() if max(code, 0) == value)

        rows = [
            [read_as(*item, value) for value in (0, 1)] for item in zip(self.data.variables, self.signed, strict=True)
        ]
        return pd.DataFrame(rows, self.data.variables.rename("item"))

    @property
    def _couplings(self) -> np.ndarray:
        """(draw, S, edge)"""
        return pooled(self.posterior.draws.coupling)

    def _by_edge(self, studies: dict[str, pd.Index], columns: dict[str, np.ndarray]) -> pd.DataFrame:
        """A long table, with a row for each edge within each entry of `studies`."""
        first, second = np.triu_indices(len(self.data.variables), 1)
        blocks = len(next(iter(studies.values())))
        items = {name: self.data.variables[np.tile(end, blocks)] for name, end in [("a", first), ("b", second)]}
        labels = {name: index.repeat(len(first)) for name, index in studies.items()}
        return pd.DataFrame(labels | items | {name: values.ravel() for name, values in columns.items()})

    @cached_table
    def edges(self) -> pd.DataFrame:
        """For each study and pair of items: the edge's probability, and the coupling with its 90% interval.

        The coupling averages over the edge's being there or not.
        """
        columns = {"probability": self.posterior.probability} | interval(self._couplings, "coupling")
        return self._by_edge({"study": self.data.studies}, columns)

    def selected(self, fdr: float | None = None) -> pd.DataFrame:
        """The rows of `edges` with probability above a half, or the most that have the false discovery rate `fdr`."""
        probability = self.edges["probability"]
        if fdr is None:
            return self.edges[probability > 0.5]
        if not 0 < fdr < 1:
            raise ValueError(f"fdr must lie between 0 and 1, not {fdr}.")
        doubt = np.sort(1 - probability.to_numpy())
        # Edges with equal probabilities go in or stay out together.
        size = (probability.rank(ascending=False, method="max") - 1).to_numpy().astype(int)
        return self.edges[doubt.cumsum()[size] <= fdr * (size + 1)]

    @cached_property
    def unsupported(self) -> np.ndarray:
        """(S, edge): where the data can't size a coupling.

        That is so if an item never varies, if two were hardly answered together, or if an item is a
        copy (or the reverse) of another, which could take over any of its edges.
        """
        flags, answers = [], self.observed
        for s in range(len(self.data.studies)):
            z = answers[self.data.study == s]
            no, yes = (z == 0).astype(float), (z == 1).astype(float)
            table = np.array([[a.T @ b for b in (no, yes)] for a in (no, yes)])
            filled, together = table > 0, table.sum((0, 1))
            thin = filled.sum((0, 1)) <= 2
            copies = thin & filled.any(0).all(0) & filled.any(1).all(0) & ~np.eye(len(thin), dtype=bool)
            copies &= together > np.maximum.outer(together.diagonal(), together.diagonal()) / 2
            flags.append((thin | copies.any(0) | copies.any(0)[:, None])[np.triu_indices(len(thin), 1)])
        return np.stack(flags)

    @cached_table
    def evidence(self) -> pd.DataFrame:
        """For each row of `edges`: its Bayes factor, and a `verdict` that tells "no edge" from "no evidence".

        An edge can be improbable only because edges are rare. The Bayes factor takes that out: it is
        the posterior odds over the odds of any edge in that study. The verdict is "present" (above 3,
        and selected), "absent" (below 1/3), "undecided", or "prior" where the estimate rests on the prior.
        """
        with jax.enable_x64(True):
            prior = self.posterior.prior_probability()
        # Draws can't show a probability to be closer to 0 or 1 than their own number allows.
        floor = np.minimum(prior / 100, 0.5 / len(self._couplings))
        probability = self.posterior.probability.clip(floor, 1 - 0.5 / len(self._couplings))
        factor = probability / (1 - probability) * (1 - prior) / prior
        cases = [self.unsupported, (factor > DECISIVE) & (probability > 0.5), factor < 1 / DECISIVE]
        verdict = np.select(cases, ["prior", "present", "absent"], "undecided")
        return self._by_edge({"study": self.data.studies}, {"bayes_factor": factor, "verdict": verdict})

    @property
    def relatedness(self) -> pd.DataFrame:
        """Study × study: the probability that two studies are linked, and so tend to have the same edges."""
        studies = self.data.studies.rename("study")
        return pd.DataFrame(symmetric(self.posterior.linked, len(studies)) + np.eye(len(studies)), studies, studies)

    @cached_table
    def differences(self) -> pd.DataFrame:
        """For each pair of studies and edge: the `probability` that just one of the two has the edge.

        `difference` is the coupling in `study` less that in `other`, with its 90% interval. It can
        differ from zero where both have the edge.
        """
        draws, pairs = self._couplings, list(combinations(range(len(self.data.studies)), 2))
        parts = [
            {"probability": ((draws[:, s] != 0) != (draws[:, h] != 0)).mean(0)}
            | interval(draws[:, s] - draws[:, h], "difference")
            for s, h in pairs
        ]
        columns = {
            name: np.array([part[name] for part in parts]) for name in ("probability", "difference", "lower", "upper")
        }
        first, second = np.triu_indices(len(self.data.studies), 1)
        return self._by_edge({"study": self.data.studies[first], "other": self.data.studies[second]}, columns)

    def log_density(self, new: NewRows = None) -> pd.Series:
        """Each row's log predictive probability, over its observed answers.

        The Series is named "exact_log_density" or "pseudo_log_density". The second sums each answer's
        log probability given the others, and can't be compared with the first.
        """
        data = self.data if new is None else self.data.like(new, new_studies=True)
        if len(unseen := data.studies[len(self.data.studies) :]):
            raise DataError(
                f"The fit has no graph for {listing(unseen)}. Leave those rows out, or fit again with them."
            )
        with jax.enable_x64(True):
            values = self.posterior.log_density(binary(data.x, data.variables, self.signed)[0], data.study)
        return pd.Series(values, data.index, name=f"{self.likelihood}_log_density")

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords with which `model.program` describes the training data."""
        return program_arguments(self.model, self.posterior.answers)

    @property
    def guide(self) -> Callable[..., None]:
        """The variational approximation, as a NumPyro guide for `model.program(**arguments)`."""
        self._require_vi()
        return self.posterior.guide

    def _require_vi(self) -> None:
        if self.posterior.approximation is None:
            raise AttributeError("Only 'vi' gives a guide and an ELBO.")

    @property
    def elbo(self) -> float:
        """The ELBO of `guide`, to second order in the couplings. Imputed answers count as observed."""
        self._require_vi()
        with jax.enable_x64(True):
            return self.posterior.elbo()

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """The parameters of `idata.posterior`, as arrays."""
        from multistudy.ising.draws import named

        return named(self.model, self.posterior.draws)

    def contents(self) -> "Contents":
        from multistudy.ising.draws import contents

        return contents(self)

    def check_plan(self, rng: np.random.Generator) -> CheckPlan:
        plan = CheckPlan(BINARY, np.arange(items := len(self.data.variables)))
        # With many items, each simulated row needs its own run of sweeps.
        return plan if items <= MAX_EXACT else plan._replace(most_rows=max(200_000 // items**2, 30))

    @property
    def density(self) -> str:
        return f"the {self.likelihood} likelihood"

    @property
    def against_loo(self) -> str | None:
        return None if self.posterior.exact and self.method != "vi" else "has only approximate draws"

    def prior_draws(self, size: int) -> dict[str, np.ndarray]:
        from multistudy.ising.draws import named

        with jax.enable_x64(True):
            return named(self.model, self.posterior.prior_draws(size, self.options.seed))

    def simulate(
        self, draw: dict[str, np.ndarray], rows: np.ndarray, columns: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        with jax.enable_x64(True):
            return self.posterior.simulate(draw["main"], draw["coupling"], self.data.study[rows], rng)[:, columns]

    def describe(self) -> Description:
        from multistudy.ising.summary import describe

        return describe(self)

    def sections(self) -> list["Section"]:
        from multistudy.ising.report import sections

        return sections(self)

    def tables(self) -> dict[str, pd.DataFrame]:
        edges = self.edges.join(self.evidence[["bayes_factor", "verdict"]]).set_index(["study", "a", "b"])
        differences = self.differences.set_index(["study", "other", "a", "b"])
        return {"edges": edges, "relatedness": self.relatedness, "differences": differences}
