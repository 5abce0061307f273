"""Tools to run the factor sampler on many tiny data sets that the program simulates."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

import multistudy as ms
from multistudy.inference.factor import SITES, Table
from multistudy.inference.factor.gibbs import FactorGibbs
from multistudy.inference.factor.rows import arrange
from multistudy.inference.factor.state import Block, State
from multistudy.models.beliefs import Beta, Gamma
from multistudy.models.priors import gamma_process, spike_slab

VARIABLES, SPECIFIC = 3, (2, 1)
ACTIVE = np.ones((2, 1), bool), np.ones((1, 1), bool), np.array([[1, 1, 0]], bool), np.array([[1, 1], [1, 0]], bool)


@dataclass(frozen=True)
class Design:
    """Two studies, a covariate, two shared factors and uneven specific ones. `layout` is how the engine sees rows."""

    prior: object
    layout: str = "plain"

    def __post_init__(self):
        rng = np.random.default_rng(0)
        study = np.repeat([0, 1], [6, 15] if self.layout == "condensed" else [4, 5])
        x = np.where((self.layout == "missing") & (rng.random((len(study), VARIABLES)) < 0.25), np.nan, 1.0)
        x[:, 0] = np.arange(len(x))  # shows where each row is laid out
        table = Table(x, study, rng.normal(size=(len(study), 1)))
        vars(self).update(model=ms.MultiStudyFactors(self.prior), table=table, template=arrange(table))

    def simulate(self, key, known=None):
        program = handlers.substitute(handlers.seed(self.model.program, key), known or {})
        shapes = {"variables": VARIABLES, "shared": 2, "specific": SPECIFIC}
        trace = handlers.trace(program).get_trace(self.table.study, self.table.covariates, **shapes)
        return {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}

    def rows(self, x):
        rows, x = self.template, jnp.where(np.isnan(self.table.x), 0.0, x)
        squares = jax.ops.segment_sum(x**2, self.table.study, 2)
        if rows.condensed:
            both = jnp.c_[jnp.ones(len(x)), self.table.covariates, x]
            roots = jnp.vstack([jnp.linalg.qr(both[self.table.study == s], mode="r") for s in (0, 1)])
            rows, x = replace(rows, design=jnp.pad(roots[:, :2], [(0, rows.height), (0, 0)])), roots[:, 2:]
        else:
            x = x[rows.x[: len(x), 0].astype(int)]
        return jax.tree.map(jnp.asarray, replace(rows, x=jnp.pad(x, [(0, rows.height), (0, 0)]), squares=squares))

    def start(self, key, sites):
        def block(name, active):
            def placed(suffix, fill=1.0):
                values = sites.get(name + suffix, jnp.ones(active.sum()))
                return jnp.full(active.shape + values.shape[1:], fill).at[np.nonzero(active)].set(values)

            ones, hyper = jnp.ones(active.shape), ()
            if f"{name}_share" in sites:
                share = placed("_share", 0.5)
                hyper = spike_slab.Hyper(Beta(share, 1 - share), Gamma(ones, 1 / placed("_tightness")))
            elif f"{name}_step" in sites:
                hyper = gamma_process.Hyper(
                    Gamma(ones[..., None], 1 / placed("_local")), Gamma(ones, 1 / placed("_step"))
                )
            return Block(placed("", 0.0), None, jnp.asarray(active), hyper)

        state = State(tuple(map(block, SITES, ACTIVE)), sites["precision"])
        return FactorGibbs(self.model).init(key, 0, state, (), {})

    def sweep(self, chain, x):
        return FactorGibbs(self.model).sample(chain, (self.rows(x),), {})

    def sites(self, chain):
        blocks = zip(SITES, chain.state.blocks, ACTIVE, strict=True)
        return {name: block.mean[active] for name, block, active in blocks} | {"precision": chain.state.precision}

    def statistics(self, chain, x):
        """Functions of parameters and data, squashed so that their variances are finite."""
        (means, effects, shared, specific, precision), study = self.sites(chain).values(), self.table.study
        residual = jnp.where(np.isnan(self.table.x), 0.0, x - means[study] - self.table.covariates @ effects)
        both, scaled = jnp.vstack([shared, specific]), residual * precision[study]
        sizes = [precision, both**2, (both @ both.T) ** 2, (residual * scaled).sum(0), (scaled @ both.T) ** 2]
        sizes += [(residual[study == s].mean(0)) ** 2 for s in (0, 1)] + [(self.table.covariates.T @ residual) ** 2]
        for block, active in zip(chain.state.blocks[2:], ACTIVE[2:], strict=True):
            for belief in block.hyper[: 2 if getattr(self.prior, "learn_slab", True) else 1]:
                sizes.append((belief.yes / belief.no if isinstance(belief, Beta) else belief.mean)[active])
        signed = [means / 100, effects / 100, shared.T @ shared * (residual.T @ residual)]
        parts = [jnp.tanh(jnp.log(size) / 4) for size in sizes] + [jnp.arcsinh(part) for part in signed]
        return jnp.concat([part.ravel() for part in parts])
