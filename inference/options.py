"""What a user may ask of an engine."""

from collections.abc import Callable
from dataclasses import dataclass

SAMPLERS = ("gibbs", "nuts")
LEAST = {"seed": 0, "max_iterations": 1, "batch_size": 1, "chains": 1, "draws": 4, "warmup": 0}
MOST = {"chains": 64, "draws": 1_000_000, "warmup": 1_000_000}


def silent(_line: str) -> None:
    """Report no progress."""


@dataclass(frozen=True)
class Options:
    """The keywords of `multistudy.fit`, which explains them. None leaves a choice to the engine."""

    seed: int = 0
    max_iterations: int = 10_000
    tolerance: float | None = None
    accelerate: bool = True
    batch_size: int = 512
    chains: int = 4
    draws: int | None = None
    warmup: int | None = None
    progress: Callable[[str], None] = silent

    def __post_init__(self) -> None:
        for name, least in LEAST.items():
            value = getattr(self, name)
            if value is None:
                continue
            if value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}.")
            if value > MOST.get(name, value):
                raise ValueError(f"{name} must be at most {MOST[name]:,}, not {value:,}. Ask for fewer.")
        if not (self.tolerance is None or self.tolerance > 0):
            raise ValueError(f"tolerance must be positive, not {self.tolerance}.")
