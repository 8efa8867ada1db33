"""Watching the layers of a model while it runs, without making the device wait."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from snn.analysis.spikes import count_spikes, is_spiking
from snn.layers.hooks import Observer
from snn.neurons.base import Neuron, neuron_layers
from snn.ops.rule import Fusion


@dataclass
class Readings:
    """What the neuron layers gave since the last ``clear``. The tensors stay on their device."""

    listening: bool = True
    counting: bool = True
    peaks: list[tuple[str, Tensor]] = field(default_factory=list)
    """In the order of the calls: a value that is finite only if the layer's whole output was."""
    counts: list[tuple[str, Tensor, int]] = field(default_factory=list)
    """While ``counting``: the spikes, and the places where there could have been one."""

    keeping: bool = False
    sums: list[tuple[Tensor, int]] = field(default_factory=list)
    """While ``keeping``: the same as ``counts``, but differentiable."""

    def clear(self) -> None:
        self.peaks, self.counts, self.sums = [], [], []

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

    def _see(self, name: str, layer: Neuron, args: object, kwargs: dict[str, Any], output: Tensor) -> None:
        if not self.listening:
            return
        window = kwargs.get("fusion", Fusion()).window
        if self.keeping:
            self.sums.append((window * output.sum(dtype=torch.float32), window * output.numel()))
        output, spiking = output.detach(), is_spiking(layer)
        # A NaN stays in a membrane, so the last step's spikes tell of all steps.
        self.peaks.append((name, (output[-1] if spiking else output.abs()).amax().float()))
        if self.counting:
            count = count_spikes(output * window if window > 1 else output) if spiking else output.count_nonzero()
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


def gradient_norms(model: nn.Module) -> dict[str, Tensor]:
    """The norm of each parameter's gradient, from the input to the output."""
    grads = {key: parameter.grad for key, parameter in model.named_parameters() if parameter.grad is not None}
    return dict(zip(grads, torch._foreach_norm(list(grads.values())), strict=True))


def by_layer(model: nn.Module, norms: dict[str, Tensor]) -> dict[str, float]:
    """The parameters' gradient ``norms`` joined by layer, and the thresholds, under TensorBoard's tags."""
    squares: dict[str, float] = defaultdict(float)
    for key, norm in norms.items():
        squares[_layer(key)] += float(norm) ** 2
    values = {f"gradient_norm/{name}": math.sqrt(square) for name, square in squares.items()}
    values |= {f"threshold/{name}": float(value.mean()) for name, value in thresholds(model).items()}
    return {tag: value for tag, value in values.items() if math.isfinite(value)}


def _layer(key: str) -> str:
    """``conv1`` for ``conv1.0.weight``, and ``neuron1`` for both its threshold and its norm's scale."""
    owner = key.rpartition(".")[0] or key
    return owner.removesuffix(".0").removesuffix(".norm").removesuffix(".function")
