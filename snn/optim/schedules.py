"""Learning-rate schedules. Each gives the factor on every rate, and none has a state that a checkpoint must hold.

Ours are pure functions of the step. ``open_ended`` says that the factor does not depend on ``epochs``, so that a run
can be extended.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from snn.errors import InputError, check_positive, check_range
from snn.registry import register

_LENGTHS = ("total_steps", "T_max", "total_iters")
FROM_THE_RUN = (*_LENGTHS, "max_lr", "mode")
"""The arguments of PyTorch's schedulers that the run fills in where they are ``None``."""


def _anneal(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@register("scheduler", "constant")
def constant() -> "Step":
    return Step(milestones=())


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


@register("scheduler", "linear")
@dataclass(frozen=True)
class Linear(Cosine):
    """A linear rise over the share ``warmup`` of the run, then a linear fall to 0."""

    def __call__(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        total = steps_per_epoch * epochs
        rise = int(self.warmup * total)
        return (step + 1) / rise if step < rise else (total - step) / (total - rise)


@register("scheduler", "onecycle")
@dataclass(frozen=True)
class OneCycle(Cosine):
    """The rates of PyTorch's ``OneCycleLR``: up from 1/25 over the share ``warmup``, then down to nearly 0."""

    warmup: float = 0.1

    def __call__(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        last = steps_per_epoch * epochs - 1
        peak = max(0.0, self.warmup * (last + 1) - 1)
        if step <= peak:
            return _anneal(1 / 25, 1, step / peak) if peak else 1.0
        return _anneal(1, 1 / 25e4, (step - peak) / (last - peak))


@register("scheduler", "plateau")
def plateau(factor: float = 0.5, patience: int = 2, min_lr: float = 0.0) -> "TorchSchedule":
    """Multiply by ``factor`` after more than ``patience`` epochs in which the selected metric has not improved."""
    check_positive("factor", factor)
    check_range("patience", patience, 0)
    return TorchSchedule(ReduceLROnPlateau, mode=None, factor=factor, patience=patience, min_lr=min_lr)


class TorchSchedule:
    """``kind(optimizer, **keys)``, a scheduler of PyTorch's.

    It drives an optimiser of its own with one rate, so that the parameter groups keep their ratios. A resumed run takes
    all its steps again.
    """

    def __init__(self, kind: Callable[..., Any], interval: Literal["epoch", "update"] | None = None, **keys: Any):
        self._kind, self._keys = kind, keys
        self._blanks = [key for key in FROM_THE_RUN if keys.get(key, ...) is None]
        if keys.get("epochs") and "total_steps" in self._blanks:  # OneCycleLR's other way to be told its length
            self._blanks.remove("total_steps")
        self.open_ended = not {*self._blanks} & {*_LENGTHS}
        trial = self._scheduler(0.1, 100, "min")
        cycles = "total_steps" in keys or isinstance(trial, OneCycleLR | CyclicLR)
        self._by_update = interval == "update" if interval else cycles
        if isinstance(trial, ReduceLROnPlateau) and self._by_update:
            raise InputError("scheduler.interval=update is refused: only an epoch has a score. Leave it out.")

    def factors(
        self, optimizer: Optimizer, rates: Sequence[float], steps: int, epochs: int, mode: str, scores: Iterator[float]
    ) -> Iterator[float]:
        """For each update, with so many ``steps`` in an epoch. It also sets a momentum that the scheduler cycles."""
        rate, needed = next(filter(None, rates), 1.0), epochs * (steps if self._by_update else 1)
        scheduler = self._scheduler(rate, needed, mode)
        if getattr(scheduler, "total_steps", math.inf) < needed:
            raise InputError(f"The scheduler ends after {scheduler.total_steps} of {needed} steps. Give it no length.")
        if (watches := isinstance(scheduler, ReduceLROnPlateau)) and scheduler.mode != mode:
            raise InputError(f"The scheduler's mode is {scheduler.mode}, but trainer.select's metric needs {mode}.")
        (own,) = scheduler.optimizer.param_groups
        for step in itertools.count(1):
            for group in optimizer.param_groups if own["momentum"] else ():
                group |= {"momentum": own["momentum"]} if "momentum" in group else {}
                group |= {"betas": (own["momentum"], *group["betas"][1:])} if "betas" in group else {}
            yield own["lr"] / rate
            if self._by_update or step % steps == 0:
                scheduler.step(*[next(scores)] if watches else [])

    def _scheduler(self, rate: float, length: int, mode: str) -> Any:
        optimizer = torch.optim.SGD([torch.zeros(1, device="cpu")], rate)
        filled = {key: {"max_lr": rate, "mode": mode}.get(key, length) for key in self._blanks}
        try:
            scheduler = self._kind(optimizer, **self._keys | filled)
        except (ValueError, ZeroDivisionError) as error:
            raise InputError(f"The scheduler cannot be used: {error}. Change its keys, or give another.") from None
        optimizer.step()  # Without one, the scheduler would warn at its first.
        return scheduler
