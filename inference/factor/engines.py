"""The engines of the factor models, by name."""

from collections.abc import Callable

from multistudy.inference.factor import cavi, em, gibbs, marginal_nuts, svi
from multistudy.inference.factor.posterior import FactorPosterior
from multistudy.inference.factor.problem import Problem
from multistudy.inference.factor.updates import has_updates
from multistudy.models.factor import FactorModel

ENGINES: dict[str, Callable[[Problem], FactorPosterior]] = {
    "vi": cavi.fit,
    "svi": svi.fit,
    "em": em.fit,
    "gibbs": gibbs.fit,
    "nuts": marginal_nuts.fit,
}


def methods_for(model: FactorModel, censored: bool = False) -> tuple[tuple[str, ...], str]:
    """The engines that can fit a model, with the default first; and why others can't, as a sentence's start."""
    if model.flat:
        return ("em",), "The flat prior has no proper posterior, so"
    if not has_updates(model.loading_prior):
        return ("nuts",), f"{type(model.loading_prior).__name__} has no registered updates, so"
    if censored or not model.is_normal:
        return ("vi", "em", "nuts"), "With below_limit," if censored else f"With likelihood={model.likelihood!r},"
    return tuple(ENGINES), "For this model,"
