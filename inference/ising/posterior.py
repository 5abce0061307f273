"""A fitted multiple Ising model: its draws, whether to trust them, and what they say about new rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer.util import compute_log_probs

from ...models import Ising, MultiIsing
from ...models.arrays import Array
from ...models.binary import all_states, symmetric
from ...models.ising import centred_ising
from .answers import Answers
from .gibbs import Draw
from .vi import Approximation

PREDICTIVE_DRAWS = 100


class Mixing(NamedTuple):
    """The worst split R-hat of the selected couplings and the edge counts, and the couplings' median sample size."""

    r_hat: float
    effective: float

    @classmethod
    def of(cls, coupling: np.ndarray) -> "Mixing":
        present = coupling != 0
        selected, counts = coupling[:, :, present.mean((0, 1)) > 0.5], present.sum(3, dtype=float)
        watched = np.concat([selected, counts[..., counts.std((0, 1)) > 0]], axis=2)
        if not watched.size:
            return cls(1.0, coupling.shape[0] * coupling.shape[1])
        with np.errstate(divide="ignore"):
            r_hat = split_gelman_rubin(watched).max()
        return cls(float(r_hat), float(np.median(effective_sample_size(selected if selected.size else watched))))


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
        def spaced(leaf: np.ndarray) -> np.ndarray:
            pooled = leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])
            return pooled[np.linspace(0, len(pooled) - 1, PREDICTIVE_DRAWS).astype(int)]

        return jax.tree.map(spaced, self.draws)

    def prior_probability(self) -> np.ndarray:
        """(S, 1 or edge): the probability of an edge given only the learned sparsity and links."""
        groups = len(self.probability)
        tables = jax.lax.map(
            lambda field: jnp.exp(field.log_table(groups)) @ all_states(groups), self._some_draws().field
        )
        return np.asarray(tables.mean(0).T)

    def log_density(self, z: np.ndarray, group: np.ndarray) -> np.ndarray:
        """Each row's posterior predictive log probability, or pseudo-probability, over its observed answers."""
        draws, result = self._some_draws(), np.zeros(len(z))
        for s in np.unique(group):
            own = np.flatnonzero(group == s)
            for rows in np.array_split(own, -(-len(own) // 256)):
                padded = np.resize(z[rows], (256, z.shape[1]))  # one shape, and so one compile
                density = _predict(self.exact, draws.main[:, s], draws.coupling[:, s], self.answers.centre[s], padded)
                result[rows] = np.asarray(density)[: len(rows)]
        return result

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


@partial(jax.jit, static_argnames="exact")
def _predict(exact: bool, main: Array, coupling: Array, centre: Array, z: Array) -> jax.Array:
    observed = ~jnp.isnan(z)
    filled = jnp.where(observed, z, centre)

    def score(draw: tuple[Array, Array]) -> jax.Array:
        graph = centred_ising(*draw, centre)
        if exact:
            return graph.marginal_log_prob(filled, observed)[:, None]
        # A missing answer enters the others' conditionals at its own conditional mean.
        expected = jnp.where(observed, filled, jax.nn.sigmoid(graph.logits(filled)))
        return observed * jax.nn.log_sigmoid((2 * filled - 1) * graph.logits(expected))

    return (logsumexp(jax.lax.map(score, (main, coupling)), 0) - jnp.log(len(main))).sum(1)
