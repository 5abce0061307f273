"""Tools to run the factor sampler on many tiny data sets that the program simulates."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

import multistudy as ms
from multistudy.inference.factor.backend.sources import Source
from multistudy.inference.factor.backend.tiles import arrange
from multistudy.inference.factor.gibbs import FactorGibbs
from multistudy.inference.factor.state import LOADINGS, Block, State, block_updates
from multistudy.inference.factor.updates import Beta, Gamma
from multistudy.models import Observations, Structure

STRUCTURE = Structure(variables=3, shared=2, specific=(2, 1))
ACTIVE = {
    "means": np.ones((2, 1), bool),
    "effects": np.ones((1, 1), bool),
    "loadings": np.array([[1, 1, 0]], bool),
    "specific_loadings": np.array([[1, 1], [1, 0]], bool),
}


@dataclass(frozen=True)
class Design:
    """Two studies, a covariate, two shared factors and uneven specific ones. `layout` is how the engine sees rows."""

    prior: object
    layout: str = "plain"

    def __post_init__(self):
        rng = np.random.default_rng(0)
        study = np.repeat([0, 1], [6, 15] if self.layout == "compressed" else [4, 5])
        x = np.where((self.layout == "missing") & (rng.random((len(study), 3)) < 0.25), np.nan, 1.0)
        x[:, 0] = np.arange(len(x))  # shows where each row is laid out
        table = Observations(x, study, rng.normal(size=(len(study), 1)))
        vars(self).update(
            model=ms.MultiStudyFactors(self.prior, plain=True), table=table, template=arrange(Source.of(table))
        )

    def simulate(self, key, known=None):
        program = handlers.substitute(handlers.seed(self.model.program, key), known or {})
        trace = handlers.trace(program).get_trace(STRUCTURE, self.table.study, self.table.covariates)
        return {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}

    def tiles(self, x):
        tiles, x = self.template, jnp.where(np.isnan(self.table.x), 0.0, x)
        rows, padding = tiles.rows, [(0, tiles.height), (0, 0)]
        totals = replace(tiles.totals, squares=jax.ops.segment_sum(x**2, self.table.study, 2))
        if tiles.compressed:
            both = jnp.c_[jnp.ones(len(x)), self.table.covariates, x]
            roots = jnp.vstack([jnp.linalg.qr(both[self.table.study == s], mode="r") for s in (0, 1)])
            rows, x = rows._replace(design=jnp.pad(roots[:, :2], padding)), roots[:, 2:]
        else:
            x = x[rows.x[: len(x), 0].astype(int)]
        return jax.tree.map(jnp.asarray, replace(tiles, rows=rows._replace(x=jnp.pad(x, padding)), totals=totals))

    def start(self, key, sites):
        def block(name, active):
            def placed(suffix, fill=1.0):
                values = sites.get(name + suffix, jnp.ones(active.sum()))
                return jnp.full(active.shape + values.shape[1:], fill).at[np.nonzero(active)].set(values)

            ones, hyper = jnp.ones(active.shape), {}
            if f"{name}_inclusion_probability" in sites:
                probability = placed("_inclusion_probability", 0.5)
                hyper["inclusion_probability"] = Beta(probability, 1 - probability)
                hyper["slab_precision"] = Gamma(ones, 1 / placed("_slab_precision"))
            elif f"{name}_delta" in sites:
                hyper["local_shrinkage"] = Gamma(ones[..., None], 1 / placed("_local_shrinkage"))
                hyper["delta"] = Gamma(ones, 1 / placed("_delta"))
            return Block(placed("", 0.0), None, jnp.asarray(active), hyper)

        state = State(**{name: block(name, active) for name, active in ACTIVE.items()}, precision=sites["precision"])
        return FactorGibbs(self.model).init(key, 0, state, (), {})

    def sweep(self, chain, x):
        return FactorGibbs(self.model).sample(chain, (self.tiles(x),), {})

    def sites(self, chain):
        weights = {name: block.mean[ACTIVE[name]] for name, block in chain.state.blocks.items()}
        return weights | {"precision": chain.state.precision}

    def statistics(self, chain, x):
        """Functions of parameters and data, squashed so that their variances are finite."""
        (means, effects, shared, specific, precision), study = self.sites(chain).values(), self.table.study
        residual = jnp.where(np.isnan(self.table.x), 0.0, x - means[study] - self.table.covariates @ effects)
        both, scaled = jnp.vstack([shared, specific]), residual * precision[study]
        sizes = [precision, both**2, (both @ both.T) ** 2, (residual * scaled).sum(0), (scaled @ both.T) ** 2]
        sizes += [(residual[study == s].mean(0)) ** 2 for s in (0, 1)] + [(self.table.covariates.T @ residual) ** 2]
        for name in LOADINGS:
            for _, factor in sorted(
                block_updates(self.model, name).sites(name, chain.state.blocks[name].hyper).items()
            ):
                sizes.append((factor[0] / factor[1])[ACTIVE[name]])  # a Gamma's mean, or a Beta's odds
        signed = [means / 100, effects / 100, shared.T @ shared * (residual.T @ residual)]
        parts = [jnp.tanh(jnp.log(size) / 4) for size in sizes] + [jnp.arcsinh(part) for part in signed]
        return jnp.concat([part.ravel() for part in parts])
