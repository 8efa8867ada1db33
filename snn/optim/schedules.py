"""Learning-rate schedules. Each is a pure function of the step, so a resumed run needs no state for it.

A schedule is called as ``schedule(step, steps_per_epoch, epochs)``, and gives the factor on every group's rate.
``open_ended`` says that the factor does not depend on ``epochs``, so that a run can be extended.
"""

import math
from dataclasses import dataclass

from snn.errors import check_positive, check_range
from snn.registry import register


def _anneal(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@register("scheduler", "constant")
@dataclass(frozen=True)
class Constant:
    open_ended = True

    def __call__(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        return 1.0


@register("scheduler", "step")
@dataclass(frozen=True)
class Step:
    """Multiply by ``gamma`` at each milestone: a number of epochs, or under 1 a share of them."""

    milestones: tuple[float, ...] = (0.5, 0.7, 0.9)
    gamma: float = 0.1

    def __post_init__(self) -> None:
        check_positive("gamma", self.gamma)
        for milestone in self.milestones:
            check_positive("milestones", milestone)

    @property
    def open_ended(self) -> bool:
        return all(milestone >= 1 for milestone in self.milestones)

    def __call__(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        ends = (milestone * (epochs if milestone < 1 else 1) for milestone in self.milestones)
        return self.gamma ** sum(step >= round(end * steps_per_epoch) for end in ends)


@register("scheduler", "cosine")
@dataclass(frozen=True)
class Cosine:
    """A linear rise over the share ``warmup`` of the run, then half a cosine down to 0."""

    warmup: float = 0.0

    def __post_init__(self) -> None:
        check_range("warmup", self.warmup, 0, 1)

    def __call__(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        total = steps_per_epoch * epochs
        rise = int(self.warmup * total)
        return (step + 1) / rise if step < rise else _anneal(1, 0, (step - rise) / (total - rise))


@register("scheduler", "onecycle")
@dataclass(frozen=True)
class OneCycle:
    """The rates of PyTorch's ``OneCycleLR``: up from 1/25 over the share ``warmup``, then down to nearly 0."""

    warmup: float = 0.1

    def __post_init__(self) -> None:
        check_range("warmup", self.warmup, 0, 1)

    def __call__(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        last = steps_per_epoch * epochs - 1
        peak = max(0.0, self.warmup * (last + 1) - 1)
        if step <= peak:
            return _anneal(1 / 25, 1, step / peak) if peak else 1.0
        return _anneal(1, 1 / 25e4, (step - peak) / (last - peak))
