"""What the neurons do: how often they fire, and which never or always do."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from snn.analysis.exits import bntt_scales
from snn.analysis.result import Result, table
from snn.analysis.running import LabelledBatches, add_by_step, evaluating, on_device
from snn.analysis.snapshot import some_neurons, trace_samples
from snn.analysis.spikes import sum_rows
from snn.errors import InputError
from snn.neurons.base import Neuron, neuron_layers
from snn.neurons.recording import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RASTER_NEURONS = 24


@dataclass(frozen=True)
class LayerActivity:
    neurons: int
    firing_rate: float
    firing_rate_by_step: list[float]
    silent: float
    """The share of neurons that fired at no step of any sample."""
    saturated: float
    """The share that fired at every step of every sample."""
    thresholds: list[float]
    """One, one for each channel (in a PSN, for each step), or none."""
    raster: list[list[int]]
    """For some neurons, the steps at which they fired on the first sample, counted from 1."""
    membranes: list[list[float]]
    """The same neurons' charge before the reset, at each step. Empty for a layer without a membrane."""


@dataclass(frozen=True)
class Activity(Result):
    """For a layer that does not spike, an output other than zero counts as a spike."""

    firing_rate: float
    layers: dict[str, LayerActivity]
    bntt_scales: dict[str, list[float]]
    """Each BNTT layer's mean absolute scale at each step."""

    def __str__(self) -> str:
        rows = [
            (name, f"{layer.neurons:,}", *(f"{x:.2%}" for x in (layer.firing_rate, layer.silent, layer.saturated)))
            for name, layer in self.layers.items()
        ]
        return "Activity:\n" + table(("layer", "neurons", "firing rate", "silent", "saturated"), *rows)

    def figure(self) -> "Figure":
        from snn.analysis.activity_figure import activity_figure

        return activity_figure(self)


def measure_activity(model: nn.Module, batches: LabelledBatches) -> Activity:
    """Firing rates, and silent and saturated neurons, over all samples. Rasters and membranes show the first one."""
    layers = neuron_layers(model)
    if not layers:
        raise InputError("The model has no neuron layer, such as snn.LIF, so there is no activity to measure.")
    counts: dict[str, Tensor] = {}

    def count(name: str, layer: Neuron, args: object, output: Tensor) -> None:
        fired = output.ne(0).to(output.dtype)
        by_step = torch.stack([sum_rows(step).flatten() for step in fired]).long()
        counts[name] = add_by_step(counts.get(name), by_step)

    samples, trace = 0, None
    with evaluating(model):
        for inputs, labels in on_device(model, batches):
            trace = trace or trace_samples(model, inputs, 1)
            with ExitStack() as hooks:
                for name, layer in layers.items():
                    hooks.enter_context(layer.register_forward_hook(partial(count, name)))
                model(inputs)
            samples += len(labels)
    assert trace is not None
    rate = sum(int(count.sum()) for count in counts.values()) / (samples * sum(map(torch.numel, counts.values())))
    described = {name: _describe(name, layers[name], count.cpu(), samples, trace) for name, count in counts.items()}
    steps = max(map(len, counts.values()))
    return Activity(samples, rate, described, {name: row[:steps] for name, row in bntt_scales(model).items()})


def _describe(name: str, layer: Neuron, counts: Tensor, samples: int, trace: Trace) -> LayerActivity:
    """``counts`` is ``[T, neurons]``: on how many samples each neuron fired."""
    rates = counts.double() / samples
    threshold, membranes = layer.effective_threshold(), trace.membranes.get(name)
    raster = some_neurons(trace.spikes[name], _RASTER_NEURONS)[:, 0].T
    return LayerActivity(
        neurons=counts.shape[1],
        firing_rate=rates.mean().item(),
        firing_rate_by_step=rates.mean(1).tolist(),
        silent=counts.eq(0).all(0).double().mean().item(),
        saturated=counts.eq(samples).all(0).double().mean().item(),
        thresholds=[] if threshold is None else threshold.flatten().tolist(),
        raster=[(row.nonzero().flatten() + 1).tolist() for row in raster],
        membranes=[] if membranes is None else some_neurons(membranes, _RASTER_NEURONS)[:, 0].T.tolist(),
    )
