"""ONNX: the whole sequence, or one step with explicit state."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import onnx
import torch
from torch import Tensor, nn

from snn.errors import InputError
from snn.interop.agreement import FOR_SEQUENCES, Run, example, output_name, tapping
from snn.layers.encoders import DirectEncoder, PoissonEncoder
from snn.layers.padding import mean_over_steps, with_lengths
from snn.models import Network
from snn.private import tree_flatten, tree_leaves, tree_unflatten

_OPSET = 18
_SPIKES = ".spikes"  # Ends the name of a tapped layer's output inside the graph.


def write(model: Network, sequence: bool, metadata: dict[str, str]) -> bytes:
    def all_steps(x: Tensor, lengths: Tensor | None) -> Tensor:
        padded = with_lengths(lengths)
        if model.targets.each_step or model.targets.own_read_out or not model.targets.mean:
            return model(x, **padded)
        # ONNX Runtime adds the steps one by one, and would lose their digits to a large offset.
        return mean_over_steps(model(x, True, **padded) - model._target_mean, lengths) + model._target_mean

    x, lengths, axes = example(model, sequence, "batch")
    return _convert(_Tapped(model, all_steps), (x, *lengths.values()), axes, [*lengths], [output_name(model)], metadata)


def write_step(model: Network, sequence: bool, metadata: dict[str, str]) -> bytes:
    """A file from one step's input ``[B, ...]`` and the state to that step's scores and the next state."""
    if not sequence and type(model.encoder) not in (DirectEncoder, PoissonEncoder):
        raise InputError(f"The encoder {type(model.encoder).__name__} cannot run one step at a time. {FOR_SEQUENCES}")
    with torch.no_grad():  # Two batch sizes show which axis is the batch.
        state, larger = (model.scan(torch.zeros(1, batch, *model.input_shape))[1] for batch in (2, 3))
    leaves, structure = tree_flatten(state)
    names = [name for layer, own in zip(model._layer_names, state, strict=True) for name in _names(layer, own)]
    zeros, axes = {}, {}
    for name, small, large in zip(names, leaves, tree_leaves(larger), strict=True):
        zeros[name] = small.new_zeros(small.shape)
        axes[name] = {axis: "batch" for axis, size in enumerate(small.shape) if size != large.shape[axis]}

    def step(x: Tensor, given: list[Tensor]) -> list[Tensor]:
        before = dict(zip(zeros, given, strict=True))
        piece = x[None] if sequence else model.encoder(x, 1)
        scores, after = model.scan(piece, tree_unflatten([before[name] for name in names], structure))
        return [scores[0], *dict(zip(names, tree_leaves(after), strict=True)).values()]

    arguments = (torch.zeros(2, *model.input_shape), [*zeros.values()])
    outputs = [output_name(model, True), *(f"next_{name}" for name in zeros)]
    return _convert(_Tapped(model, step), arguments, ({0: "batch"}, [*axes.values()]), [*zeros], outputs, metadata)


def _names(layer: str, state: object) -> list[str]:
    """Every norm counts the steps for itself, and one input serves them all."""
    leaves = tree_leaves(state)
    count = sum(leaf.is_floating_point() for leaf in leaves)
    names = iter([f"{layer}_state"] if count == 1 else [f"{layer}_state{index}" for index in range(count)])
    return [next(names) if leaf.is_floating_point() else "step" for leaf in leaves]


class _Tapped(nn.Module):
    """``body`` with the tapped layers as further outputs, which is how a value gets its name."""

    def __init__(self, model: Network, body: Callable[[Tensor, Any], Any]) -> None:
        super().__init__()
        self.model, self.body = model, body
        self.tapping = partial(tapping, model)  # In the exporter's ``self.model``, a module with two names is two.

    def forward(self, x: Tensor, more: Any = None) -> tuple[Any, dict[str, Tensor]]:
        with self.tapping() as spikes:  # The arguments are named, since PyTorch 2.9 cannot export *inputs.
            return self.body(x, more), spikes


def _convert(
    tapped: _Tapped, arguments: Any, axes: Any, more_inputs: list[str], outputs: list[str], metadata: dict[str, str]
) -> bytes:
    if sum(tensor.nbytes for tensor in tapped.state_dict().values()) > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError("The weights exceed the 2 GB that one ONNX file holds. Export as pt2.")
    _, spikes = tapped.eval()(*arguments)
    program = torch.onnx.export(
        tapped,
        arguments,
        input_names=["input", *more_inputs],
        output_names=[*outputs, *(name + _SPIKES for name in spikes)],
        dynamic_shapes=axes,
        opset_version=_OPSET,
        dynamo=True,
    )
    assert program is not None
    proto = program.model_proto
    proto.graph.value_info.extend(proto.graph.output[len(outputs) :])
    del proto.graph.output[len(outputs) :]
    for node in proto.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of the exporting machine.
    onnx.helper.set_model_props(proto, metadata)
    onnx.checker.check_model(proto)
    return proto.SerializeToString()


def read(contents: bytes, model: Network, sequence: bool) -> Run:
    session = _session(contents)

    def run(x: Tensor, **lengths: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        outputs = _call(session, {"input": x, **lengths})
        return outputs[output_name(model)], _spikes([outputs])

    return run


def read_step(contents: bytes, model: Network, sequence: bool) -> Run:
    session = _session(contents)

    def run(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        pieces, state, steps = x if sequence else x.expand(model.timesteps, *x.shape), {}, []
        for port in session.get_inputs()[1:]:  # From the file alone, as its user does.
            shape = [pieces.shape[1] if size == "batch" else size for size in port.shape]
            state[port.name] = torch.zeros(shape, dtype=torch.int64 if port.name == "step" else torch.float32)
        for piece in pieces:
            steps.append(_call(session, {"input": piece, **state}))
            state = {name: steps[-1][f"next_{name}"] for name in state}
        return model._read_out(torch.stack([step[output_name(model, True)] for step in steps])), _spikes(steps)

    return run


@patch.dict(os.environ, ORT_DISABLE_TELEMETRY="1")  # It must be set before ONNX Runtime is imported.
def _session(contents: bytes) -> Any:
    """The file in ONNX Runtime, with its spikes as further outputs."""
    import onnxruntime

    proto = onnx.load_from_string(contents)
    proto.graph.output.extend(value for value in proto.graph.value_info if value.name.endswith(_SPIKES))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _call(session: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    values = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {port.name: torch.from_numpy(value) for port, value in zip(session.get_outputs(), values, strict=True)}


def _spikes(calls: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each tapped layer's, over the steps of all ``calls``."""
    names = [name for name in calls[0] if name.endswith(_SPIKES)]
    return {name.removesuffix(_SPIKES): torch.cat([outputs[name] for outputs in calls]) for name in names}
