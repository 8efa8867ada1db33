"""The layers of a graph that PyTorch has no module for. All take batches ``[B, C, ...]``."""

from typing import Any

import torch
from torch import Tensor, nn

Synapse = nn.Linear | nn.Conv1d | nn.Conv2d
AveragePool = nn.AvgPool1d | nn.AvgPool2d | nn.AdaptiveAvgPool1d | nn.AdaptiveAvgPool2d
MaxPool = nn.MaxPool1d | nn.MaxPool2d | nn.AdaptiveMaxPool1d | nn.AdaptiveMaxPool2d


class Unknown(nn.Module):
    """A call that has no layer. It is refused only if the output depends on it."""

    def __init__(self, operation: str, description: str) -> None:
        super().__init__()
        self.operation, self.description = operation, description


class ChannelAffine(nn.Module):
    """``scale * x + shift``, with a value of each for every channel."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("scale", scale.detach().clone())
        self.register_buffer("shift", torch.zeros_like(scale) if shift is None else shift.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1, *[1] * (x.dim() - 2))
        return x * self.scale.view(shape) + self.shift.view(shape)


class Merge(nn.Module):
    """The sum of its inputs, or with ``side_by_side`` all their channels. Its ``axis`` holds the channels."""

    def __init__(self, side_by_side: bool = False, axis: int = 1) -> None:
        super().__init__()
        self.side_by_side, self.axis = side_by_side, axis

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, self.axis) if self.side_by_side else sum(inputs[1:], inputs[0])


class Call(nn.Module):
    """A linear method of tensors, or ``pad``, with fixed arguments."""

    def __init__(self, name: str, *arguments: Any) -> None:
        super().__init__()
        self.name, self.arguments = name, arguments

    @property
    def only_moves(self) -> bool:
        """Whether each output is one input, or 0."""
        return self.name not in ("sum", "mean")

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x, *self.arguments) if self.name == "pad" else getattr(x, self.name)(*self.arguments)

    def extra_repr(self) -> str:
        return ", ".join(map(str, (self.name, *self.arguments)))


def synapse(weight: Tensor, bias: Tensor | None, *geometry: Any) -> Synapse:
    """A new layer with copies of the tensors. A convolution's ``geometry`` is its stride, padding, dilation, groups."""
    layer: Any
    if weight.dim() == 2:  # On the meta device, no random number is drawn.
        layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    else:
        kind: Any = nn.Conv1d if weight.dim() == 3 else nn.Conv2d
        layer = kind(weight.shape[1] * geometry[3], len(weight), tuple(weight.shape[2:]), *geometry, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
    layer.bias = None if bias is None else nn.Parameter(bias.detach().to(weight, copy=True))
    return layer


def with_weights(layer: Synapse, weight: Tensor, bias: Tensor | None) -> Synapse:
    """A layer like ``layer``, which stays as it is."""
    geometry = () if isinstance(layer, nn.Linear) else (layer.stride, layer.padding, layer.dilation, layer.groups)
    return synapse(weight.to(layer.weight), bias, *geometry)
