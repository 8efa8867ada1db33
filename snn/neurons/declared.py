"""What a neuron declares: its values, the arguments by which ``step`` takes them, and the range of its spikes."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_choice, check_count, check_range
from snn.neurons.base import Neuron
from snn.ops.reference import UNBOUNDED, Table, bounded

Axes = Literal["", "C", "T", "TC"]
ANY_SHAPE = "*"
"""In place of axes, for a threshold or leak that was replaced by a tensor which broadcasts by itself."""

_SHAPES = {"": "one number", "C": "[channels]", "T": "[steps]", "TC": "[steps, channels]"}


class Declaration(NamedTuple):
    axes: str
    low: float = -math.inf
    high: float = math.inf

    def in_effect(self, value: Tensor) -> Tensor:
        return value if (self.low, self.high) == UNBOUNDED else bounded(value, self.low, self.high)


def declaration(
    name: str, value: float | Tensor, axes: Axes, bounds: tuple[float | None, float | None] | None
) -> tuple[Tensor, Declaration]:
    """The checked arguments of ``declare``."""
    check_choice("axes", axes, get_args(Axes))
    tensor = torch.as_tensor(value).detach()
    if tensor.dim() != len(axes) or tensor.numel() == 0 or tensor.is_complex():
        raise InputError(
            f"{name} has the shape {list(tensor.shape)} and the type {tensor.dtype}, but axes={axes!r} takes "
            f"{_SHAPES[axes]}, of real values."
        )
    if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise InputError(f"{name} has bounds={bounds!r}: give (low, high), with None for an open end.")
    low, high = bounds or (None, None)
    low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    if not low <= high:
        raise InputError(f"{name} has bounds={bounds!r}: give the lower one first.")
    dtype = tensor.dtype if tensor.is_floating_point() else torch.get_default_dtype()
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format), Declaration(axes, low, high)


def check_channels(name: str, value: Tensor, axes: str, x: Tensor) -> None:
    if "C" in axes and (x.dim() < 3 or x.shape[2] != value.shape[-1]):
        raise InputError(
            f"{name} has {value.shape[-1]} values, one for each channel, so the input must be "
            f"[T, B, {value.shape[-1]}, ...], but it has the shape {list(x.shape)}."
        )


def table(layer: nn.Module, name: str, value: Tensor, axes: str, x: Tensor, start: int | Tensor) -> Table:
    """``value`` for the steps of ``x``, which follow ``start`` earlier ones."""
    if "T" not in axes:
        return Table(value.reshape(()) if not axes and value.dim() else value, axes)
    if isinstance(start, Tensor) and torch.compiler.is_compiling():
        return Table(value[start + torch.arange(len(x), device=x.device)], axes)
    start = int(start)
    if start + len(x) > len(value):
        after = f" after {start} earlier steps" if start else ""
        raise InputError(
            f"{type(layer).__name__}.{name} has values for {len(value)} steps, but got the shape {list(x.shape)}"
            f"{after}. Use {len(value)} steps or fewer."
        )
    return Table(value[start : start + len(x)], axes)


INDEX = "t"


@functools.lru_cache(256)
def step_arguments(step: Callable[..., object], bound: bool, declared: tuple[str, ...]) -> tuple[str, ...]:
    """The names of the values that ``step`` takes after the input and the state. It gets them as keywords."""
    parameters, known = inspect.signature(step).parameters.values(), ("threshold", "leak", *declared, INDEX)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][2 + bound :]
    for parameter in named:
        if parameter.name not in known and parameter.default is parameter.empty:
            raise InputError(
                f"{getattr(step, '__qualname__', 'step')} takes {parameter.name}, but the neuron has only "
                f"{', '.join(known)}. Use one of those names, or add self.declare({parameter.name!r}, ...) to its "
                "__init__."
            )
    names = [p.name for p in named if p.name in known]
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        names += [name for name in known if name not in (*names, INDEX)]
    return tuple(names)


Range = tuple[float, float]


def check_ends(name: str, ends: Range, low: float = -math.inf, *, exclude_low: bool = False) -> None:
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise InputError(f"{name}={ends!r} is no range: give its two ends, the lower one first.", key=name)
    for end in ends:
        check_range(name, end, low, exclude_low=exclude_low)
    if ends[0] > ends[1]:
        raise InputError(f"{name}={list(ends)} is the wrong way round: give the lower end first.", key=name)


def uniform(features: int, ends: Range) -> Tensor:
    check_count("features", features)
    return torch.empty(features).uniform_(*ends)


_ROUNDING = 1e-4  # A straight-through estimator such as (hard - soft).detach() + soft misses by less.


def check_spike_range(layer: Neuron) -> None:
    bounds = layer.spike_range
    if bounds is None:
        return
    whole = isinstance(bounds, tuple) and len(bounds) == 2 and all(isinstance(bound, int) for bound in bounds)
    if not whole or bounds[0] >= bounds[1]:
        raise InputError(f"{type(layer).__name__}.spike_range={bounds!r} is refused: give two integers such as (0, 4).")


def held_to(bounds: tuple[int, int], spikes: Tensor) -> Tensor:
    """``spikes`` as exact whole numbers, and NaN where they are not what was declared. The gradient passes."""
    values = spikes.detach()
    error = values.round().clamp(*bounds) - values
    return spikes + torch.where(error.abs() <= _ROUNDING, error, math.nan)
