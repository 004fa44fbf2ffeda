"""Learning-rate schedules: functions from the number of updates so far to a factor for ``lr``."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..layers.parametrized import positive
from . import checks


@dataclass
class StepSchedule:
    """Multiplies the rate by ``factor`` every ``steps`` updates, or at each number in a list.

    Example:
        >>> schedule = rm.StepSchedule(2, factor=0.5)
        >>> [schedule(step) for step in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    steps: int | Sequence[int]
    factor: float = 0.1

    def __post_init__(self) -> None:
        if hasattr(self.steps, "__iter__"):
            self.steps = [positive(self, "each of steps", step, 0) for step in self.steps]
        else:
            self.steps = positive(self, "steps", self.steps)
        self.factor = checks.number(self, "factor", self.factor)

    def __call__(self, step: int) -> float:
        if isinstance(self.steps, int):
            return self.factor ** (step // self.steps)
        return self.factor ** sum(step >= milestone for milestone in self.steps)


@dataclass
class CosineSchedule:
    """Falls from 1 to ``final`` along half a cosine over ``steps`` updates, and stays there.

    Example:
        >>> schedule = rm.CosineSchedule(100)
        >>> [schedule(step) for step in (0, 50, 100, 150)]
        [1.0, 0.5, 0.0, 0.0]
    """

    steps: int
    final: float = 0.0

    def __post_init__(self) -> None:
        self.steps = positive(self, "steps", self.steps)
        self.final = checks.number(self, "final", self.final)

    def __call__(self, step: int) -> float:
        wave = (1 + math.cos(math.pi * min(step / self.steps, 1))) / 2
        return self.final + (1 - self.final) * wave


@dataclass
class WarmupSchedule:
    """Rises in a line to 1 over ``steps`` updates. Then it follows ``then`` from its step 0.

    Example:
        >>> schedule = rm.WarmupSchedule(4, then=rm.StepSchedule(1, factor=0.5))
        >>> [schedule(step) for step in range(6)]
        [0.25, 0.5, 0.75, 1.0, 1.0, 0.5]
    """

    steps: int
    then: Callable[[int], float] | None = None

    def __post_init__(self) -> None:
        self.steps = positive(self, "steps", self.steps, 0)
        if not (self.then is None or callable(self.then)):
            raise TypeError(f"WarmupSchedule: then must be a schedule or None, not {self.then!r}")

    def __call__(self, step: int) -> float:
        if step < self.steps:
            return (step + 1) / self.steps
        return 1.0 if self.then is None else self.then(step - self.steps)
