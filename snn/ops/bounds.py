"""A value that is held within bounds, and still learns at them."""

import math
from typing import Any

import torch
from torch import Tensor

from snn.surrogate import in_forward_mode

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


class _Bounded(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, low: float, high: float) -> Tensor:
        return value.clamp(low, high)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float, float], output: Tensor) -> None:
        value, low, high = inputs
        ctx.save_for_backward(value <= low, value >= high)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        under, over = ctx.saved_tensors
        return grad.masked_fill(torch.where(grad > 0, under, over), 0), None, None


def bounded(value: Tensor, low: float, high: float) -> Tensor:
    """``value`` clamped. At or past a bound only a gradient that leads back passes, so that it can leave again."""
    return value.clamp(low, high) if in_forward_mode() else _Bounded.apply(value, low, high)
