"""What a NIR graph has beyond a graph of layers: delays, cycles, and values for each neuron of a feature map."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from snn.graph.linear import Call
from snn.graph.nodes import ChannelAffine, Graph, Merge, Node, Paths, bypass, fold, users
from snn.layers.checks import check_sequence, check_state
from snn.layers.state import Carry, State, Stateful, join, scan, split_state
from snn.models.fusions import Flow


class Delay(Stateful):
    """Each neuron's value of ``steps`` ago, and at first 0. A stream's state is the last ``longest`` steps."""

    steps: Tensor

    def __init__(self, shape: Sequence[int], longest: int) -> None:
        super().__init__()
        self.longest = longest
        self.register_buffer("steps", torch.full(tuple(shape), longest))

    def scan(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        check_sequence(self, x, len(self.steps))
        state = x.new_zeros(self.longest, *x.shape[1:]) if state is None else state
        check_state(state, x, self.longest)
        joined, now = torch.cat([state, x]), torch.arange(len(x), device=x.device).view(-1, *[1] * (x.dim() - 1))
        return joined.gather(0, (now + self.longest - self.steps).expand(x.shape)), joined[len(x) :].clone()


class Late(Merge):
    """The edge that closes a cycle. It gives its input of the step before, which may come later in the graph."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = shape


class Loop(Paths):
    """Paths with cycles, which are closed by layers that are ``Late``. It runs them one step at a time."""

    def _run(self, flow: Flow, carry: Carry | None, following: nn.Module | None) -> None:
        layers, states, outputs = list(self.children()), split_state(carry or Carry(), len(self.sources)), []
        for step in flow.release().split(1):
            values = [step]
            for number, (layer, sources, own) in enumerate(zip(layers, self.sources, states, strict=True)):
                if isinstance(layer, Late):
                    y = step.new_zeros(*step.shape[:2], *layer.shape) if own is None else own[None]
                elif isinstance(layer, Merge):
                    y, states[number] = layer(*(values[source] for source in sources)), ()
                else:
                    y, states[number] = scan(layer, values[sources[0]], own)
                values.append(y)
            closed = zip(layers, self.sources, states, strict=True)
            states = [values[sources[0]][0] if isinstance(layer, Late) else own for layer, sources, own in closed]
            outputs.append(y)
        flow.x = torch.cat(outputs)
        join(carry, [Carry(state) for state in states])


def by_channel(values: Tensor) -> Tensor | None:
    """Each channel's value, unless its neurons differ."""
    rows = values.reshape(len(values), -1)
    return rows[:, 0] if (rows == rows[:, :1]).all() else None


def with_constant(function: str, constant: Tensor, *first: str, kind: str = "buffer") -> Call:
    """The layer that calls a function of PyTorch's with its input and then ``constant``."""
    described = {"shape": tuple(constant.shape), "kind": kind, "each_sample": False}
    layer = Call(function, (*first, {"input": 0}, {"constant": 0}), constants=[described])
    layer.load_state_dict({"constant0": constant.clone(memory_format=torch.contiguous_format)}, assign=True)
    return layer


def scaling(gain: Tensor) -> nn.Module:
    """The layer that multiplies each neuron's value by its own ``gain``."""
    if (scale := by_channel(gain)) is None:
        return with_constant("torch.mul", gain)
    return nn.Identity() if (scale == 1).all() else ChannelAffine.of(scale)


def is_sum(node: Node) -> bool:
    return isinstance(node.layer, Merge) and not node.layer.side_by_side


def fold_over_sums(graph: Graph) -> None:
    """``fold``, where a scale after a sum goes to each of its terms, and a shift to the first."""
    fold(graph)
    for node in graph[1:]:
        affine, total = node.layer, node.inputs[0]
        if isinstance(affine, ChannelAffine) and is_sum(total) and users(graph, total) == [node]:
            for number, term in enumerate(total.inputs):
                part = ChannelAffine.of(affine.scale, None if number else affine.shift)
                total.inputs[number] = Node(node.name, part, node.shape, [term])
                graph.insert(graph.index(term) + 1, total.inputs[number])
            bypass(graph, node)
            fold_over_sums(graph)
            return
