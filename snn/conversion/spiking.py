"""From an ANN's graph to a spiking one. A spike stands for its neuron's threshold, which moves into what follows."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from snn.conversion.ann import Rectifier
from snn.conversion.folding import bias_of, scaled_inputs
from snn.conversion.graph import Graph, Node, leading_to, users
from snn.conversion.max_pool import RateMaxPool
from snn.conversion.operations import Call, ChannelAffine, MaxPool, Merge, Synapse, with_weights
from snn.layers.dropout import Dropout
from snn.layers.over_time import OverTime
from snn.neurons.families.converted import ConvertedIF


@torch.no_grad()
def spiking_graph(ann: Graph, neuron_for: Callable[[Node], ConvertedIF]) -> Graph:
    """Its layers take sequences, and its nodes keep their names. Which layers it has depends on no weight."""
    builder = _Builder(ann, neuron_for)
    for node in ann[1:]:
        builder.add(node)
    return leading_to(builder.graph, builder.in_units(ann[-1]))


class _Builder:
    def __init__(self, ann: Graph, neuron_for: Callable[[Node], ConvertedIF]) -> None:
        self.ann, self.neuron_for = ann, neuron_for
        self.graph = [Node(ann[0].name, ann[0].layer, ann[0].shape)]
        self.twins = {ann[0]: self.graph[0]}
        self.scales: dict[Node, Tensor] = {}
        """For each channel, the factor from a twin's mean over the steps to the ANN's value, where that is not 1."""
        self.spiking: set[Node] = set()
        """The nodes that come after a neuron."""

    def add(self, node: Node) -> None:
        layer, source = node.layer, node.inputs[0]
        scale, inputs = self.scales.get(source), [self.twins[each] for each in node.inputs]
        if isinstance(layer, Rectifier) or self.spiking.intersection(node.inputs):
            self.spiking.add(node)
        if isinstance(layer, Rectifier):
            layer, inputs = self.neuron_for(node), [self.in_units(source)]
            self.scales[node] = layer.effective_threshold().to(layer.bias).expand(node.shape[0])
            if self._gives_bias(source):
                layer.bias.copy_(bias_of(source.layer))  # type: ignore[arg-type]
        elif isinstance(layer, Synapse):
            weight = layer.weight if scale is None else scaled_inputs(layer, scale)
            layer = OverTime(with_weights(layer, weight, None if self._gives_bias(node) else bias_of(layer)))
        elif isinstance(layer, ChannelAffine):
            layer = OverTime(ChannelAffine(layer.scale * (1 if scale is None else scale), layer.shift))
        elif isinstance(layer, Merge):
            if layer.side_by_side and all(each in self.scales for each in node.inputs):
                self.scales[node] = torch.cat([self.scales[each] for each in node.inputs])
            else:
                inputs = [self.in_units(each) for each in node.inputs]
            layer = Merge(layer.side_by_side, axis=2)
        else:
            if scale is not None and (channels := _channels_through(node)) is not None:
                self.scales[node] = scale[channels.to(scale.device)]
            else:
                inputs = [self.in_units(source)]
            if isinstance(layer, MaxPool) and node in self.spiking:
                layer = RateMaxPool(layer)
            elif not isinstance(layer, Dropout):
                layer = OverTime(layer)
        self.twins[node] = Node(node.name, layer, node.shape, inputs)
        self.graph.append(self.twins[node])

    def in_units(self, node: Node) -> Node:
        """Its twin with the ANN's values, for a user that has no weights: one weight for each channel does it."""
        if node not in self.scales:
            return self.twins[node]
        layer = OverTime(ChannelAffine(self.scales[node]))
        self.graph.append(Node(f"{node.name}_scale", layer, node.shape, [self.twins[node]]))
        return self.graph[-1]

    def _gives_bias(self, node: Node) -> bool:
        """Whether it is a synapse whose neurons add its bias, which they do for free in their kernel."""
        following = users(self.ann, node)
        return isinstance(node.layer, Synapse) and len(following) == 1 and isinstance(following[0].layer, Rectifier)


def _channels_through(node: Node) -> Tensor | None:
    """For each channel of a layer without weights, the input channel that it comes from, unless it mixes several."""
    layer, shape = node.layer, node.inputs[0].shape
    channels = torch.arange(shape[0], device="cpu")
    if not isinstance(layer, Call | nn.Flatten):
        return channels
    if isinstance(layer, Call) and not layer.only_moves:
        return None
    numbers = (channels + 1.0).view(1, -1, *[1] * (len(shape) - 1)).expand(2, *shape)
    moved = layer(numbers)[0].reshape(node.shape[0], -1)
    highest = moved.amax(1, keepdim=True)  # Padding has the number 0, and any scale will do for it.
    return (highest[:, 0].long() - 1).clamp_min(0) if ((moved == highest) | (moved == 0)).all() else None
