"""One step of a graph of layers, in C."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snn.errors import InputError
from snn.graph import nodes
from snn.graph.linear import Call
from snn.graph.nodes import AveragePool, ChannelAffine, Graph, MaxPool, Merge, Node, Unknown, Weighted
from snn.graph.tracing import trace
from snn.interop.c.code import Code, Value, identifier, place
from snn.layers.encoders import DeltaEncoder
from snn.layers.integrator import STEPS, LeakyIntegrator
from snn.layers.over_time import Dropout, OverTime
from snn.layers.state import has_state
from snn.layers.synapses import DelayedLinear, Transposed
from snn.neurons.base import Activation, Neuron
from snn.neurons.compiled import with_tensors
from snn.neurons.declared import INDEX
from snn.neurons.general import PixelLIF
from snn.neurons.recurrent import Recurrent
from snn.neurons.step import StepNeuron
from snn.ops.codegen import tracing
from snn.ops.rows import Plan
from snn.quantization.layers import IntegerInput, IntegerNorm
from snn.surrogate import spike

_ROWS = 256  # Of a matrix that is measured, at once.


def refusal(name: str, reason: str) -> InputError:
    return InputError(f"{name} cannot be written in C: {reason}. Export as onnx or pt2.")


class Layers:
    """What acts on each element alone stays an expression, until a loop needs its values."""

    def __init__(self, code: Code, max_steps: int | None) -> None:
        self.code, self.steps = code, max_steps or 1
        self.spikes: list[str] = []  # The field for each call of a neuron layer.
        self.starts: list[tuple[str, Tensor]] = []  # The states that do not begin at 0.
        self._live: dict[Node, Value] = {}

    def graph(self, graph: Graph, x: Value, prefix: str = "") -> Value:
        """A graph on vectors may get a feature map, and then acts at each pixel."""
        uses, sides = Counter(source for node in graph for source in node.inputs), x.shape[len(graph[0].shape) :]
        self._live[graph[0]] = x
        for node in graph[1:]:
            inputs, shape = [self._live[source] for source in node.inputs], node.shape + sides
            self._live[node] = y = self._layer(identifier(f"{prefix}_{node.name}"), node.layer, shape, *inputs)
            if uses[node] > 1 and y.text.startswith("("):  # Or else a chain of sums would keep all of its terms.
                self._live[node] = self._stored(shape, [(place(shape), y)])
            uses.subtract(node.inputs)
            self._live = {source: y for source, y in self._live.items() if source not in node.inputs or uses[source]}
        return self._live.pop(graph[-1])

    def _layer(self, name: str, layer: Any, shape: tuple[int, ...], *inputs: Value) -> Value:
        code, x = self.code, inputs[0]
        if isinstance(layer, nn.Identity | Dropout):
            return x
        if isinstance(layer, nn.Flatten | nn.Unflatten) or (isinstance(layer, Call) and layer.name == "torch.reshape"):
            return self._reshaped(x, shape)
        if isinstance(layer, Merge) and layer.side_by_side:
            starts = itertools.accumulate((part.shape[0] for part in inputs), initial=0)
            return self._stored(shape, [(f"{place(shape)} + {n}", y) for n, y in zip(starts, inputs, strict=False)])
        if isinstance(layer, Merge):
            return x._replace(text=f"({' + '.join(part.text for part in inputs)})")
        if isinstance(layer, ChannelAffine):
            return self._affine(name, Value(f"(float){x.text}", shape) if x.whole else x, layer.scale, layer.shift)
        if isinstance(layer, IntegerInput):
            scale, limit = code.constant(name, torch.tensor(layer.scale)), layer.limit
            return Value(f"((int32_t)fminf(fmaxf(rintf({x.text} * {scale}), -{limit}), {limit}))", shape, whole=True)
        if nodes.is_affine(layer) and not isinstance(layer, IntegerNorm):
            zeros = torch.zeros(layer.max_steps or layer.distinct_steps or 1, 1, layer.channels)
            return self._affine(name, x, *layer.coefficients(zeros, "reference", None)[1] or (None, None))
        if isinstance(layer, OverTime):  # A neuron's norm
            return self.graph(trace(nn.Sequential(*layer), torch.zeros(2, *shape)), x, name)
        if isinstance(layer, Unknown) and type(layer.caller).__module__ != nn.Tanh.__module__:  # No activation
            raise refusal(name, f"snn has no C for {layer.description}")
        layer = layer.caller if isinstance(layer, Unknown) else layer
        code.line("")
        code.line(f"/* {name}: {list(x.shape)} to {list(shape)} */")
        if isinstance(layer, IntegerNorm):
            return self._integer_norm(name, layer, x)
        if isinstance(layer, Weighted | DelayedLinear):
            return self._synapse(name, layer, x, shape)
        if isinstance(layer, AveragePool | MaxPool) and (pooled := self._pool(name, layer, x, shape)):
            return pooled
        if isinstance(layer, AveragePool | Call):
            return self._measured(name, layer, shape, inputs)
        return self._neurons(name, layer, x) if isinstance(layer, Neuron) else self._elementwise(name, layer, x)

    def _buffer(self, shape: tuple[int, ...], whole: bool, start: str = "") -> tuple[str, Value]:
        """The first scratch array that no value reads any longer."""
        names = (f"{'whole' if whole else 'work'}{number}" for number in itertools.count())
        name = next(name for name in names if all(f"->{name}[" not in y.text for y in self._live.values()))
        y, count = Value(f"state->{name}[{place(shape)}]", shape, whole), math.prod(shape)
        self.code.fields[name] = y.type, max(count, self.code.fields.get(name, ("", 0))[1])
        if start:
            with self.code.loop("i", count):
                self.code.line(f"state->{name}[i] = {start};")
        return f"state->{name}", y

    def _stored(self, shape: tuple[int, ...], parts: Sequence[tuple[str, Value]]) -> Value:
        """Each part goes to the index that comes with it."""
        array, y = self._buffer(shape, parts[0][1].whole)
        for index, part in parts:
            with self.code.each(part.shape):
                self.code.line(f"{array}[{index}] = {part.text};")
        return y

    def _reshaped(self, x: Value, shape: tuple[int, ...]) -> Value:
        if x.shape[0] == shape[0]:
            return x._replace(shape=shape)
        flat, pixels = place(x.shape, channels_last=False), math.prod(shape[1:])
        index = flat if pixels == 1 else f"({flat}) % {pixels} * {shape[0]} + ({flat}) / {pixels}"
        return self._stored(shape, [(index, x)])

    def _affine(self, name: str, x: Value, scale: Tensor | None, shift: Tensor | None) -> Value:
        text = x.text
        if scale is not None and (scale != 1).any():
            text += f" * {self.code.constant(f'{name}_scale', scale.float(), x.whole)}"
        if shift is not None and shift.any():
            text += f" + {self.code.constant(f'{name}_bias', shift.float(), x.whole)}"
        return x if text == x.text else x._replace(text=f"({text})")

    def _integer_norm(self, name: str, norm: IntegerNorm, x: Value) -> Value:
        code, (_, y), limit = self.code, self._buffer(x.shape, whole=True), int(norm.limit)
        gain, bias = (code.constant(f"{name}_{key}", getattr(norm, key), whole=True) for key in ("gain", "bias"))
        with code.each(x.shape):
            code.line(f"const int64_t y = (int64_t){x.text} * {gain} / {int(norm.divisor)} + {bias};")
            code.line(f"{y.text} = (int32_t)(y < -{limit} ? -{limit} : y > {limit} ? {limit} : y);")
        return y

    def _events(self, x: Value, skips: bool = True) -> ExitStack:
        """A loop over the elements, as ``x``, which ``skips`` the zeros."""
        (loop := ExitStack()).enter_context(self.code.each(x.shape))
        self.code.line(f"const {x.type} x = {x.text};")
        if skips:
            self.code.line("if (x == 0) continue;")
        return loop

    def _synapse(self, name: str, layer: Any, x: Value, shape: tuple[int, ...]) -> Value:
        code, groups, kernel = self.code, getattr(layer, "groups", 1), layer.weight.shape[2:]
        reach = shape[0] // groups
        if isinstance(layer, Transposed):  # Its outputs, which have the scales, are not on the first axis.
            rows, scale = layer.weight.movedim(1, -1), None
        else:
            weight, scale = _stored_weight(layer.weight)
            rows = weight.unflatten(0, (groups, -1)).movedim(1, -1)
        if x.whole and scale is None:
            raise refusal(name, "its weights are not small integers")
        weights, row, target = code.table(f"{name}_weight", rows), "c", ["o"]
        target += [f"c / {x.shape[0] // groups} * {reach}"] * (groups > 1)
        if isinstance(layer, DelayedLinear):  # Each row sums what is due after so many more steps.
            array, later = code.field(f"{name}_pending", x.type, (layer.max_delay + 1) * reach), layer.max_delay * reach
            code.line(f"memmove({array}, {array} + {reach}, {later} * sizeof({x.type}));")
            code.line(f"memset({array} + {later}, 0, {reach} * sizeof({x.type}));")
            target.append(f"{code.table(f'{name}_delay', layer.rounded_delays().long().T)}[c * {reach} + o] * {reach}")
            y = Value(f"{array}[c]", shape, x.whole)
        else:
            array, y = self._buffer(shape, x.whole, start="0")
        with self._events(x) as loops:
            if kernel:
                target.append(f"{self._window(loops, layer, kernel, x.shape, shape)} * {shape[0]}")
            elif math.prod(shape[1:]) > 1:
                target.append(f"p * {reach}")
            for axis, size in enumerate(kernel):
                row = f"({row} * {size} + k{axis})"
            with code.loop("o", reach):
                code.line(f"{array}[{' + '.join(reversed(target))}] += x * {weights}[{row} * {reach} + o];")
        return self._affine(name, y, scale, layer.bias)

    def _window(
        self, loops: ExitStack, layer: Any, kernel: Sequence[int], before: tuple[int, ...], after: tuple[int, ...]
    ) -> str:
        """Open a loop over the taps of ``layer`` that reach an output from ``p``, and return that output's pixel."""
        given = (getattr(layer, "stride", None) or kernel, getattr(layer, "padding", 0), getattr(layer, "dilation", 1))
        pixel = ""
        for axis, size in enumerate(kernel):
            stride, padding, dilation = (_per_axis(value, len(kernel))[axis] for value in given)
            padding = {"valid": 0, "same": dilation * (size - 1) // 2}.get(padding, padding)
            own = f"p / {math.prod(before[axis + 2 :])} % {before[axis + 1]}" if math.prod(before[1:]) > 1 else "0"
            at, side = f"q{axis}", after[axis + 1]
            if isinstance(layer, Transposed):
                position, stride = f"{own} * {stride} - {padding} + k{axis} * {dilation}", 1
            else:
                position = f"{own} + {padding} - k{axis} * {dilation}"
            loops.enter_context(self.code.loop(f"k{axis}", size))
            self.code.line(f"const int32_t {at} = {position};")
            self.code.line(f"if ({at} < 0 || {at} >= {side * stride} || {at} % {stride}) continue;")
            pixel = f"({pixel} * {side} + {at} / {stride})" if axis else f"{at} / {stride}"
        return pixel

    def _pool(self, name: str, layer: Any, x: Value, shape: tuple[int, ...]) -> Value | None:
        """``None`` for an average or an adaptive pool whose windows differ."""
        code, adaptive, largest = self.code, not hasattr(layer, "kernel_size"), isinstance(layer, MaxPool)
        cut = not adaptive and not largest and (layer.ceil_mode or not layer.count_include_pad)
        if cut or (windows := nodes.windows(layer, x.shape, shape)) is None:
            return None
        kernel = windows[0]
        array, y = self._buffer(shape, x.whole, start=("INT32_MIN" if x.whole else "-INFINITY") if largest else "0")
        with self._events(x, skips=not largest) as loops:
            everywhere = adaptive and math.prod(shape[1:]) == 1
            pixel = "0" if everywhere else self._window(loops, layer, kernel, x.shape, shape)
            code.line(f"{x.type} *const y = &{array}[{pixel} * {shape[0]} + c];")
            code.line(f"if (x > *y{'' if x.whole else ' || isnan(x)'}) *y = x;" if largest else "*y += x;")
        divisor = 1 if largest else getattr(layer, "divisor_override", None) or math.prod(kernel)
        return y if divisor == 1 else y._replace(text=f"({y.text} / {divisor}.0f)")

    def _measured(self, name: str, layer: nn.Module, shape: tuple[int, ...], inputs: Sequence[Value]) -> Value:
        """Any linear layer, as the list of what each input adds to the output. Channels share one, if they can."""

        def outputs(flat: Tensor) -> Tensor:
            parts = zip(flat.float().split(sizes, 1), inputs, strict=True)
            maps = (part.view(len(flat), *x.shape[1:], -1).movedim(-1, 1).contiguous() for part, x in parts)
            return layer(*maps).movedim(1, -1).flatten(1)

        sharing = shape[0] if len(inputs) == 1 and _treats_channels_alike(layer, inputs[0].shape) else 1
        code, sizes, whole = self.code, [math.prod(x.shape) // sharing for x in inputs], inputs[0].whole
        bias, (array, y) = outputs(torch.zeros(1, sum(sizes))), self._buffer(shape, whole, start="0")
        units = (F.one_hot(ones, sum(sizes)) for ones in torch.arange(sum(sizes)).split(_ROWS))
        matrix = torch.cat([(outputs(unit) - bias).to_sparse() for unit in units]).coalesce()
        sources, targets = matrix.indices()
        firsts = code.table(f"{name}_first", torch.searchsorted(sources, torch.arange(sum(sizes) + 1)))
        target = f"{code.table(f'{name}_target', targets)}[k]" + f" * {sharing} + c" * (sharing > 1)
        weight = code.constant(f"{name}_weight", matrix.values()[:, None], whole, row="k")
        for start, x in zip(itertools.accumulate(sizes, initial=0), inputs, strict=False):
            source = f"({place(x.shape)}) / {sharing} + {start}"
            with self._events(x), code.loop("k", f"{firsts}[{source} + 1]", f"{firsts}[{source}]"):
                code.line(f"{array}[{target}] += x * {weight};")
        shift = code.constant(f"{name}_bias", bias.view(-1, shape[0] // sharing), whole, row="p")
        return y._replace(text=f"({y.text} + {shift})")

    def _neurons(self, name: str, layer: Neuron, x: Value) -> Value:
        neuron = layer.neuron if isinstance(layer, Recurrent) else layer
        if not isinstance(neuron, StepNeuron | Activation):
            raise refusal(name, f"{type(neuron).__name__} is no snn.StepNeuron, which goes step by step")
        if isinstance(neuron, PixelLIF):
            raise refusal(name, "its neurons have values for each pixel, where C takes one for each channel")
        code, zeros = self.code, torch.zeros(1, 2, *x.shape)
        small = x.whole and neuron.spike_range == (0, 1)
        array = code.field(f"{name}_spikes", "uint8_t" if small else x.type, math.prod(x.shape))
        spikes = x._replace(text=f"{array}[{place(x.shape)}]")
        self.spikes.append(array.removeprefix("state->"))
        if isinstance(neuron, Activation):
            return self._elementwise(name, neuron.function, x, spikes)
        if isinstance(layer, Recurrent):
            shape = x.shape[:1] if hasattr(layer.feedback, "in_features") else x.shape
            fed = self.graph(trace(layer.feedback, torch.zeros(2, *shape)), spikes, f"{name}_feedback")
            x = x._replace(text=f"{x.text} + {fed.text}")
        traced, axes = _usable(name, neuron._trace_for(zeros)), neuron._axes()
        tables = {key: neuron._table(key, axes[key], torch.zeros(self.steps), 0) for key in axes}
        tables |= neuron._other_tables(Plan(traced=traced), zeros)
        values: dict[str, Any] = {key: t[:, None] if own == "T" else t for key, (t, own) in tables.items()}
        initial, *others = (neuron._first_state(zeros + level, None, None) for level in (0, 1, 1e30, -1e30))
        if not all(all(map(torch.equal, initial, other)) for other in others):
            raise refusal(name, "its initial state depends on the input, or on chance")
        return self._step(name, traced, values | {INDEX: f"({x.type})t"}, x, [v[0] for v in initial], spikes)

    def _elementwise(self, name: str, layer: Any, x: Value, y: Value | None = None) -> Value:
        """What the compiler can trace, though it is no neuron."""
        values = {"leak": layer.effective_leak()} if isinstance(layer, LeakyIntegrator) else {}
        variables = int(isinstance(layer, LeakyIntegrator | DeltaEncoder))
        if has_state(layer) and not variables:
            raise refusal(name, f"snn cannot follow the state of {type(layer).__name__}")

        def step(inputs: tracing.Inputs, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
            def attribute(path: str, tensor: Tensor) -> Tensor:
                values[path] = tensor.flatten()
                return inputs.attribute(path, tensor)

            if isinstance(layer, LeakyIntegrator):
                return STEPS[layer.kind](inputs.x, state, inputs.tables({"leak": ""}))[::2]
            if isinstance(layer, DeltaEncoder):
                change = (inputs.x - state[0]) / layer.threshold
                return spike(change - 1) - spike(-change - 1), (inputs.x,)
            return with_tensors(layer, attribute)(inputs.x.clone()), ()

        traced = tracing.trace(step, type(layer).__name__, (2, *x.shape), torch.float32, variables, False)
        y = y or self._buffer(x.shape, x.whole)[1]
        return self._step(name, _usable(name, traced), values, x, [torch.zeros(x.shape)] * variables, y)

    def _step(
        self, name: str, traced: tracing.Traced, values: dict[str, Any], x: Value, initial: Sequence[Tensor], y: Value
    ) -> Value:
        code, state = self.code, []
        for number, start in enumerate(initial):
            array = code.field(f"{name}_state{number if initial[1:] else ''}", x.type, start.numel())
            state.append(f"{array}[{place(x.shape)}]")
            self.starts += [(state[-1], start)] * bool(start.any())
        with code.each(x.shape):
            code.line(f"{y.text} = {code.program(name, traced, values, x, state)};")
        return y


def _stored_weight(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """Bytes and a scale for each output, if those give it back. A few floats may come near them by chance."""
    found = nodes.small_integers(weight)
    exact = found and torch.allclose(found[0].flatten(1) * found[1][:, None], weight.flatten(1).double(), 1e-6, 0)
    return found if found and exact else (weight, None)


def _treats_channels_alike(layer: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether it does to each channel what it would do to a sample that has only that one."""
    try:
        together, apart = layer(x := torch.randn(1, *shape)), layer(x.transpose(0, 1)).transpose(0, 1)
    except (RuntimeError, ValueError, IndexError):
        return False
    return together.shape == apart.shape and bool((together - apart).norm() <= 1e-6 * together.norm())


def _usable(name: str, traced: tracing.Traced) -> tracing.Traced:
    if traced.obstacle or traced.draws:
        raise refusal(name, traced.obstacle or "it draws random numbers in eval mode, which no check could follow")
    return traced


def _per_axis(value: Any, axes: int) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * axes if len(values) == 1 else values
