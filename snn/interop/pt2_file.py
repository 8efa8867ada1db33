"""``torch.export``: a program of PyTorch's own operators, which loads without ``snn``."""

import io
from typing import Any

import torch
from torch import Tensor, fx

from snn.interop.agreement import Run, example, tapped_layers
from snn.models import Network


def write(model: Network, sequence: bool, metadata: dict[str, str]) -> bytes:
    (x, lengths), batch = example(model, sequence), torch.export.Dim.DYNAMIC
    axes = ({int(sequence): batch}, *({0: batch} for _ in lengths))
    program = torch.export.export(model, (x,), lengths, dynamic_shapes=axes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the exporting machine.
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=metadata)
    return buffer.getvalue()


def read(contents: bytes, model: Network, sequence: bool) -> Run:
    module = torch.export.load(io.BytesIO(contents)).module()
    taps = {name: _output_of(name, module.graph) for name in tapped_layers(model)}

    def run(x: Tensor, **lengths: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        interpreter = _Tapping(module, set(taps.values()))
        return interpreter.run(x, *lengths.values()), {name: interpreter.kept[node] for name, node in taps.items()}

    return run


class _Tapping(fx.Interpreter):
    """Keeps copies of some nodes' values, since a later node may change one in place."""

    def __init__(self, module: fx.GraphModule, taps: set[fx.Node]) -> None:
        super().__init__(module)
        self.taps, self.kept = taps, dict[fx.Node, Tensor]()

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n in self.taps:
            self.kept[n] = value.clone()
        return value


def _output_of(layer: str, graph: fx.Graph) -> fx.Node:
    """The last tensor that is computed inside ``layer`` and used outside it."""
    inside = {node for node in graph.nodes if layer in dict(node.meta.get("nn_module_stack", {}).values())}
    leaving = [node for node in graph.nodes if node in inside and not inside.issuperset(node.users)]
    return [node for node in leaving if isinstance(node.meta.get("val"), Tensor)][-1]
