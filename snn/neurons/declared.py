"""A neuron's own values, for a layer, a channel, a step or both, and their way to the steps of one call."""

import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_choice
from snn.ops.bounds import UNBOUNDED, bounded
from snn.ops.reference import Table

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
