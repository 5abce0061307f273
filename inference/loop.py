"""The one fitting loop: coordinate ascent with guarded momentum, and a rule for stopping."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from .options import silent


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

    @property
    def gain(self) -> float:
        """The recent gain per step."""
        steps = min(len(self.values) - 1, self.window)
        return (self.values[-1] - self.values[-1 - steps]) / steps if steps else float("inf")

    def is_level(self, tolerance: float) -> bool:
        return len(self.values) > self.window and self.gain < tolerance


def ascend(
    step: Callable[[Any, Any, float], T], start: Any, trace: Trace, budget: Budget, accelerate: bool
) -> Iterator[T]:
    """Yield ever better iterates, at least one, until the caller stops or the budget is spent.

    `step(state, anchor, momentum)` updates `state + momentum · (state − anchor)`. Momentum builds on
    Nesterov's schedule while the objective rises. If it falls, the step is redone without.
    """
    best, anchor, run = step(start, start, 0.0), None, 0
    while True:
        budget.used += 1
        trace.values.append(float(best.objective))
        yield best
        if budget.spent:
            return
        trial = step(best.bold, best.bold if anchor is None else anchor, run / (run + 3)) if accelerate else None
        if trial is not None and float(trial.objective) >= trace.values[-1]:
            anchor, run = best.bold, run + 1
        else:
            trial, anchor, run = step(best.safe, best.safe, 0.0), None, 0
        best = trial
