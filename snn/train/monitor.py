"""Watching the layers of a model while it runs, without making the device wait."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from snn.analysis.spikes import count_spikes
from snn.layers.hooks import Observer
from snn.neurons.base import Neuron, neuron_layers, neuron_parameters
from snn.neurons.firing import Kind, kind_of, spikes_in
from snn.ops.plan import Plan


@dataclass
class Readings:
    """What the neuron layers gave since the last ``clear``. The tensors stay on their device."""

    listening: bool = True
    counting: bool = True
    peaks: list[tuple[str, Tensor]] = field(default_factory=list)
    """In the order of the calls: a value that is finite only if the layer's whole output was."""
    counts: list[tuple[str, Tensor, int]] = field(default_factory=list)
    """While ``counting``: the spikes, and the places where there could have been one."""
    fired: list[tuple[str, Tensor]] = field(default_factory=list)
    """For each of the ``counts``: the places that had a spike, or several."""

    keeping: bool = False
    sums: list[tuple[Tensor, int]] = field(default_factory=list)
    """While ``keeping``: the same as ``counts``, but differentiable."""

    def clear(self) -> None:
        self.peaks, self.counts, self.fired, self.sums = [], [], [], []

    def firing_rate(self) -> Tensor:
        """Spikes over neurons, steps and samples, for a loss."""
        spikes, places = zip(*self.sums, strict=True)
        return torch.stack(spikes).sum() / sum(places)

    def spike_counts(self) -> tuple[Counter[str], Counter[str]]:
        """The spikes and the places, by layer. This waits for the device."""
        spikes, places = Counter[str](), Counter[str]()
        for name, count, size in self.counts:
            spikes[name] += int(count)
            places[name] += size
        return spikes, places

    def firing_shares(self) -> dict[str, float]:
        """By layer, the share of the places that had a spike. This waits for the device."""
        fired = Counter[str]()
        for name, count in self.fired:
            fired[name] += int(count)
        return {name: fired[name] / size for name, size in self.spike_counts()[1].items()}

    def _see(self, name: str, layer: Neuron, args: object, kwargs: dict[str, Any], output: Tensor) -> None:
        if not self.listening:
            return
        window = kwargs.get("plan", Plan()).window
        kind: Kind = "binary" if window > 1 else kind_of(layer)  # Only binary layers pool.
        if self.keeping:
            self.sums.append((window * spikes_in(output, kind).sum(dtype=torch.float32), window * output.numel()))
        output = output.detach()
        # A NaN stays in a membrane, so the last step's spikes tell of all steps.
        self.peaks.append((name, (output.abs() if kind == "activations" else output[-1]).amax().float()))
        if self.counting:
            spikes = spikes_in(output * window if window > 1 else output, kind)
            count = count_spikes(spikes)
            self.fired.append((name, count_spikes(spikes.sign()) if kind in ("integer", "spikes") else count))
            self.counts.append((name, count, window * output.numel()))


@contextmanager
def watch(model: nn.Module, readings: Readings) -> Iterator[Readings]:
    with ExitStack() as hooks:
        for name, layer in neuron_layers(model).items():
            hooks.enter_context(layer.register_forward_hook(Observer(readings._see, name), with_kwargs=True))
        yield readings


def first_not_finite(values: list[tuple[str, Tensor]]) -> str | None:
    """The name of the first value that is NaN or infinite. This waits for the device."""
    finite = torch.stack([value for _, value in values]).isfinite().tolist() if values else []
    return next((name for (name, _), good in zip(values, finite, strict=True) if not good), None)


def thresholds(model: nn.Module) -> dict[str, Tensor]:
    """The thresholds in effect, by layer."""
    values = {name: layer.effective_threshold() for name, layer in neuron_layers(model).items()}
    return {name: value.detach() for name, value in values.items() if value is not None}


def threshold_means(model: nn.Module) -> dict[str, float]:
    """Under their tags in TensorBoard, which are also their columns in the CSV."""
    return {f"threshold/{layer}": float(value.mean()) for layer, value in thresholds(model).items()}


def parameter_means(model: nn.Module) -> dict[str, float]:
    """The same for the neurons' other parameters."""
    parameters = neuron_parameters(model).items()
    return {f"parameter/{name}/{layer}": float(v.mean()) for name, layers in parameters for layer, v in layers.items()}


def parameter_values(model: nn.Module) -> dict[str, dict[str, float | list[float]]]:
    """For ``results.json``, by name and layer: a number, a vector's list, or the mean of anything larger."""

    def plain(value: Tensor) -> float | list[float]:
        return (value if value.dim() < 2 else value.mean()).tolist()

    parameters = neuron_parameters(model).items()
    return {name: {layer: plain(v.squeeze()) for layer, v in layers.items()} for name, layers in parameters}


def gradient_norms(model: nn.Module) -> dict[str, Tensor]:
    """The norm of each parameter's gradient, from the input to the output."""
    grads = {key: parameter.grad for key, parameter in model.named_parameters() if parameter.grad is not None}
    return dict(zip(grads, torch._foreach_norm(list(grads.values())), strict=True))


def by_layer(model: nn.Module, norms: dict[str, Tensor]) -> dict[str, float]:
    """The parameters' gradient ``norms`` joined by layer, and the neurons' values, under TensorBoard's tags."""
    squares: dict[str, float] = defaultdict(float)
    for key, norm in norms.items():
        squares[_layer(key)] += float(norm) ** 2
    values = {f"gradient_norm/{name}": math.sqrt(square) for name, square in squares.items()}
    values |= threshold_means(model) | parameter_means(model)
    return {tag: value for tag, value in values.items() if math.isfinite(value)}


def _layer(key: str) -> str:
    """``conv1`` for ``conv1.0.weight``, and ``neuron1`` for both its threshold and its norm's scale."""
    owner = key.rpartition(".")[0] or key
    return owner.removesuffix(".0").removesuffix(".norm").removesuffix(".function")
