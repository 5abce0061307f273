"""What every fit offers, whatever its model."""

import os
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from multistudy.data import Studies
from multistudy.diagnostics.checks import Checks, run_checks
from multistudy.diagnostics.result import Result
from multistudy.diagnostics.summary import Description
from multistudy.inference.options import Options
from multistudy.output import staged

if TYPE_CHECKING:
    from xarray import DataTree

    from multistudy.diagnostics.report.page import Section

NewRows = Any  # None, or whatever `Studies` takes or is


class cached_table(cached_property[pd.DataFrame]):
    """A table that is built once. Each caller gets a copy, so that editing it changes no other result."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else super().__get__(instance, owner).copy()

    def __set__(self, instance: Any, value: pd.DataFrame) -> None:
        # Having this method is what sends later reads through `__get__`, and not straight to the cache.
        raise AttributeError("Results can't be replaced.")


class Fit(ABC):
    """A fitted model, from `multistudy.fit` or `multistudy.load`.

    Its tables keep the labels, the row order and the units of the data. The plotting and ArviZ
    libraries are slow to import, so the methods that need them import them on first use.
    """

    def __init__(self, result: Result) -> None:
        self._result = result

    @abstractmethod
    def _describe(self) -> Description:
        """The content of the summary."""

    def _sections(self) -> list["Section"]:
        """The figures and tables of the report that belong to this family of models."""
        return []

    def _tables(self) -> dict[str, pd.DataFrame]:
        """The tables that the command line writes after a fit, by name."""
        return {}

    def _row_tables(self, new: NewRows) -> dict[str, pd.DataFrame]:
        """The tables that the command line writes for new rows, by name."""
        return {"log_density": self.log_density(new).to_frame()}

    @cached_property
    def _checks(self) -> Checks:
        return run_checks(self._result)

    @property
    def model(self) -> Any:
        """The model that was fitted."""
        return self._result.model

    @property
    def method(self) -> str:
        """The engine that fitted the model: "vi", "svi", "em", "gibbs" or "nuts"."""
        return self._result.method

    @property
    def options(self) -> Options:
        """The keywords that `multistudy.fit` was given, such as `seed`."""
        return self._result.options

    @property
    def data(self) -> Studies:
        """The training data. After `save(path, rows=False)` they have their columns, but no rows."""
        return self._result.data

    @property
    def converged(self) -> bool:
        """Whether an optimiser stopped by its own rule, or a sampler's chains agree and no draw diverged."""
        return self._result.posterior.stats.converged

    @property
    def iterations(self) -> int:
        """The number of an optimiser's iterations in all, or of the steps in each of a sampler's chains."""
        return self._result.posterior.stats.iterations

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """The posterior draws (chain, draw, …), under the program's site names and on its scale.

        NumPyro takes them: `Predictive(fit.model.program, fit.draws, batch_ndims=2, condition_deterministic=True)`.
        A factor model's draws are aligned with its tables, and leave out the prior's hyperparameters.
        For labelled draws in the data's units, use `idata`.
        """
        return self._result.site_draws

    @cached_property
    def idata(self) -> "DataTree":
        """The fit as ArviZ's tree.

        It has the groups `posterior`, `log_likelihood` (one value for each row), `log_prior`, `sample_stats`,
        `observed_data` and `constant_data`. Its attribute `draws_method` says how the draws were made.
        """
        from multistudy.diagnostics.arviz import to_idata

        return to_idata(self._result)

    def log_density(self, new: NewRows = None) -> pd.Series:
        """The log predictive density of each row, in the data's own units.

        Parameters
        ----------
        new : DataFrame, AnnData or Studies, optional
            Rows with the training columns. By default, the training rows.

        Returns
        -------
        Series
            One value for each row, over its observed cells.
        """
        rows = self._result.read(new)
        return pd.Series(self._result.log_density(rows), rows.index, name="log_density")

    def predictive(self, draws: int | None = None, prior: bool = False, by_cell: bool = False) -> "DataTree":
        """Simulate tables like the training data, for ArviZ's predictive plots and checks.

        Parameters
        ----------
        draws : int, optional
            How many tables, rounded up to the same number from each chain. By default, one for
            each posterior draw, or fewer if those would take more than 270 MB.
        prior : bool
            Whether to simulate from the prior too.
        by_cell : bool
            Whether to list the observed cells along one axis, as ArviZ's `loo_pit` and `loo_metrics` need.
            Each cell then has its whole row's log-likelihood, so take `loo` itself from `idata`.

        Returns
        -------
        DataTree
            `idata`, thinned to the draws that were used, with the group `posterior_predictive` and,
            on request, `prior` and `prior_predictive`.
        """
        from multistudy.diagnostics.arviz import with_predictions

        return with_predictions(self._result, draws, prior, by_cell)

    def check(self) -> pd.DataFrame:
        """Run posterior predictive checks: does the model reproduce each study's data?

        Returns
        -------
        DataFrame
            For each study and check: the real table's `distance` from 100 simulated ones, its `p_value`
            among them, and whether it is `flagged` as far beyond them all.
        """
        return self._checks.table.copy()

    def summary(self) -> str:
        """Describe the fit in words.

        Returns
        -------
        str
            What was fitted, to what, whether to trust it, and what to try next.
        """
        return str(self._describe())

    def report(self, path: str | os.PathLike[str], credit: str = "") -> None:
        """Write the summary, the figures and the checks as one self-contained HTML page.

        Parameters
        ----------
        path : str or path
            The file to write. An earlier one is replaced only once the new one is whole.
        credit : str
            A credit for the data, for the foot of the page.
        """
        text = self._page(credit)
        with staged(Path(path).parent) as scratch:
            (scratch / Path(path).name).write_text(text, encoding="utf-8")

    def _page(self, credit: str) -> str:
        from multistudy.diagnostics.report.fit import fit_page

        return fit_page(self._result, self._describe(), self._checks, self._sections(), credit)

    def save(self, path: str | os.PathLike[str], draws: bool = True, rows: bool = True) -> None:
        """Write the fit to one netCDF file, which `multistudy.load`, ArviZ and R can open.

        Parameters
        ----------
        path : str or path
            The file to write. An earlier one is replaced only once the new one is whole.
        draws : bool
            Whether a variational factor fit makes its draws and saves them. Without, ArviZ sees only the
            estimate, which is quicker and far smaller, and the loaded fit makes its draws when they are needed.
        rows : bool
            Whether to save the training rows. Without, the file holds no row's values, ID or scores,
            and can be sent to another site and applied to new rows there.
        """
        from multistudy.storage.writing import save

        save(self._result, Path(path), draws, rows)

    def __repr__(self) -> str:
        return self.summary()
