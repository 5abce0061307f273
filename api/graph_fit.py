"""The results of a multiple Ising model, labelled."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from multistudy.base import Fit, NewRows, cached_table
from multistudy.diagnostics.graph import centrality, differences, edges, sensitivity, summary
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.summary import Description
from multistudy.inference.compiling import float64
from multistudy.inference.graph import guide
from multistudy.inference.graph.draws import program_arguments
from multistudy.models.priors.edges import GraphPrior

if TYPE_CHECKING:
    from multistudy.diagnostics.report.page import Section


class GraphFit(Fit):
    """Fitted graphs.

    A coupling is the log odds ratio of two items, given all the others. For ordinal items it is that of one
    step up in each.

    Examples
    --------
    >>> import numpy as np, pandas as pd, multistudy as ms
    >>> rng = np.random.default_rng(0)
    >>> survey = pd.DataFrame(rng.random((600, 3)) < 0.5, columns=list("abc")).assign(age=["young", "old"] * 300)
    >>> survey["b"] = survey["b"].where(rng.random(600) < 0.5, survey["a"])
    >>> fit = ms.fit(ms.MultiIsing(), ms.Studies(survey, study="age"))
    >>> fit.selected()[["study", "a", "b"]].to_numpy().tolist()
    [['old', 'a', 'b'], ['young', 'a', 'b']]
    """

    _result: GraphResult

    @property
    def likelihood(self) -> str:
        """Which likelihood was used: "exact" or "pseudo"."""
        return "exact" if self._result.exact else "pseudo"

    @property
    def coding(self) -> pd.DataFrame:
        """Item × level (0, 1, …): the answers that were read as each."""
        return summary.coding_table(self._result)

    @cached_table
    def edges(self) -> pd.DataFrame:
        """A row for each study and pair of items, with the columns `study, a, b, probability, coupling, lower, upper`.

        `probability` is that of the edge. The coupling and its 90% interval average over the edge's being there or not.
        """
        return edges.edge_table(self._result)

    def selected(self, fdr: float | None = None) -> pd.DataFrame:
        """The edges of each study's network.

        An edge is left out if a pair of its items' answers seems to be ruled out by the questionnaire.

        Parameters
        ----------
        fdr : float, optional
            Take the longest list with this Bayesian false discovery rate. By default, take the edges
            with probability above a half.

        Returns
        -------
        DataFrame
            Those rows of `edges`.
        """
        return self.edges[edges.selection(self._result, fdr).ravel()]

    @cached_table
    def evidence(self) -> pd.DataFrame:
        """For each row of `edges`: its `bayes_factor`, and a `verdict` that tells "no edge" from "no evidence".

        An edge can be improbable only because edges are rare. The Bayes factor takes that out: it is
        the posterior odds over the odds of any edge in that study. The verdict is "present" (above 3,
        and selected), "absent" (below 1/3), "undecided", or "prior" where the estimate rests on the prior.
        """
        columns = {"bayes_factor": edges.bayes_factors(self._result), "verdict": edges.verdicts(self._result)}
        return edges.by_edge(self.data.variables, {"study": self.data.studies}, columns)

    @property
    def relatedness(self) -> pd.DataFrame:
        """Study × study: the probability that two studies are linked, and so tend to have the same edges."""
        return differences.relatedness_table(self._result)

    @cached_table
    def differences(self) -> pd.DataFrame:
        """A row for each pair of studies and edge, with the columns `study, other, a, b` and the following.

        `probability` is that just one of the two has the edge. `difference` is the coupling in `study` less that
        in `other`, with its 90% interval in `lower` and `upper`. `probability_differs` is that the two couplings
        differ, in presence or in size; a plain fit can judge only their presence.
        """
        return differences.difference_table(self._result)

    def different(self, fdr: float = 0.05) -> pd.DataFrame:
        """The differences between the studies' couplings that are established.

        Edges whose verdict is "prior" in either study are left out.

        Parameters
        ----------
        fdr : float
            The expected share of the rows that are false, over all pairs of studies and edges.

        Returns
        -------
        DataFrame
            The rows of `differences` with the highest `probability_differs`. That is always above 1 − 4 `fdr`, and
            above a half.
        """
        return differences.established(self._result, self.differences, fdr)

    @cached_table
    def network_differences(self) -> pd.DataFrame:
        """A row for each pair of studies, which says whether their networks differ at all, and by how much.

        `probability_differs` is that any coupling differs, and `edges_differing` is the expected number that do.
        `distance` is ‖λ − λ′‖ / (‖λ‖ + ‖λ′‖), with its 90% interval in `lower` and `upper`: 0 for equal networks,
        about 0.7 for networks with no edge in common, and 1 if one is the reverse of the other.
        """
        return differences.network_table(self._result)

    @cached_table
    def coefficients(self) -> pd.DataFrame:
        """The covariates' effects, with the columns `study, item, term, estimate, lower, upper` (90%).

        An estimate is the change in the log odds of a yes, or of one level over the level below, for one unit
        of the term and with the other items held fixed.
        """
        return centrality.coefficient_table(self._result)

    def centrality(self, probability: float = 0.9) -> pd.DataFrame:
        """How central each item is in each study's network.

        An item's "strength" is the sum of the sizes of its couplings, and its "expected_influence" is their sum
        with their signs. Its "predictability" is the share of its variance that the other items and the covariates
        explain. That needs the training rows, so a fit that was saved without them lacks it.

        Parameters
        ----------
        probability : float
            That of the intervals.

        Returns
        -------
        DataFrame
            With the columns `study, item, measure, estimate, lower, upper`.
        """
        return centrality.centrality_table(self._result, probability)

    def sensitivity(self, priors: Mapping[str, GraphPrior] | None = None) -> pd.DataFrame:
        """Fit the model again under other priors, and show how the verdicts of `evidence` depend on them.

        Parameters
        ----------
        priors : dict of GraphPrior, optional
            Each under its name. By default: a slab three times as narrow and as wide, five times
            fewer and more edges by their odds, and the plain model.

        Returns
        -------
        DataFrame
            For each row of `edges`: the verdict as `fitted`, a column of verdicts for each prior, and whether
            they all agree, as `stable`. `attrs["unconverged"]` names any of the fits that did not converge.
        """
        return sensitivity.sensitivity_table(self._result, priors)

    def log_density(self, new: NewRows = None) -> pd.Series:
        """The log predictive probability of each row, over its observed answers.

        Parameters
        ----------
        new : DataFrame or Studies, optional
            Rows with the training columns, from the training groups. By default, the training rows.

        Returns
        -------
        Series
            Named "exact_log_density" or "pseudo_log_density". The second sums each answer's log
            probability given the others, and can't be compared with the first.
        """
        return super().log_density(new).rename(f"{self.likelihood}_log_density")

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords with which `model.program` describes the training data. Set `z` to None to simulate."""
        self._result.require_rows("`arguments`")
        return program_arguments(self.model, self._result.responses)

    @property
    def guide(self) -> Callable[..., None]:
        """After "vi", the variational approximation, as a NumPyro guide for `model.program(**arguments)`."""
        return partial(guide.guide, self.model, self._result.responses, self._variational)

    @property
    def elbo(self) -> float:
        """After "vi", the ELBO of `guide`, to second order in the couplings. Imputed answers count as observed."""
        variational = self._variational
        self._result.require_rows("`elbo`")
        with float64():
            return guide.elbo(self.model, self._result.responses, variational)

    @property
    def _variational(self) -> dict[str, np.ndarray]:
        if self._result.posterior.variational is None:
            raise AttributeError("Only 'vi' gives a guide and an ELBO.")
        return self._result.posterior.variational

    def _describe(self) -> Description:
        return summary.describe(self._result)

    def _sections(self) -> list["Section"]:
        from multistudy.diagnostics.graph.report import sections

        return sections(self._result)

    def _tables(self) -> dict[str, pd.DataFrame]:
        with_verdicts = self.edges.join(self.evidence[["bayes_factor", "verdict"]])
        tables = {
            "edges": with_verdicts.set_index(["study", "a", "b"]),
            "relatedness": self.relatedness,
            "differences": self.differences.set_index(["study", "other", "a", "b"]),
            "different": self.different().set_index(["study", "other", "a", "b"]),
            "network_differences": self.network_differences.set_index(["study", "other"]),
            "centrality": self.centrality().set_index(["study", "item", "measure"]),
        }
        if len(self.coefficients):
            tables["coefficients"] = self.coefficients.set_index(["study", "item", "term"])
        return tables
