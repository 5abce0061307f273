"""A factor fit in format 1, which held the engine's padded state."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from multistudy.data.scaling import Scaling
from multistudy.diagnostics.factor.draws import SHORT_RUNS, Sample
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.inference.base import Convergence, FitStats
from multistudy.inference.conjugate import Beta, Gamma
from multistudy.inference.factor.backend.padding import in_use, unpadded_gram
from multistudy.inference.factor.posterior import FactorPosterior, variational_arrays
from multistudy.inference.factor.state import BLOCKS, LOADINGS, Block, State
from multistudy.inference.factor.updates import NaturalParameters, has_updates, updates_for
from multistudy.inference.options import SAMPLERS
from multistudy.models.priors.base import Prior
from multistudy.storage.factor import parameter_draws
from multistudy.storage.groups import Saved


def read(saved: Saved, record: dict[str, Any]) -> FactorResult:
    """The result whose old fields are in `record`."""
    posterior = _posterior(saved.model.loading_prior, record["solution"])
    sample = None
    if record["kept"] is not None and not posterior.is_point_estimate:
        method = saved.method if saved.method in SAMPLERS else SHORT_RUNS
        convergence = posterior.stats.convergence
        sample = Sample(method, parameter_draws(saved, posterior.structure), {}, convergence and convergence.r_hat)
    scaling = _scaling(saved, record["scaling"])
    return FactorResult(saved.model, saved.method, saved.options, saved.data, saved.sizes, posterior, scaling, sample)


def _scaling(saved: Saved, old: dict[str, Any]) -> Scaling:
    census = old["census"]
    return Scaling(
        covariate_mean=saved.data.design.to_numpy().mean(0),
        covariate_centre=old["covariate_centre"],
        whitening=old["whitening"],
        centre=old["centre"],
        slope=old["slope"],
        scale=old["spread"],
        estimable=old["estimable"],
        counts=census["counts"],
        constant=census["constant"],
        informative=census["informative"],
        looks_unlogged=not saved.data.transform.name and not census["negative"] and old["skew"] > 1.5,
    )


def _posterior(prior: Prior, old: dict[str, Any]) -> FactorPosterior:
    """The old blocks were numbered, in the order of `BLOCKS`."""
    old_blocks = dict(zip(BLOCKS, old["state"]["blocks"], strict=True))
    blocks = {name: Block(block["mean"], block["variance"], block["active"], {}) for name, block in old_blocks.items()}
    state = State(**blocks, precision=old["state"]["precision"], batch=None, batch_prior=None)
    estimate = {name: in_use(block.mean, block.active) for name, block in blocks.items()}
    inclusion = {name: np.ones_like(estimate[name]) for name in LOADINGS}
    for number, probabilities in old["included"].items():
        inclusion[BLOCKS[number]] = in_use(probabilities, blocks[BLOCKS[number]].active)

    variational = None
    if old["approximation"] is not None:
        variational = variational_arrays("precision", Gamma(**old["approximation"]["noise"]))
        for number, likelihood in old["approximation"]["evidence"].items():
            name = BLOCKS[number]
            factors = {"likelihood": NaturalParameters(*likelihood)}
            if name in LOADINGS and has_updates(prior):
                # Today's names are those that the prior's updates give, in the same order.
                keys = updates_for(prior).init(blocks[name].mean, np.ones((1, 1, 1)))
                factors |= dict(zip(keys, _factors_in(old_blocks[name]["hyper"]), strict=False))
            for key, factor in in_use(factors, blocks[name].active).items():
                variational |= variational_arrays(f"{name}_{key}", factor)

    sampled = old["sampled"] or {"mixing": None, "diverging": None, "stuck": False}
    convergence = sampled["mixing"] and Convergence(sampled["mixing"]["r_hat"], sampled["mixing"]["effective"])
    return FactorPosterior(
        estimate | {"precision": np.asarray(state.precision)},
        FitStats(old["converged"], old["iterations"], old["trace"], convergence, sampled["diverging"]),
        variational,
        structure=state.structure,
        variance={name: in_use(block.variance, block.active) for name, block in blocks.items()},
        inclusion=inclusion,
        gram=unpadded_gram(old["gram"], state),
        capacity=(state.loadings.width, state.specific_loadings.width),
        at_bound=tuple(BLOCKS[number] for number in old["full"]),
        stuck=sampled["stuck"],
    )


def _factors_in(hyper: Any) -> Iterator[Any]:
    """The Gamma and Beta factors among a prior's old hyperparameters, however they were nested."""
    if getattr(hyper, "name", None) == "Gamma":
        yield Gamma(hyper["shape"], hyper["rate"])
    elif getattr(hyper, "name", None) == "Beta":
        yield Beta(hyper["yes"], hyper["no"])
    elif isinstance(hyper, dict | tuple | list):
        for part in hyper.values() if isinstance(hyper, dict) else hyper:
            yield from _factors_in(part)
