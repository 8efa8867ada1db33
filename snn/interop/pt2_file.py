"""``torch.export``: a program of PyTorch's own operators, which loads without ``snn``."""

import io

import torch
from torch import Tensor, fx

from snn.interop.agreement import Run, example, tapped_layers
from snn.models import Network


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
    taps = {name: _tap(name, module.graph) for name in tapped_layers(model)}

    def run(x: Tensor, **lengths: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        interpreter = fx.Interpreter(module)  # It keeps each value that no node uses.
        return interpreter.run(x, *lengths.values()), {name: interpreter.env[node] for name, node in taps.items()}

    return run


def _tap(layer: str, graph: fx.Graph) -> fx.Node:
    """Add a copy of the last tensor that leaves ``layer``, since a later node may change that in place."""
    inside = {node for node in graph.nodes if layer in dict(node.meta.get("nn_module_stack", {}).values())}
    leaving = [node for node in graph.nodes if node in inside and not inside.issuperset(node.users)]
    output = [node for node in leaving if isinstance(node.meta.get("val"), Tensor)][-1]
    with graph.inserting_after(output):
        return graph.call_function(torch.clone, (output,))
