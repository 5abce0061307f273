"""Between the engines' parameters, the named draws of a `Posterior`, and the program's sites.

The named draws are the program's `coupling`, `main`, `sparsity`, `lean` and `link`. They leave out what
the likelihood never sees: the coupling of an absent edge, and the strength of an absent link.
"""

from typing import Any

import numpy as np
from scipy.special import expit

from multistudy.inference.base import Draws
from multistudy.inference.graph.gibbs import Parameters
from multistudy.inference.graph.responses import Responses
from multistudy.inference.sites import BoundProgram
from multistudy.models.graph import MultiIsing

NAMES = ("coupling", "main", "sparsity", "lean", "link")


def named(model: MultiIsing, parameters: Parameters) -> Draws:
    """The engines' `parameters`, with any leading axes, by name."""
    hyper = parameters.hyper
    draws: dict[str, Any] = {"coupling": parameters.coupling, "main": parameters.main}
    draws["sparsity"] = hyper.sparsity if model.prior.per_edge else hyper.sparsity[..., 0]
    if model.prior.lean_variance:
        draws["lean"] = hyper.slab_mean
    if model.linked and hyper.links.shape[-1]:
        draws["link"] = hyper.links
    return draws


def from_sites(sites: Draws) -> Draws:
    """The named draws among the program's `sites`."""
    return {name: sites[name] for name in NAMES if name in sites}


def top_level_sites(model: MultiIsing, draws: Draws, rng: np.random.Generator) -> Draws:
    """The latent sites that have no parents. The strength of an absent link is drawn from its prior."""
    sites: Draws = {name: draws[name] for name in ("main", "lean") if name in draws}
    sites["prior_probability"] = expit(draws["sparsity"])
    if "link" in draws:
        linked = draws["link"] > 0
        sites["linked"] = linked.astype(int)
        sites["strength"] = np.where(linked, draws["link"], rng.exponential(1 / model.prior.link_rate, linked.shape))
    return sites


def to_sites(model: MultiIsing, data: Responses, draws: Draws, rng: np.random.Generator) -> Draws:
    """Every latent site of the program. The coupling of an absent edge is drawn from its prior."""
    coupling = draws["coupling"].mT
    mean = np.asarray(draws.get("lean", 0.0))[..., None, None] * data.signs[:, None]
    unused = rng.normal(mean, model.prior.slab_variance**0.5, coupling.shape)
    edges = {"included": (coupling != 0).astype(int), "slab": np.where(coupling != 0, coupling, unused)}
    return top_level_sites(model, draws, rng) | edges


def program_arguments(model: MultiIsing, data: Responses) -> dict[str, Any]:
    """The keywords with which the program describes `data`. The pseudo-likelihood takes imputed answers."""
    summed_out = data.missing is not None and model.is_exact(data.centre.shape[1])
    return {
        "z": data.z,
        "shape": data.z.shape,
        "observed": np.logical_not(data.missing) if summed_out else None,  # type: ignore[arg-type]
        "counts": data.counts,
        "centre": data.centre,
        "signs": data.signs,
        "power": data.power,
    }


def bound_program(model: MultiIsing, data: Responses) -> BoundProgram:
    """The program, given `data`."""
    arguments = program_arguments(model, data)
    return BoundProgram(model.program, arguments, (("shape", arguments.pop("shape")),))


def simulating_program(model: MultiIsing, data: Responses, rows: int) -> BoundProgram:
    """The program that simulates `rows` answers in each group of `data`."""
    shape = (rows, *data.centre.shape)
    return BoundProgram(model.program, {"centre": data.centre, "signs": data.signs}, (("shape", shape),))
