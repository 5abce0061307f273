"""What the optimising engines, EM and VI, have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from multistudy.inference.compiling import compiled
from multistudy.inference.conjugate import Gamma
from multistudy.inference.factor.backend.rows import Backend
from multistudy.inference.factor.batch_prior import OwnEstimates
from multistudy.inference.factor.m_step import Sweep
from multistudy.inference.factor.state import State, extrapolate
from multistudy.inference.factor.statistics import SufficientStats
from multistudy.inference.factor.updates import NaturalParameters
from multistudy.inference.factor.updates.noise import NOISE_FLOOR
from multistudy.inference.optimize import Acceleration
from multistudy.models.arrays import Array
from multistudy.models.factor import FactorModel


class BlockFit(NamedTuple):
    """What is kept of a block's `Sweep`."""

    likelihood: NaturalParameters
    inclusion: Array
    kl_divergence: Array

    @classmethod
    def of(cls, sweeps: dict[str, Sweep]) -> dict[str, "BlockFit"]:
        """What is kept of each of the `sweeps`."""
        return {name: cls(s.likelihood, s.columns.inclusion, s.kl_divergence) for name, s in sweeps.items()}


class Step(NamedTuple):
    """The outcome of one iteration."""

    objective: Array
    state: State  # the textbook update
    accelerated: State  # that, with parameter expansion
    blocks: dict[str, BlockFit]  # those that were updated
    precision: Gamma
    own_estimates: OwnEstimates | None = None  # of the batch effects, from which their prior is learned
    origin: Any = None  # the `State` that the E-step used
    statistics: Any = None  # the `SufficientStats` that it gave


@dataclass
class Engine(ABC):
    """An optimiser of a factor model, for given numbers of factors. `fixed` blocks stay as they are."""

    model: FactorModel
    backend: Backend
    fixed: tuple[str, ...] = ()

    window: ClassVar[int] = 4  # one small gain may be a restart of the momentum; so many in a row mean a maximum

    @abstractmethod
    def update(self, statistics: SufficientStats, state: State, step_size: float) -> Step:
        """Update everything but the scores, and evaluate the objective."""

    def step(self, state: State, previous: State, acceleration: Acceleration) -> Step:
        """One iteration: momentum, the E-step over all the rows, and the update."""
        origin = _with_momentum(self.model.flat, state, previous, acceleration.momentum)
        statistics = self.backend.e_step(origin)
        step = self.update(statistics, origin, acceleration.step_size)
        return step._replace(origin=origin, statistics=statistics)


@compiled("floored")
def _with_momentum(floored: bool, state: State, previous: State, momentum: float) -> State:
    origin = extrapolate(state, previous, momentum)
    return origin._replace(precision=origin.precision.clip(max=1 / NOISE_FLOOR)) if floored else origin
