"""Models and priors as JSON: a class's public name, and the keywords that make it."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from multistudy.data import DataError
from multistudy.models import GraphPrior, Model, Prior
from multistudy.models.base import Program


def describe(value: Any) -> Any:
    """A model, a prior or one of their settings, in the types that JSON has."""
    if isinstance(value, Program):
        raise ValueError(
            "A saved fit holds no code, so a model that is a function can't be saved. "
            "Make it the `program` of a subclass of multistudy.models.Model, or save `fit.idata`."
        )
    if isinstance(value, Model | Prior | GraphPrior):
        names = [field.name for field in fields(value)] if is_dataclass(value) else []
        return {"class": type(value).__name__, "settings": {name: describe(getattr(value, name)) for name in names}}
    if isinstance(value, tuple):
        return [describe(part) for part in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    raise ValueError(f"A setting of type {type(value).__name__} can't be saved. Use numbers, text and tuples.")


def rebuild(description: Any) -> Any:
    """The model, prior or setting that `describe` described."""
    if isinstance(description, dict):
        settings = {name: rebuild(value) for name, value in description["settings"].items()}
        return class_named(description["class"])(**settings)
    if isinstance(description, list | tuple):
        return tuple(rebuild(part) for part in description)
    return description


def class_named(name: str) -> Any:
    """A model or prior that has been defined already, so that a file can't cause an import. Ours come first."""
    classes: list[type] = [Model, Prior, GraphPrior]
    for known in classes:
        classes += known.__subclasses__()
    matches = [known for known in classes if known.__name__ == name and known is not Program]
    if not matches:
        raise DataError(f"This fit uses the prior or model {name}. Define or import that class before loading it.")
    return next((known for known in matches if known.__module__.startswith("multistudy.")), matches[-1])
