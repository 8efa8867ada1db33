"""The layers between the neurons as those that NIR has: by what they compute, and not by their class."""

import math
from typing import Any

import nir
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snn.errors import InputError
from snn.graph import nodes
from snn.graph.linear import Call
from snn.graph.nodes import ChannelAffine, Graph, Node, Unknown, bias_of, evaluate, synapse
from snn.graph.tracing import trace
from snn.interop.nir_layers import is_sum
from snn.layers.synapses import Transposed

_WRITTEN = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Flatten | ChannelAffine
_ROWS = 256  # Of a matrix that is measured, at once.


def refusal(reason: str) -> InputError:
    return InputError(f"{reason} The formats onnx and pt2 have no such limit.")


def chain(shape: tuple[int, ...], layers: dict[str, nn.Module]) -> Graph:
    """Of layers that keep this ``shape``, behind a node for their input."""
    graph = [Node("", nn.Identity(), shape)]
    for name, layer in layers.items():
        graph.append(Node(name, layer, shape, graph[-1:]))
    return graph


def lowered(name: str, layer: nn.Module, shape: tuple[int, ...]) -> Graph:
    """A layer without state as a graph of those that can be ``written``. ``shape`` is that of its input."""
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
    forms = {node: _pool(node) or _plain(node) for node in graph[1:]}
    odd = [node.layer for node, form in forms.items() if form is None]
    if len(graph[-1].shape) == 1 and (odd or any(map(is_sum, graph))):  # Whatever else gives a vector is one matrix.
        flat = Node(name, nn.Flatten(), (math.prod(shape),), graph[:1])
        before = [graph[0], flat] if len(shape) > 1 else graph[:1]
        return [*before, Node(name, _measured(graph), graph[-1].shape, before[-1:])]
    if odd:
        raise refusal(f"{subject}, and {_lack(odd[0])}")
    for node, form in forms.items():
        node.name, node.layer = name, form or node.layer
    return graph


def _plain(node: Node) -> nn.Module | None:
    """Its layer if that can be written, as a scale for each neuron can, or the ``Flatten`` that it amounts to."""
    layer, shape = node.layer, node.inputs[0].shape
    name = layer.name if isinstance(layer, Call) and len(node.inputs) == 1 else ""
    if isinstance(layer, _WRITTEN) or is_sum(node) or (name.endswith(".mul") and node.shape == shape):
        return layer
    spans = (nn.Flatten(first, first + len(shape) - len(node.shape)) for first in range(1, len(node.shape) + 1))
    flattens = name == "torch.reshape" and len(node.shape) < len(shape)
    return next((each for each in spans if flattens and each(torch.empty(0, *shape)).shape[1:] == node.shape), None)


def _lack(layer: nn.Module) -> str:
    """What NIR lacks for this linear layer on feature maps, and what to use."""
    if isinstance(layer, Call) and layer.name.endswith(".pad"):
        return "NIR pads only inside a convolution, with zeros. Train with its padding= and padding_mode='zeros'."
    if isinstance(layer, nn.Conv3d | Transposed):
        return "NIR's only convolutions are 1-d and 2-d, and not transposed."
    if isinstance(layer, nodes.AveragePool):
        return "NIR pools only 1-d and 2-d windows of one size and divisor. Train with a pool whose windows fit."
    if isinstance(layer, nodes.Merge):
        return "NIR joins two paths only by a sum."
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
    if (windows := nodes.windows(layer, node.inputs[0].shape, node.shape)) is None:
        return None
    size, stride, padding = windows
    divisor = getattr(layer, "divisor_override", None) or math.prod(size)
    conv = synapse(torch.full((channels, 1, *size), 1 / divisor), None, stride, padding, groups=channels)
    ones = torch.ones(1, channels, *sides)
    if conv(ones).shape[1:] != node.shape or not conv(ones).allclose(layer(ones), 1e-3):  # At its borders it differs.
        return None
    if len(sides) == 2 and divisor == math.prod(size) and _squared(conv, (channels, *sides)) is None:
        return nn.AvgPool2d(*nodes.plain((size, stride, padding)))
    return conv


def written(node: Node) -> Any:
    """The NIR node of a lowered layer."""
    layer: Any = node.layer
    shape = node.inputs[0].shape
    if isinstance(layer, ChannelAffine):  # It found no weights to fold into. No library reads a Scale node.
        if len(shape) > 3:
            raise refusal(f"{node.name} scales a map of {len(shape) - 1} axes, but NIR's convolutions have 1 or 2.")
        layer = synapse(layer.scale.diag().view(*shape[:1] * 2, *[1] * len(shape[1:])).float(), layer.shift)
    if isinstance(layer, Call):
        return nir.Scale(array(layer(torch.ones(1, *shape))[0]))
    if isinstance(layer, nn.AvgPool2d):
        return nir.AvgPool2d(*map(np.array, (layer.kernel_size, layer.stride, layer.padding)))
    if isinstance(layer, nn.Flatten):
        # From the end, because SpikingJelly counts these axes without the batch, and snnTorch with it.
        start, end = (axis % (len(shape) + 1) - len(shape) - 1 for axis in (layer.start_dim, layer.end_dim))
        return nir.Flatten(np.array(shape), start_dim=start, end_dim=end)
    if isinstance(layer, nn.Linear):
        weight = array(layer.weight)
        return nir.Linear(weight) if layer.bias is None else nir.Affine(weight, array(layer.bias))
    flat = isinstance(layer, nn.Conv1d)
    if (square := layer if flat else _squared(layer, shape)) is None:
        raise refusal(
            f"{node.name} has a kernel of {layer.kernel_size}, but the nir package takes every kernel for square, and "
            "no zeros around this one keep the size of its output. Train with sides that are both odd or both even."
        )
    layer = _ungrouped(square)
    given = (shape[1:], layer.stride, layer.padding, layer.dilation)
    size, *geometry = (value[0] if flat and not isinstance(value, str) else value for value in given)
    return (nir.Conv1d if flat else nir.Conv2d)(size, array(layer.weight), *geometry, 1, array(bias_of(layer)))


def array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()


def _ungrouped(layer: nn.Conv1d | nn.Conv2d) -> Any:
    """With zeros between its groups. NIR takes the weight's second axis for all input channels."""
    blocks = layer.weight.unflatten(0, (layer.groups, -1))
    weight = torch.einsum("goi...,gh->gohi...", blocks, torch.eye(layer.groups)).flatten(2, 3).flatten(0, 1)
    return synapse(weight, layer.bias, layer.stride, layer.padding, layer.dilation)


def _squared(layer: Any, shape: tuple[int, ...]) -> Any:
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
