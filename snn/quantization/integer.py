"""From a network's graph to its twin in whole numbers.

Each node's twin has a *unit*, the real value that 1 stands for, and a *reach*, which no real value of it can exceed
on any input. The unit is chosen so that the reach fits 24 bits. Only a neuron's state rests on samples, and saturates.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from snn.conversion.spiking import assemble
from snn.errors import InputError
from snn.graph import nodes
from snn.graph.linear import Call
from snn.graph.nodes import ChannelAffine, Graph, Joint, Merge, Node, bias_of, users, with_weights
from snn.graph.tracing import trace, untraced
from snn.layers.encoders import DeltaEncoder
from snn.layers.integrator import LeakyIntegrator
from snn.layers.introspection import has_hooks, written_in
from snn.layers.norms import Norm
from snn.layers.over_time import Dropout, OverTime
from snn.layers.passes import asking, watching
from snn.layers.state import has_state
from snn.layers.synapses import PlainSynapse, Synapse
from snn.models import Network
from snn.neurons.adaptive import ALIF, AdLIF, SEAdLIF, decay_of
from snn.neurons.base import Neuron
from snn.neurons.general import GeneralLIF
from snn.neurons.integer import IntegerLIF
from snn.neurons.lif import IF, LIF, PLIF, ConvertedIF, CubaLIF, PrechargedIF
from snn.neurons.recurrent import Recurrent
from snn.ops.codegen.recorder import EXACT
from snn.ops.fixed_point import ONE
from snn.quantization.layers import IntegerInput, IntegerIntegrator, IntegerNetwork, IntegerNorm
from snn.quantization.weights import Whole, best_scale, closest

_BYTE = 127
_WIDEST_INPUT = 1024  # of a synapse. A larger one is scaled to a byte, or it would leave no bits for the weights.
_GROWTH = 2  # Fine-tuning may make a synapse's sums so much larger.
_HEADROOM = 8  # A state has half the range of a current, and so saturates at four times its largest value on samples.
_NEURONS = (IF, LIF, PLIF, CubaLIF, ALIF, AdLIF, SEAdLIF, PrechargedIF, ConvertedIF, GeneralLIF)
_KNOWN = nodes.Linear | nodes.MaxPool | Synapse | Norm | Neuron | LeakyIntegrator | Dropout | DeltaEncoder


class _Twin(NamedTuple):
    node: Node
    unit: float
    reach: float


class _Dynamics(NamedTuple):
    """A neuron or a leaky readout in the terms of ``IntegerLIF``, behind an ``affine`` that its feedback has had."""

    decays: dict[str, Tensor]
    potentials: dict[str, Tensor]
    affine: ChannelAffine
    feedback: Any


def integer_network(model: Network, inputs: Sequence[Tensor], top: int) -> IntegerNetwork:
    """``model`` is a copy in eval mode, in float32 and on the CPU, which this takes apart."""
    if name := untraced(model):
        raise InputError(f"{name} has a hook or a forward of its own, which an integer network would lose.")
    if any(parameter.dim() > 1 for parameter in model.encoder.parameters()):
        raise InputError("The encoder has weights, which would stay in floating point. Make them the first layer.")
    graph = trace(model, like := torch.zeros(2, *model.input_shape))
    for node in graph[1:]:
        known = isinstance(node.layer, _KNOWN) and written_in(type(node.layer).forward, "snn.", "torch.")
        if not known or (node.is_norm and not nodes.is_affine(node.layer)):
            raise _refusal(node)
        if isinstance(node.layer, Norm) and node.layer.distinct_steps is None:
            node.layer = nodes.as_affine(node.layer, like)
        elif isinstance(node.layer, Neuron):
            node.layer.norm = None  # It is a node of its own.
    nodes.fold(graph)
    builder = _Builder(graph, top)
    for x in inputs:
        model._is_static(x)  # It checks the shape.
        builder.measure(model._encoded(x))
    plain = assemble(builder.build(), model.timesteps, like)
    layers = {name: getattr(plain, name) for name in plain._layer_names}
    network = IntegerNetwork(layers, model.input_shape, model.timesteps, model.encoder)
    network.spec = model.spec.replace(layers=None, objects={})
    return network.eval()


def _refusal(node: Node, what: str = "") -> InputError:
    what = what or getattr(node.layer, "description", type(node.layer).__name__)
    return InputError(
        f"{node.name} ({what}) has no integer form. That takes a network of synapses, norms, pools and sums, with "
        f"neurons of {', '.join(kind.__name__ for kind in _NEURONS)}. Quantise only its weights instead."
    )


def _dynamics(node: Node) -> _Dynamics:
    layer: Any = getattr(node.layer, "neuron", node.layer)
    feedback, gain = getattr(node.layer, "feedback", None), torch.ones(node.shape[0])
    if type(layer) is LeakyIntegrator:
        leak = layer.effective_leak()
        return _Dynamics({"decay": leak}, {}, ChannelAffine.of(gain - leak * layer.unit_gain), None)
    if type(layer) not in _NEURONS or not layer._is_built_in() or layer.norm or "*" in layer._axes().values():
        raise _refusal(node, type(layer).__name__)
    if not isinstance(feedback, PlainSynapse | None) or getattr(feedback, "padding_mode", "zeros") != "zeros":
        raise _refusal(node, f"feedback through {type(feedback).__name__}")
    if feedback is not None and has_hooks(feedback):
        raise _refusal(node, "its feedback has a hook")
    steps = torch.zeros(len(layer.threshold) if layer._threshold_by_step else 1, 1, *node.shape)
    own: Any = {name: layer._table(name, axes, steps, 0).tensor for name, axes in layer._axes().items()}
    threshold = own["threshold"].view(len(steps), -1) * gain if layer._threshold_by_step else own["threshold"]
    decays, potentials = {"decay": own.get("leak")}, {"threshold": threshold}
    if isinstance(layer, PLIF):
        gain -= own["leak"]
    elif isinstance(layer, CubaLIF):
        decays["current_decay"] = torch.tensor(layer.synaptic_leak)
    elif isinstance(layer, GeneralLIF):
        if not layer.fires or own["drift"].any() or own["v_reset"].any():
            raise _refusal(node, "it never fires, or it leaks or resets to another potential than 0")
        decays["current_decay"], potentials["late_bias"] = own["synaptic_leak"], own["late_bias"]
    elif isinstance(layer, ALIF):
        decays["adaptation_decay"], potentials["jump"] = torch.tensor([layer.adaptation_leak, layer.adaptation])
    elif isinstance(layer, PrechargedIF):
        potentials["head_start"] = threshold / 2
    elif isinstance(layer, AdLIF | SEAdLIF):  # The adaptation is kept as it acts on the membrane, times 1 - alpha.
        if isinstance(layer, AdLIF):  # It reads the membrane before the reset, which is u + θ · s.
            alpha, beta, a, b = own["alpha"], own["beta"], own["a"], own["b"] + own["a"] * threshold
        else:
            alpha, beta = (decay_of(getattr(layer, f"tau_{v}_range"), own[f"tau_{v}_fraction"]) for v in "uw")
            a, b = (own[name] * (1 - beta) * layer.adaptation_gain for name in "ab")
        decays = {"decay": alpha, "adaptation_decay": beta, "coupling": (1 - alpha) * a}
        potentials["jump"], gain = (1 - alpha) * b, (1 - alpha) * layer.input_gain
        if decays["coupling"].abs().max() > 1:
            raise _refusal(node, "an adaptation that gains more than the membrane potential in one step")
    if feedback is not None:
        weight = (feedback.weight.movedim(0, -1) * gain).movedim(-1, 0)
        feedback = with_weights(feedback, weight, bias_of(feedback) * gain)
    return _Dynamics(decays, potentials, ChannelAffine.of(gain, own.get("bias")), feedback)


class _Builder:
    def __init__(self, graph: Graph, top: int) -> None:
        self.graph, self.top, self.whole_input = graph, top, True
        self.start = graph[1] if isinstance(graph[1].layer, DeltaEncoder) else graph[0]
        self.built = graph[: graph.index(self.start) + 1]
        self.dynamics = {node: _dynamics(node) for node in graph if isinstance(node.layer, Neuron | LeakyIntegrator)}
        self.peaks = dict.fromkeys(graph, 0.0)  # Of a neuron, that of its membrane potential.

    def measure(self, x: Tensor) -> None:
        def note(node: Node, y: Tensor) -> Tensor:
            if not math.isfinite(peak := y.abs().max().item()):
                raise InputError(f"{node.name} gives values that are not finite. Check the model's weights.")
            self.peaks[node] = max(peak, self.peaks[node])
            self.whole_input &= node is not self.start or torch.equal(y, y.round())
            return y

        def call(node: Node, *inputs: Tensor) -> Tensor:
            with asking(**watching({node.layer: partial(note, node)})):  # type: ignore[dict-item]
                return note(node, (node.layer if has_state(node.layer) else Joint(node.layer))(*inputs))

        deque(nodes.evaluate(self.graph, note(self.graph[0], x), call), maxlen=0)

    def build(self) -> Graph:
        for node, (_, _, affine, _) in self.dynamics.items():
            if (affine.scale != 1).any() or affine.shift.any():
                node.inputs = [Node(f"{node.name}_gain", affine, node.shape, node.inputs)]
                self.graph.insert(self.graph.index(node), node.inputs[0])
        nodes.fold_backward(self.graph)
        twins = {self.start: self._input()}
        for node in self.graph[self.graph.index(self.start) + 1 :]:
            twins[node] = self._convert(node, *(twins[source] for source in node.inputs))
        last = twins[self.graph[-1]]
        scale = OverTime(ChannelAffine.of(torch.full(last.node.shape[:1], float(last.unit))))
        return nodes.leading_to(self.built, self._add(replace(last.node, name="output"), scale, [last], 1, 1).node)

    def _add(self, node: Node, layer: nn.Module, sources: Sequence[_Twin], unit: float, reach: float) -> _Twin:
        self.built.append(Node(node.name, layer, node.shape, [source.node for source in sources]))
        return _Twin(self.built[-1], unit, reach)

    def _input(self) -> _Twin:
        if not (peak := self.peaks[self.start]):
            raise InputError("batches gives the network only zeros: give inputs from the training set.")
        counts = self.whole_input and peak <= _BYTE  # They stay as they are.
        layer = IntegerInput(1.0, min(_BYTE, 2 * int(peak))) if counts else IntegerInput(_BYTE / peak, _BYTE)
        node = replace(self.start, name="integers")
        return self._add(node, layer, [_Twin(self.start, 1, 1)], 1 / layer.scale, layer.limit / layer.scale)

    def _convert(self, node: Node, source: _Twin, *others: _Twin) -> _Twin:
        layer, (_, unit, reach) = node.layer, source
        if node in self.dynamics:
            return self._stateful(node, self._in_units(source, self._state_unit(node, reach)))
        if isinstance(layer, ChannelAffine | Norm):
            own: Any = layer
            by_step, like = isinstance(own, Norm), torch.zeros(getattr(own, "distinct_steps", 1), 1, node.shape[0])
            scale, shift = own.coefficients(like, "reference", None)[1] if by_step else (own.scale, own.shift)
            reach = (reach * scale.abs() + shift.abs()).max().item()
            return self._scaled(node, source, scale, shift, self._unit(node, reach), reach)
        if isinstance(layer, Merge):
            reach += sum(each.reach for each in others)
            if any(each.unit != unit for each in others) or reach > EXACT * unit:
                unit = self._unit(node, reach)
            sources = [self._in_units(each, unit) for each in (source, *others)]
            return self._add(node, Merge(layer.side_by_side, axis=2), sources, unit, reach)
        if isinstance(layer, Synapse):
            if reach > _WIDEST_INPUT * unit:
                peak = self.peaks[node.inputs[0]] or reach
                source = self._in_units(source._replace(reach=peak), peak / _BYTE)
            unit = self._unit(node, reach := _reach(layer, source.reach))
            layer = self._synapse(layer, unit / source.unit, unit)
        elif isinstance(layer, nodes.AveragePool):
            layer, count = _sum_pool(node)
            source = self._in_units(source, max(unit, count * reach / EXACT))
            unit = source.unit / count
        elif others or not (isinstance(layer, nodes.MaxPool | nn.Flatten | Dropout) or _only_moves(node)):
            raise _refusal(node)
        return self._add(node, layer if has_state(layer) else OverTime(layer), [source], unit, reach)

    def _unit(self, node: Node, reach: float) -> float:
        """That of currents. It suits the neurons that take them, which then need no layer to rescale them."""
        wanted = [self._state_unit(user, reach) for user in users(self.graph, node) if user in self.dynamics]
        return max([reach / EXACT, *wanted]) or 1.0

    def _state_unit(self, node: Node, reach: float) -> float:
        _, potentials, _, feedback = self.dynamics[node]
        largest = max([self.peaks[node], *(value.abs().max().item() for value in potentials.values())])
        return max(reach + (0 if feedback is None else _reach(feedback, 1)), _HEADROOM * largest) / EXACT or 1.0

    def _in_units(self, source: _Twin, unit: float) -> _Twin:
        node, ones = replace(source.node, name=f"{source.node.name}_units"), torch.ones(source.node.shape[0])
        return source if source.unit == unit else self._scaled(node, source, ones, 0 * ones, unit, source.reach)

    def _scaled(self, node: Node, source: _Twin, scale: Tensor, shift: Tensor, unit: float, reach: float) -> _Twin:
        gain, limit = scale.double() * source.unit / unit, int(reach / unit + 1e-6)
        divisor = 2 ** min(40, max(0, 23 - math.frexp(gain.abs().max().item())[1]))
        layer = IntegerNorm((gain * divisor).round().float(), (shift / unit).round(), divisor, limit)
        return self._add(node, layer, [source], unit, reach)

    def _synapse(self, layer: Any, weight_unit: float, unit: float) -> nn.Module:
        """Its scale for each channel is a whole number too. Its real weights stay, for fine-tuning."""
        weight, bias, growth = layer.weight, bias_of(layer), 0.99 * _GROWTH  # The sum that is limited may be rounded.
        layer, wanted = with_weights(layer, weight, bias if bias.any() else None), best_scale(weight, self.top)
        near = torch.stack([(wanted / weight_unit).floor(), (wanted / weight_unit).ceil()]).clamp(1, EXACT)
        step, limit = closest(weight, near * weight_unit, self.top), growth * weight.flatten(1).abs().sum(1).max()
        whole = Whole(weight, self.top, step, (step / weight_unit).round(), limit / weight_unit)
        register_parametrization(layer, "weight", whole)
        if layer.bias is not None:
            register_parametrization(layer, "bias", Whole(bias, int(growth * bias.abs().max() / unit), unit, 1, EXACT))
        return layer

    def _stateful(self, node: Node, source: _Twin) -> _Twin:
        unit, (decays, potentials, _, feedback) = source.unit, self.dynamics[node]
        values: dict[str, Any] = {name: (value * ONE).round().float() for name, value in decays.items()}
        if not potentials:
            return self._add(node, IntegerIntegrator(**values), [source], unit, unit * EXACT / 2)
        neuron: Any = getattr(node.layer, "neuron", node.layer)
        values |= {name: (value.double() / unit).round().float() for name, value in potentials.items()}
        values["width"] = values["threshold"].abs().clamp_min(1) if neuron.relative else torch.tensor(1 / unit)
        values |= {name: getattr(neuron, name) for name in ("reset", "surrogate", "detach_reset", "inclusive")}
        layer: Any = IntegerLIF(**values)
        layer.backend = neuron.backend
        layer = layer if feedback is None else Recurrent(layer, node.shape[0], self._synapse(feedback, unit, unit))
        return self._add(node, layer, [source], 1, 1)


def _reach(layer: Synapse, inputs: float) -> float:
    return _GROWTH * (inputs * layer.weight.flatten(1).abs().sum(1).max() + bias_of(layer).abs().max()).item()


def _sum_pool(node: Node) -> tuple[nn.Module, int]:
    """The layer that adds up what an average pool averages, and how many values that is."""
    layer: Any = node.layer
    windows = nodes.windows(layer, node.inputs[0].shape, node.shape)
    if not windows or getattr(layer, "ceil_mode", False) or (any(windows[2]) and not layer.count_include_pad):
        raise _refusal(node, "an average over windows of several sizes")
    kernel, stride, padding = map(tuple, windows)
    count = getattr(layer, "divisor_override", None) or math.prod(kernel)
    if len(kernel) > 1:
        return getattr(nn, f"AvgPool{len(kernel)}d")(kernel, stride, padding, divisor_override=1), count
    pool = nn.AvgPool2d((1, kernel[0]), (1, stride[0]), (0, padding[0]), divisor_override=1)  # AvgPool1d has none.
    return nn.Sequential(nn.Unflatten(2, (1, -1)), pool, nn.Flatten(2)), count


def _only_moves(node: Node) -> bool:
    """Whether it is a call of which each output is one of the inputs, or 0."""
    x = torch.rand(1, *node.inputs[0].shape)
    return isinstance(node.layer, Call) and bool((torch.isin(y := node.layer(x), x) | (y == 0)).all())
