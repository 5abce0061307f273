"""Each row's likelihood under any NumPyro program, with that row's own latent variables integrated out.

Cross-validation needs this: a held-out row's latent variables were never sampled. The integral is taken by
importance sampling from a Laplace approximation, which is exact if they are Normal given the row, as factor scores are.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from numpyro import handlers
from numpyro.distributions import biject_to

from multistudy.inference.compiling import compiled
from multistudy.inference.sites import BoundProgram
from multistudy.models.arrays import Array

MOST_NEWTON_STEPS = 50
IMPORTANCE_DRAWS = 16

Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # each latent site that has a value for each row, and its shape


def row_log_likelihood(program: BoundProgram, draws: dict[str, np.ndarray], rows: int, latent: Shapes) -> np.ndarray:
    """The log-likelihood (draw, row) under `draws` (draw, …) of the sites that don't belong to a row.

    Observed sites, and the `latent` ones, must have the rows along their first axis.
    """
    size = sum(math.prod(shape[1:]) for _, shape in latent)
    normals = np.random.default_rng(0).standard_normal((IMPORTANCE_DRAWS // 2, rows, size))
    return np.asarray(_under_each_draw(program, draws, np.r_[normals, -normals], latent))


@compiled("latent")
def _under_each_draw(program: BoundProgram, draws: Mapping[str, Array], normals: Array, latent: Shapes) -> Array:
    _, rows, size = normals.shape

    def of_draw(draw: dict[str, Array]) -> Array:
        def log_joint(z: Array) -> Array:
            return _log_joint(handlers.substitute(program, draw), latent, z)

        if not size:
            return log_joint(jnp.zeros((rows, 0)))
        mode, precisions, axes = _laplace(log_joint, jnp.zeros((rows, size)))
        proposals = mode + jnp.einsum("nab,inb->ina", axes, normals / jnp.sqrt(precisions))
        log_proposal = (jnp.log(precisions / (2 * math.pi)) - normals**2).sum(2) / 2
        return logsumexp(jax.lax.map(log_joint, proposals) - log_proposal, 0) - math.log(len(normals))

    return jax.lax.map(of_draw, draws)


def _log_joint(program: Any, latent: Shapes, z: Array) -> Array:
    """Each row's log density of its data and of its latent variables, whose unconstrained values are `z`."""
    rows = len(z)
    ends = np.cumsum([math.prod(shape[1:]) for _, shape in latent], dtype=int)
    parts = jnp.split(z, ends, axis=1)
    unconstrained = {name: part.reshape(shape) for (name, shape), part in zip(latent, parts, strict=False)}
    terms = []

    def constrained(site: dict[str, Any]) -> Array | None:
        if site["name"] not in unconstrained:
            return None
        transform = biject_to(site["fn"].support)
        value = transform(unconstrained[site["name"]])
        terms.append(transform.log_abs_det_jacobian(unconstrained[site["name"]], value))
        return value

    for name, site in handlers.trace(handlers.substitute(program, substitute_fn=constrained)).get_trace().items():
        if site["type"] == "sample" and (site["is_observed"] or name in unconstrained):
            distribution = site["fn"]
            log_prob = distribution.log_prob(site["value"])
            if jnp.shape(log_prob)[:1] != (rows,):
                raise ValueError(f"The site {name!r} needs a density for each row. Put the rows on its first axis.")
            terms.append(log_prob if site["scale"] is None else site["scale"] * log_prob)
    return jnp.concat([term.reshape(rows, -1) for term in terms], axis=1).sum(1)


def _laplace(log_joint: Any, start: Array) -> tuple[Array, Array, Array]:
    """Each row's mode by damped Newton steps, and the eigenvalues and eigenvectors of its curvature there."""
    gradient_of = jax.grad(lambda z: log_joint(z).sum())

    def curvature(z: Array) -> tuple[Array, Array]:
        # Rows are independent, so one derivative gives a column of every row's Hessian.
        columns = jax.vmap(lambda unit: jax.jvp(gradient_of, (z,), (jnp.broadcast_to(unit, z.shape),))[1])
        values, vectors = jnp.linalg.eigh(-columns(jnp.eye(z.shape[1])).transpose(1, 0, 2))
        return abs(values).clip(1e-2), vectors

    def newton(carried: tuple[Any, ...]) -> tuple[Any, ...]:
        z, damping, _, steps = carried
        values, vectors = curvature(z)
        along_axes = jnp.einsum("nab,na->nb", vectors, gradient_of(z))
        trial = z + damping * jnp.einsum("nab,nb->na", vectors, along_axes / values)
        better = (log_joint(trial) >= log_joint(z))[:, None]
        gain_in_reach = (damping * along_axes**2 / values).sum(1).max()
        return jnp.where(better, trial, z), jnp.where(better, 1.0, damping / 4), gain_in_reach, steps + 1

    first = start, jnp.ones((len(start), 1)), jnp.inf, 0
    mode, *_ = jax.lax.while_loop(lambda done: (done[2] > 1e-4) & (done[3] < MOST_NEWTON_STEPS), newton, first)
    return mode, *curvature(mode)
