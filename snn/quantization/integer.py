"""From a network's graph to its twin in whole numbers.

Each node's twin has a *unit*, the real value that 1 stands for, and a *reach*, which no real value of it can exceed
on any input. The unit is chosen so that the reach fits 24 bits. Only a neuron's state rests on samples, and saturates.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from snn.conversion.spiking import assemble
from snn.errors import InputError
from snn.graph import nodes
from snn.graph.linear import Call
from snn.graph.nodes import ChannelAffine, Graph, Merge, Node, as_affine, bias_of, is_affine, users, with_weights
from snn.graph.tracing import trace
from snn.layers.encoders import DeltaEncoder
from snn.layers.integrator import LeakyIntegrator
from snn.layers.introspection import has_hooks
from snn.layers.norms import Norm
from snn.layers.over_time import Dropout, OverTime
from snn.layers.passes import asking, watching
from snn.layers.state import has_state
from snn.layers.synapses import PlainSynapse, Synapse
from snn.models import Network
from snn.neurons.adaptive import ALIF, AdLIF, SEAdLIF, decay_of
from snn.neurons.base import Neuron
from snn.neurons.integer import IntegerLIF
from snn.neurons.lif import IF, LIF, PLIF, ConvertedIF, CubaLIF
from snn.neurons.recurrent import Recurrent
from snn.ops.codegen.integers import EXACT
from snn.ops.fixed_point import ONE
from snn.quantization.layers import IntegerInput, IntegerIntegrator, IntegerNetwork, IntegerNorm
from snn.quantization.weights import Whole, best_scale, closest

_BYTE = 127
_WIDEST_INPUT = 1024  # of a synapse. A larger one is scaled to a byte, or it would leave no bits for the weights.
_GROWTH = 2  # Fine-tuning may make a synapse's sums so much larger.
_HEADROOM = 8  # A state has half the range of a current, and so saturates at four times its largest value on samples.
_NEURONS = (IF, LIF, PLIF, CubaLIF, ALIF, AdLIF, SEAdLIF, ConvertedIF)


class _Twin(NamedTuple):
    node: Node
    unit: float
    reach: float


class _Dynamics(NamedTuple):
    """A neuron or a leaky readout in the terms of ``IntegerLIF``, on the input ``gain · x + shift``."""

    decays: dict[str, Tensor]
    potentials: dict[str, Tensor]
    gain: Any = 1.0
    shift: Any = 0.0


def integer_network(model: Network, inputs: Sequence[Tensor], top: int) -> IntegerNetwork:
    """``model`` is a copy in eval mode, in float32 and on the CPU, which this takes apart."""
    like = inputs[0].new_zeros(2, *model.input_shape)
    graph = trace(model, like)
    for node in graph[1:]:
        if has_hooks(node.layer) or (node.is_norm and not is_affine(node.layer)):
            raise _refusal(node, "a hook or a forward of its own")
        if isinstance(node.layer, Norm) and node.layer.distinct_steps is None:
            node.layer, node.is_norm = as_affine(node.layer, like), False
        elif isinstance(node.layer, Neuron):
            node.layer.norm = None  # It is a node of its own.
    nodes.fold(graph)
    builder = _Builder(graph, top, model.timesteps)
    for x in inputs:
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
    layer: Any = node.layer
    if type(layer) is LeakyIntegrator:
        leak = layer.effective_leak()
        return _Dynamics({"decay": leak}, {}, 1 - leak if layer.unit_gain else 1.0)
    if isinstance(layer, Recurrent):
        if not isinstance(layer.feedback, PlainSynapse) or getattr(layer.feedback, "padding_mode", "zeros") != "zeros":
            raise _refusal(node, f"feedback through {type(layer.feedback).__name__}")
        layer = layer.neuron
    if type(layer) not in _NEURONS or not layer._is_built_in() or "*" in layer._axes().values():
        raise _refusal(node, type(layer).__name__)
    step = layer.threshold.new_zeros(len(layer.threshold) if layer._threshold_by_step else 1, 1, *node.shape)
    own = {name: layer._table(name, axes, step, 0).tensor for name, axes in layer._axes().items()}
    threshold = own["threshold"]
    if layer._threshold_by_step:
        threshold = threshold.view(len(threshold), -1).expand(-1, node.shape[0])
    decays, potentials, gain = {"decay": own.get("leak")}, {"threshold": threshold}, 1.0
    if isinstance(layer, PLIF):
        gain = 1 - own["leak"]
    elif isinstance(layer, CubaLIF):
        decays["current_decay"] = step.new_tensor(layer.synaptic_leak)
    elif isinstance(layer, ALIF):
        decays["adaptation_decay"] = step.new_tensor(layer.adaptation_leak)
        potentials["jump"] = step.new_tensor(layer.adaptation)
    elif isinstance(layer, ConvertedIF):
        potentials["head_start"] = threshold / 2
    elif isinstance(layer, AdLIF | SEAdLIF):  # The adaptation is kept as it acts on the membrane, times 1 - alpha.
        if isinstance(layer, AdLIF):  # It reads the membrane before the reset, which is u + θ · s.
            alpha, beta, a, b = own["alpha"], own["beta"], own["a"], own["b"] + own["a"] * threshold
        else:
            alpha = decay_of(layer.tau_u_range, own["tau_u_fraction"])
            beta = decay_of(layer.tau_w_range, own["tau_w_fraction"])
            a, b = (own[name] * (1 - beta) * layer.adaptation_gain for name in "ab")
        decays = {"decay": alpha, "adaptation_decay": beta, "coupling": (1 - alpha) * a}
        potentials["jump"], gain = (1 - alpha) * b, (1 - alpha) * layer.input_gain
        if decays["coupling"].abs().max() > 1:
            raise _refusal(node, "an adaptation that gains more than the membrane potential in one step")
    return _Dynamics(decays, potentials, gain, own.get("bias", 0.0))


class _Builder:
    def __init__(self, graph: Graph, top: int, timesteps: int) -> None:
        self.graph, self.top, self.timesteps = graph, top, timesteps
        self.start = graph[1] if isinstance(graph[1].layer, DeltaEncoder) else graph[0]
        self.dynamics = {node: _dynamics(node) for node in graph if isinstance(node.layer, Neuron | LeakyIntegrator)}
        self.peaks = dict.fromkeys(graph, 0.0)  # Of a neuron, that of its membrane potential.
        self.whole_input = True
        self.built = [Node(graph[0].name, graph[0].layer, graph[0].shape)]

    def measure(self, x: Tensor) -> None:
        def note(node: Node, y: Tensor) -> Tensor:
            self.peaks[node] = max(y.abs().max().nan_to_num(math.inf, math.inf).item(), self.peaks[node])
            if self.peaks[node] == math.inf:
                raise InputError(f"{node.name} gives values that are not finite. Check the model's weights.")
            self.whole_input &= node is not self.start or torch.equal(y, y.round())
            return y

        def call(node: Node, *inputs: Tensor) -> Tensor:
            if isinstance(node.layer, nodes.Unknown):
                raise _refusal(node)
            if not has_state(node.layer):
                return note(node, node.layer(*(each.flatten(0, 1) for each in inputs)).unflatten(0, x.shape[:2]))
            with asking(**watching({node.layer: lambda membranes: note(node, membranes)})):
                return note(node, node.layer(*inputs))

        for _ in nodes.evaluate(self.graph, note(self.graph[0], x), call):
            pass

    def build(self) -> Graph:
        for node, (_, _, gain, shift) in self.dynamics.items():
            ones = torch.ones(node.shape[0])
            if isinstance(gain, Tensor) or isinstance(shift, Tensor):
                affine = ChannelAffine.of(ones * gain, ones * shift)
                node.inputs = [Node(f"{node.name}_gain", affine, node.shape, node.inputs)]
                self.graph.insert(self.graph.index(node), node.inputs[0])
            if isinstance(node.layer, Recurrent):
                feedback: Any = node.layer.feedback
                gain = ones * gain
                weight = feedback.weight * gain.view(-1, *[1] * (feedback.weight.dim() - 1))
                node.layer.feedback = with_weights(feedback, weight, bias_of(feedback) * gain)
        nodes.fold_backward(self.graph)
        twins = {self.start: self._input()}
        for node in self.graph[self.graph.index(self.start) + 1 :]:
            twins[node] = self._convert(node, *(twins[source] for source in node.inputs))
        last = twins[self.graph[-1]]
        scale = ChannelAffine.of(torch.full(last.node.shape[:1], last.unit))
        output = self._add(Node("output", scale, last.node.shape), OverTime(scale), [last], 1, 1)
        return nodes.leading_to(self.built, output.node)

    def _add(self, node: Node, layer: nn.Module, sources: Sequence[_Twin], unit: float, reach: float) -> _Twin:
        self.built.append(Node(node.name, layer, node.shape, [source.node for source in sources]))
        return _Twin(self.built[-1], unit, reach)

    def _input(self) -> _Twin:
        """Spikes and counts stay as they are."""
        given, peak = _Twin(self.built[0], 1, 1), self.peaks[self.start]
        if self.start is not self.graph[0]:
            given, peak = self._add(self.start, self.start.layer, [given], 1, 1), 1
        if peak == 0:
            raise InputError("batches holds only zeros: give inputs from the training set.")
        counts = self.whole_input and peak <= _BYTE
        layer = IntegerInput(1.0, min(_BYTE, 2 * int(peak))) if counts else IntegerInput(_BYTE / peak, _BYTE)
        node = Node("integers", layer, self.start.shape)
        return self._add(node, layer, [given], 1 / layer.scale, layer.limit / layer.scale)

    def _convert(self, node: Node, source: _Twin, *others: _Twin) -> _Twin:
        layer = node.layer
        if isinstance(layer, Synapse):
            if source.reach > _WIDEST_INPUT * source.unit:
                peak = self.peaks[node.inputs[0]] or source.reach
                source = self._in_units(source._replace(reach=peak), peak / _BYTE)
            reach = _reach(layer, source.reach)
            whole = self._synapse(layer, source, unit := self._unit(node, reach))
            return self._add(node, whole if has_state(whole) else OverTime(whole), [source], unit, reach)
        if node in self.dynamics:
            return self._stateful(node, self._in_units(source, self._state_unit(node, source.reach)))
        if isinstance(layer, ChannelAffine | Norm):
            scale, shift = _tables(layer)
            reach = (source.reach * scale.abs() + shift.abs()).max().item()
            return self._scaled(node, source, scale, shift, self._unit(node, reach), reach)
        if isinstance(layer, Merge):
            sources, reach = [source, *others], sum(each.reach for each in (source, *others))
            alike = all(each.unit == source.unit for each in others) and reach <= EXACT * source.unit
            unit = source.unit if alike else self._unit(node, reach)
            sources = [self._in_units(each, unit) for each in sources]
            return self._add(node, Merge(layer.side_by_side, axis=2), sources, unit, reach)
        if isinstance(layer, nodes.AveragePool):
            pool, count = _sum_pool(node)
            source = self._in_units(source, max(source.unit, count * source.reach / EXACT))
            return self._add(node, OverTime(*pool), [source], source.unit / count, source.reach)
        if type(layer) is not Dropout and (others or not _only_moves(node)):
            raise _refusal(node)
        return self._add(node, layer if has_state(layer) else OverTime(layer), [source], source.unit, source.reach)

    def _unit(self, node: Node, reach: float) -> float:
        """That of currents. It suits the neurons that take them, which then need no layer to rescale them."""
        wanted = [self._state_unit(user, reach) for user in users(self.graph, node) if user in self.dynamics]
        return max([reach / EXACT, *wanted]) or 1.0

    def _state_unit(self, node: Node, reach: float) -> float:
        reach += _reach(node.layer.feedback, 1) if isinstance(node.layer, Recurrent) else 0  # type: ignore[arg-type]
        sizes = [value.abs().max().item() for value in self.dynamics[node].potentials.values()]
        return max(reach, _HEADROOM * max([self.peaks[node], *sizes])) / EXACT or 1.0

    def _in_units(self, source: _Twin, unit: float) -> _Twin:
        if source.unit == unit:
            return source
        node, ones = (
            Node(f"{source.node.name}_units", nn.Identity(), source.node.shape),
            torch.ones(source.node.shape[0]),
        )
        return self._scaled(node, source, ones, 0 * ones, unit, source.reach)

    def _scaled(self, node: Node, source: _Twin, scale: Tensor, shift: Tensor, unit: float, reach: float) -> _Twin:
        gain = scale.double() * source.unit / unit
        divisor = 2 ** min(40, max(0, 23 - math.frexp(gain.abs().max().item())[1]))
        limit = int(reach / unit + 1e-6)
        layer = IntegerNorm((gain * divisor).round().float(), (shift / unit).round(), divisor, limit)
        return self._add(node, layer, [source], unit, reach)

    def _synapse(self, layer: Any, source: _Twin, unit: float) -> nn.Module:
        """Its scale for each channel is a whole number too. Its real weights stay, for fine-tuning."""
        weight, bias, one = layer.weight, bias_of(layer), unit / source.unit
        layer = with_weights(layer, weight, bias if bias.any() else None)
        wanted = best_scale(weight, self.top) / one
        step = closest(weight, torch.stack([wanted.floor(), wanted.ceil()]).clamp(1, EXACT) * one, self.top)
        rounding, growth = Whole(weight, self.top), 0.99 * _GROWTH  # The sum that is held to the limit may be rounded.
        rounding.step.copy_(step.view(rounding.shape))
        rounding.scale.copy_((step / one).round().view(rounding.shape))
        rounding.limit.fill_(growth * weight.flatten(1).abs().sum(1).max() / one)
        register_parametrization(layer, "weight", rounding)
        if layer.bias is not None:
            rounding = Whole(bias, math.floor(growth * bias.abs().max() / unit))
            rounding.step.fill_(unit)
            rounding.limit.fill_(EXACT)
            register_parametrization(layer, "bias", rounding)
        return layer

    def _stateful(self, node: Node, source: _Twin) -> _Twin:
        layer: Any = node.layer
        unit, (decays, potentials, *_) = source.unit, self.dynamics[node]
        values: dict[str, Any] = {name: (value * ONE).round() for name, value in decays.items()}
        if isinstance(layer, LeakyIntegrator):
            return self._add(node, IntegerIntegrator(**values), [source], unit, unit * EXACT / 2)
        neuron = getattr(layer, "neuron", layer)
        values |= {name: (value.double() / unit).round().float() for name, value in potentials.items()}
        values["width"] = values["threshold"].abs().clamp_min(1) if neuron.relative else torch.tensor(1 / unit)
        settings = {name: getattr(neuron, name) for name in ("reset", "surrogate", "detach_reset", "inclusive")}
        whole: Any = IntegerLIF(**values, **settings)
        whole.backend = neuron.backend
        if neuron is not layer:
            whole = Recurrent(whole, layer.channels, self._synapse(layer.feedback, _Twin(node, 1, 1), unit))
        return self._add(node, whole, [source], 1, 1)


def _reach(layer: Synapse, inputs: float) -> float:
    return _GROWTH * (inputs * layer.weight.flatten(1).abs().sum(1).max() + bias_of(layer).abs().max()).item()


def _tables(layer: ChannelAffine | Norm) -> tuple[Tensor, Tensor]:
    if isinstance(layer, ChannelAffine):
        return layer.scale, layer.shift
    steps = torch.zeros(layer.distinct_steps or 1, 1, layer.channels)
    return layer.coefficients(steps, "reference", None)[1]  # type: ignore[return-value]


def _sum_pool(node: Node) -> tuple[list[nn.Module], int]:
    """The layers that add up what an average pool averages, and how many values that is."""
    layer: Any = node.layer
    sizes = node.inputs[0].shape[1:]
    if isinstance(layer, nodes.AdaptiveAveragePool):
        kernel = stride = tuple(before // after for before, after in zip(sizes, node.shape[1:], strict=True))
        padding, even = (0,) * len(sizes), not any(map(int.__mod__, sizes, node.shape[1:]))
    else:
        given = (layer.kernel_size, layer.stride or layer.kernel_size, layer.padding)
        kernel, stride, padding = (tuple(torch.tensor(each).expand(len(sizes)).tolist()) for each in given)
        even = not layer.ceil_mode and (layer.count_include_pad or not any(padding))
    if not even:
        raise _refusal(node, "an average over windows of several sizes")
    count = getattr(layer, "divisor_override", None) or math.prod(kernel)
    if len(sizes) > 1:
        return [getattr(nn, f"AvgPool{len(sizes)}d")(kernel, stride, padding, divisor_override=1)], count
    pool = nn.AvgPool2d((1, *kernel), (1, *stride), (0, *padding), divisor_override=1)  # That of lines has no divisor.
    return [nn.Unflatten(2, (1, -1)), pool, nn.Flatten(2)], count


def _only_moves(node: Node) -> bool:
    """Whether each output is one of the inputs, or 0."""
    if not isinstance(node.layer, Call):
        return isinstance(node.layer, nodes.MaxPool | nn.Flatten)
    x = torch.rand(1, *node.inputs[0].shape)
    return bool((torch.isin(y := node.layer(x), x) | (y == 0)).all())
