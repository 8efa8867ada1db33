"""A model as a list of nodes, each after its inputs. The first is the model's input, and the last its output."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn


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


def evaluate(
    graph: Graph, x: Tensor, call: Callable[..., Tensor] = lambda node, *inputs: node.layer(*inputs)
) -> Tensor:
    """The output for ``x``. ``call(node, *inputs)`` gives a node's, which is kept only until its last use."""
    values, uses = {graph[0]: x}, Counter(source for node in graph for source in node.inputs)
    for node in graph[1:]:
        values[node] = call(node, *(values[source] for source in node.inputs))
        uses.subtract(node.inputs)
        values = {source: value for source, value in values.items() if uses[source] or source is node}
    return values[graph[-1]]
