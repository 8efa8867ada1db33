"""Average pooling that keeps nothing for backward."""

from typing import Any

import torch
from torch import Tensor, nn

from snn.ops import saving


class _Halve(torch.autograd.Function):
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


class Halve(nn.AvgPool2d):
    """2 x 2 average pooling. PyTorch's own holds on to its whole input, only to read its shape in backward."""

    def __init__(self) -> None:
        super().__init__(2)

    def forward(self, input: Tensor) -> Tensor:
        pooled = _Halve.apply(input)
        saving.note_pooled(pooled, input)
        return pooled
