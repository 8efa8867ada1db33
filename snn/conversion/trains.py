"""Trains: one tensor for each binary step, which add up to a tensor of counts, and what a function makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from snn.graph.calls import Role, name_of, role_of
from snn.ops.convolution import convolve
from snn.ops.images import in_planes

Steps = tuple[Tensor, ...]

_ARITHMETIC: dict[Role, Callable[..., Tensor]] = {  # Never in place, since a step may belong to other trains too.
    Role.ADD: torch.add,
    Role.SUBTRACT: torch.sub,
    Role.MULTIPLY: torch.mul,
    Role.DIVIDE: torch.div,
}


@dataclass(frozen=True)
class Signal:
    """What is known of a tensor that comes from spikes. With neither ``steps`` nor ``obstacle`` it is a current."""

    ready: int
    """The binary steps from the input until it is complete."""
    steps: Steps = ()
    sorted: bool = False
    """Whether each value's train is ones and then zeros."""
    obstacle: str = ""
    """What turned spikes into values that have no train."""


def unary(counts: Tensor, most: int) -> Steps:
    """``s`` as ``s`` ones and then ``most - s`` zeros. A NaN stays one."""
    return tuple((counts - step).clamp_(0, 1) for step in range(most))


def through_synapse(function: Callable[..., Tensor], steps: Steps, args: Sequence[Any], kwargs: Any) -> Tensor:
    """The sum of a linear layer's or a convolution's outputs, with its bias at the first step alone."""
    rest, unbiased = args[1:], {key: value for key, value in kwargs.items() if key != "bias"}
    later = (rest[0], None, *rest[2:]) if len(rest) > 1 else rest
    first = function(steps[0], *rest, **kwargs)
    return total([first, *(function(step, *later, **unbiased) for step in steps[1:])])


def through_winograd(steps: Steps, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``through_synapse`` for a convolution that suits it. The result is channels-last."""
    result = convolve(steps[0], weight, bias)
    for step in steps[1:]:
        result += convolve(step, weight)
    return result


def stacked(steps: Steps) -> Tensor:
    """Channels-last images stay so."""
    if torch.compiler.is_compiling() or steps[0].dim() != 4 or in_planes(steps[0]):
        return torch.stack(steps)
    return torch.stack([step.movedim(1, -1) for step in steps]).movedim(-1, 2)


def total(steps: Sequence[Tensor]) -> Tensor:
    return reduce(torch.add, steps)


def replayed(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Any, signal_of: Callable[[Any], Signal | None]
) -> tuple[list[Any], bool] | None:
    """The function's result at each binary step, and whether those are sorted. ``None`` if no steps add up to it."""
    role = role_of(function)
    operands = args[0] if role is Role.JOIN and args else args[:2]
    signals = [signal_of(operand) for operand in operands]
    trains = [signal.steps if signal else () for signal in signals]
    if role is Role.JOIN and trains and all(trains):
        ordered = all(signal and signal.sorted for signal in signals)
        return [function(list(step), *args[1:], **kwargs) for step in _side_by_side(trains)], ordered
    if role in _ARITHMETIC and len(args) == 2 and not kwargs:
        steps = _arithmetic(_ARITHMETIC[role], operands, trains)
        return (steps, False) if steps else None
    if not (signals and signals[0] and trains[0]):
        return None
    # The largest of some sorted trains has a one wherever any of them has.
    ordered = signals[0].sorted and role in Role.REARRANGE | Role.MAXIMUM
    if ordered or role in Role.REARRANGE | Role.LINEAR:
        return [function(step, *args[1:], **kwargs) for step in trains[0]], ordered
    return None


def why_no_train(function: Any, signals: Sequence[Signal]) -> str:
    """Why ``replayed`` gave nothing, in words."""
    name, role = name_of(function), role_of(function)
    if role is Role.MAXIMUM:
        return f"{name} of sums or means of spikes, whose largest is not the sum of each step's largest"
    if role in _ARITHMETIC and len([signal for signal in signals if signal.steps]) < 2:
        return f"{name} of spikes and values that are no spikes"
    return f"{name}, which is not known to be linear"


def _arithmetic(function: Callable[..., Tensor], operands: Sequence[Any], trains: Sequence[Steps]) -> list[Tensor]:
    if all(trains) and function is torch.mul:  # Each spike of one meets each of the other, so the product is binary.
        return [first * second for second in trains[1] for first in trains[0]]
    if all(trains) and function is not torch.div:
        return [function(*step) for step in _side_by_side(trains)]
    number = operands[1]
    if isinstance(number, int | float) and (function in (torch.mul, torch.div) or number == 0):  # sum() starts at 0.
        return [function(step, number) for step in trains[0]]
    return []


def _side_by_side(trains: Sequence[Steps]) -> list[Steps]:
    """Step by step, with zeros after the end of the shorter trains."""
    length = max(map(len, trains))
    padded = (train + tuple(torch.zeros_like(train[0]) for _ in range(length - len(train))) for train in trains)
    return list(zip(*padded, strict=True))


def adds_up(steps: Steps, x: Tensor) -> bool:
    slack = 2 * len(steps) * torch.finfo(x.dtype).eps  # Means are rounded.
    if x.shape != steps[0].shape:
        return False
    added = total(steps)
    return torch.equal(added, x) or torch.allclose(added, x, rtol=slack, atol=slack, equal_nan=True)  # That is slower.
