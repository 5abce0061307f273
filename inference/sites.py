"""What any NumPyro program says about draws of its sites: their densities, and new data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from inspect import ismethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import compute_log_probs

from multistudy.inference.compiling import compiled
from multistudy.models.arrays import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundProgram:
    """A NumPyro program with its keywords. As an argument of a compiled function, only its `arrays` are traced."""

    function: Callable[..., None] = field(metadata={"static": True})
    arrays: dict[str, Any]  # the data
    constants: tuple[tuple[str, Any], ...] = field(default=(), metadata={"static": True})  # what sets shapes; hashable

    def __post_init__(self) -> None:
        # Methods are equal only if they are of the very same object, so each equal model would be compiled anew.
        if ismethod(self.function):
            method = getattr(_first_equal(self.function.__self__), self.function.__name__)
            object.__setattr__(self, "function", method)

    def run(self, arrays: dict[str, Any]) -> None:
        """Run the program on other `arrays`."""
        self.function(**arrays, **dict(self.constants))

    def __call__(self) -> None:
        """Run the program."""
        self.run(self.arrays)


@lru_cache(32, typed=True)
def _first_equal(model: Any) -> Any:
    return model


class Site(NamedTuple):
    """The form of a site."""

    kind: str  # "latent", "observed" or "deterministic"
    shape: tuple[int, ...]
    support: Any = None  # the constraint on each entry
    is_discrete: bool = False


def all_sites(program: BoundProgram) -> dict[str, Site]:
    """A program's sample and deterministic sites. Nothing is computed or compiled."""
    found = {}

    def inspect(program: BoundProgram) -> None:
        for name, site in handlers.trace(handlers.seed(program, 0)).get_trace().items():
            if site["type"] == "deterministic":
                found[name] = Site("deterministic", jnp.shape(site["value"]))
            elif site["type"] == "sample":
                support = site["fn"].support
                kind = "observed" if site["is_observed"] else "latent"
                entry_support = getattr(support, "base_constraint", support)
                found[name] = Site(kind, jnp.shape(site["value"]), entry_support, support.is_discrete)

    jax.eval_shape(inspect, program)
    return found


def latent_sites(program: BoundProgram) -> dict[str, Site]:
    """The sites that a program samples and doesn't observe."""
    return {name: site for name, site in all_sites(program).items() if site.kind == "latent"}


def log_prior(program: BoundProgram, draws: dict[str, np.ndarray], names: Iterable[str]) -> dict[str, np.ndarray]:
    """The log prior (draw,) of each site in `names`. `draws` (draw, …) must have those sites and their parents."""
    return jax.tree.map(np.asarray, _log_prior(program, draws, tuple(names)))


@compiled("names")
def _log_prior(program: BoundProgram, draws: Mapping[str, Array], names: tuple[str, ...]) -> dict[str, Array]:
    def of_draw(draw: dict[str, Array]) -> dict[str, Array]:
        # Sites that the draw lacks are simulated. They reach no result, so that is never compiled.
        terms, _ = compute_log_probs(handlers.seed(program, 0), (), {}, draw)
        return {name: terms[name] for name in names}

    return jax.lax.map(of_draw, draws)


def predict(
    program: BoundProgram, draws: dict[str, np.ndarray], size: int, names: Iterable[str], seed: int
) -> dict[str, np.ndarray]:
    """Simulate the sites in `names` `size` times by NumPyro's `Predictive`: from each of the `draws`, or the prior."""
    return jax.tree.map(np.asarray, _predict(program, draws, size, tuple(names), seed))


@compiled("size", "names")
def _predict(
    program: BoundProgram, draws: Mapping[str, Array], size: int, names: tuple[str, ...], seed: int
) -> dict[str, Array]:
    # A non-centred prior's weights are a deterministic site, whose parents are not among the draws.
    predictive = Predictive(program, draws, num_samples=size, return_sites=names, condition_deterministic=True)
    return predictive(jax.random.key(seed))
