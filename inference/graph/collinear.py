"""Further moves of the sampler, for items that are strongly associated, as roll-call votes are.

Such items can stand in for one another, so updates of one parameter or one answer at a time crawl.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse.csgraph import connected_components

from multistudy.inference.graph.likelihoods import Likelihood, Table, follow_edges
from multistudy.inference.graph.responses import Responses
from multistudy.inference.graph.slab import StudentSlab
from multistudy.inference.graph.state import Parameters, Values
from multistudy.inference.graph.vi import MeanField
from multistudy.inference.random_pool import RandomPool
from multistudy.models.arrays import Array
from multistudy.models.distributions.pairwise import pair_numbers
from multistudy.models.graph import MultiIsing

STRONG = 0.6  # the correlation within a group from which two items are twins
LEAPFROG_STEPS = 16
FIRST_STEP_SIZE = 0.2  # in conditional standard deviations
SWAPS_PER_ITEM = 2  # in each sweep
TARGET_ACCEPTANCE = 0.8


class Twins(NamedTuple):
    """The items that are strongly associated."""

    pairs: Array  # (p, 2): the most correlated, repeated if they are fewer
    cluster: Array  # (p,): a label that twins share


def find_twins(data: Responses) -> Twins | None:
    """The twins in `data`, if there are any."""
    data = jax.tree.map(np.asarray, data)
    items = len(data.levels)
    observed = 1 if data.missing is None else ~data.missing
    centred = np.sqrt(data.counts)[..., None] * observed * (data.z - data.centre)
    products = np.einsum("nsa,nsb->sab", centred, centred, optimize=True)
    # A few rows' worth is added to each variance, so that chance makes no twins in a small group.
    deviations = np.sqrt(products.diagonal(axis1=1, axis2=2) + 1)
    correlation = np.triu(abs(products / deviations[:, None] / deviations[..., None]).max(0), 1)
    strong = correlation > STRONG
    if items < 3 or not strong.any():
        return None
    strongest = np.argwhere(strong)[np.argsort(-correlation[strong], kind="stable")]
    return Twins(np.resize(strongest, (items, 2)), connected_components(strong, directed=False)[1])


def reflect_missing(pool: RandomPool, data: Responses, now: Parameters, twins: Twins) -> Responses:
    """Propose in each row to reverse the missing answers of some clusters of twins, which one by one would never go."""
    if data.missing is None:
        return data
    field = data.field(now.main, now.coupling)
    chosen = pool.uniform(*data.z.shape)[..., twins.cluster] < 0.5
    proposal = jnp.where(chosen & data.missing, np.array(data.levels) - 1 - data.z, data.z)
    accept = pool.accepts(field.unnormalised_log_prob(proposal) - field.unnormalised_log_prob(data.z))
    return data._replace(z=jnp.where(accept[..., None], proposal, data.z))


def swap_edges(
    pool: RandomPool,
    model: MultiIsing,
    likelihood: Likelihood,
    table: Table,
    now: Parameters,
    twins: Twins,
) -> Parameters:
    """Propose that twins exchange their edges to a third item, in all groups at once.

    The prior treats all edges alike in their own units, so it has no part in the acceptance.
    """
    items = len(likelihood.data.levels)
    numbers = jnp.asarray(pair_numbers(items))
    signs = jnp.asarray(likelihood.data.signs)

    def swap(carry: tuple[Table, Any], uniforms: jax.Array) -> tuple[tuple[Table, Any], None]:
        table, now = carry
        pair = jnp.asarray(twins.pairs)[(uniforms[0] * items).astype(int)]
        # Any item but those two, of which the first has the lower number.
        third = (uniforms[1] * (items - 2)).astype(int)
        third += third >= pair[0]
        third += third >= pair[1]
        edges = numbers[pair, third]
        exchanged = (now.coupling[:, edges] / signs[edges])[:, ::-1] * signs[edges]

        def change(carry: tuple[Table, jax.Array], i: Array) -> tuple[tuple[Table, jax.Array], jax.Array]:
            line, moved_main = follow_edges(model, likelihood, *carry, pair[i, None], third[None])
            step = (exchanged[:, i] - now.coupling[:, edges[i]])[:, None]
            return (line.table(step), moved_main(step)), line.log_likelihood(step).sum()

        (new_table, main), gains = jax.lax.scan(change, (table, now.main), jnp.arange(2))
        departs = now.departs.at[:, edges].set(now.departs[:, edges[::-1]])
        proposal = (
            new_table,
            now._replace(main=main, coupling=now.coupling.at[:, edges].set(exchanged), departs=departs),
        )
        accept = jnp.log(uniforms[2]) < gains.sum()
        return jax.tree.map(lambda new, old: jnp.where(accept, new, old), proposal, carry), None

    return jax.lax.scan(swap, (table, now), pool.uniform(SWAPS_PER_ITEM * items, 3))[0][1]


def move_together(
    pool: RandomPool, model: MultiIsing, likelihood: Likelihood, now: Parameters, q: MeanField, step_size: Array
) -> tuple[Parameters, jax.Array]:
    """Move the main effects and all the values in use by Hamiltonian Monte Carlo. Also returns the acceptance rate."""
    slab = StudentSlab.of(now.hyper, likelihood.data.signs)
    variances = likelihood.data.main_variances(model)
    before = Values.of(now)
    included = now.coupling != 0

    def couplings(values: jax.Array) -> jax.Array:
        return included * before.by_group(values)

    @jax.value_and_grad
    def log_density(position: tuple[jax.Array, jax.Array]) -> Array:
        main, values = position
        log_prior = (before.in_use * slab.log_prob(values)).sum() - (main**2 / variances).sum() / 2
        return likelihood.log_likelihood(main, couplings(values)) + log_prior

    # Each coordinate is measured in its conditional standard deviation, and those not in use stay still.
    of_common = (q.slab.precision * (included & ~before.in_use[1:])).sum(0)
    precision = jnp.vstack([of_common, q.slab.precision]) + slab.scale**-2
    size = step_size * (0.5 + 0.5 * pool.uniform())
    scales = size * q.main.precision**-0.5, size * before.in_use * precision**-0.5

    def advance(start: Any, direction: Any, share: Array) -> Any:
        return jax.tree.map(lambda x, scale, v: x + share * scale * v, start, scales, direction)

    def leapfrog(carry: tuple[Any, Any], turn: Array) -> tuple[tuple[Any, Any], jax.Array]:
        position, momentum = carry
        density, gradient = log_density(position)
        momentum = advance(momentum, gradient, jnp.where((turn == 0) | (turn == LEAPFROG_STEPS), 0.5, 1.0))
        return (advance(position, momentum, jnp.where(turn == LEAPFROG_STEPS, 0.0, 1.0)), momentum), density

    def kinetic(momentum: Any) -> jax.Array:
        return (jnp.sum(momentum[0] ** 2) + jnp.sum(momentum[1] ** 2)) / 2

    start = now.main, before.value
    momentum = pool.normal(*now.main.shape), pool.normal(*before.value.shape)
    ((main, values), last), densities = jax.lax.scan(leapfrog, (start, momentum), jnp.arange(LEAPFROG_STEPS + 1))
    log_ratio = densities[-1] - densities[0] - kinetic(last) + kinetic(momentum)
    accept = pool.accepts(log_ratio)
    moved = now._replace(
        main=jnp.where(accept, main, now.main), coupling=jnp.where(accept, couplings(values), now.coupling)
    )
    return moved, jnp.nan_to_num(jnp.exp(log_ratio.clip(max=0)))


def adapt(step_size: Array, acceptance: Array, sweeps: Array, warmup: Array) -> Array:
    """The next step size. It moves towards the target acceptance during the warm-up, and then stays."""
    return step_size * jnp.exp(
        jnp.where(sweeps < warmup, 1.5 * (acceptance - TARGET_ACCEPTANCE) / (1 + sweeps) ** 0.5, 0)
    )
