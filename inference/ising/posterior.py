"""A fitted multiple Ising model: its draws, whether to trust them, and what they say about new rows."""

from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import Predictive
from numpyro.infer.util import compute_log_probs

from multistudy.inference.chains import Mixing, pooled
from multistudy.inference.ising.answers import Answers
from multistudy.inference.ising.gibbs import Draw
from multistudy.inference.ising.nuts import from_sites
from multistudy.inference.ising.vi import Approximation
from multistudy.models import Ising, MultiIsing
from multistudy.models.arrays import Array, places
from multistudy.models.binary import all_states, symmetric
from multistudy.models.ising import centred_ising

PREDICTIVE_DRAWS = 100
PIECE = 128  # rows


@dataclass(frozen=True)
class Posterior:
    model: MultiIsing
    answers: Answers
    draws: Any  # a `Draw` of NumPy arrays, (chain, draw, …)
    probability: np.ndarray  # (S, edge)
    linked: np.ndarray  # (pair,)
    iterations: int
    converged: bool
    approximation: Approximation | None = None  # from VI
    mixing: Mixing | None = None  # from the samplers
    diverging: np.ndarray | None = None  # from NUTS

    @property
    def exact(self) -> bool:
        return self.model.is_exact(self.answers.centre.shape[1])

    def _some_draws(self) -> Draw:
        draws = pooled(self.draws)
        return jax.tree.map(itemgetter(np.linspace(0, len(draws.main) - 1, PREDICTIVE_DRAWS).astype(int)), draws)

    def prior_probability(self) -> np.ndarray:
        """(S, 1 or edge): the probability of an edge given only the learned sparsity and links."""
        groups = len(self.probability)
        tables = jax.lax.map(
            lambda field: jnp.exp(field.log_table(groups)) @ all_states(groups), self._some_draws().field
        )
        return np.asarray(tables.mean(0).T)

    def log_density(self, z: np.ndarray, group: np.ndarray) -> np.ndarray:
        """Each row's posterior predictive log probability, or pseudo-probability, over its observed answers."""
        terms = self._rowwise(self._some_draws(), z, group, by_item=True)
        return (np.logaddexp.reduce(terms) - np.log(len(terms))).sum(1)

    def log_likelihood(self, z: np.ndarray, group: np.ndarray) -> np.ndarray:
        """(chain, draw, row): the same under each draw. The pseudo-likelihood is not raised to its power."""
        return self._rowwise(pooled(self.draws), z, group, by_item=False).reshape(*self.draws.main.shape[:2], len(z))

    def _rowwise(self, draws: Draw, z: np.ndarray, group: np.ndarray, by_item: bool) -> np.ndarray:
        """(draw, row, 1), or `by_item` each factor of the pseudo-likelihood. Identical rows are scored once."""
        result = np.zeros((len(draws.main), len(z), z.shape[1] if by_item and not self.exact else 1))
        for s in np.unique(group):
            rows, copies = np.unique(np.nan_to_num(z[group == s], nan=-1), axis=0, return_inverse=True)
            graphs, parts = (draws.main[:, s], draws.coupling[:, s], self.answers.centre[s]), []
            for part in np.split(rows, range(PIECE, len(rows), PIECE)):
                padded = np.resize(part, (PIECE, z.shape[1]))  # one shape, and so one compile
                parts.append(np.asarray(_score(self.exact, by_item, *graphs, padded))[:, : len(part)])
            result[:, group == s] = np.concat(parts, axis=1)[:, copies]
        return result

    def simulate(
        self, main: np.ndarray, coupling: np.ndarray, group: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """New answers for rows of these groups, from one draw of the graphs."""
        place = places(group)
        z = _simulate(int(place.max()) + 1, rng.integers(2**31), main, coupling, self.answers.centre)
        return np.asarray(z, float)[place, group]

    def prior_draws(self, size: int, seed: int) -> Draw:
        """One chain of independent draws from the program's prior."""
        known = {"shape": (1, *self.answers.centre.shape), "centre": self.answers.centre, "signs": self.answers.signs}
        sites = jax.jit(partial(Predictive(self.model.program, num_samples=size), **known))(jax.random.key(seed))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], from_sites(sites))

    def elbo(self) -> float:
        """The ELBO of `guide`, to second order in the couplings."""
        q = self.approximation
        assert q is not None
        means = {
            "main": q.main.mean,
            "lean": q.field.lean,
            "slab": q.coupling.T,
            "included": np.ones(q.coupling.T.shape),
        }
        means |= {"share": jax.nn.sigmoid(q.field.sparsity), "link": np.ones(len(q.linked)), "strength": q.field.links}
        arguments = program_arguments(self.model, self.answers) | {"observed": None}
        terms, _ = compute_log_probs(self.model.program, (), arguments, means)
        return float(q.surplus + sum(terms.get(site, 0) for site in ("z", "share", "link", "strength", "lean")))

    def guide(self, *_args: Any, **_keywords: Any) -> None:
        """The variational approximation as NumPyro sites. ν, Θ and m are points."""
        q, prior = self.approximation, self.model.prior
        assert q is not None
        groups, edges = q.evidence.shape
        numpyro.sample("share", dist.Delta(jax.nn.sigmoid(q.field.sparsity), event_dim=1))
        if self.model.linked and groups > 1:
            with numpyro.plate("pair", len(q.linked)):
                numpyro.sample("link", dist.Delta(jnp.ones(len(q.linked))))
                numpyro.sample("strength", dist.Delta(q.field.links))
        if prior.lean_variance:
            numpyro.sample("lean", dist.Delta(q.field.lean))
        with numpyro.plate("edge", edges):
            patterns = Ising(q.field.sparsity[:, None] + q.evidence.T, 2 * symmetric(q.field.links, groups))
            included = numpyro.sample("included", patterns)
            mean = jnp.where(included, q.slab.mean.T, q.field.lean * self.answers.signs[:, None])
            scale = jnp.where(included, q.slab.precision.T**-0.5, prior.slab_variance**0.5)
            numpyro.sample("slab", dist.Normal(mean, scale).to_event(1))
        with numpyro.plate("group", groups):
            numpyro.sample("main", dist.Normal(q.main.mean, q.main.precision**-0.5).to_event(1))


def program_arguments(model: MultiIsing, answers: Answers) -> dict[str, Any]:
    """The keywords with which the program describes these answers. The pseudo-likelihood takes imputed ones."""
    observed = ~answers.missing if answers.missing is not None and model.is_exact(answers.z.shape[2]) else None
    return {"z": answers.z, "shape": answers.z.shape, "observed": observed} | {
        name: getattr(answers, name) for name in ("counts", "centre", "signs", "power")
    }


@partial(jax.jit, static_argnames=("exact", "by_item"))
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


@partial(jax.jit, static_argnames="rows")
def _simulate(rows: int, seed: int, main: Array, coupling: Array, centre: Array) -> Array:
    return centred_ising(main, coupling, centre).sample(jax.random.key(seed), (rows,))
