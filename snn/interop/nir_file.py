"""A model as a NIR graph or the reason why it has none, and a simulator of NIR's own equations to check it with."""

import importlib.metadata
import io
from itertools import pairwise, product
from typing import Any

import nir
import numpy as np
import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor, nn

from snn.errors import InputError
from snn.graph.nodes import ChannelAffine, Graph, Node, as_affine, bias_of, fold, is_affine, leading_to
from snn.graph.tracing import trace
from snn.interop.agreement import FOR_SEQUENCES, Run, from_steps, tapping
from snn.interop.nir_synapses import lowered, refusal, squared, ungrouped
from snn.layers.encoders import DirectEncoder
from snn.layers.integrator import LeakyIntegrator
from snn.layers.over_time import Dropout
from snn.layers.state import has_state
from snn.layers.synapses import DelayedLinear
from snn.models import Network
from snn.models.attention import Product
from snn.models.container import Residual
from snn.neurons.base import Neuron
from snn.neurons.lif import IF, LIF, PLIF, ConvertedIF
from snn.neurons.recurrent import Recurrent

DT = 1e-4
"""Seconds in a step. NIR's time is continuous, and snnTorch assumes this value."""
_OLDEST = "1.0.6"  # Before it, a neuron has no v_reset.

_CURE = "Train with norm=tdbn or bn, as in experiment=deployable."
_NO_NODE = {
    LeakyIntegrator: "is a LeakyIntegrator, whose node no library runs. Train with model.readout_leak=0.",
    DelayedLinear: "has a delay for each connection, but NIR has one for each neuron. Train with model.max_delay=0.",
    ConvertedIF: "is a converted neuron, which resets by subtracting the threshold, but NIR's reset to a fixed value.",
    Product: "is a part of attention, and NIR has no node that multiplies spikes by spikes.",
    Residual: "adds two paths, but snn writes only a chain of NIR nodes. Train a model without shortcuts.",
    Recurrent: "is recurrent, but snn writes only a chain of NIR nodes. Train a model without feedback.",
}


@torch.no_grad()
def to_graph(model: Network, sequence: bool, metadata: dict[str, str]) -> Any:
    """A chain from one step's input to that step's scores. Nodes have the names of the model's layers."""
    if not sequence and type(model.encoder) is not DirectEncoder:
        raise refusal(f"NIR has no node for the encoder {type(model.encoder).__name__}. {FOR_SEQUENCES}")
    for kind, (name, layer) in product((Product, ConvertedIF, Residual, Recurrent), model.named_modules()):
        if isinstance(layer, kind):
            raise _no_node(name, layer)
    chain = trace(model, torch.zeros(1, *model.input_shape), opens=False)
    # The wiring, then the synapses, the neurons and the norms: no cure for a later one would help with an earlier one.
    in_order = sorted(chain[1:], key=lambda node: (node.is_norm, isinstance(node.layer, Neuron)))
    parts, graph = {node: _lowered(node) for node in in_order}, chain[:1]
    for part in (part for node in chain[1:] for part in parts[node]):
        graph.append(Node(part.name, part.layer, part.shape, [graph[-1]]))
    fold(graph)
    nodes = {"input": nir.Input(np.array(model.input_shape))}
    nodes |= {node.name: _written(node) for node in leading_to(graph, graph[-1])[1:]}
    if model.targets.mean:
        nodes["targets"] = nir.Affine(_array(model._target_std.diag()), _array(model._target_mean))
    nodes["output"] = nir.Output(np.array(graph[-1].shape))
    return nir.NIRGraph(nodes, list(pairwise(nodes)), metadata=metadata | {"dt": str(DT)})


def _lowered(node: Node) -> Graph:
    """A layer as those that NIR has, and as scales to fold into them."""
    layer: Any = node.layer
    name, kind, shape = node.name, type(layer), node.inputs[0].shape
    if node.is_norm:
        return [Node(name, _affine(name.removesuffix("_norm"), layer), shape)]
    if isinstance(layer, LIF):
        _check_neuron(name, layer)
        if layer.reset != "hard":
            raise refusal(
                f"{name} has neuron.reset={layer.reset}, but NIR's neurons reset to a fixed value. Train with "
                "neuron.reset=hard, as experiment=deployable does."
            )
        # The threshold's size goes into the weights, since simulators take only one for a whole layer.
        leak, size = _leak(layer), layer.effective_threshold().double().abs()
        gain = (1 - leak if kind is PLIF else 1) / (size + (size == 0))
        # An Euler step of tau * v' = r * x - v is v = leak * v + (1 - leak) * r * x. Norse ignores r, so it goes in.
        scale = ChannelAffine.of((gain if leak == 1 else gain / (1 - leak)).expand(shape[0]))
        return [Node(name, scale, shape), Node(name, layer, shape)]
    if isinstance(layer, Neuron) or (has_state(layer) and kind is not Dropout):
        raise _no_node(name, layer)
    return [] if kind is Dropout else lowered(name, layer, shape)


def _no_node(name: str, layer: nn.Module) -> InputError:
    reason = f"is of the type {type(layer).__name__}, for which snn knows no exact NIR form."
    reason += " Train with neuron=lif, if or plif and experiment=deployable." * isinstance(layer, Neuron)
    return refusal(f"{name} {next((text for kind, text in _NO_NODE.items() if isinstance(layer, kind)), reason)}")


def _affine(name: str, norm: Any) -> ChannelAffine:
    kind = type(norm).__name__
    if not is_affine(norm):
        raise refusal(f"The norm of {name} is of the type {kind}, which snn cannot fold into weights. {_CURE}")
    if norm.distinct_steps is not None:
        raise refusal(f"The norm of {name} is {kind}, whose scale changes at each step, as no NIR weight can. {_CURE}")
    return as_affine(norm, torch.empty(0, dtype=torch.float64))


def _check_neuron(name: str, layer: nn.Module) -> None:
    if not (isinstance(layer, LIF) and type(layer) in (LIF, IF, PLIF)):
        raise _no_node(name, layer)
    if layer.leak.numel() > 1:
        raise refusal(f"{name} has a leak for each channel, but snn writes one time constant for a NIR layer.")
    if layer._by_step():
        raise refusal(
            f"{name} has a {layer._by_step()[0]} for each step, but NIR's neurons are the same at every step. "
            "Train without neuron.per_step_threshold."
        )
    if layer.inclusive:
        raise refusal(
            f"{name} fires at a charge that equals its threshold, but NIR's neurons fire only above it. "
            "Add neuron.inclusive=false to export it so."
        )


def _leak(layer: LIF) -> float:
    return min(max(layer.leak.item(), 0.0), 1.0)


def _written(node: Node) -> Any:
    layer: Any = node.layer
    (source,) = node.inputs
    if isinstance(layer, ChannelAffine):
        name = node.name.removesuffix("_norm")
        raise refusal(
            f"{name} follows {source.name}, which has no weights to fold a norm or threshold into. Put a linear layer "
            "or a convolution between them."
        )
    if isinstance(layer, LIF):
        ones, leak = np.ones(node.shape, np.float32), _leak(layer)
        signs = ones * _array(layer.effective_threshold().sign()).reshape(-1, *[1] * (ones.ndim - 1))
        if leak == 1:
            return nir.IF(r=ones / DT, v_threshold=signs, v_reset=0 * ones)
        return nir.LIF(tau=ones * (DT / (1 - leak)), r=ones, v_leak=0 * ones, v_threshold=signs, v_reset=0 * ones)
    if isinstance(layer, nn.AvgPool2d):
        return nir.AvgPool2d(*map(np.array, (layer.kernel_size, layer.stride, layer.padding)))
    if isinstance(layer, nn.Flatten):
        # From the end, because SpikingJelly counts these axes without the batch, and snnTorch with it.
        return nir.Flatten(np.array(source.shape), start_dim=-len(source.shape), end_dim=-1)
    if isinstance(layer, nn.Linear):
        weight = _array(layer.weight)
        return nir.Linear(weight) if layer.bias is None else nir.Affine(weight, _array(layer.bias))
    flat = isinstance(layer, nn.Conv1d)
    if (square := layer if flat else squared(layer, source.shape)) is None:
        raise refusal(
            f"{node.name} has a kernel of {layer.kernel_size}, but the nir package takes every kernel for square, and "
            "no zeros around this one keep the size of its output. Train with sides that are both odd or both even."
        )
    layer = ungrouped(square)
    given = (source.shape[1:], layer.stride, layer.padding, layer.dilation)
    size, *geometry = (value[0] if flat and not isinstance(value, str) else value for value in given)
    return (nir.Conv1d if flat else nir.Conv2d)(size, _array(layer.weight), *geometry, 1, _array(bias_of(layer)))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()


def write(model: Network, sequence: bool, metadata: dict[str, str]) -> bytes:
    if Version(installed := importlib.metadata.version("nir")) < Version(_OLDEST):
        raise InputError(f'The export needs a newer nir: {installed} is installed. Run: pip install "nir>={_OLDEST}"')
    buffer = io.BytesIO()
    nir.write(buffer, to_graph(model, sequence, metadata))
    return buffer.getvalue()


def read(contents: bytes, model: Network, sequence: bool) -> Run:
    graph = nir.read(io.BytesIO(contents))
    following = dict(graph.edges)
    with torch.no_grad(), tapping(model) as layers:  # The chain has its neurons in the order of their calls.
        model(torch.zeros(1, 1, *model.input_shape))

    def run(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        x = x if sequence else x.expand(model.timesteps, *x.shape)
        name, spikes = "input", []
        while (name := following[name]) != "output":
            node = graph.nodes[name]
            if isinstance(node, nir.LIF | nir.IF):
                spikes.append(x := _fire(node, x))
            else:
                x = torch.stack([_apply(node, step) for step in x])
        return from_steps(model, x), dict(zip(layers, spikes, strict=True))

    return run


def _fire(node: Any, currents: Tensor) -> Tensor:
    """Euler steps of the node's differential equation."""
    r, threshold, reset = (torch.from_numpy(values) for values in (node.r, node.v_threshold, node.v_reset))
    v, spikes = torch.zeros_like(currents[0]), []
    for current in currents:
        slope = r * current
        if isinstance(node, nir.LIF):
            slope = (torch.from_numpy(node.v_leak) - v + slope) / torch.from_numpy(node.tau)
        v = v + DT * slope
        spikes.append(v > threshold)
        v = torch.where(spikes[-1], reset, v)
    return torch.stack(spikes).float()


def _apply(node: Any, x: Tensor) -> Tensor:
    if isinstance(node, nir.Flatten):
        return x.flatten(int(node.start_dim), int(node.end_dim))
    if isinstance(node, nir.AvgPool2d):
        return F.avg_pool2d(x, tuple(node.kernel_size), tuple(node.stride), tuple(node.padding))
    weight, bias = torch.from_numpy(node.weight), None if isinstance(node, nir.Linear) else torch.from_numpy(node.bias)
    if isinstance(node, nir.Conv1d | nir.Conv2d):
        geometry = (np.asarray(value).tolist() for value in (node.stride, node.padding, node.dilation))
        return (F.conv1d if isinstance(node, nir.Conv1d) else F.conv2d)(x, weight, bias, *geometry)
    return F.linear(x, weight, bias)
