"""From an ANN's graph to a spiking ``Network``, which streams and has the fusions of the shipped models.

A spike stands for its neuron's threshold, which moves into what follows.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from snn.graph import nodes
from snn.graph.linear import Call
from snn.graph.nodes import ChannelAffine, Graph, Joint, MaxPool, Merge, Node, Paths, Rectifier, Weighted, bias_of
from snn.layers.checks import check_sequence, check_state
from snn.layers.over_time import Dropout, OverTime
from snn.layers.state import State, Stateful
from snn.models import Network
from snn.models.blocks import network
from snn.neurons.lif import ConvertedIF
from snn.surrogate import working_dtype


class RateMaxPool(Stateful):
    """A max pool whose mean over the steps is the largest of its inputs' means.

    ```
    n[t] = x[1] + ... + x[t]
    y[t] = pool(n[t]) - pool(n[t - 1])
    ```

    So it fires when the highest count in its window rises, and spikes of 0 and 1 stay so. Pooling each step by itself
    would fire when any input does, at up to the sum of their rates.
    """

    def __init__(self, pool: nn.Module) -> None:
        super().__init__()
        self.pool = pool

    def scan(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        check_sequence(self, x)
        counts = torch.zeros_like(x[0], dtype=working_dtype(x)) if state is None else state
        check_state(counts, x)
        highest = [self.pool(counts)]
        for step in x:
            counts = counts + step
            highest.append(self.pool(counts))
        stacked = torch.stack(highest)
        return (stacked[1:] - stacked[:-1]).to(x.dtype), counts


@torch.no_grad()
def spiking_graph(ann: Graph, neuron_for: Callable[[Node], ConvertedIF]) -> Graph:
    """Its layers take sequences, and its nodes keep their names. Which layers it has depends on no weight."""
    graph = [Node(ann[0].name, ann[0].layer, ann[0].shape)]
    twins, after_neurons = {ann[0]: graph[0]}, set[Node]()
    scales: dict[Node, Tensor] = {}  # By channel: the ANN's value over its twin's mean, where that is not 1.

    def in_units(node: Node) -> Node:
        """Its twin with the ANN's values, for a user that has no weights: one weight for each channel does it."""
        if node not in scales:
            return twins[node]
        graph.append(Node(f"{node.name}_scale", OverTime(ChannelAffine.of(scales[node])), node.shape, [twins[node]]))
        return graph[-1]

    def gives_bias(node: Node) -> bool:
        """Whether it is a synapse whose neurons add its bias, which they do for free in their kernel."""
        following = [user.layer for user in nodes.users(ann, node)]
        return isinstance(node.layer, Weighted) and len(following) == 1 and isinstance(following[0], Rectifier)

    for node in ann[1:]:
        layer, source = node.layer, node.inputs[0]
        scale, inputs = scales.get(source), [twins[each] for each in node.inputs]
        if isinstance(layer, Rectifier) or after_neurons.intersection(node.inputs):
            after_neurons.add(node)
        if isinstance(layer, Rectifier):
            layer, inputs = neuron_for(node), [in_units(source)]
            scales[node] = layer.effective_threshold().to(layer.bias).expand(node.shape[0])
            if gives_bias(source):
                layer.bias.copy_(bias_of(source.layer))  # type: ignore[arg-type]
        elif isinstance(layer, Weighted):
            weight = layer.weight if scale is None else nodes.scaled_inputs(layer, scale)
            layer = OverTime(nodes.with_weights(layer, weight, None if gives_bias(node) else bias_of(layer)))
        elif isinstance(layer, ChannelAffine):
            layer = OverTime(ChannelAffine.of(layer.scale * (1 if scale is None else scale), layer.shift))
        elif isinstance(layer, Merge):
            if layer.side_by_side and all(each in scales for each in node.inputs):
                scales[node] = torch.cat([scales[each] for each in node.inputs])
            else:
                inputs = [in_units(each) for each in node.inputs]
            layer = Merge(layer.side_by_side, axis=2)
        elif len(inputs) > 1:
            layer, inputs = Joint(layer), [in_units(each) for each in node.inputs]
        else:
            if scale is not None and (channels := _channels_through(node)) is not None:
                scales[node] = scale[channels.to(scale.device)]
            else:
                inputs = [in_units(source)]
            if isinstance(layer, MaxPool) and node in after_neurons:
                layer = RateMaxPool(layer)
            elif not isinstance(layer, Dropout):
                layer = OverTime(layer)
        twins[node] = Node(node.name, layer, node.shape, inputs)
        graph.append(twins[node])
    return nodes.leading_to(graph, in_units(ann[-1]))


def _channels_through(node: Node) -> Tensor | None:
    """For each channel of a layer without weights, the input channel that it comes from, unless it mixes several."""
    layer, shape = node.layer, node.inputs[0].shape
    channels = torch.arange(shape[0], device="cpu")
    if not isinstance(layer, Call):
        return channels.repeat_interleave(node.shape[0] // shape[0])  # Only flattening makes them more.
    if any(tensor.is_floating_point() for tensor in layer.state_dict().values()):
        return None
    # Each value is its channel's number and a fraction of its own, which tells a copy from any arithmetic.
    fractions = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    numbers = fractions + channels.view(-1, *[1] * (len(shape) - 1)) + 1
    moved = copy.deepcopy(layer).cpu()(numbers).reshape(node.shape[0], -1)
    highest = moved.amax(1, keepdim=True).floor()  # Padding has the number 0, and any scale will do for it.
    copied = (torch.isin(moved, numbers) & (moved.floor() == highest)) | (moved == 0)
    return (highest[:, 0].long() - 1).clamp_min(0) if copied.all() else None


def assemble(graph: Graph, timesteps: int, like: Tensor, paths: Callable[..., Paths] = Paths) -> Network:
    """The network has the type and the device of ``like``. ``paths`` builds each block that is no chain."""
    layers: dict[str, nn.Module] = {}
    start, edges = 0, [(graph.index(source), user) for user, node in enumerate(graph) for source in node.inputs]
    for end in range(1, len(graph)):
        if any(source < end < user or user <= end < source for source, user in edges):
            continue  # A path goes past this node, or a cycle comes back.
        before, *block = graph[start : end + 1]
        alone, start = len(block) == 1 and not isinstance(block[0].layer, Merge), end
        name = _free(block[-1].name, layers)
        inner: dict[str, nn.Module] = {}
        for node in block:
            inner[_free(node.name.removeprefix(f"{name.removesuffix('_add')}_"), inner)] = node.layer
        sources = [[[before, *block].index(source) for source in node.inputs] for node in block]
        layers[name] = block[0].layer if alone else paths(inner, sources)
    return network(layers, graph[0].shape, timesteps, None, None).to(like)  # type: ignore[arg-type]


def _free(name: str, layers: dict[str, nn.Module]) -> str:
    """A user's name may be that of one of a network's attributes."""
    taken = {*layers, *dir(Network), *vars(Network({}, (1,), 1)), "encoder", "coding", "body", "sources"}
    while name in taken:
        name += "_"
    return name
