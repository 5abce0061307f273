"""What draws of the graphs say about rows of answers, and about edges that no data inform."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference import sites
from multistudy.inference.base import Draws
from multistudy.inference.compiling import compiled, float64
from multistudy.inference.graph.draws import simulating_program
from multistudy.inference.graph.responses import Responses
from multistudy.models.arrays import Array, places
from multistudy.models.base import Observations
from multistudy.models.distributions.pairwise import PairwiseMRF, all_states
from multistudy.models.graph import Levels, MultiIsing, centred_field
from multistudy.models.priors.edges import edge_field

PIECE = 128  # rows that are scored at once

# From a distribution, rows of answers with a guess in each missing cell, and which were observed, to (row, …).
Measure = Callable[[PairwiseMRF, jax.Array, jax.Array], jax.Array]


def _exact(graph: PairwiseMRF, z: jax.Array, observed: jax.Array) -> jax.Array:
    return graph.marginal_log_prob(z, observed)[:, None]


def _completed(graph: PairwiseMRF, z: jax.Array, observed: jax.Array) -> jax.Array:
    """A missing answer enters the others' conditionals at its own conditional mean."""
    return jnp.where(observed, z, graph.conditional_moments(z)[0])


def _each_conditional(graph: PairwiseMRF, z: jax.Array, observed: jax.Array) -> jax.Array:
    return jnp.where(observed, graph.conditional_log_prob(z, _completed(graph, z, observed)), 0.0)


def _pseudo(graph: PairwiseMRF, z: jax.Array, observed: jax.Array) -> jax.Array:
    return _each_conditional(graph, z, observed).sum(1, keepdims=True)


def _moments(graph: PairwiseMRF, z: jax.Array, observed: jax.Array) -> jax.Array:
    return jnp.stack(graph.conditional_moments(_completed(graph, z, observed)), axis=1)


def log_density(model: MultiIsing, data: Responses, draws: Draws, rows: Observations) -> np.ndarray:
    """Each row's predictive log probability, or pseudo-probability, over its observed answers.

    `draws` have one leading axis. Under the pseudo-likelihood each conditional is averaged over them apart.
    """
    result = np.zeros(len(rows.x))
    for where, copies, terms in _by_piece(_exact if data.is_exact(model) else _each_conditional, data, draws, rows):
        result[where] = (np.logaddexp.reduce(terms) - np.log(len(terms))).sum(1)[copies]
    return result


def log_likelihood(model: MultiIsing, data: Responses, draws: Draws, rows: Observations) -> np.ndarray:
    """Each row's log-likelihood under each of the `draws`, (draw, row). It is neither tempered nor weighted."""
    result = np.zeros((len(draws["main"]), len(rows.x)))
    for where, copies, terms in _by_piece(_exact if data.is_exact(model) else _pseudo, data, draws, rows):
        result[:, where] = terms[:, copies, 0]
    return result


def predictability(data: Responses, draws: Draws, rows: Observations) -> np.ndarray:
    """The share of each item's variance that its conditional mean explains, (draw, S, p).

    That is the variance of the conditional means over the `rows`, over itself plus the mean conditional variance.
    """
    weight = np.ones(len(rows.x)) if rows.weight is None else rows.weight
    sums = np.zeros((3, len(draws["main"]), *data.centre.shape))
    for where, copies, moments in _by_piece(_moments, data, draws, rows):
        s = rows.study[where[0]]
        shares = np.bincount(copies, weight[where]) / weight[rows.study == s].sum()
        mean, variance = moments[:, :, 0], moments[:, :, 1]
        sums[:, :, s] += shares @ np.stack([mean, mean**2, variance])
    explained = (sums[1] - sums[0] ** 2).clip(0)
    return explained / (explained + sums[2])


def _by_piece(
    measure: Measure, data: Responses, draws: Draws, rows: Observations
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """`measure` under each draw, for a few distinct rows of one group at a time.

    Yields the positions in `rows` of their copies, which distinct row each copies, and the measures (draw, row, …).
    """
    table = np.c_[np.nan_to_num(rows.x, nan=-1), rows.covariates]
    for s in np.unique(rows.study):
        members = np.flatnonzero(rows.study == s)
        distinct, copies = np.unique(table[members], axis=0, return_inverse=True)
        own: Draws = {name: draws[name][:, s] for name in ("main", "effects", "coupling") if name in draws}
        for number, start in enumerate(range(0, len(distinct), PIECE)):
            part = distinct[start : start + PIECE]
            padded = np.resize(part, (PIECE, table.shape[1]))  # one shape, and so one compile
            values = np.asarray(_measure(measure, data.levels, own, data.centre[s], padded))
            inside = copies // PIECE == number
            yield members[inside], copies[inside] - start, values[:, : len(part)]


@compiled("measure")
def _measure(measure: Measure, levels: Levels, draws: dict[str, Any], centre: Array, table: Array) -> jax.Array:
    """`table` has the answers, which are −1 where missing, and then the covariates."""
    z, covariates = jnp.split(table, [len(levels)], axis=1)
    observed = z >= 0

    def of_draw(draw: dict[str, jax.Array]) -> jax.Array:
        shift = covariates @ draw["effects"].T if "effects" in draw else 0.0
        graph = centred_field(draw["main"].reshape(len(levels), -1), draw["coupling"], centre, levels, shift)
        return measure(graph, jnp.where(observed, z, centre), observed)

    return jax.lax.map(of_draw, draws)


def simulate(model: MultiIsing, data: Responses, draws: Draws, rows: Observations, seed: int) -> Iterator[np.ndarray]:
    """For each of the `draws` (draw, …), new answers (row, item) for these `rows`, from the program."""
    place = places(rows.study)
    covariates = np.zeros((place.max() + 1, len(data.centre), rows.covariates.shape[1]))
    covariates[place, rows.study] = rows.covariates
    program = simulating_program(model, data, covariates)
    seeds = np.random.default_rng(seed).integers(2**31, size=len(draws["main"]))
    for i, own_seed in enumerate(seeds):
        known: Draws = {name: draws[name][i, None] for name in ("main", "effects") if name in draws}
        # The couplings, as if every group had every edge with a value of its own.
        coupling = draws["coupling"][i, None].mT
        known |= {"slab": coupling, "included": np.ones(coupling.shape), "departs": np.ones(coupling.shape)}
        with float64():
            z = sites.predict(program, known, 1, ["z"], int(own_seed))["z"]
        yield z[0, place, rows.study].astype(float)


def prior_edge_probability(draws: Draws) -> np.ndarray:
    """The probability of an edge given only the learned sparsity and links, (S, 1 or edge). `draws` are (draw, …)."""
    size, groups, _ = draws["coupling"].shape
    links = draws.get("link", np.zeros((size, groups * (groups - 1) // 2)))
    sparsity = draws["sparsity"].reshape(size, -1)
    return np.asarray(_prior_edge_probability(groups, sparsity, links, draws.get("sparsity_offset")))


@compiled("groups")
def _prior_edge_probability(groups: int, sparsity: Array, links: Array, offsets: Array | None) -> jax.Array:
    def of_draw(draw: tuple[Array, Array, Array | None]) -> jax.Array:
        return jnp.exp(edge_field(*draw, groups).log_table()) @ all_states(groups)

    return jax.lax.map(of_draw, (sparsity, links, offsets)).mean(0).T
