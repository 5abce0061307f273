"""The variational approximation as a NumPyro guide, with its ELBO and its draws."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.util import compute_log_probs

from multistudy.inference.compiling import compiled
from multistudy.inference.graph.draws import bound_program, named_main
from multistudy.inference.graph.edge_prior import pattern_scores
from multistudy.inference.graph.responses import Responses
from multistudy.inference.graph.state import Parameters
from multistudy.inference.graph.vi import MeanField
from multistudy.inference.sites import BoundProgram
from multistudy.models.arrays import Array
from multistudy.models.distributions.ising import Ising
from multistudy.models.distributions.pairwise import all_states, symmetric
from multistudy.models.graph import MultiIsing

Variational = dict[str, np.ndarray]


def variational_parameters(q: MeanField) -> Variational:
    """The parameters of `q` by name."""
    parameters = {
        "main_mean": q.main.mean,
        "main_precision": q.main.precision,
        "slab_mean": q.slab.mean,
        "slab_precision": q.slab.precision,
        "log_bayes_factor": q.log_bayes_factor,
        "probability": q.probability,
        "sparsity": q.hyper.sparsity,
        "link": q.hyper.links,
        "lean": q.hyper.slab_mean,
        "elbo_remainder": q.elbo_remainder,
    }
    return {name: np.asarray(values) for name, values in parameters.items()}


def sample_mean_field(q: MeanField, size: int, rng: np.random.Generator) -> Parameters:
    """One chain of `size` independent draws from `q`."""
    totals, states = map(np.asarray, _cumulative_patterns(q))
    q = jax.tree.map(np.asarray, q)
    patterns = np.array([np.searchsorted(row, rng.random(size) * row[-1]) for row in totals])
    main: Any = rng.normal(q.main.mean, q.main.precision**-0.5, (1, size, *q.main.mean.shape))
    coupling: Any = rng.normal(q.slab.mean, q.slab.precision**-0.5, (1, size, *q.slab.mean.shape))
    coupling *= states.astype(bool)[patterns].transpose(1, 2, 0)
    hyper = jax.tree.map(lambda point: np.broadcast_to(point, (1, size, *point.shape)), q.hyper)
    return Parameters(main, coupling, hyper)


@compiled()
def _cumulative_patterns(q: MeanField) -> tuple[jax.Array, jax.Array]:
    groups = len(q.probability)
    scores = pattern_scores(q.hyper.log_table(groups), q.log_bayes_factor)
    return jax.nn.softmax(scores).cumsum(1), all_states(groups)


def _points(model: MultiIsing, q: Variational) -> dict[str, Array]:
    """The sites at which the approximation is a point."""
    sparsity = q["sparsity"] if model.prior.per_edge else q["sparsity"][0]
    points: dict[str, Array] = {"prior_probability": jax.nn.sigmoid(sparsity)}
    if model.linked and len(q["link"]):
        points |= {"linked": np.ones(len(q["link"])), "strength": q["link"]}
    if model.prior.lean_variance:
        points["lean"] = q["lean"]
    return points


def guide(model: MultiIsing, data: Responses, q: Variational, /, *_args: Any, **_keywords: Any) -> None:
    """The approximation as NumPyro sites. It takes the program's arguments, and needs none of them."""
    groups, edges = q["probability"].shape
    for name, value in _points(model, q).items():
        if name in ("linked", "strength"):
            with numpyro.plate("pair", len(value)):
                numpyro.sample(name, dist.Delta(value))
        else:
            numpyro.sample(name, dist.Delta(value, event_dim=value.ndim))
    with numpyro.plate("edge", edges):
        patterns = Ising(q["sparsity"][:, None] + q["log_bayes_factor"].T, 2 * symmetric(q["link"], groups))
        included = numpyro.sample("included", patterns)
        mean = jnp.where(included, q["slab_mean"].T, q["lean"] * data.signs[:, None])
        prior_scale = model.prior.slab_variance**0.5 * jnp.abs(data.signs)[:, None]
        scale = jnp.where(included, q["slab_precision"].T ** -0.5, prior_scale)
        numpyro.sample("slab", dist.Normal(mean, scale).to_event(1))
    scales = named_main(model, data, q["main_precision"] ** -0.5)
    with numpyro.plate("group", groups):
        for name, means in named_main(model, data, q["main_mean"]).items():
            numpyro.sample(name, dist.Normal(means, scales[name]).to_event(means.ndim - 1))


def elbo(model: MultiIsing, data: Responses, q: Variational) -> float:
    """The ELBO of `guide`, to second order in the couplings. Imputed answers count as observed."""
    program = bound_program(model, data._replace(missing=None))
    return float(_elbo(model, program, q, named_main(model, data, q["main_mean"])))


@compiled("model")
def _elbo(model: MultiIsing, program: BoundProgram, q: Variational, main: dict[str, Array]) -> Array:
    points = _points(model, q)
    coupling = (q["probability"] * q["slab_mean"]).T
    means = main | {"slab": coupling, "included": jnp.ones(coupling.shape)}
    terms, _ = compute_log_probs(program, (), {}, points | means)
    return q["elbo_remainder"] + sum(terms[site] for site in ["z", *points])
