"""What the neurons do: how often they fire, which never or always do, and a close look on a few samples."""

import itertools
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from snn import plot
from snn.analysis.counting import sum_rows
from snn.analysis.latency import bntt_scales
from snn.analysis.result import Result, table
from snn.analysis.running import LabelledBatches, add_by_step, is_static, laid_out
from snn.analysis.spikes import SpikeFinder, following, is_users, may_hide_neurons
from snn.errors import InputError
from snn.layers.introspection import evaluating
from snn.neurons.base import Neuron, neuron_layers, neuron_parameters
from snn.neurons.calls import Calls, module_name
from snn.neurons.recording import Trace, kind_of, record, spikes_in
from snn.plot.layers import some_neurons
from snn.plot.style import DARK, LIGHT, legend_below, name_rows, new_figure, paper_style, series_style, step_axis
from snn.seeds import fork_rng

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_RASTER_NEURONS = 24
_SAMPLES, _SNAPSHOT_NEURONS, _HISTOGRAM_VALUES, _WEIGHTS = 8, 64, 50_000, 10_000
_STEPS = 256  # Membranes come from the Python loop, which over a long sequence would outlast a short epoch.


@dataclass(frozen=True)
class LayerActivity:
    neurons: int
    firing_rate: float
    firing_rate_by_step: list[float]
    """Among the sequences that last so long."""
    silent: float
    """The share of neurons that fired at no step of any sample."""
    saturated: float
    """The share that fired at every step of every sample."""
    thresholds: list[float]
    """One, one for each channel, for each step or for both (step by step), or none."""
    raster: list[list[int]]
    """For some neurons, the step of each of their spikes on the first sample, counted from 1."""
    membranes: list[list[float]]
    """The same neurons' membrane potential before the reset, at each step. Empty for a layer without a membrane."""


@dataclass(frozen=True)
class Activity(Result):
    """An output of -1 is one spike, and one of 3 is three. In a layer that does not spike, any but 0 is one."""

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

    @paper_style()
    def figure(self) -> "Figure":
        """A model without BNTT, thresholds or membranes gets no panel for them."""
        layers = self.layers.items()
        membranes = {name: layer for name, layer in layers if layer.membranes}
        thresholds = {name: layer.thresholds for name, layer in layers if layer.thresholds}
        rows = 2 + sum(map(bool, (membranes, thresholds, self.bntt_scales))) // 2
        room = 0.08 * max(0, max(map(len, self.layers), default=0) - 20)  # for long names, in each column
        figure = new_figure(9 + 2 * room, room + rows * max(3.4, 1.5 + 0.17 * len(layers)))
        figure.set_layout_engine("constrained", h_pad=0.12, w_pad=0.12)
        panels = (figure.add_subplot(rows, 2, number) for number in itertools.count(1))

        title = f"Firing rate: {self.firing_rate:.1%} over {self.samples:,} samples"
        rates = {name: [100 * rate for rate in layer.firing_rate_by_step] for name, layer in layers}
        _heatmap(next(panels), title, rates, "Firing rate (%)", 1)
        _plot_idle(next(panels), self.layers)
        axes = plot.raster({name: _first_sample(layer) for name, layer in layers}, ax=next(panels))
        shown = max(len(layer.raster) for _, layer in layers)
        axes.set(title=f"Spikes on the first sample, {shown} neurons a layer", ylabel="")
        if membranes:
            _plot_membranes(next(panels), membranes)
        if thresholds:
            axes = next(panels)
            axes.set_prop_cycle(color=[DARK["color"]])
            plot.thresholds(thresholds, ax=axes).set_title("Thresholds")
            axes.grid(axis="y")
        if self.bntt_scales:
            _heatmap(next(panels), "BNTT's scales", self.bntt_scales, "Mean absolute scale", 2)
        return figure


def measure_activity(model: nn.Module, batches: LabelledBatches) -> Activity:
    """Measure each layer's firing rate, and its shares of silent (dead) and saturated neurons.

    ```
    firing rate = spikes / (neurons · time steps · samples)
    ```

    An output of the integer n is |n| spikes. In a layer with other outputs, such as a ReLU, any but 0 is one spike.

    Args:
        model: Any module with layers of neurons, which may be another library's, your own module or a function in a
            loop. It runs in eval mode, and is left unchanged.
        batches: ``(inputs, labels)`` pairs, with preprocessed inputs ``[B, ...]`` or sequences ``[T, B, ...]``. Padded
            sequences add their lengths ``[B]``.

    Returns:
        The overall ``firing_rate``, and under ``layers`` each layer's rates and thresholds, with a spike raster and
        membrane potential traces of the first sample. ``print``, ``figure()`` and ``save(stem)`` show them.

    Example:
        ```python
        model = snn.models.vgg9_bntt(width=0.125)
        batches = [(torch.rand(8, 3, 32, 32), torch.arange(8))]
        snn.analysis.measure_activity(model, batches).layers["neuron1"].firing_rate
        ```
    """
    layers = neuron_layers(model)
    counts: dict[str, Tensor] = {}  # [T, neurons]: the spikes
    running: dict[str, Tensor] = {}  # [T, 1]: the samples that have each step
    always: dict[str, Tensor] = {}  # [neurons]: whether it fired at every step
    done: dict[str, int] = {}  # the steps of this batch so far, of a layer that runs in pieces

    def count(name: str, layer: Neuron, kwargs: object, output: Tensor) -> None:
        if not output.amax().isfinite():
            raise InputError(f"The output of {name} is not finite: look for a NaN in the model's input or its weights.")
        add(name, spikes_in(output, kind_of(layer)))

    def add(name: str, spikes: Tensor) -> None:
        earlier = (0, 0, done.get(name, 0), 0)
        done[name] = done.get(name, 0) + len(spikes)
        by_step = torch.stack([sum_rows(step).flatten() for step in spikes]).long()
        counts[name] = add_by_step(counts.get(name), nn.functional.pad(by_step, earlier))
        batch = torch.full((len(spikes), 1), spikes.shape[1], device="cpu")
        running[name] = add_by_step(running.get(name), nn.functional.pad(batch, earlier))
        always[name] = (spikes.amin((0, 1)).flatten() > 0) & always.get(name, True)

    samples, trace, calls, finder = 0, None, Calls(), SpikeFinder(model, keep=True)
    firsts: dict[str, Tensor] = {}  # [T, 1, neurons]: the first sample's spikes, in the layers that are not snn's
    with evaluating(model):
        for inputs, _, first in laid_out(model, batches):
            trace, finder.samples_first = trace or trace_samples(model, inputs, 1, first), first
            done.clear()
            with ExitStack() as hooks, calls.one_pass():
                for name, layer in layers.items():
                    hooks.enter_context(calls.hook(name, layer, count))
                with following(finder) if may_hide_neurons(model) else nullcontext():
                    model(inputs)
            for name, fired in finder.found.items():
                add(name, spikes := fired.spikes.float().abs())
                firsts.setdefault(name, spikes[:, :1].clone())
            samples += inputs.shape[0 if first else 1]
    if trace is None or not counts:
        raise InputError("No layer of the model gives spikes, so there is no activity to measure.")
    firsts |= {name: spikes_in(x, kind_of(layers[module_name(name)])) for name, x in trace.spikes.items()}
    places = sum(int(running[name].sum()) * count.shape[1] for name, count in counts.items())
    rate = sum(int(count.sum()) for count in counts.values()) / places
    described = {}
    for name, total in counts.items():
        threshold = layers[module_name(name)].effective_threshold() if name in trace.spikes else None
        total, membranes = total.cpu(), trace.membranes.get(name)
        raster = sample_neurons(firsts[name], _RASTER_NEURONS)[:, 0].T
        described[name] = LayerActivity(
            neurons=total.shape[1],
            firing_rate=int(total.sum()) / (int(running[name].sum()) * total.shape[1]),
            firing_rate_by_step=(total.double() / running[name]).mean(1).tolist(),
            silent=total.eq(0).all(0).double().mean().item(),
            saturated=always[name].cpu().double().mean().item(),
            thresholds=[] if threshold is None else threshold.flatten().tolist(),
            raster=[(torch.repeat_interleave(row.long()) + 1).tolist() for row in raster],
            membranes=[] if membranes is None else sample_neurons(membranes, _RASTER_NEURONS)[:, 0].T.tolist(),
        )
    steps = max(map(len, counts.values()))
    return Activity(samples, rate, described, {name: row[:steps] for name, row in bntt_scales(model).items()})


def _heatmap(axes: "Axes", title: str, rows: dict[str, list[float]], label: str, digits: int) -> None:
    values = np.array(list(itertools.zip_longest(*rows.values(), fillvalue=np.nan))).T
    layers, steps = values.shape
    top = np.nanmax(values) or 1
    extent = (0.5, steps + 0.5, layers - 0.5, -0.5)
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=top, extent=extent, aspect="auto", interpolation="none")
    axes.figure.colorbar(image, axes.inset_axes((1.03, 0, 0.04, 1)), label=label)
    if steps <= 8:
        for (row, step), value in np.ma.ndenumerate(np.ma.masked_invalid(values)):
            colour = "white" if value > 0.6 * top else "black"
            axes.text(step + 1, row, f"{value:.{digits}f}", ha="center", va="center", size=7, color=colour)
    name_rows(axes, list(rows))
    step_axis(axes, steps)
    axes.set_title(title)


def _plot_idle(axes: "Axes", layers: dict[str, LayerActivity]) -> None:
    rows = np.arange(len(layers))
    silent, saturated = 100 * np.array([(layer.silent, layer.saturated) for layer in layers.values()]).T
    for offset, values, label, style in (
        (-0.2, silent, "Silent: never fire", DARK),
        (0.2, saturated, "Saturated: always fire", LIGHT),
    ):
        bars = axes.barh(rows + offset, values, 0.4, label=label, **style)
        if len(rows) <= 10:
            axes.bar_label(bars, fmt="%.2f", padding=2, size=7)
    limit = max(1, 1.15 * silent.max(), 1.15 * saturated.max())
    axes.set(title="Silent and saturated neurons", xlabel="Share of the layer's neurons (%)", xlim=(0, limit))
    name_rows(axes, list(layers))
    legend_below(axes)


def _first_sample(layer: LayerActivity) -> Tensor:
    """The raster as counts ``[T, neurons]``."""
    steps = len(layer.membranes[0] if layer.membranes else layer.firing_rate_by_step)
    return torch.tensor(np.array([np.bincount(np.array(row, int), minlength=steps + 1)[1:] for row in layer.raster]).T)


def _plot_membranes(axes: "Axes", layers: dict[str, LayerActivity]) -> None:
    """The first, the middle and the last layer each show one neuron: of those that fired, the least busy."""
    names, key = list(layers), "dot: spike"
    axes.set_prop_cycle(color=[series_style(index)["color"] for index in range(3)])
    for name in dict.fromkeys([names[0], names[len(names) // 2], names[-1]]):
        layer = layers[name]
        neuron = int(np.argmin([len(steps) or np.inf for steps in layer.raster]))
        threshold = layer.thresholds[0] if len(layer.thresholds) == 1 else None
        potentials, spikes = torch.tensor(layer.membranes).T, _first_sample(layer)
        plot.membrane(potentials, spikes=spikes, threshold=threshold, neurons=[neuron], label=name, ax=axes)
        key = key if threshold is None else "dot: spike, dashed: threshold"
    axes.set_title(f"One neuron's membrane potential\n({key})")
    legend_below(axes, 3)


def trace_samples(model: nn.Module, inputs: Tensor, samples: int, samples_first: bool = False) -> Trace:
    """Spikes and membranes for a batch's first samples, in eval mode. PyTorch's generator stays where it was."""
    with evaluating(model), fork_rng(inputs.device), record(model, membrane=True) as trace:
        model(inputs[:samples] if samples_first or is_static(model, inputs) else inputs[:, :samples])
    return trace


def sample_neurons(sequence: Tensor, count: int) -> Tensor:
    """``[T, B, count]``, on the CPU, of a layer's ``[T, B, ...]``: always the same neurons, in their order."""
    flat = sequence.reshape(*sequence.shape[:2], -1)
    return flat[..., some_neurons(flat.shape[2], count).to(flat.device)].float().cpu()


def snapshot(
    model: nn.Module, inputs: Tensor, lengths: Tensor | None = None, share: float = 1
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Signed counts of spikes ``[T, B, neurons]``, and values for histograms, by TensorBoard tag and on the CPU.

    Of long or padded sequences it has the first steps, which all share. Where memory is short, it takes only a
    ``share`` of its usual samples.
    """
    layers, samples = neuron_layers(model), max(1, int(_SAMPLES * share))
    # A user's own forward may count on the number of steps.
    built_in = not any(map(is_users, model.modules()))
    if not is_static(model, inputs) and built_in and all(layer.streams for layer in layers.values()):
        inputs = inputs[:_STEPS]
    finder = SpikeFinder(model, keep=True)
    with following(finder) if may_hide_neurons(model) else nullcontext():
        trace = trace_samples(model, inputs if lengths is None else inputs[: int(lengths[:samples].min())], samples)
    rasters, histograms = {}, _weights(model)
    for name, output in (trace.spikes | {name: fired.spikes.float() for name, fired in finder.found.items()}).items():
        spikes = spikes_in(output, kind_of(layers[module_name(name)])) if name in trace.spikes else output.abs()
        # A value that is not finite is for the trainer to report, with its cause.
        rasters[f"raster/{name}"] = sample_neurons(spikes.copysign(output), _SNAPSHOT_NEURONS).nan_to_num(0, 0, 0)
        histograms[f"neuron_firing_rate/{name}"] = spikes.float().mean((0, 1)).flatten().cpu()
    for name, membranes in trace.membranes.items():
        count = max(1, _HISTOGRAM_VALUES // membranes.shape[:2].numel())
        histograms[f"membrane/{name}"] = sample_neurons(membranes, count).flatten()
    for name, layer in layers.items():
        if (threshold := layer.effective_threshold()) is not None and threshold.numel() > 1:
            histograms[f"channel_threshold/{name}"] = threshold.detach().float().flatten().cpu()
    for name, by_layer in neuron_parameters(model).items():
        several = {layer: values.flatten().cpu() for layer, values in by_layer.items() if values.numel() > 1}
        histograms |= {f"channel_parameter/{name}/{layer}": values for layer, values in several.items()}
    # TensorBoard raises on a histogram with no finite value.
    finite = {tag: values[values.isfinite()] for tag, values in histograms.items()}
    return rasters, {tag: values for tag, values in finite.items() if len(values)}


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that have several values, but for the neurons' own. A fixed sample stands for a large one."""
    own = {each.parameter for layer in neuron_layers(model).values() for each in layer._logged_parameters().values()}
    found = {}
    for key, parameter in model.named_parameters():
        if parameter.numel() > 1 and parameter not in own:
            values = parameter.detach().flatten()
            if len(values) > _WEIGHTS:
                generator = torch.Generator().manual_seed(0)
                values = values[torch.randint(len(values), (_WEIGHTS,), generator=generator, device="cpu")]
            found[f"weight/{key}"] = (values.abs() if values.is_complex() else values).float().cpu()
    return found
