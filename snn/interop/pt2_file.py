"""``torch.export``: a program of PyTorch's own operators, which loads without ``snn``."""

import io
from collections import defaultdict

import torch
from torch import Tensor, fx

from snn.interop.agreement import Run, example, tapped_layers
from snn.models import Network
from snn.neurons.calls import layer_name


def write(model: Network, sequence: bool, metadata: dict[str, str]) -> bytes:
    x, lengths, axes = example(model, sequence, torch.export.Dim.DYNAMIC)
    program = torch.export.export(model, (x,), lengths, dynamic_shapes=axes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the exporting machine.
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=metadata)
    return buffer.getvalue()


def read(contents: bytes, model: Network, sequence: bool) -> Run:
    module = torch.export.load(io.BytesIO(contents)).module()
    taps = {name: _tap(nodes, module.graph) for name, nodes in _calls(model, module.graph).items()}

    def run(x: Tensor, **lengths: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        interpreter = fx.Interpreter(module)  # It keeps each value that no node uses.
        return interpreter.run(x, *lengths.values()), {name: interpreter.env[node] for name, node in taps.items()}

    return run


def _calls(model: Network, graph: fx.Graph) -> dict[str, set[fx.Node]]:
    """The nodes of each call of a tapped layer. A call has a key of its own, and any of its module's paths."""
    names = {layer: name for name, layer in tapped_layers(model).items()}
    paths = {path: names[layer] for path, layer in model.named_modules(remove_duplicate=False) if layer in names}
    calls: dict[str, dict[tuple[str, ...], set[fx.Node]]] = defaultdict(lambda: defaultdict(set))
    for node in graph.nodes:
        stack = node.meta.get("nn_module_stack", {})
        for depth, (path, _) in enumerate(stack.values(), 1):
            if (path := path.partition("@")[0]) in paths:
                calls[paths[path]][tuple(stack)[:depth]].add(node)
    return {layer_name(name, n): nodes for name, own in calls.items() for n, nodes in enumerate(own.values())}


def _tap(inside: set[fx.Node], graph: fx.Graph) -> fx.Node:
    """Add a copy of the last tensor that leaves these nodes, since a later node may change that in place."""
    leaving = [node for node in graph.nodes if node in inside and not inside.issuperset(node.users)]
    output = [node for node in leaving if isinstance(node.meta.get("val"), Tensor)][-1]
    with graph.inserting_after(output):
        return graph.call_function(torch.clone, (output,))
