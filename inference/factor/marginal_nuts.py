"""The engine "nuts" for the factor models: the generic `inference.nuts`, on their marginal program.

NUTS can't change the number of factors, so that comes from a variational fit, which also gives the starts.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from multistudy.inference import nuts
from multistudy.inference.base import Draws
from multistudy.inference.factor import cavi, sampling
from multistudy.inference.factor.alignment import invariants
from multistudy.inference.factor.average_study import completed
from multistudy.inference.factor.backend.compression import sigma_points
from multistudy.inference.factor.backend.tiles import arrange
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.state import LOADINGS, State
from multistudy.inference.factor.updates import has_updates
from multistudy.inference.factor.working.ordinal import on_the_usual_scale
from multistudy.inference.factor.working.settling import settled_source
from multistudy.inference.sites import BoundProgram
from multistudy.models.likelihoods import OrdinalLikelihood


def fit(problem: Problem) -> FactorPosterior:
    """Sample by NUTS. A prior that has only its sites takes the numbers of factors from a built-in one."""
    model = problem.model
    source = problem.source
    stand_in = "mom" if model.loading_prior.sparse else "mgp"
    guide = cavi.fit(
        problem if has_updates(model.loading_prior) else problem._replace(model=replace(model, prior=stand_in))
    )

    if problem.cells is None:
        arrays = (sigma_points(source) if source.compressible else source.whole()).as_arguments()
    else:
        arrays = problem.cells.rows.as_arguments() | {"likelihood": guide.cells}
    arrays["batch_prior"] = guide.batch_prior
    # Only Normal scores can be integrated out.
    function = model.marginal_program if problem.cells is None else partial(model.program, marginal=True)
    program = BoundProgram(partial(function, guide.structure, arrays.pop("study")), arrays)
    starts = [_unconstrained(state, guide) for state in sampling.dispersed_starts(guide, problem)]
    sampled = nuts.sample(
        program,
        problem.options,
        monitor=lambda draws: invariants(completed(model, guide, draws), guide.structure),
        starts=starts,
        extra_bytes=sampling.row_bytes(guide, len(source.study)),
    )
    assert sampled.draws is not None
    draws = completed(model, guide, sampled.draws)
    if problem.cells is not None:
        draws, guide = _of_other_cells(draws, guide)
        source = settled_source(source, problem.cells.rows, guide)
    stuck = has_updates(model.loading_prior) and _is_stuck(guide, draws)
    stats = replace(sampled.stats, converged=sampled.stats.converged and not stuck)
    return replace(sampling.summarise(problem, arrange(source), guide, draws, stats), stuck=stuck)


def _of_other_cells(draws: Draws, guide: FactorPosterior) -> tuple[Draws, FactorPosterior]:
    """The `draws` without the sites that others follow from, and the `guide` with the draws' thresholds, if any."""
    draws = {
        name: values for name, values in draws.items() if name not in ("scores", "log_dispersion", "log_gap_ratio")
    }
    if not isinstance(guide.cells, OrdinalLikelihood):
        return draws, guide
    draws = on_the_usual_scale(draws, guide)
    means = draws["thresholds"].mean((0, 1)), draws["precision"].mean((0, 1, 2))
    return draws, replace(guide, cells=OrdinalLikelihood(*means))


def _unconstrained(state: State, guide: FactorPosterior) -> dict[str, np.ndarray]:
    weights = {name: np.asarray(block.mean)[block.active] for name, block in state.blocks.items()}
    if state.batch is None:
        return weights | {"precision": np.log(state.precision)}
    # Ω starts at the identity, whose unconstrained value is zero.
    factors = guide.structure.shared
    return (
        weights
        | state.batch._asdict()
        | {
            "variable_precision": np.log(state.batch.variable_precision),
            "factor_precision": np.zeros((len(state.precision), factors * (factors + 1) // 2)),
        }
    )


def _is_stuck(guide: FactorPosterior, draws: Draws) -> bool:
    """Whether the chains spent far less time on the unlikelier side of spike and slab than the guide expects."""
    expected = 0.0
    seen = 0.0
    for name in LOADINGS:
        if f"{name}_included" not in draws:
            continue
        probability = draws[f"{name}_included"]
        # Time counts only for loadings that a chain carried from clearly one side to clearly the other.
        crossed = (probability.min(1) < 0.25) & (probability.max(1) > 0.75)
        time_in_slab = probability.mean(1)
        seen += (crossed * np.minimum(time_in_slab, 1 - time_in_slab)).sum() / len(probability)
        expected += np.minimum(guide.inclusion[name], 1 - guide.inclusion[name]).sum()
    return bool(seen < expected / 2 - 0.1)
