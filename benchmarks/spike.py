"""``snn``'s default surrogate, for the peers."""

from typing import Any

import torch
from torch import Tensor

SCALE = 0.3


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return x.abs().mul_(-SCALE).add_(SCALE).clamp_min_(0).mul_(grad)


def spike(x: Tensor) -> Tensor:
    return Spike.apply(x)
