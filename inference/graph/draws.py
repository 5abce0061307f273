"""Between the engines' parameters, the named draws of a `Posterior`, and the program's sites.

The named draws are the program's `coupling`, `main`, `effects` and hyperparameters, and `departure`: where an
edge is present with a value of its own. They leave out what the likelihood never sees, such as the
coupling of an absent edge or the strength of an absent link.
"""

from typing import Any

import numpy as np
from scipy.special import expit

from multistudy.inference.base import Draws
from multistudy.inference.graph.responses import Responses
from multistudy.inference.graph.state import Parameters
from multistudy.inference.sites import BoundProgram
from multistudy.models.arrays import Array
from multistudy.models.graph import MultiIsing
from multistudy.models.priors.edges import SLAB_DEGREES, block_size, slab_width

# The sites with no parents.
TOP_LEVEL = ("main", "effects", "lean", "agreement", "sparsity_offset", "slab_scale", "departure_rate")
NAMES = ("coupling", *TOP_LEVEL, "sparsity", "link", "departure")


def named_main(model: MultiIsing, data: Responses, main: Array) -> dict[str, Any]:
    """The engines' `main` (…, slot · p) as the program's `main` and, with covariates, its `effects`."""
    steps, effects = data.split(main)
    sites = {"main": steps if model.ordinal else steps[..., 0]}
    return sites if data.covariates is None else sites | {"effects": effects}


def named(model: MultiIsing, data: Responses, parameters: Parameters) -> Draws:
    """The engines' `parameters`, with any leading axes, by name."""
    hyper = parameters.hyper
    draws: dict[str, Any] = {
        "coupling": parameters.coupling,
        **named_main(model, data, parameters.main),
        "sparsity": hyper.sparsity if model.prior.per_edge else hyper.sparsity[..., 0],
        "lean": hyper.slab_mean if model.prior.lean_variance else None,
        "agreement": hyper.agreement if model.prior.lean_variance else None,
        "link": hyper.links if model.linked and hyper.links.shape[-1] else None,
        "sparsity_offset": hyper.offsets,
        "slab_scale": hyper.slab_scale,
        "departure_rate": hyper.departure_rate,
        "departure": None if parameters.departs is None else parameters.departs.astype(np.int8),
    }
    return {name: values for name, values in draws.items() if values is not None}


def from_sites(sites: Draws) -> Draws:
    """The named draws, from a collection of them or of the program's `sites`."""
    draws = {name: sites[name] for name in NAMES if name in sites}
    if "departs" in sites:
        draws["departure"] = (sites["departs"].mT * (sites["coupling"] != 0)).astype(np.int8)
    return draws


def top_level_sites(model: MultiIsing, draws: Draws, rng: np.random.Generator) -> Draws:
    """The latent sites that have no parents. The strength of an absent link is drawn from its prior."""
    sites: Draws = {name: draws[name] for name in TOP_LEVEL if name in draws}
    groups = draws["coupling"].shape[-2]
    k = block_size(draws["link"], groups) if "sparsity_offset" in draws else 1
    sites["prior_probability"] = expit(k * draws["sparsity"])
    if "link" in draws:
        linked = draws["link"] > 0
        unused = rng.exponential(model.prior.link_strength(groups, model.plain), linked.shape)
        sites["linked"] = linked.astype(int)
        sites["strength"] = np.where(linked, draws["link"], unused)
    return sites


def to_sites(model: MultiIsing, data: Responses, draws: Draws, rng: np.random.Generator) -> Draws:
    """Every latent site of the program. Values that no group uses are drawn from their prior."""
    coupling = draws["coupling"].mT
    included = coupling != 0
    signs = np.asarray(data.signs)[:, None]
    mean = np.asarray(draws.get("lean", 0.0))[..., None, None] * signs
    sites = top_level_sites(model, draws, rng) | {"included": included.astype(int)}
    if model.plain:
        unused = rng.normal(mean, model.prior.slab_variance**0.5 * abs(signs), coupling.shape)
        return sites | {"slab": np.where(included, coupling, unused)}

    width = slab_width(draws.get("lean", 0.0), draws["slab_scale"])

    def from_slab(shape: tuple[int, ...]) -> np.ndarray:
        agrees = rng.random(shape) < np.asarray(draws.get("agreement", 1.0))[..., None, None]
        return np.where(agrees, mean, -mean) + width[..., None, None] * signs * rng.standard_t(SLAB_DEGREES, shape)

    is_own = draws["departure"].mT > 0
    is_common = included & ~is_own
    common = np.take_along_axis(coupling, is_common.argmax(-1, keepdims=True), -1)
    would_depart = rng.random(coupling.shape) < draws["departure_rate"][..., None, :]
    return sites | {
        "common": np.where(is_common.any(-1, keepdims=True), common, from_slab(common.shape))[..., 0],
        "slab": np.where(is_own, coupling, from_slab(coupling.shape)),
        "departs": np.where(included, is_own, would_depart).astype(int),
    }


def program_arguments(model: MultiIsing, data: Responses) -> dict[str, Any]:
    """The keywords with which the program describes `data`. The pseudo-likelihood takes imputed answers."""
    return {
        "z": data.z,
        "shape": data.z.shape,
        "observed": ~data.missing if data.missing is not None and data.is_exact(model) else None,
        "counts": data.counts,
        "centre": data.centre,
        "signs": data.signs,
        "power": data.power,
        "levels": data.levels,
        "covariates": data.covariates,
        "plain": model.plain,
    }


def bound_program(model: MultiIsing, data: Responses) -> BoundProgram:
    """The program, given `data`."""
    arguments = program_arguments(model, data)
    constants = tuple((name, arguments.pop(name)) for name in ("shape", "plain"))
    return BoundProgram(model.program, arguments, constants)


def simulating_program(model: MultiIsing, data: Responses, covariates: np.ndarray | None = None) -> BoundProgram:
    """The program that simulates answers for rows with these `covariates` (row, S, C); by default, one typical row."""
    if covariates is None:
        covariates = np.zeros((1, len(data.centre), 0 if data.covariates is None else data.covariates.shape[-1]))
    arrays: dict[str, Any] = {"centre": data.centre, "signs": data.signs, "levels": data.levels}
    arrays["covariates"] = None if data.covariates is None else covariates
    return BoundProgram(model.program, arrays, (("shape", (len(covariates), *data.centre.shape)),))
