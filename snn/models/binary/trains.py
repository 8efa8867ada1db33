"""Spike trains, and what each of PyTorch's functions makes of them.

A tensor of counts stands for a train: one tensor for each binary step, which add up to it. A function that is linear
acts on each of them. After any other there is no train, and so nothing that a synapse could be given.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn.models.functions import CONVOLUTIONS, name_of

Steps = tuple[Tensor, ...]

SYNAPSES = {"linear", *CONVOLUTIONS}
CONTRACTIONS = {"matmul", "rmatmul", "mm", "bmm", "einsum"}
"""Sums of products, as in attention. Each spike of one factor adds the other's values."""
CONFORMING = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
"""They take only the type or the shape of a second tensor."""

_REARRANGEMENTS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "repeat", "repeat_interleave"),
    *("tile", "permute", "transpose", "swapaxes", "movedim", "t", "T", "mT", "flip", "roll", "pad", "unfold"),
    *("getitem", "select", "index_select", "gather", "narrow", "chunk", "split", "unbind"),
    *("pixel_shuffle", "pixel_unshuffle", "zeros_like", "new_zeros"),
    *("contiguous", "clone", "detach", "data", "float", "double", "half", "bfloat16", "cpu", "cuda", *CONFORMING),
}
_LINEAR = {"sum", "mean", "neg", "interpolate", *(f"{a}avg_pool{n}d" for a in ("", "adaptive_") for n in (1, 2, 3))}
_MAXIMA = {"amax", *(f"{a}max_pool{n}d" for a in ("", "adaptive_") for n in (1, 2, 3))}
_JOINS = {"cat", "concat", "concatenate", "stack"}
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {  # Never in place, since a step may belong to other trains too.
    **dict.fromkeys(("add", "iadd", "radd"), torch.add),
    **dict.fromkeys(("sub", "isub"), torch.sub),
    **dict.fromkeys(("mul", "imul", "rmul"), torch.mul),
    **dict.fromkeys(("div", "truediv", "itruediv"), torch.div),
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
    return tuple((counts - step).clamp(0, 1) for step in range(most))


def through_synapse(function: Callable[..., Tensor], steps: Steps, args: Sequence[Any], kwargs: Any) -> Tensor:
    """The sum of a linear layer's or a convolution's outputs, with its bias at the first step alone."""
    rest, unbiased = args[1:], {key: value for key, value in kwargs.items() if key != "bias"}
    later = (rest[0], None, *rest[2:]) if len(rest) > 1 else rest
    first = function(steps[0], *rest, **kwargs)
    return total([first, *(function(step, *later, **unbiased) for step in steps[1:])])


def total(steps: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, steps)


def replayed(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Any, signal_of: Callable[[Any], Signal | None]
) -> tuple[list[Any], bool] | None:
    """The function's result at each binary step, and whether those are sorted. ``None`` if no steps add up to it."""
    name = name_of(function)
    operands = args[0] if name in _JOINS and args else args[:2]
    signals = [signal_of(operand) for operand in operands]
    trains = [signal.steps if signal else () for signal in signals]
    if name in _JOINS and trains and all(trains):
        ordered = all(signal and signal.sorted for signal in signals)
        return [function(list(step), *args[1:], **kwargs) for step in _side_by_side(trains)], ordered
    if name in _ARITHMETIC and len(args) == 2 and not kwargs:
        steps = _arithmetic(_ARITHMETIC[name], operands, trains)
        return (steps, False) if steps else None
    if not (signals and signals[0] and trains[0]):
        return None
    # The largest of some sorted trains has a one wherever any of them has.
    ordered = signals[0].sorted and name in _REARRANGEMENTS | _MAXIMA
    if ordered or name in _REARRANGEMENTS | _LINEAR:
        return [function(step, *args[1:], **kwargs) for step in trains[0]], ordered
    return None


def obstacle(function: Any, signals: Sequence[Signal]) -> str:
    """Why ``replayed`` gave nothing, in words."""
    name = name_of(function)
    if name in _MAXIMA:
        return f"{name} of sums or means of spikes, whose largest is not the sum of each step's largest"
    if name in _ARITHMETIC and len([signal for signal in signals if signal.steps]) < 2:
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
    return [
        tuple(train[step] if step < len(train) else torch.zeros_like(train[0]) for train in trains)
        for step in range(length)
    ]
