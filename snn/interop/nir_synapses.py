"""The layers between the neurons as those that NIR has: by what they compute, and not by their class."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snn.errors import InputError
from snn.graph import nodes
from snn.graph.linear import Call
from snn.graph.nodes import ChannelAffine, Graph, Node, Unknown, evaluate, synapse
from snn.graph.tracing import trace
from snn.layers.synapses import Transposed

_WRITTEN = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Flatten | ChannelAffine
_ROWS = 256  # Of a matrix that is measured, at once.


def refusal(reason: str) -> InputError:
    return InputError(f"{reason} The formats onnx and pt2 have no such limit.")


def lowered(name: str, layer: nn.Module, shape: tuple[int, ...]) -> Graph:
    """A layer without state as a chain of nodes, which are not yet connected. ``shape`` is that of its input."""
    subject = f"{name} is of the type {type(layer).__name__}"
    try:
        graph = trace(layer, torch.zeros(2, *shape))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise refusal(f"{subject}, whose calls on one step snn cannot follow. Give its layers one by one.") from error
    for part in (node.layer for node in graph):
        if isinstance(part, nodes.MaxPool):
            raise refusal(f"{subject}, but NIR has no node that takes a maximum. Train with average pooling.")
        if not isinstance(part, nodes.Linear):
            work = part.description if isinstance(part, Unknown) else type(part).__name__
            raise refusal(f"{subject}, and NIR has no node for {work}. Keep to linear layers between the neurons.")
    odd = [node.layer for node in graph[1:] if not isinstance(node.layer, _WRITTEN) and _pool(node) is None]
    if not odd:  # So no two paths meet.
        return [Node(name, _pool(node) or node.layer, node.shape) for node in graph[1:]]
    if len(graph[-1].shape) == 1:  # Whatever else is linear and gives a vector is one matrix.
        flatten = [Node(name, nn.Flatten(), (math.prod(shape),))] if len(shape) > 1 else []
        return [*flatten, Node(name, _measured(graph), graph[-1].shape)]
    raise refusal(f"{subject}, and {_lack(odd[0])}")


def _lack(layer: nn.Module) -> str:
    """What NIR lacks for this linear layer on feature maps, and what to use."""
    if isinstance(layer, Call) and layer.name.endswith(".pad"):
        return "NIR pads only inside a convolution, with zeros. Train with its padding= and padding_mode='zeros'."
    if isinstance(layer, nn.Conv3d | Transposed):
        return "NIR's only convolutions are 1-d and 2-d, and not transposed."
    if isinstance(layer, nodes.AveragePool):
        return "NIR pools only 1-d and 2-d windows of one size and divisor. Train with a pool whose windows fit."
    if isinstance(layer, nodes.Merge):
        return "snn writes only a chain of NIR nodes, in which no two paths meet."
    return f"NIR has no node for {getattr(layer, 'name', 'it')} on feature maps. Use a convolution, or flatten first."


def _measured(graph: Graph) -> nn.Module:
    """The linear layer that gives what the graph does for each unit vector."""
    size = math.prod(graph[0].shape)
    for node in graph:
        node.layer.double()

    def outputs(x: Tensor) -> Tensor:
        return dict(evaluate(graph, x.double().view(-1, *graph[0].shape)))[graph[-1]]

    bias = outputs(torch.zeros(1, size))[0]
    columns = [outputs(F.one_hot(ones, size)) - bias for ones in torch.arange(size).split(_ROWS)]
    return synapse(torch.cat(columns).T.float(), bias if bias.any() else None)


def _pool(node: Node) -> nn.Module | None:
    """An average pool as a convolution: Norse reads no ``AvgPool2d``, and the others no ``SumPool2d``."""
    layer: Any = node.layer
    channels, *sides = node.inputs[0].shape
    if not isinstance(layer, nodes.AveragePool) or len(sides) > 2:
        return None
    if isinstance(layer, nodes.AdaptiveAveragePool):
        if any(side % count for side, count in zip(sides, node.shape[1:], strict=True)):
            return None
        size = stride = [side // count for side, count in zip(sides, node.shape[1:], strict=True)]
        padding = [0] * len(sides)
    else:
        given = (layer.kernel_size, layer.stride or layer.kernel_size, layer.padding)
        size, stride, padding = (torch.tensor(value).expand(len(sides)).tolist() for value in given)
    divisor = getattr(layer, "divisor_override", None) or math.prod(size)
    conv = synapse(torch.full((channels, 1, *size), 1 / divisor), None, stride, padding, groups=channels)
    ones = torch.ones(1, channels, *sides)
    if conv(ones).shape[1:] != node.shape or not conv(ones).allclose(layer(ones), 1e-3):  # At its borders it differs.
        return None
    if len(sides) == 2 and divisor == math.prod(size) and squared(conv, (channels, *sides)) is None:
        return nn.AvgPool2d(*nodes.plain((size, stride, padding)))
    return conv


def ungrouped(layer: nn.Conv1d | nn.Conv2d) -> Any:
    """With zeros between its groups. NIR takes the weight's second axis for all input channels."""
    blocks = layer.weight.unflatten(0, (layer.groups, -1))
    weight = torch.einsum("goi...,gh->gohi...", blocks, torch.eye(layer.groups)).flatten(2, 3).flatten(0, 1)
    return synapse(weight, layer.bias, layer.stride, layer.padding, layer.dilation)


def squared(layer: Any, shape: tuple[int, ...]) -> Any:
    """The same 2-d convolution with zeros around its kernel, if there is one, since NIR takes a kernel for square."""
    height, width = layer.kernel_size
    if height == width or layer.padding == "same":
        return layer
    x, axis, extra = torch.zeros(1, *shape), int(width < height), abs(height - width)
    for before in range(extra + 1):
        padding = [0, 0] if layer.padding == "valid" else list(layer.padding)
        padding[axis] += before * layer.dilation[axis]
        weight = F.pad(layer.weight, (0, 0) * (1 - axis) + (before, extra - before))
        square = synapse(weight, layer.bias, layer.stride, padding, layer.dilation, layer.groups)
        fits = shape[1 + axis] + 2 * padding[axis] > layer.dilation[axis] * (max(height, width) - 1)
        if fits and square(x).shape == layer(x).shape:
            return square
    return None
