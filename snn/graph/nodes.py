"""A model as a list of nodes, each after its inputs, and the folding of scales and shifts into its weights.

The first node is the model's input, and the last its output. Every layer takes batches ``[B, C, ...]``. A checkpoint
rebuilds a layer from its constructor's arguments, so those are plain values, and all else is in its ``state_dict``.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from snn.activations import QCFS
from snn.graph.linear import Call
from snn.layers.introspection import evaluating
from snn.layers.norms import Norm
from snn.layers.state import Carry, join, split
from snn.layers.synapses import DelayedLinear, PlainSynapse, Transposed
from snn.models.container import Container, run
from snn.models.fusions import Flow
from snn.registry import Recorded


@dataclass(eq=False)
class Node:
    name: str
    """The path of its module in the model, with underscores for dots."""
    layer: nn.Module
    shape: tuple[int, ...]
    """Of its output, for one sample at one step. The first axis holds the channels."""
    inputs: list["Node"] = field(default_factory=list)
    is_norm: bool = False
    """Whether the layer is a norm on sequences: one of ours, or whatever a neuron layer was given as its norm."""


Graph = list[Node]


def users(graph: Graph, node: Node) -> list[Node]:
    """One that takes ``node`` twice is listed twice."""
    return [user for user in graph for source in user.inputs if source is node]


def bypass(graph: Graph, node: Node) -> None:
    """Take out a node that has one input, which its users then get."""
    graph.remove(node)
    for user in graph:
        user.inputs = [node.inputs[0] if source is node else source for source in user.inputs]


def leading_to(graph: Graph, output: Node) -> Graph:
    """The nodes that ``output`` depends on, with names that differ."""
    needed = {graph[0], output}
    for node in reversed(graph):
        if node in needed:
            needed.update(node.inputs)
    kept, taken = [node for node in graph if node in needed], set()
    for node in kept:
        stem, number = node.name, 1
        while node.name in taken:
            node.name = f"{stem}_{(number := number + 1)}"
        taken.add(node.name)
    return kept


def evaluate(graph: Graph, x: Tensor, call: Callable[..., Tensor] | None = None) -> Iterator[tuple[Node, Tensor]]:
    """Each node with its output for ``x``, which is kept until its last use. ``call(node, *inputs)`` may compute it."""
    values, uses = {graph[0]: x}, Counter(source for node in graph for source in node.inputs)
    for node in graph[1:]:
        inputs = (values[source] for source in node.inputs)
        values[node] = call(node, *inputs) if call else node.layer(*inputs)
        yield node, values[node]
        uses.subtract(node.inputs)
        values = {source: value for source, value in values.items() if uses[source]}


Rectifier = nn.ReLU | nn.Hardtanh | QCFS
"""What a conversion turns into neurons. A ``Hardtanh`` here begins at 0."""
Squashing = nn.Softmax | nn.LogSoftmax | nn.Sigmoid | nn.LogSigmoid
"""What turns logits into probabilities, or into their logarithms."""
Weighted = PlainSynapse | Transposed
AdaptiveAveragePool = nn.AdaptiveAvgPool1d | nn.AdaptiveAvgPool2d | nn.AdaptiveAvgPool3d
AveragePool = nn.AvgPool1d | nn.AvgPool2d | nn.AvgPool3d | AdaptiveAveragePool
MaxPool = (
    nn.MaxPool1d | nn.MaxPool2d | nn.MaxPool3d | nn.AdaptiveMaxPool1d | nn.AdaptiveMaxPool2d | nn.AdaptiveMaxPool3d
)


class Unknown(nn.Module):
    """A call that has no layer. It is refused only if the output depends on it."""

    def __init__(self, operation: str, description: str, caller: nn.Module | None = None) -> None:
        super().__init__()
        self.operation, self.description, self.caller = operation, description, caller


class ChannelAffine(Recorded, nn.Module):
    """``scale * x + shift``, with a value of each for every channel."""

    scale: Tensor
    shift: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(channels))
        self.register_buffer("shift", torch.zeros(channels))

    @classmethod
    def of(cls, scale: Tensor, shift: Tensor | None = None) -> "ChannelAffine":
        """With copies of the tensors."""
        layer = cls(len(scale))
        layer.scale = scale.detach().clone()
        layer.shift = torch.zeros_like(scale) if shift is None else shift.detach().clone()
        return layer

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


class Joint(Merge):
    """What ``OverTime`` is for one input, for a layer that takes several."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layer(*(x.flatten(0, 1) for x in inputs)).unflatten(0, inputs[0].shape[:2])


class Paths(Container):
    """Layers whose paths part and meet again. ``sources`` gives each one's inputs: 0 is the block's, 1 the first's."""

    def __init__(self, layers: dict[str, nn.Module], sources: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.sources = sources
        for name, layer in layers.items():
            self.add_module(name, layer)

    def _run(self, flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
        parts, flows = split(carry, len(self.sources)), {0: flow}
        for number, (layer, sources, part) in enumerate(zip(self.children(), self.sources, parts, strict=True), 1):
            own = flows[sources[0]].fork()
            if isinstance(layer, Merge):
                own.put(layer(own.expand(), *(flows[source].fork().expand() for source in sources[1:])))
                join(part, [])
            else:
                run(layer, own, part)
            later = {source for each in self.sources[number:] for source in each}
            flows = {source: kept for source, kept in flows.items() if source in later} | {number: own}
        join(carry, parts)
        flow.steps = own.steps
        flow.put(own.x)


Linear = Weighted | AveragePool | ChannelAffine | Merge | Call | nn.Flatten | nn.Identity
"""The layers that are linear in their inputs, but for an added constant."""


def plain(value: Any) -> Any:
    """An argument of a call as one that a checkpoint can hold."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def synapse(
    weight: Tensor, bias: Tensor | None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> PlainSynapse:
    """A new linear layer or convolution, with copies of the tensors."""
    outputs, inputs, *kernel = weight.shape
    kind = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(kernel)]
    sizes = (inputs * groups, outputs, kernel, stride, padding, dilation, groups) if kernel else (inputs, outputs)
    return _holding(weight, bias, kind, *sizes)


def transposed(
    weight: Tensor,
    bias: Tensor | None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Transposed:
    """A new transposed convolution, with copies of the tensors."""
    inputs, outputs, *kernel = weight.shape
    kind = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)[len(kernel) - 1]
    sizes = (inputs, outputs * groups, kernel, stride, padding, output_padding, groups)
    return _holding(weight, bias, kind, *sizes, dilation=plain(dilation))


def _holding(weight: Tensor, bias: Tensor | None, kind: Any, *sizes: Any, **options: Any) -> Any:
    with torch.device("meta"):  # No random number is drawn there.
        layer = kind(*plain(sizes), bias=bias is not None, **options)
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
    layer.bias = None if bias is None else nn.Parameter(bias.detach().to(weight, copy=True))
    return layer


def with_weights(layer: Weighted | DelayedLinear, weight: Tensor, bias: Tensor | None) -> Any:
    """A layer like ``layer``, which stays as it is."""
    weight = weight.to(layer.weight)
    if isinstance(layer, DelayedLinear):  # Its delays are fixed, as eval mode has them.
        sizes = (layer.in_features, layer.out_features, layer.max_delay)
        fixed = _holding(weight, bias, DelayedLinear, *sizes, learn_delays=False)
        fixed.delay, fixed.sigma = layer.rounded_delays(), layer.sigma.clone()
        return fixed.train(layer.training)
    if isinstance(layer, Transposed):
        return transposed(weight, bias, layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation)
    geometry = () if isinstance(layer, nn.Linear) else (layer.stride, layer.padding, layer.dilation, layer.groups)
    return synapse(weight, bias, *geometry)


def is_affine(norm: nn.Module) -> bool:
    """Whether it is one of our norms, which in eval mode are a scale and a shift."""
    return isinstance(norm, Norm) and type(norm).forward is Norm.forward


def as_affine(norm: Norm, like: Tensor) -> ChannelAffine:
    """What ``norm`` does in eval mode at the first step, in the type and on the device of ``like``."""
    with evaluating(norm):
        _, affine = norm.coefficients(like.new_zeros(1, 1, norm.channels), "reference", None)
    return ChannelAffine(norm.channels).to(like) if affine is None else ChannelAffine.of(affine[0][0], affine[1][0])


@torch.no_grad()
def fold_backward(graph: Graph) -> None:
    """Move each ``ChannelAffine`` into the synapse or the other one before it, unless something else reads that."""
    for node in reversed(graph[1:]):  # A run of them becomes one first, so that the weights are rounded once.
        affine, source = node.layer, node.inputs[0]
        if not isinstance(affine, ChannelAffine) or users(graph, source) != [node]:
            continue
        if isinstance(layer := source.layer, ChannelAffine):
            source.layer = ChannelAffine.of(layer.scale * affine.scale, layer.shift * affine.scale + affine.shift)
        elif isinstance(layer, Weighted | DelayedLinear):
            weight = _scaled(layer, affine.scale, first_axis=not isinstance(layer, Transposed))
            source.layer = with_weights(layer, weight, bias_of(layer) * affine.scale + affine.shift)
        else:
            continue
        bypass(graph, node)


@torch.no_grad()
def fold(graph: Graph) -> None:
    """Move each ``ChannelAffine`` backward, or else into a later synapse without padding, which is not shifted."""
    for node in graph[1:]:
        if isinstance(node.layer, nn.Identity):
            bypass(graph, node)
    fold_backward(graph)
    for node in graph[1:]:
        if isinstance(affine := node.layer, ChannelAffine) and (target := _next_synapse(graph, node)):
            layer: PlainSynapse = target.layer  # type: ignore[assignment]
            repeats = target.inputs[0].shape[0] // node.shape[0]
            scale, shift = (values.repeat_interleave(repeats) for values in (affine.scale, affine.shift))
            bias = bias_of(layer) + scaled_inputs(layer, shift).flatten(1).sum(1)
            target.layer = with_weights(layer, scaled_inputs(layer, scale), bias)
            bypass(graph, node)


def scaled_inputs(layer: Weighted, scale: Tensor) -> Tensor:
    """The weight that does to ``x`` what ``layer``'s does to ``scale * x``."""
    return _scaled(layer, scale, first_axis=isinstance(layer, Transposed))


def _scaled(layer: Weighted | DelayedLinear, scale: Tensor, first_axis: bool) -> Tensor:
    """Its weight times a value for each channel of the first axis, or of the second, which holds one group's."""
    weight, groups = layer.weight, getattr(layer, "groups", 1)
    sizes = (groups, *((-1, 1) if first_axis else (1, -1)), *[1] * (weight.dim() - 2))
    return (weight.unflatten(0, (groups, -1)) * scale.reshape(sizes)).flatten(0, 1)


def bias_of(layer: Weighted | DelayedLinear) -> Tensor:
    outputs = layer.out_channels if isinstance(layer, Transposed) else len(layer.weight)
    return layer.weight.new_zeros(outputs) if layer.bias is None else layer.bias


def windows(layer: Any, before: Sequence[int], after: Sequence[int]) -> list[list[int]] | None:
    """The size, stride and padding of a pool between these shapes ``[C, ...]``. An adaptive one may have none."""
    if hasattr(layer, "kernel_size"):
        given = (layer.kernel_size, layer.stride or layer.kernel_size, layer.padding)
        return [torch.tensor(value).expand(len(before) - 1).tolist() for value in given]
    size, rests = map(list, zip(*map(divmod, before[1:], after[1:]), strict=True))
    return None if any(rests) else [size, size, rests]


def small_integers(weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """The int8 levels of a quantised weight, and in float64 the scale of each output. Other weights have none."""
    rows = weight.detach().flatten(1).double()
    peak = rows.abs().amax(1)
    scale = (peak == 0).double() * (peak.max().item() or 1.0)
    for top in range(1, 128):  # A wrong one misses by 1 / 127 at least.
        (waiting,) = torch.where(scale == 0)
        for columns in (slice(16), slice(None)):  # A few of them rule out most.
            levels = rows[waiting, columns] * (top / peak[waiting, None])
            waiting = waiting[((levels - levels.round()).abs() < 1e-3).all(1)]
        scale[waiting] = peak[waiting] / top
        if scale.all():
            return (rows / scale[:, None]).round().view(weight.shape).to(torch.int8), scale
    return None


def _next_synapse(graph: Graph, node: Node) -> Node | None:
    while len(following := users(graph, node)) == 1:
        (node,) = following
        layer = node.layer
        if isinstance(layer, PlainSynapse):
            return node if getattr(layer, "padding", "valid") in ("valid", (0,), (0, 0), (0, 0, 0)) else None
        if not isinstance(layer, nn.Flatten | AdaptiveAveragePool):
            break
    return None
