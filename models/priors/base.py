"""What a prior on loadings is: its NumPyro sites, and nothing else."""

from abc import ABC, abstractmethod
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro

from multistudy.models.arrays import Array


def require_hashable(prior: "Prior") -> None:
    """Refuse a prior that can't be compiled into a fit, or saved with it."""
    try:
        hash(prior)
    except TypeError as error:
        raise ValueError(
            f"{type(prior).__name__} must be a frozen dataclass of numbers, text and tuples ({error}). "
            "Give an array as a tuple."
        ) from None


class Prior(ABC):
    """A prior on a matrix of weights, such as the loadings, which has a column for each factor.

    Subclass it as a frozen dataclass, and define `sample`. That is all that "nuts" needs. For "vi", "em"
    and "gibbs", also register its coordinate updates: see `multistudy.inference.factor.updates`.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> import numpyro.distributions as dist
    >>> @dataclass(frozen=True)
    ... class StudentPrior(Prior):
    ...     def sample(self, name, order, variables):
    ...         return numpyro.sample(name, dist.StudentT(3, 0, 0.5).expand([variables]).to_event(1))
    >>> with numpyro.handlers.seed(rng_seed=0):
    ...     StudentPrior().sample_columns("loadings", np.arange(2), variables=5).shape
    (2, 5)
    """

    sparse: ClassVar[bool] = False  # whether it selects loadings, and so fixes their rotation

    @property
    def is_published(self) -> bool:
        """Whether it is a preset with a paper's constants, which makes the whole model that paper's."""
        return False

    @abstractmethod
    def sample(self, name: str, order: np.ndarray, variables: int) -> Array:
        """Declare the prior's sites. This runs inside a plate over the columns.

        Parameters
        ----------
        name : str
            The site of the weights. Other sites start with it, as in `f"{name}_scale"`.
        order : array of int (column,)
            Each column's place, from 0, among those of its study or among the shared ones.
        variables : int
            The length of each column, p.

        Returns
        -------
        array (column, p)
            The weights.
        """

    def sample_marginal(self, name: str, order: np.ndarray, variables: int) -> Array:
        """Declare the sites of `sample`, with any discrete ones summed out. By default, just as `sample` does."""
        return self.sample(name, order, variables)

    def sample_columns(self, name: str, order: np.ndarray, variables: int, marginal: bool = False) -> Array:
        """Run `sample`, or `sample_marginal`, in its plate. With no columns there are no sites."""
        if len(order) == 0:
            return jnp.zeros((0, variables))
        with numpyro.plate(f"{name}_column", len(order)):
            weights = (self.sample_marginal if marginal else self.sample)(name, order, variables)
        if jnp.shape(weights) != (len(order), variables):
            raise ValueError(
                f"{type(self).__name__}.sample must return the shape (column, variable), {(len(order), variables)}, "
                f"not {jnp.shape(weights)}. End the distribution with .expand([variables]).to_event(1)."
            )
        return weights
