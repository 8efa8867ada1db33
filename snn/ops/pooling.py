"""Average pooling that keeps nothing for backward."""

from typing import Any

import torch
from torch import Tensor, nn

from snn.surrogate import in_forward_mode


class _AvgPool2x2(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return nn.functional.avg_pool2d(x, 2)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.size = inputs[0].shape[-2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        height, width = ctx.size
        spread = nn.functional.interpolate(grad / 4, scale_factor=2)
        return nn.functional.pad(spread, (0, width % 2, 0, height % 2)) if width % 2 or height % 2 else spread


def avg_pool_2x2(x: Tensor) -> Tensor:
    """Of ``[N, C, H, W]``. PyTorch's own holds on to its whole input, only to read its shape in backward."""
    return nn.functional.avg_pool2d(x, 2) if in_forward_mode() else _AvgPool2x2.apply(x)
