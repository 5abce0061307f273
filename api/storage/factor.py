"""A fitted factor model in a saved file. docs/saved-fits.md lists the groups and their variables."""

from dataclasses import replace
from typing import Any

import numpy as np
from xarray import Dataset

from multistudy.data.scaling import Scaling
from multistudy.diagnostics.arviz import to_group
from multistudy.diagnostics.factor import draws
from multistudy.diagnostics.factor.cells.fitting import result_class
from multistudy.diagnostics.factor.draws import Sample
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.rows import study_means, study_noise
from multistudy.diagnostics.result import FEATURE
from multistudy.inference.base import Draws, FitStats
from multistudy.inference.factor.average_study import PARAMETERS
from multistudy.inference.factor.posterior import FactorPosterior, Naming
from multistudy.inference.factor.state import BLOCKS, EFFECTS, LOADINGS, MEANS, SHARED, SPECIFIC
from multistudy.models.batch_effects import DEVIATIONS, BatchPrior
from multistudy.models.likelihoods import CountLikelihood, OrdinalLikelihood
from multistudy.models.structure import Structure
from multistudy.storage import safeguards
from multistudy.storage.groups import Saved

MODELLED = "modelled_feature"
FIRST_AXIS = {MEANS: "study", EFFECTS: "whitened", SHARED: "column", SPECIFIC: "specific_column", "precision": "study"}
LEVEL = ("study", "every_feature")
BATCH_DIMS = {
    "log_gain": ("study", MODELLED),
    "log_noise": ("study", MODELLED),
    "effect_level": LEVEL,
    "noise_level": LEVEL,
    "factor_level": LEVEL,
    "factor_precision": ("study", "column", "other_column"),
    "variable_precision": (MODELLED,),
}
NAMING_DIMS = {"rotation": ("any_factor", "column"), "oblique": ("factor", "uncorrelated"), "reliability": ("factor",)}
SCALING_DIMS = {
    "covariate_mean": ("covariate",),
    "covariate_centre": ("study", "covariate"),
    "whitening": ("covariate", "whitened"),
    "centre": ("study", FEATURE),
    "slope": ("whitened", FEATURE),
    "scale": (FEATURE,),
    "estimable": ("covariate", FEATURE),
    "counts": ("study", FEATURE),
    "constant": ("study", FEATURE),
    "informative": ("row",),
    "flat": ("study", FEATURE),
    "population": ("study",),
    "effective_sizes": ("study",),
    "levels": (FEATURE, "level"),
}
OPTIONAL_SCALING = ("flat", "population", "effective_sizes", "levels")
LIKELIHOODS = {"counts": CountLikelihood, "ordinal": OrdinalLikelihood}
LIKELIHOOD_DIMS = {
    "scale": (MODELLED,),
    "trend": (MODELLED,),
    "width": (),
    "level": LEVEL,
    "thresholds": (MODELLED, "threshold"),
    "precision": (MODELLED,),
}


def to_groups(result: FactorResult, rows: bool) -> dict[str, Dataset]:
    """The groups that describe `result`. `tables` is for other readers, and `load` doesn't need it."""
    coords = result.coords | {MODELLED: result.data.variables[result.modelled]}
    scaling = {name: np.asarray(values) for name, values in vars(result.scaling).items() if values is not None}
    if not rows:
        del scaling["informative"]
    groups = {
        "tables": to_group(_tables(result), draws.DIMS | {"inclusion": draws.DIMS["included"]}, coords, drawn=False),
        "preprocessing": to_group(scaling, SCALING_DIMS, coords, drawn=False),
        "estimate": _posterior_group(result.posterior, coords),
    }
    if result.posterior.naming is not None:
        groups["naming"] = _naming_group(result, result.posterior.naming, coords)
    if result.predictive_posterior is not result.posterior:
        groups["predictive_estimate"] = _posterior_group(_for_prediction(result.predictive_posterior), coords)
    return groups | safeguards.to_groups(result, coords, rows)


def _tables(result: FactorResult) -> dict[str, np.ndarray]:
    """The results as `FactorFit` reports them."""
    scaling = result.scaling
    specific = result.posterior.structure.by_study(np.vstack([own.selected for own in result.specific]))
    tables = {
        "loadings": scaling.to_units(result.shared.selected),
        "specific_loadings": scaling.to_units(specific),
        "coefficients": result.coefficients,
        "means": study_means(result.posterior, scaling),
        "noise": study_noise(result.posterior, scaling),
    }
    if result.model.loading_prior.sparse:
        tables["inclusion"] = scaling.widen(result.shared.inclusion)
    by_study = {"factor_means": result.factor_means} if result.model.composition == "differs" else {}
    return {name: values.mT for name, values in tables.items()} | by_study


def _naming_group(result: FactorResult, naming: Naming, coords: dict[str, Any]) -> Dataset:
    """The reliability is always there, since it takes the rows to find it, and the file may lack them."""
    arrays = {"rotation": naming.rotation, "oblique": naming.oblique, "reliability": result.reliability}
    group = to_group(arrays, NAMING_DIMS, coords, drawn=False)
    group.attrs = {"dense": np.int8(naming.dense)}
    return group


def _read_naming(saved: Saved) -> Naming | None:
    if "naming" not in saved.groups:
        return None
    arrays = {"rotation": np.eye(0), "oblique": np.eye(0), "reliability": np.zeros(0)} | saved.arrays("naming")
    return Naming(**arrays, dense=bool(saved.groups["naming"].attrs["dense"]))


def _for_prediction(posterior: FactorPosterior) -> FactorPosterior:
    """Without the variational factors that only a guide or a further fit would need."""
    assert posterior.variational is not None
    estimate = {name: values for name, values in posterior.estimate.items() if name in PARAMETERS}
    return replace(
        posterior, estimate=estimate, variational={"precision_shape": posterior.variational["precision_shape"]}
    )


def _posterior_group(posterior: FactorPosterior, coords: dict[str, Any]) -> Dataset:
    """Each array is named for its site and for what it says of it, as in `mean.loadings`."""
    parts = {
        "mean": posterior.estimate,
        "variance": posterior.variance,
        "inclusion": posterior.inclusion,
        "variational": posterior.variational or {},
    }
    arrays = {"gram": posterior.gram, "membership": posterior.structure.membership}
    dims: dict[str, tuple[str, ...]] = {
        "gram": ("study", "regressor", "other_regressor"),
        "membership": ("study", "any_column"),
    }
    for part, by_site in parts.items():
        for name, values in by_site.items():
            arrays[f"{part}.{name}"] = values
            if name.removeprefix("fitted_") in BATCH_DIMS:
                dims[f"{part}.{name}"] = BATCH_DIMS[name.removeprefix("fitted_")]
                continue
            first = next(axis for site, axis in FIRST_AXIS.items() if name.removeprefix("fitted_").startswith(site))
            second = MODELLED if values.shape[-1] == posterior.structure.variables else "every_feature"
            dims[f"{part}.{name}"] = (first, second)[: values.ndim]
    if posterior.batch_prior is not None:
        arrays |= {
            f"batch_prior.{name}": np.asarray(values) for name, values in posterior.batch_prior._asdict().items()
        }
        dims |= {"batch_prior.shares": LEVEL, "batch_prior.slope": ("whitened", MODELLED)}
    for name, values in vars(posterior.cells).items() if posterior.cells else ():
        arrays[f"likelihood.{name}"] = np.asarray(values)
        dims[f"likelihood.{name}"] = LIKELIHOOD_DIMS[name]
    group = to_group(arrays, dims, coords, drawn=False)
    group["specific_factors"] = "study", np.array(posterior.structure.specific)
    group.attrs = {
        "shared_factors": posterior.structure.shared,
        "capacity": np.array(posterior.capacity),
        "at_bound": " ".join(posterior.at_bound),
        "stuck": np.int8(posterior.stuck),
    }
    return group


def from_groups(saved: Saved, stats: FitStats) -> FactorResult:
    """The result that `to_groups` described."""
    predictive = _read_posterior(saved, "predictive_estimate", stats) if "predictive_estimate" in saved.groups else None
    posterior = replace(_read_posterior(saved, "estimate", stats), naming=_read_naming(saved))
    attributes = saved.groups["posterior"].attrs
    sample = None
    if attributes["draws_method"] != draws.ESTIMATE:
        r_hat = attributes.get("draws_split_r_hat")
        parameters = parameter_draws(saved, posterior.structure)
        sample = Sample(attributes["draws_method"], parameters, {}, None if r_hat is None else float(r_hat))
    scaling = _read_scaling(saved)
    result = result_class(saved.model, saved.data)(
        saved.model, saved.method, saved.options, saved.data, saved.sizes, posterior, scaling, sample, predictive
    )
    return safeguards.with_saved(result, saved)


def _read_scaling(saved: Saved) -> Scaling:
    arrays: dict[str, Any] = saved.arrays("preprocessing")
    sizes = {"study": len(saved.sizes), FEATURE: len(saved.data.variables)}
    for name, dims in SCALING_DIMS.items():
        if name not in arrays and name not in OPTIONAL_SCALING:  # empty arrays aren't written
            dtype = bool if name in ("estimable", "informative") else float
            arrays[name] = np.zeros([sizes.get(dim, 0) for dim in dims], dtype)
    arrays["looks_unlogged"] = bool(arrays["looks_unlogged"])
    return Scaling(**arrays)


def _read_posterior(saved: Saved, name: str, stats: FitStats) -> FactorPosterior:
    arrays = saved.arrays(name)
    attributes = saved.groups[name].attrs
    variables = arrays["mean.precision"].shape[1]
    shared_capacity, specific_capacity = attributes["capacity"].tolist()

    def part(prefix: str, blocks: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
        found = {
            key.removeprefix(f"{prefix}."): values for key, values in arrays.items() if key.startswith(f"{prefix}.")
        }
        return {block: np.zeros((0, variables)) for block in blocks} | found

    estimate = part("mean", BLOCKS)
    batch_prior = None
    if prior := part("batch_prior"):
        batch_prior = BatchPrior(**part("batch_prior", ("slope",)) | {name: prior[name][()] for name in DEVIATIONS})
        estimate.setdefault("factor_precision", np.zeros((len(prior["shares"]), 0, 0)))

    return FactorPosterior(
        estimate,
        stats,
        part("variational") or None,
        structure=Structure(variables, int(attributes["shared_factors"]), tuple(arrays["specific_factors"].tolist())),
        variance=part("variance", BLOCKS),
        inclusion=part("inclusion", LOADINGS),
        gram=arrays["gram"],
        capacity=(shared_capacity, specific_capacity),
        at_bound=tuple(attributes["at_bound"].split()),
        stuck=bool(attributes["stuck"]),
        batch_prior=batch_prior,
        cells=None if saved.model.is_normal else LIKELIHOODS[saved.model.likelihood](**part("likelihood")),
    )


def parameter_draws(saved: Saved, structure: Structure) -> Draws:
    """The draws in ArviZ's group `posterior` that don't belong to a row, with the empty arrays that it leaves out."""
    found = saved.arrays("posterior")
    found.pop("scores", None)
    *axes, variables, _ = found["noise"].shape
    empty = {
        "coefficients": np.zeros((*axes, variables, 0)),
        "loadings": np.zeros((*axes, variables, 0)),
        "specific_loadings": np.zeros((*axes, structure.studies, variables, 0)),
        "factor_variance": np.zeros((*axes, 0)),
    }
    if "gains" in found:
        empty["factor_covariance"] = np.zeros((*axes, structure.studies, 0, 0))
    if saved.model.composition == "differs":
        empty["factor_means"] = np.zeros((*axes, structure.studies, 0))
    return empty | found
