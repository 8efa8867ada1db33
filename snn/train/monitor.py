"""Watching the layers of a model while it runs, without making the device wait."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from snn.analysis.counting import count_spikes
from snn.errors import InputError
from snn.layers.introspection import Counting, Observer
from snn.layers.padding import masked, valid_steps
from snn.layers.passes import is_recomputing
from snn.neurons.base import Activation, Neuron, neuron_layers, neuron_parameters
from snn.neurons.calls import Calls
from snn.neurons.recording import Kind, kind_of, spikes_in

Scalar = Tensor | float


@dataclass
class Readings:
    """What the neuron layers gave. A GPU's values stay on it."""

    listening: bool = True
    counting: bool = True
    peaks: list[tuple[str, Scalar]] = field(default_factory=list)
    """In the order of the calls: a value that is finite only if the layer's whole output was."""
    counts: list[tuple[str, Scalar, Scalar, Scalar]] = field(default_factory=list)
    """While ``counting``: the spikes, the places where there could have been one, and those that had one or more."""

    keeping: bool = False
    sums: list[tuple[Tensor, int | Tensor]] = field(default_factory=list)
    """While ``keeping``: the spikes and the places, but differentiable."""

    calls: Calls = field(default_factory=Calls)
    _valid: Tensor | None = None

    def expect(self, inputs: Tensor, lengths: Tensor | None) -> None:
        """Before a batch: its padding has no spikes, and no places for one."""
        self._valid = None if lengths is None else valid_steps(lengths, len(inputs))
        self.calls.begin()

    def firing_rate(self) -> Tensor:
        """Spikes over neurons, steps and samples, for a loss."""
        if not self.sums:
            raise InputError(
                "loss.rate_penalty needs a layer of snn's neurons, such as snn.LIF or your own snn.StepNeuron, and the "
                "model called none. Use one, or leave out loss.rate_penalty."
            )
        spikes, places = zip(*self.sums, strict=True)
        total = sum(places)  # A piece of a batch may be all padding.
        return torch.stack(spikes).sum() / (total.clamp_min(1) if isinstance(total, Tensor) else total)

    def spike_counts(self) -> list[Counter[str]]:
        """The three ``counts``, each by layer. This waits for the device."""
        totals = [Counter[str]() for _ in range(3)]
        numbers = iter(fetch([number for _, *row in self.counts for number in row]))
        for name, *_ in self.counts:
            for total in totals:
                total[name] += int(next(numbers))
        return totals

    def _see(self, name: str, layer: Neuron, kwargs: dict[str, Any], output: Tensor) -> None:
        if not self.listening:
            return
        # A NaN stays in a membrane, so the last step's spikes tell of all steps. One launch for all layers would
        # keep their outputs until the last, which takes more memory than all that backward keeps.
        values = output.detach()
        self.peaks.append((name, kept(peak(values) if isinstance(layer, Activation) else values[-1].amax())))
        if not (self.keeping or self.counting):
            return
        window = kwargs["plan"].window if "plan" in kwargs else 1
        if "plan" in kwargs and kwargs["plan"].unpooled:
            with torch.no_grad():
                output = values = kwargs["plan"].unpooled[0]()
            window = 1
        kind: Kind = "binary" if window > 1 else kind_of(layer)  # Only spikes that need no magnitude are pooled.
        places: int | Tensor = window * output.numel()
        if self._valid is not None:
            output, places = masked(output, self._valid), window * output[0, 0].numel() * self._valid.sum()
            values = output.detach()
        if self.keeping:
            self.sums.append((window * spikes_in(output, kind).sum(dtype=torch.float32), places))
        if self.counting and not is_recomputing():
            spikes = spikes_in(values * window if window > 1 else values, kind)
            count = kept(count_spikes(spikes))
            # Of a window's integer spikes only the sum is known, which counts as spread over its places.
            several = kind_of(layer) == "integer" or kind == "spikes"
            fired = kept(count_spikes(spikes.clamp_max(window))) if several else count
            self.counts.append((name, count, kept(places), fired))


@contextmanager
def watch(model: nn.Module, readings: Readings) -> Iterator[Readings]:
    with ExitStack() as hooks:
        for name, layer in neuron_layers(model).items():
            hooks.enter_context(
                readings.calls.hook(name, layer, readings._see, Observer if readings.keeping else Counting)
            )
        yield readings


def peak(tensor: Tensor) -> Tensor:
    """The largest magnitude, which is finite only if all values are."""
    if tensor.is_cuda and tensor.is_floating_point():  # One launch, but on the CPU the slower way.
        return torch.linalg.vector_norm(tensor, torch.inf)
    return tensor.abs().amax()


def kept(scalar: Scalar) -> Scalar:
    """To be fetched later. On the CPU it is a number at once, since a small tensor that outlives the large ones around
    it keeps malloc from reusing their memory: tens of megabytes for each batch of an evaluation."""
    if isinstance(scalar, Tensor) and scalar.is_cpu and not torch.compiler.is_compiling():
        return cast(float, scalar.tolist())  # Unlike item(), it dispatches no operation.
    return scalar


def fetch(scalars: Sequence[Scalar]) -> list[Any]:
    """As Python's numbers, or arrays where there are several. This waits for the device, once for each type."""

    def fetched(same: list[Tensor]) -> Iterator[Any]:
        stacked = torch.stack(same)
        return iter(stacked.flatten().tolist() if same[0].numel() == 1 else stacked.cpu().double().numpy())

    by_type = defaultdict(list)
    for scalar in scalars:
        if isinstance(scalar, Tensor):
            by_type[scalar.dtype, scalar.shape, scalar.device].append(scalar)
    numbers = {key: fetched(same) for key, same in by_type.items()}
    return [next(numbers[s.dtype, s.shape, s.device]) if isinstance(s, Tensor) else s for s in scalars]


def first_not_finite(values: Sequence[tuple[str, Scalar]]) -> str | None:
    """The name of the first value that is NaN or infinite. This waits for the device."""
    numbers = fetch([value for _, value in values])
    return next((name for (name, _), number in zip(values, numbers, strict=True) if not math.isfinite(number)), None)


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def thresholds(model: nn.Module) -> dict[str, Tensor]:
    """The thresholds in effect, by layer."""
    values = {name: layer.effective_threshold() for name, layer in neuron_layers(model).items()}
    return {name: value.detach() for name, value in values.items() if value is not None}


def neuron_means(model: nn.Module) -> dict[str, float]:
    """Of thresholds and other parameters, under their tags in TensorBoard, which are also their columns in the CSV."""
    named = {"threshold": thresholds(model)} | {f"parameter/{name}": v for name, v in neuron_parameters(model).items()}
    tensors = {f"{name}/{layer}": value for name, layers in named.items() for layer, value in layers.items()}
    return dict(zip(tensors, fetch([tensor.mean() for tensor in tensors.values()]), strict=True))


def parameter_values(model: nn.Module) -> dict[str, dict[str, float | list[float]]]:
    """For ``results.json``, by name and layer: a number, a vector's list, or the mean of anything larger."""
    return {
        name: {layer: (v.squeeze() if v.squeeze().dim() < 2 else v.mean()).tolist() for layer, v in layers.items()}
        for name, layers in neuron_parameters(model).items()
    }


def by_layer(model: nn.Module, norms: dict[str, Tensor]) -> dict[str, float]:
    """The parameters' gradient ``norms`` joined by layer, and the neurons' values, under TensorBoard's tags."""
    squares: dict[str, float] = defaultdict(float)
    for key, norm in zip(norms, fetch(list(norms.values())), strict=True):
        # conv1 for conv1.0.weight, and neuron1 for both its threshold and its norm's scale.
        owner = key.rpartition(".")[0] or key
        owner = owner if owner == "body.0" else owner.removesuffix(".0")  # That is a user's first layer.
        squares[owner.removesuffix(".norm").removesuffix(".function")] += norm**2
    values = {f"gradient_norm/{name}": math.sqrt(square) for name, square in squares.items()}
    values |= neuron_means(model)
    return {tag: value for tag, value in values.items() if math.isfinite(value)}
