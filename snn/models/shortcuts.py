"""Work that a network can skip between its layers, where no hook could tell."""

import torch
from torch import Tensor, nn

from snn.layers.convolution import ChannelsLastConv2d
from snn.layers.over_time import OverTime
from snn.layers.pooling import Halve
from snn.layers.state import Carry, has_hooks
from snn.neurons.lif import LIF
from snn.ops.rule import Shortcuts


def same_at_every_step(layer: nn.Module) -> bool:
    """Whether equal steps give equal results and nobody watches, so that one step can stand for all."""
    return _only(layer, OverTime, ChannelsLastConv2d, nn.Conv2d, nn.Linear, nn.Flatten)


def run_layers(layers: list[nn.Module], x: Tensor, static: bool) -> Tensor:
    """``layers`` in order, with each pool in the kernel before it. ``static``: ``x`` is one step, expanded."""
    pooled = False
    for index, layer in enumerate(layers):
        if pooled:
            pooled = False
        elif type(layer).forward is LIF.forward and not has_hooks(layer):
            pool = index + 1 < len(layers) and _halves(layers[index + 1], x)
            carry = Carry(shortcuts=Shortcuts(pool, static and index == 0 and not torch.compiler.is_compiling()))
            x = layer(x, carry=carry)
            pooled = carry.shortcuts.pool
        else:
            x = layer(x)
    return x


def _halves(layer: nn.Module, x: Tensor) -> bool:
    even = x.dim() == 5 and x.shape[3] % 2 == 0 and x.shape[4] % 2 == 0
    return even and isinstance(layer, OverTime) and len(layer) == 1 and _only(layer, OverTime, Halve)


def _only(layer: nn.Module, *kinds: type) -> bool:
    return all(type(module) in kinds and not has_hooks(module) for module in layer.modules())
