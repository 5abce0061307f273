"""What draws of the graphs say about rows of answers, and about edges that no data inform."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from multistudy.inference import sites
from multistudy.inference.base import Draws
from multistudy.inference.compiling import compiled, float64
from multistudy.inference.graph.draws import simulating_program
from multistudy.inference.graph.edge_prior import Hyperparameters
from multistudy.inference.graph.responses import Responses
from multistudy.models.arrays import Array, places
from multistudy.models.distributions.ising import all_states
from multistudy.models.graph import MultiIsing, centred_ising

PIECE = 128  # rows that are scored at once


def log_density(model: MultiIsing, data: Responses, draws: Draws, z: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Each row's predictive log probability, or pseudo-probability, over its observed answers.

    `draws` have one leading axis. Under the pseudo-likelihood each conditional is averaged over them apart.
    """
    terms = _score_rows(model, data, draws, z, group, by_item=True)
    return (np.logaddexp.reduce(terms) - np.log(len(terms))).sum(1)


def log_likelihood(model: MultiIsing, data: Responses, draws: Draws, z: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Each row's log-likelihood under each of the `draws`, (draw, row). The pseudo-likelihood is not tempered."""
    return _score_rows(model, data, draws, z, group, by_item=False)[..., 0]


def _score_rows(
    model: MultiIsing, data: Responses, draws: Draws, z: np.ndarray, group: np.ndarray, by_item: bool
) -> np.ndarray:
    """(draw, row, 1) or, `by_item`, each factor of the pseudo-likelihood. Identical rows are scored once."""
    items = z.shape[1]
    exact = model.is_exact(items)
    result = np.zeros((len(draws["main"]), len(z), items if by_item and not exact else 1))
    for s in np.unique(group):
        rows, copies = np.unique(np.nan_to_num(z[group == s], nan=-1), axis=0, return_inverse=True)
        parts = []
        for part in np.split(rows, range(PIECE, len(rows), PIECE)):
            padded = np.resize(part, (PIECE, items))  # one shape, and so one compile
            scores = _score(exact, by_item, draws["main"][:, s], draws["coupling"][:, s], data.centre[s], padded)
            parts.append(np.asarray(scores)[:, : len(part)])
        result[:, group == s] = np.concat(parts, axis=1)[:, copies]
    return result


@compiled("exact", "by_item")
def _score(exact: bool, by_item: bool, main: Array, coupling: Array, centre: Array, z: Array) -> jax.Array:
    """`z` is −1 where missing."""
    observed = z >= 0
    filled = jnp.where(observed, z, centre)

    def score(draw: tuple[Array, Array]) -> Array:
        graph = centred_ising(*draw, centre)
        if exact:
            return graph.marginal_log_prob(filled, observed)[:, None]
        # A missing answer enters the others' conditionals at its own conditional mean.
        expected = jnp.where(observed, filled, jax.nn.sigmoid(graph.logits(filled)))
        terms = observed * jax.nn.log_sigmoid((2 * filled - 1) * graph.logits(expected))
        return terms if by_item else terms.sum(1, keepdims=True)

    return jax.lax.map(score, (main, coupling))


def simulate(model: MultiIsing, data: Responses, draws: Draws, group: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """For each of the `draws` (draw, …), new answers (row, item) for rows of these groups, from the program."""
    place = places(group)
    program = simulating_program(model, data, int(place.max()) + 1)
    seeds = np.random.default_rng(seed).integers(2**31, size=len(draws["main"]))
    for main, coupling, own_seed in zip(draws["main"], draws["coupling"], seeds, strict=True):
        known = {"main": main[None], "slab": coupling.T[None], "included": np.ones((1, *coupling.T.shape))}
        with float64():
            z = sites.predict(program, known, 1, ["z"], own_seed)["z"]
        yield z[0, place, group].astype(float)


def prior_edge_probability(draws: Draws) -> np.ndarray:
    """The probability of an edge given only the learned sparsity and links, (S, 1 or edge). `draws` are (draw, …)."""
    size, groups, _ = draws["coupling"].shape
    links = draws.get("link", np.zeros((size, groups * (groups - 1) // 2)))
    return np.asarray(_prior_edge_probability(groups, draws["sparsity"].reshape(size, -1), links))


@compiled("groups")
def _prior_edge_probability(groups: int, sparsity: Array, links: Array) -> jax.Array:
    def of_draw(draw: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.exp(Hyperparameters(*draw, jnp.zeros(())).log_table(groups)) @ all_states(groups)

    return jax.lax.map(of_draw, (sparsity, links)).mean(0).T
