"""Which module saves the results of which model."""

from multistudy.models import FactorModel, Model, MultiIsing
from multistudy.storage import factor, graph, program
from multistudy.storage.groups import Family

FORMAT = 2


def family_of(model: Model) -> Family:
    """The module that saves and loads this model's results."""
    if isinstance(model, FactorModel):
        return factor
    return graph if isinstance(model, MultiIsing) else program
