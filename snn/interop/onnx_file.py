"""ONNX: the whole sequence, or one step with explicit state."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from snn.errors import InputError
from snn.interop.agreement import Run, example, from_steps, output_name, tapping
from snn.layers.encoders import DirectEncoder, PoissonEncoder
from snn.layers.padding import mean_over_steps, with_lengths
from snn.models import Network
from snn.private import tree_flatten, tree_leaves, tree_unflatten

_OPSET = 18
_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_SPIKES = ".spikes"  # Ends the name of a tapped layer's output inside the graph.


def write(model: Network, sequence: bool, metadata: dict[str, str]) -> bytes:
    x, lengths = example(model, sequence)
    axes, outputs = ({int(sequence): "batch"}, *({0: "batch"} for _ in lengths)), [output_name(model)]
    return _convert(model, _AllSteps(model), (x, *lengths.values()), axes, ["input", *lengths], outputs, metadata)


def write_step(model: Network, sequence: bool, metadata: dict[str, str]) -> bytes:
    step = Step(model, sequence).eval()
    arguments = (torch.zeros(2, *model.input_shape), step.initial_state(2))
    axes = [{axis: "batch" for axis, size in enumerate(shape) if size is None} for shape in step.shapes.values()]
    inputs, outputs = ["input", *step.shapes], [output_name(model, True), *(f"next_{name}" for name in step.shapes)]
    return _convert(model, step, arguments, ({0: "batch"}, axes), inputs, outputs, metadata)


def read(contents: bytes, model: Network, sequence: bool) -> Run:
    session = _session(contents)

    def run(x: Tensor, **lengths: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        outputs = _call(session, {"input": x, **lengths})
        return outputs[output_name(model)], _spikes(outputs)

    return run


def read_step(contents: bytes, model: Network, sequence: bool) -> Run:
    session = _session(contents)

    def run(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        pieces = x if sequence else x.expand(model.timesteps, *x.shape)
        # From the file alone, as its user does.
        state = {
            port.name: torch.zeros(
                [pieces.shape[1] if size == "batch" else size for size in port.shape],
                dtype=torch.int64 if port.type == "tensor(int64)" else torch.float32,
            )
            for port in session.get_inputs()[1:]
        }
        steps = []
        for piece in pieces:
            steps.append(_call(session, {"input": piece, **state}))
            state = {name: steps[-1][f"next_{name}"] for name in state}
        spikes = {name: torch.cat([step[name + _SPIKES] for step in steps]) for name in _spikes(steps[0])}
        return from_steps(model, torch.stack([step[output_name(model, True)] for step in steps])), spikes

    return run


class _AllSteps(nn.Module):
    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        model, padded = self.model, with_lengths(lengths)
        if model.targets.each_step or not model.targets.mean:
            return model(x, **padded)
        # ONNX Runtime adds the steps one by one, and would lose their digits to a large offset.
        return mean_over_steps(model(x, True, **padded) - model._target_mean, lengths) + model._target_mean


class _Tapped(nn.Module):
    """``body`` with the tapped layers as further outputs, which is how a value gets its name."""

    def __init__(self, model: Network, body: nn.Module) -> None:
        super().__init__()
        self.model, self.body = model, body

    def forward(self, x: Tensor, more: Any = None) -> tuple[Any, dict[str, Tensor]]:
        with tapping(self.model) as spikes:  # The arguments are named, since PyTorch 2.9 cannot export *inputs.
            return self.body(x) if more is None else self.body(x, more), spikes


def _convert(
    model: Network,
    body: nn.Module,
    arguments: tuple[Any, ...],
    axes: tuple[Any, ...],
    inputs: list[str],
    outputs: list[str],
    metadata: dict[str, str],
) -> bytes:
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError("The weights exceed the 2 GB that one ONNX file holds. Use --format pt2.")
    tapped = _Tapped(model, body).eval()
    names = [*outputs, *(name + _SPIKES for name in tapped(*arguments)[1])]
    program = torch.onnx.export(
        tapped,
        arguments,
        input_names=inputs,
        output_names=names,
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


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """The variable must be set before ONNX Runtime is imported."""
    before = os.environ.get(_TELEMETRY)
    os.environ[_TELEMETRY] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_TELEMETRY]
        else:
            os.environ[_TELEMETRY] = before


@_without_telemetry()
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


def _spikes(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removesuffix(_SPIKES): value for name, value in outputs.items() if name.endswith(_SPIKES)}


STEP = "step"


class Step(nn.Module):
    """Maps one step's input ``[B, ...]`` and the state to that step's scores and the next state.

    Attributes:
        shapes: The state's tensors by name, in the order of the arguments. ``None`` stands for the batch size.
    """

    def __init__(self, model: Network, sequence: bool) -> None:
        super().__init__()
        if not sequence and type(model.encoder) not in (DirectEncoder, PoissonEncoder):
            raise InputError(
                f"--step cannot run the encoder {type(model.encoder).__name__} one step at a time. "
                "Add --input sequence, and encode the input yourself."
            )
        self.model, self.sequence = model, sequence
        with torch.no_grad():  # Two batch sizes show which axis is the batch.
            state, larger = (model.scan(torch.zeros(1, batch, *model.input_shape))[1] for batch in (2, 3))
        self._structure = tree_flatten(state)[1]
        self._names = [
            name for layer, own in zip(model._layer_names, state, strict=True) for name in _names(layer, own)
        ]
        self.shapes = {
            name: [size if size == other else None for size, other in zip(small.shape, large.shape, strict=True)]
            for name, small, large in zip(self._names, tree_leaves(state), tree_leaves(larger), strict=True)
        }

    def initial_state(self, batch: int) -> list[Tensor]:
        return [
            torch.zeros([size or batch for size in shape], dtype=torch.int64 if name == STEP else torch.float32)
            for name, shape in self.shapes.items()
        ]

    def forward(self, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        before = dict(zip(self.shapes, state, strict=True))
        piece = x[None] if self.sequence else self.model.encoder(x, 1)
        scores, carried = self.model.scan(
            piece, tree_unflatten([before[name] for name in self._names], self._structure)
        )
        after = dict(zip(self._names, tree_leaves(carried), strict=True))
        return [scores[0], *after.values()]


def _names(layer: str, state: object) -> list[str]:
    """Every norm counts the steps for itself, and one input serves them all."""
    leaves = tree_leaves(state)
    count = sum(leaf.is_floating_point() for leaf in leaves)
    names = iter([f"{layer}_state"] if count == 1 else [f"{layer}_state{index}" for index in range(count)])
    return [next(names) if leaf.is_floating_point() else STEP for leaf in leaves]
