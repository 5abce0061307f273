"""The loop that runs an optimising engine: coordinate ascent, with acceleration that can't lower the objective."""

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
    def state(self) -> Any:
        """The plain update, from which the next step can't lower the objective."""

    @property
    def accelerated(self) -> Any:
        """A state further along, from which it might."""


class Acceleration(NamedTuple):
    """How far a step goes beyond the textbook one."""

    momentum: float = 0.0  # the step starts from state + momentum · (state − previous)
    step_size: float = 1.0  # the share of its own further move that its accelerated state makes


T = TypeVar("T", bound=Iterate)


@dataclass
class Budget:
    """Counts the steps of a whole fit, and reports each."""

    limit: int
    report: Callable[[str], None] = silent
    used: int = 0

    @property
    def spent(self) -> bool:
        """Whether no step is left."""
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
        """Whether the last `window` steps gained less than `tolerance` each, on average."""
        return len(self.values) > self.window and self.gain(self.window) < tolerance


def ascend(
    step: Callable[[Any, Any, Acceleration], T], start: Any, trace: Trace, budget: Budget, accelerate: bool
) -> Iterator[T]:
    """Yield ever better iterates of `step(state, previous, acceleration)`, until stopped or out of budget.

    Momentum builds on Nesterov's schedule while the objective rises. If it falls, the step is redone
    from the plain state, and the step size shrinks: by far more if there was no momentum to blame.
    """
    best = step(start, start, Acceleration())
    previous = None
    successes = 0
    step_size = 1.0
    while True:
        budget.used += 1
        trace.values.append(float(best.objective))
        yield best
        if budget.spent:
            return

        if accelerate:
            acceleration = Acceleration(successes / (successes + 3), step_size)
            trial = step(best.accelerated, best.accelerated if previous is None else previous, acceleration)
            if float(trial.objective) >= trace.values[-1]:
                previous = best.accelerated
                best = trial
                successes += 1
                step_size = min(step_size * 1.25, 1.0)
                continue

        step_size = max(step_size / (2 if successes else 8), 1e-3)
        previous = None
        successes = 0
        best = step(best.state, best.state, Acceleration(0.0, step_size))
