"""The one fitting loop: coordinate ascent with guarded momentum, and a rule for stopping."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from multistudy.inference.options import silent


class Iterate(Protocol):
    """The outcome of one step."""

    @property
    def objective(self) -> Any:
        """The quantity to maximise."""

    @property
    def safe(self) -> Any:
        """A state from which the next step can't lower the objective."""

    @property
    def bold(self) -> Any:
        """A state further along, from which it might."""


T = TypeVar("T", bound=Iterate)


@dataclass
class Budget:
    """Counts the steps of a whole fit, and reports each."""

    limit: int
    report: Callable[[str], None] = silent
    used: int = 0

    @property
    def spent(self) -> bool:
        return self.used >= self.limit


@dataclass
class Trace:
    """The objective after each accepted step."""

    window: int  # the steps over which gains are averaged
    values: list[float] = field(default_factory=list)

    def gain(self, steps: int) -> float:
        """The mean gain of the last few `steps`."""
        steps = min(len(self.values) - 1, steps)
        return (self.values[-1] - self.values[-1 - steps]) / steps if steps else float("inf")

    def is_level(self, tolerance: float) -> bool:
        return len(self.values) > self.window and self.gain(self.window) < tolerance


class Stride(NamedTuple):
    """How boldly to step."""

    momentum: float = 0.0  # the step starts from `state + momentum · (state − anchor)`
    reach: float = 1.0  # how much of its own further move its `bold` state makes


def ascend(
    step: Callable[[Any, Any, Stride], T], start: Any, trace: Trace, budget: Budget, accelerate: bool
) -> Iterator[T]:
    """Yield ever better iterates of `step(state, anchor, stride)`, at least one, until stopped or out of budget.

    Momentum builds on Nesterov's schedule while the objective rises. If it falls, the step is redone
    without, and the reach shrinks: by far more if there was no momentum to blame.
    """
    best, anchor, run, reach = step(start, start, Stride()), None, 0, 1.0
    while True:
        budget.used += 1
        trace.values.append(float(best.objective))
        yield best
        if budget.spent:
            return
        stride = Stride(run / (run + 3), reach)
        trial = step(best.bold, best.bold if anchor is None else anchor, stride) if accelerate else None
        if trial is not None and float(trial.objective) >= trace.values[-1]:
            anchor, run, reach = best.bold, run + 1, min(reach * 1.25, 1.0)
        else:
            anchor, run, reach = None, 0, max(reach / (2 if run else 8), 1e-3)
            trial = step(best.safe, best.safe, Stride(0.0, reach))
        best = trial
