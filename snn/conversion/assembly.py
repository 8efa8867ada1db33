"""From a spiking graph to a ``Network``, which streams and has the fusions of the shipped models."""

from collections.abc import Sequence

from torch import Tensor, nn

from snn.conversion.graph import Graph, Node
from snn.conversion.operations import Merge, Synapse
from snn.layers.over_time import OverTime
from snn.layers.state import Carry, join, split
from snn.models import Network
from snn.models.blocks import network
from snn.models.container import Container, run
from snn.models.flow import Flow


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


def assemble(graph: Graph, timesteps: int, like: Tensor) -> Network:
    """The network has the type and the device of ``like``."""
    layers: dict[str, nn.Module] = {}
    start, readout = 0, None
    for end in range(1, len(graph)):
        if any(source in graph[:end] for node in graph[end + 1 :] for source in node.inputs):
            continue  # A path goes past this node.
        before, *block = graph[start : end + 1]
        alone, start = len(block) == 1 and not isinstance(block[0].layer, Merge), end
        name = _free(block[-1].name, layers)
        layers[name] = block[0].layer if alone else _paths(before, block, name)
        for path, module in layers[name].named_modules(prefix=name):
            if isinstance(module, OverTime) and isinstance(module[0], Synapse):
                readout = path
    return network(layers, graph[0].shape, timesteps, None, readout).to(like)  # type: ignore[arg-type]


def _paths(before: Node, block: Graph, name: str) -> Paths:
    layers: dict[str, nn.Module] = {}
    for node in block:
        layers[_free(node.name.removeprefix(f"{name.removesuffix('_add')}_"), layers)] = node.layer
    return Paths(layers, [[[before, *block].index(source) for source in node.inputs] for node in block])


def _free(name: str, layers: dict[str, nn.Module]) -> str:
    """A user's name may be that of one of a network's attributes."""
    taken = {*layers, *dir(Network), *vars(Network({}, (1,), 1)), "encoder", "coding", "body", "sources"}
    while name in taken:
        name += "_"
    return name
