"""A model as a NIR graph, or the reason why it has none. The export is checked by importing it again."""

import importlib.metadata
import io
from collections import Counter
from contextlib import ExitStack
from itertools import product
from typing import Any

import nir
import numpy as np
import torch
from packaging.version import Version
from torch import Tensor, nn

from snn.errors import InputError
from snn.graph.nodes import ChannelAffine, Graph, Merge, Node, Paths, as_affine, is_affine, leading_to, synapse, users
from snn.graph.tracing import trace
from snn.interop.agreement import FOR_SEQUENCES, Run, tapped_layers
from snn.interop.nir_import import imported
from snn.interop.nir_layers import Delay, Late, Loop, fold_over_sums, is_sum, scaling
from snn.interop.nir_synapses import array, chain, lowered, refusal, written
from snn.layers.encoders import DirectEncoder
from snn.layers.integrator import LeakyIntegrator
from snn.layers.over_time import Dropout
from snn.layers.state import has_state
from snn.layers.synapses import DelayedLinear
from snn.models import Network
from snn.models.attention import Product
from snn.models.container import Residual
from snn.neurons.base import Neuron
from snn.neurons.calls import layer_name
from snn.neurons.general import GeneralLIF, PixelLIF
from snn.neurons.lif import IF, LIF, PLIF, CubaLIF, PrechargedIF
from snn.neurons.recurrent import Recurrent

DT = 1e-4
"""Seconds in a step, unless the model has a ``dt``. NIR's time is continuous, and snnTorch assumes this value."""
_OLDEST = "1.0.6"  # Before it, a neuron has no v_reset.
_SLOWEST = 1e-9  # Of a step's decay, where a time constant must stand for none. Float32 loses it beside 1.

_CURE = "Train with norm=tdbn or bn, as in experiment=deployable."
_NO_NODE = {
    DelayedLinear: "has a delay for each connection, but NIR has one for each neuron. Train with model.max_delay=0.",
    PrechargedIF: "starts half charged and resets by subtracting the threshold, but NIR's reset to a fixed value.",
    Product: "is a part of attention, and NIR has no node that multiplies spikes by spikes.",
}


@torch.no_grad()
def to_graph(model: Network, sequence: bool, metadata: dict[str, str]) -> Any:
    """From one step's input to that step's scores. Nodes have the names of the model's layers."""
    if not sequence and type(model.encoder) is not DirectEncoder:
        raise refusal(f"NIR has no node for the encoder {type(model.encoder).__name__}. {FOR_SEQUENCES}")
    for kind, (name, layer) in product((Product, PrechargedIF), model.named_modules()):
        if isinstance(layer, kind):
            raise _no_node(name, layer)
    dt, opened = model.dt or DT, _opened(model)
    # The wiring, then the synapses, the neurons and the norms: no cure for a later one would help with an earlier one.
    in_order = sorted(opened[1:], key=lambda node: (node.is_norm, isinstance(node.layer, Neuron)))
    parts, graph = {node: _lowered(node, dt) for node in in_order}, opened[:1]
    ends = {opened[0]: opened[0]} | {node: parts[node][-1] for node in opened[1:]}
    for node in opened[1:]:
        start, *own = parts[node]
        start.inputs = [ends[source] for source in node.inputs]
        graph += [start, *own]
    fold_over_sums(graph)
    for node in (user for late in graph if isinstance(late.layer, Late) for user in users(graph, late)):
        if list(map(is_sum, users(graph, node))) != [False]:  # A cycle needs one node to close at.
            node.layer = ChannelAffine(node.shape[0])
    nodes, edges = {"input": nir.Input(np.array(model.input_shape))}, []
    _name(graph := [*(node for node in graph if not is_sum(node)), graph[-1]])
    for node in graph[1:]:
        ready = nir.Output(np.array(node.shape)) if node is graph[-1] else getattr(node.layer, "written", None)
        nodes[node.name] = ready or written(node)
        for source, count in Counter(_terms(node)).items():
            name = source.name
            if count > 1:  # No edge may be there twice.
                name = f"{source.name}.{count}.{node.name}"
                nodes[name] = nir.Scale(np.full(source.shape, count, np.float32))
                edges.append((source.name, name))
            edges.append((name, node.name))
    return nir.NIRGraph(nodes, edges, metadata=metadata | {"dt": str(dt)})


def _terms(node: Node) -> list[Node]:
    """Edges that meet are added, so a sum needs no node."""
    return [term for source in node.inputs for term in (_terms(source) if is_sum(source) else [source])]


def _name(graph: Graph) -> None:
    """Make the names differ. The two ends keep theirs, and then the neurons, by which the check finds them."""
    inner = sorted(graph[1:-1], key=lambda node: not isinstance(node.layer, Neuron | _Ready))
    every = Node("", nn.Identity(), (), graph)
    leading_to([graph[0], graph[-1], *inner, every], every)


def _opened(model: Network) -> Graph:
    """The model's layers, with those inside its residual blocks and its cycles, and a last node for the output."""
    graph = [Node("input", nn.Identity(), model.input_shape)]

    def add(name: str, layer: nn.Module, shape: tuple[int, ...], *inputs: Node, is_norm: bool = False) -> Node:
        graph.append(Node(name.replace("/", "_"), layer, tuple(shape), list(inputs), is_norm))
        return graph[-1]

    def walk(stem: str, module: nn.Module, last: Node) -> Node:
        alone = Network({"_": module}, last.shape, model.timesteps)
        for node in trace(alone, torch.zeros(1, *last.shape), opens=False)[1:]:
            name, layer = stem + node.name[1:], node.layer
            if type(layer) is Residual:
                ends = [walk(f"{name}_{key}", getattr(layer, key), last) for key in ("branch", "shortcut")]
                last = add(f"{name}_sum", Merge(), node.shape, *ends)
            elif isinstance(layer, Paths):
                last = walk_paths(name, layer, last)
            elif isinstance(layer, Recurrent):
                last = close_cycle(name, layer, last)
            else:
                last = add(name, layer, node.shape, last, is_norm=node.is_norm)
        return last

    def walk_paths(stem: str, paths: Paths, first: Node) -> Node:
        found, closing = [first], {}
        for (key, layer), sources in zip(paths.named_children(), paths.sources, strict=True):
            name = f"{stem}_{key}"
            if isinstance(layer, Late):
                found.append(add(name, layer, tuple(layer.shape)))
                closing[found[-1]] = sources[0]
            elif not isinstance(layer, Merge):
                found.append(walk(name, layer, found[sources[0]]))
            elif type(layer) is Merge and not layer.side_by_side:
                found.append(add(name, layer, found[sources[0]].shape, *(found[source] for source in sources)))
            else:
                raise refusal(f"{name} joins two paths, which NIR does only by a sum.")
        for late, source in closing.items():
            late.inputs = [found[source]]
        return found[-1]

    def close_cycle(name: str, layer: Recurrent, first: Node) -> Node:
        """The feedback's bias counts from the first step on, when the edge carries nothing. So the input gets it."""
        back, shape = layer.feedback, first.shape
        if isinstance(back, nn.Linear) and len(shape) > 1:  # It acts on the channels.
            back = synapse(back.weight.view(*back.weight.shape, *[1] * len(shape[1:])), back.bias)
        bias = back(torch.zeros(1, *shape)).reshape(shape[0], -1)[:, 0]
        ones, late = torch.ones_like(bias), add(f"{name}_late", Late(shape), shape)
        first = add(f"{name}_bias", ChannelAffine.of(ones, bias), shape, first) if bias.any() else first
        neuron = add(name, layer, shape, add(f"{name}_sum", Merge(), shape, first, late))
        shift = ChannelAffine.of(ones, getattr(layer.neuron, "late_bias", 0) - bias)
        late.inputs = [add(f"{name}_shift", shift, shape, add(f"{name}_feedback", back, shape, neuron))]
        return neuron

    last = graph[0]
    for name in model._layer_names:
        last = walk(name, getattr(model, name), last)
    if model.targets.mean:
        last = add("targets", synapse(model._target_std.diag(), model._target_mean), last.shape, last)
    add("output", Merge(), last.shape, last)
    _name(graph)
    return graph


class _Ready(nn.Module):
    """A node that is ``written`` already, and that nothing folds into."""

    def __init__(self, written: Any) -> None:
        super().__init__()
        self.written = written


def _lowered(node: Node, dt: float) -> Graph:
    """A layer as those that NIR has, and as scales to fold into them. The first of them gets the node's inputs."""
    layer: Any = node.layer
    name, kind, shape = node.name, type(layer), node.inputs[0].shape
    if isinstance(layer, Merge):
        return [Node(name, layer, node.shape)]
    if node.is_norm:
        return chain(shape, {name: _affine(name.removesuffix("_norm"), layer)})
    if isinstance(layer, Neuron) or kind is LeakyIntegrator:
        gain, neurons = _neurons(name, layer.neuron if isinstance(layer, Recurrent) else layer, shape, dt)
        return chain(shape, {f"{name}_gain": scaling(gain), name: _Ready(neurons)})
    if kind is Delay:
        return chain(shape, {name: _Ready(nir.Delay(array(layer.steps * dt)))})
    if has_state(layer) and kind is not Dropout:
        raise _no_node(name, layer)
    return chain(shape, {}) if kind is Dropout else lowered(name, layer, shape)


def _no_node(name: str, layer: nn.Module) -> InputError:
    reason = f"is of the type {type(layer).__name__}, for which snn knows no exact NIR form."
    reason += " Train with neuron=lif, if, plif or cuba_lif and experiment=deployable." * isinstance(layer, Neuron)
    return refusal(f"{name} {next((text for kind, text in _NO_NODE.items() if isinstance(layer, kind)), reason)}")


def _affine(name: str, norm: Any) -> ChannelAffine:
    kind = type(norm).__name__
    if not is_affine(norm):
        raise refusal(f"The norm of {name} is of the type {kind}, which snn cannot fold into weights. {_CURE}")
    if norm.distinct_steps is not None:
        raise refusal(f"The norm of {name} is {kind}, whose scale changes at each step, as no NIR weight can. {_CURE}")
    return as_affine(norm, torch.empty(0, dtype=torch.float64))


def _check_neuron(name: str, layer: Any) -> None:
    if type(layer) not in (LIF, IF, PLIF, CubaLIF, GeneralLIF, PixelLIF):
        raise _no_node(name, layer)
    if layer._by_step():
        raise refusal(
            f"{name} has a {layer._by_step()[0]} for each step, but NIR's neurons are the same at every step. "
            "Train without neuron.per_step_threshold."
        )
    if layer.reset != "hard":
        raise refusal(
            f"{name} has neuron.reset={layer.reset}, but NIR's neurons reset to a fixed value. Train with "
            "neuron.reset=hard, as experiment=deployable does."
        )


def _neurons(name: str, layer: Any, shape: tuple[int, ...], dt: float) -> tuple[Tensor, Any]:
    """The gain of each neuron's input, and the node whose Euler step is then the layer's step."""

    def each(value: Any) -> Tensor:
        values = torch.as_tensor(value, dtype=torch.float64)
        whole = isinstance(layer, PixelLIF) and values.dim()
        return values.view(shape) if whole else values.reshape(-1, *[1] * len(shape[1:])).expand(shape)

    if fires := isinstance(layer, Neuron) and getattr(layer, "fires", True):
        _check_neuron(name, layer)
    leak = each(layer.leak if isinstance(layer, Neuron) else layer.effective_leak()).clamp(0, 1)
    synaptic, drift, v_reset = (each(getattr(layer, key, 0.0)) for key in ("synaptic_leak", "drift", "v_reset"))
    # The threshold's size goes into the weights, since simulators take only one for a whole layer.
    threshold = each(layer.effective_threshold() if fires else 1.0)
    size, rate = threshold.abs() + (threshold == 0), (1 - leak).clamp_min(_SLOWEST)
    gain = (1 - leak if type(layer) is PLIF or getattr(layer, "unit_gain", False) else 1) / size
    values = {"v_leak": drift / size / rate}
    if synaptic.any():
        kind, share = "CubaLI", (1 - synaptic).clamp_min(_SLOWEST)
        values |= {"tau_syn": dt / share, "w_in": 1 / share, "tau_mem": dt / rate, "r": 1 / rate}
    elif (leak < 1).any() or drift.any():
        # An Euler step of tau * v' = r * x - v is v = leak * v + (1 - leak) * r * x. Norse ignores r, so it goes in.
        kind, gain, values = "LI", gain / rate, values | {"tau": dt / rate, "r": each(1.0)}
    else:
        kind, values = "I", {"r": each(1 / dt)}
    if fires:  # NIR's neurons fire only above the threshold, so an inclusive one goes a rounding lower.
        values |= {"v_threshold": threshold.sign() - layer.inclusive * 2**-23, "v_reset": v_reset / size}
    return gain, getattr(nir, kind + "F" * fires)(**{key: array(value) for key, value in values.items()})


def write(model: Network, sequence: bool, metadata: dict[str, str]) -> bytes:
    if Version(installed := importlib.metadata.version("nir")) < Version(_OLDEST):
        raise InputError(f'The export needs a newer nir: {installed} is installed. Run: pip install "nir>={_OLDEST}"')
    buffer = io.BytesIO()
    nir.write(buffer, to_graph(model, sequence, metadata))
    return buffer.getvalue()


@torch.no_grad()
def read(contents: bytes, model: Network, sequence: bool) -> Run:
    network, twins = imported(io.BytesIO(contents))
    network.use_reference()
    opened, stepped = _opened(model), [loop for loop in model.modules() if isinstance(loop, Loop)]
    own = {path: [node.name for node in opened if node.layer is layer] for path, layer in tapped_layers(model).items()}

    def run(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        x = x if sequence else x.expand(model.timesteps, *x.shape)
        outputs: dict[nn.Module, list[Tensor]] = {twins[name]: [] for names in own.values() for name in names}
        with ExitStack() as hooks:
            for layer in outputs:
                hooks.enter_context(layer.register_forward_hook(lambda layer, _, y: outputs[layer].append(y)))
            steps, spikes = network(x, per_step=True), dict[str, Tensor]()
        for path, names in own.items():
            size = 1 if any(model.get_submodule(path) in loop.modules() for loop in stepped) else len(x)
            calls = [y for name in names for y in torch.cat(outputs[twins[name]]).split(size)]
            spikes |= {layer_name(path, number): y for number, y in enumerate(calls)}
        return model._read_out(steps), spikes

    return run
