"""What the sampler carries from one sweep to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference.graph.edge_prior import Hyperparameters
from multistudy.inference.graph.vi import MeanField
from multistudy.models.arrays import Array
from multistudy.models.graph import MultiIsing

CLEAR_DEPARTURE = 3  # standard errors from the other groups, at which a coupling starts with a value of its own


class Parameters(NamedTuple):
    """One value of the model's parameters."""

    main: jax.Array  # (S, slot · p)
    coupling: jax.Array  # (S, edge): exactly zero where the edge is absent
    hyper: Hyperparameters
    departs: jax.Array | None = None  # (S, edge): present, with a value of its own. The plain model has none.


class GraphChain(NamedTuple):
    """The state of one chain."""

    parameters: Parameters
    z: Array  # the answers, with this chain's imputations
    sweeps: Array
    key: jax.Array
    warmup: Array  # the sweeps during which the next is tuned
    step_size: Array  # of the Hamiltonian move


def common_value(coupling: Array, is_common: Array) -> jax.Array:
    """Each edge's common value, from the couplings (S, edge) that have it; or zero if none does."""
    return jnp.where(is_common.any(0), jnp.where(is_common, coupling, -jnp.inf).max(0), 0.0)


class Values(NamedTuple):
    """The values that the couplings take, (1 + S, edge): each edge's common one, and below it each group's own."""

    value: jax.Array
    in_use: jax.Array

    @classmethod
    def of(cls, now: Parameters) -> "Values":
        """The values in the parameters `now`, of a model that isn't plain."""
        assert now.departs is not None
        is_common = (now.coupling != 0) & ~now.departs
        value = jnp.vstack([common_value(now.coupling, is_common), now.coupling])
        return cls(value, jnp.vstack([is_common.any(0), now.departs]))

    def by_group(self, by_value: Array) -> jax.Array:
        """From an array like `value`, the entry (S, edge) that each group takes if it has the edge."""
        return jnp.where(self.in_use[1:], by_value[1:], by_value[0])


def is_lone(coupling: Array) -> jax.Array:
    """Where a group has an edge that no other has, (S, edge)."""
    included = jnp.not_equal(coupling, 0)
    return included & (included.sum(0) == 1)


def pooled_estimate(q: MeanField, weights: Array | float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Each edge's mean coupling over the groups, by precision and by `weights`; and its standard error."""
    precision = np.asarray(weights) * np.asarray(q.slab.precision)
    total = precision.sum(0).clip(1e-12)
    return (precision * np.asarray(q.slab.mean)).sum(0) / total, total**-0.5


def dispersed_start(model: MultiIsing, signs: Array, q: MeanField, rng: np.random.Generator) -> Parameters:
    """A start from the approximation, with twice its spread and with many more of the doubtful edges flipped."""
    q = jax.tree.map(np.asarray, q)
    main: Any = rng.normal(q.main.mean, 2 * (q.main.precision**-0.5).clip(max=1))
    slab: Any = rng.normal(q.slab.mean, 2 * (q.slab.precision**-0.5).clip(max=abs(signs)))
    yes = np.clip(q.probability, 0, 1) ** (1 / 1.3)
    no = np.clip(1 - q.probability, 0, 1) ** (1 / 1.3)
    included = rng.random(slab.shape) * (yes + no) < yes
    hyper = q.hyper._replace(links=0 * q.hyper.links)
    if model.plain:
        return Parameters(main, included * slab, hyper)

    groups = len(slab)
    mean, error = pooled_estimate(q, included)
    common = rng.normal(mean, 2 * error.clip(max=np.abs(signs)))
    departs = included & (abs(q.slab.mean - mean) * q.slab.precision**0.5 > CLEAR_DEPARTURE)
    extra: Any = {
        "offsets": np.zeros(groups) if model.linked and groups > 1 else None,
        "slab_scale": np.array(rng.uniform(0.2, 0.8) * model.prior.slab_variance**0.5),
        "agreement": np.array(rng.uniform(0.6, 0.9)),
        "departure_rate": np.full(groups, 0.05),
    }
    return Parameters(main, included * np.where(departs, slab, common), hyper._replace(**extra), departs)
