"""Fitted graphs in a saved file. docs/saved-fits.md lists the groups and their variables."""

from dataclasses import replace
from typing import Any

import numpy as np
from xarray import Dataset

from multistudy.diagnostics.arviz import to_group
from multistudy.diagnostics.graph.preprocessing import Preprocessing
from multistudy.diagnostics.graph.result import GraphResult
from multistudy.diagnostics.graph.support import NO_CELL, Support, assess
from multistudy.diagnostics.result import FEATURE
from multistudy.inference.base import Convergence, FitStats, Posterior
from multistudy.inference.graph.draws import from_sites
from multistudy.inference.graph.responses import Responses, side_by_side
from multistudy.storage.groups import Saved

BY_EDGE = ("study", "edge")
DIMS = {
    "included": BY_EDGE,
    "linked": ("pair",),
    "degenerate": BY_EDGE,
    "empty_cell": BY_EDGE,
    "centre": ("study", FEATURE),
    "signs": ("edge",),
    "power": ("study",),
    "signed": (FEATURE,),
    "lowest": (FEATURE,),
    "levels": (FEATURE,),
    "covariate_centre": ("study", "covariate"),
    "whitening": ("covariate", "component"),
    "effective_size": ("study",),
    "main_mean": ("study", "main_effect"),
    "main_precision": ("study", "main_effect"),
    "slab_mean": BY_EDGE,
    "slab_precision": BY_EDGE,
    "log_bayes_factor": BY_EDGE,
    "probability": BY_EDGE,
    "sparsity": ("sparsity_index",),
    "link": ("pair",),
    "z": ("distinct_row", FEATURE),
    "imputed": ("distinct_row", FEATURE),
    "count": ("distinct_row",),
    "covariates": ("distinct_row", "component"),
    "study_index": ("distinct_row",),
}


def to_groups(result: GraphResult, rows: bool) -> dict[str, Dataset]:
    """The groups that describe `result`. Only `responses`, which needs `rows`, holds any answers."""
    responses = result.responses
    groups: dict[str, dict[str, Any]] = {
        "estimate": result.posterior.estimate,
        "support": result.support._asdict() | {"missing_answers": np.array(result.missing)},
        "preprocessing": {
            "centre": responses.centre,
            "signs": responses.signs,
            "power": responses.power,
            **result.preprocessing._asdict(),
        },
    }
    if result.effective_sizes is not None:
        groups["support"]["effective_size"] = result.effective_sizes
    if result.posterior.variational is not None:
        groups["variational"] = result.posterior.variational
    if rows and result.has_rows:
        study, place = np.nonzero(np.transpose(responses.counts))
        imputed = np.zeros(responses.z.shape, bool) if responses.missing is None else responses.missing
        groups["responses"] = {
            "z": responses.z[place, study].astype(np.int8),
            "imputed": imputed[place, study],
            "count": responses.counts[place, study],
            "study_index": study,
        }
        if responses.covariates is not None:
            groups["responses"]["covariates"] = responses.covariates[place, study]
    return {name: to_group(arrays, DIMS, result.coords, drawn=False) for name, arrays in groups.items()}


def from_groups(saved: Saved, stats: FitStats) -> GraphResult:
    """The result that `to_groups` described."""
    # One group has no pairs, and empty arrays aren't written.
    estimate = {"linked": np.zeros(0)} | saved.arrays("estimate")
    variational = {"link": np.zeros(0)} | saved.arrays("variational") if saved.method == "vi" else None
    posterior = Posterior(estimate, stats, variational, from_sites(saved.arrays("posterior")))
    support = saved.arrays("support")
    missing = int(support.pop("missing_answers"))
    effective_sizes = support.pop("effective_size", None)
    known = saved.arrays("preprocessing")
    preprocessing = Preprocessing.of_binary(known["signed"], len(saved.sizes))
    preprocessing = preprocessing._replace(**{name: known[name] for name in Preprocessing._fields if name in known})
    responses = _responses(saved, preprocessing)
    return _result(saved, posterior, responses, preprocessing, Support(**support), missing, effective_sizes)


def _responses(saved: Saved, preprocessing: Preprocessing) -> Responses:
    known = saved.arrays("preprocessing")
    rows = saved.arrays("responses")
    groups, items = known["centre"].shape
    terms = len(preprocessing.whitening)

    def laid_out(name: str, *shape: int) -> np.ndarray:
        if not rows:
            return np.zeros((0, groups, *shape))
        return side_by_side([rows[name][rows["study_index"] == s] for s in range(groups)])

    imputed = laid_out("imputed", items) > 0
    return Responses(
        z=laid_out("z", items),
        missing=imputed if imputed.any() else None,
        counts=laid_out("count"),
        centre=known["centre"],
        signs=known["signs"],
        power=known["power"],
        levels=preprocessing.item_levels,
        covariates=laid_out("covariates", terms) if terms else None,
    )


def _result(saved: Saved, *own: Any) -> GraphResult:
    return GraphResult(saved.model, saved.method, saved.options, saved.data, saved.sizes, *own)


def from_format_1(saved: Saved, record: dict[str, Any]) -> GraphResult:
    """The result in a format 1 file, whose `record` has the old fit's fields. Its model is the plain one."""
    old = record["posterior"]
    mixing = old["mixing"]
    convergence = None if mixing is None else Convergence(mixing["r_hat"], mixing["effective"])
    stats = FitStats(old["converged"], old["iterations"], convergence=convergence, diverging=old["diverging"])
    estimate = {"included": old["probability"], "linked": old["linked"]}
    variational = None if old["approximation"] is None else _format_1_variational(old["approximation"])
    posterior = Posterior(estimate, stats, variational, from_sites(saved.arrays("posterior")))

    preprocessing = Preprocessing.of_binary(record["signed"], len(saved.sizes))
    responses = Responses(**old["answers"], levels=preprocessing.item_levels)
    missing = 0 if responses.missing is None else int(responses.missing.sum())
    # Those fits selected an edge whatever cells of its table were empty.
    degenerate = assess(saved.data.x.clip(0), saved.data.study, len(saved.sizes), preprocessing.levels > 2).degenerate
    support = Support(degenerate, np.full(degenerate.shape, NO_CELL))
    saved = saved._replace(model=replace(saved.model, plain=True))
    return _result(saved, posterior, responses, preprocessing, support, missing)


def _format_1_variational(old: dict[str, Any]) -> dict[str, np.ndarray]:
    normals = {f"{site}_{name}": values for site in ("main", "slab") for name, values in old[site].items()}
    return normals | {
        "log_bayes_factor": old["evidence"],
        "probability": old["probability"],
        "sparsity": old["field"]["sparsity"],
        "link": old["field"]["links"],
        "lean": np.asarray(old["field"]["lean"]),
        "elbo_remainder": np.asarray(old["surplus"]),
    }
