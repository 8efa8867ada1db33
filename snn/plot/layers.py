"""Spikes, membrane potentials and thresholds of layers, from values on any device and of any type."""

import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from snn.errors import InputError
from snn.neurons.base import neuron_layers
from snn.neurons.recording import Trace
from snn.plot.style import integer_ticks, name_rows, step_axis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NEURONS, _NEURONS_A_LAYER, _LEGEND_ENTRIES = 100, 24, 6
_TRACES, _NAMED_TRACES, _MANY_STEPS = 3, 10, 200
_NAMED_LAYERS, _LEVEL_CHARACTERS = 20, 24
_POSITIVE, _NEGATIVE = np.array([0.0, 0.0, 0.0]), np.array([0.84, 0.37, 0.0])


def raster(
    spikes: Tensor | Mapping[str, Tensor],
    *,
    sample: int = 0,
    neurons: Iterable[int] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a spike raster: a row for each neuron, and a mark at each time step at which it fires.

    Steps count from 1, and neurons from 0. Larger integer spikes are darker and negative ones orange, with a legend.
    In a layer whose outputs are not all whole numbers, any output but 0 is one spike.

    Args:
        spikes: A layer's output ``[T, B, ...]``, or one sample's ``[T, neurons]``. A dict of them, such as
            ``trace.spikes`` from ``snn.record``, gives each layer a band.
        sample: The index into the batch.
        neurons: Indices into the flattened layer. By default all, or a fixed random 100 of a larger layer (24 in a
            band).
        ax: The axes to draw on. By default those of a new figure, ``ax.figure``, which pyplot does not manage.

    Returns:
        The axes.

    Example:
        ```python
        layer = snn.LIF()
        spikes = layer(0.4 * torch.rand(50, 1, 30))  # [T, B, neurons]
        snn.plot.raster(spikes).figure.savefig("raster.pdf")
        ```
    """
    if not isinstance(spikes, Mapping):
        counts, chosen, total = _counts("spikes", spikes, sample, neurons, _NEURONS)
        ax = axes_or_new(ax)
        ax.set(ylabel="Neuron" if len(chosen) == total else f"Neuron ({len(chosen):,} of {total:,})")
        ax.set_ylim(-0.5, len(chosen) - 0.5)
        integer_ticks(ax.yaxis)
        ax.yaxis.set_major_formatter(lambda row, _: str(chosen[int(row)]) if row in range(len(chosen)) else "")
        _draw(ax, [(counts, np.arange(len(chosen)), 1.0)])
        return ax
    if not spikes:
        raise InputError("spikes has no layer. Call the model inside the block of snn.record.")
    neurons = list(neurons) if isinstance(neurons, Iterable) else neurons  # An iterator would serve one layer.
    bands = []
    for row, (name, output) in enumerate(spikes.items()):
        counts, chosen, _ = _counts(f"spikes[{name!r}]", output, sample, neurons, _NEURONS_A_LAYER)
        pitch = 0.9 / len(chosen)
        bands.append((counts, row - 0.45 + pitch * (np.arange(len(chosen)) + 0.5), pitch))
    ax = axes_or_new(ax)
    for row in range(0, len(bands), 2):
        ax.axhspan(row - 0.5, row + 0.5, color="0.94", linewidth=0, zorder=0)
    name_rows(ax, list(spikes))
    ax.set_ylabel("Neurons, by layer")
    _draw(ax, bands)
    return ax


def _counts(name: str, spikes: Tensor, sample: int, neurons: Any, most: int) -> tuple[np.ndarray, list[int], int]:
    """The spikes ``[T, neurons]``, those neurons' indices, and the layer's size."""
    sequence = as_sequence(name, spikes)
    chosen = choose_neurons(sequence, neurons, most)
    values = select(sequence, sample, chosen)
    if not np.isfinite(values).all():
        raise InputError("spikes has values that are not finite: look for a NaN in the model's input or its weights.")
    return values if (values == values.round()).all() else np.sign(values), chosen, sequence[0, 0].numel()


def _draw(ax: "Axes", bands: list[tuple[np.ndarray, np.ndarray, float]]) -> None:
    """A band has counts ``[T, neurons]``, each neuron's height, and the distance between two."""
    step_axis(ax, max(len(counts) for counts, _, _ in bands))
    found = []
    for counts, heights, pitch in bands:
        steps, rows = counts.nonzero()
        found.append([counts[steps, rows], steps + 1, heights[rows] - 0.4 * pitch, heights[rows] + 0.4 * pitch])
    marks = np.hstack(found)
    # In points: a tick where rows are tall, and wider where they are thin, but within its step.
    step, row = 72 / ax.figure.dpi * np.divide(ax.bbox.size, np.abs(ax.viewLim.size))
    width = max(0.6, min(0.6 * step, max(1.5, 12 / row / min(pitch for _, _, pitch in bands))))
    levels, lines = np.unique(marks[0]), []
    for level in levels:  # One broken line draws many times as fast as a line for each spike.
        _, steps, starts, ends = marks[:, marks[0] == level]
        gaps = np.full(len(steps), np.nan)
        x, y = np.column_stack([steps, steps, gaps]).ravel(), np.column_stack([starts, ends, gaps]).ravel()
        full, paleness = _POSITIVE if level > 0 else _NEGATIVE, 0.8 * (1 - abs(level) / np.abs(levels).max())
        colour = tuple(full + paleness * (1 - full))
        # Snapped to pixels, a mark in a thin row could vanish.
        lines += ax.plot(x, y, "-", color=colour, linewidth=width, solid_capstyle="butt", snap=False)
    if set(levels) - {1}:
        shown = np.unique(np.linspace(0, len(lines) - 1, _LEGEND_ENTRIES).round().astype(int))[::-1]
        handles, labels = [lines[at] for at in shown], [f"{levels[at]:g}" for at in shown]
        ax.legend(handles, labels, title="Spikes", loc="upper left", bbox_to_anchor=(1, 1), handlelength=1)


def membrane(
    potentials: Tensor,
    *,
    spikes: Tensor | None = None,
    threshold: float | Tensor | None = None,
    sample: int = 0,
    neurons: Iterable[int] | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the membrane potential of some neurons against the time step, which counts from 1.

    Args:
        potentials: A layer's ``[T, B, C, ...]``, as in ``trace.membranes`` from ``snn.record(model, membrane=True)``,
            or one sample's ``[T, neurons]``.
        spikes: The layer's output, of the same shape. Each spike gets a dot.
        threshold: Drawn dashed. A number, or what ``layer.effective_threshold()`` gives: ``[C]``, ``[T]`` or
            ``[T, C]``. For an adaptive threshold, give a tensor of the shape of ``potentials``.
        sample: The index into the batch.
        neurons: Indices into the flattened layer. By default a fixed random three.
        label: A name for the legend, to tell apart several calls on the same axes.
        ax: The axes to draw on. By default those of a new figure, ``ax.figure``, which pyplot does not manage.

    Returns:
        The axes.

    Example:
        ```python
        model = snn.Sequential(snn.LIF(threshold=1.0))
        with snn.record(model, membrane=True) as trace:
            model(0.4 * torch.rand(50, 1, 30))  # [T, B, neurons]
        ax = snn.plot.membrane(trace.membranes["0"], spikes=trace.spikes["0"], threshold=1.0, neurons=[0, 1])
        ```
    """
    if isinstance(potentials, dict) and not potentials:
        raise InputError("potentials is empty. Record them with snn.record(model, membrane=True).")
    sequence = as_sequence("potentials", potentials)
    chosen = choose_neurons(sequence, neurons, _TRACES)
    traces = select(sequence, sample, chosen)
    if spikes is not None and (spikes := as_sequence("spikes", spikes)).shape != sequence.shape:
        shapes = f"spikes has the shape {list(spikes.shape)}, and potentials {list(sequence.shape)}"
        raise InputError(f"{shapes}: give both of the same layer and call.")
    fired = None if spikes is None else select(spikes, sample, chosen) != 0
    limits = None if threshold is None else select(_spread(threshold, sequence), sample, chosen)

    ax, steps = axes_or_new(ax), np.arange(1, len(traces) + 1)
    longest = max(len(steps), int(ax.get_xlim()[1]) if ax.lines else 0)
    shared = limits is not None and len(chosen) > 1 and bool((limits == limits[:, :1]).all())
    thin = {"linewidth": 0.6} if len(steps) > _MANY_STEPS else {}
    for column, neuron in enumerate(chosen):
        name = f"Neuron {neuron}" if label is None else label if len(chosen) == 1 else f"{label}, neuron {neuron}"
        # A line of one point would not show.
        (line,) = ax.plot(steps, traces[:, column], "-" if len(steps) > 1 else "_", label=name, **thin)  # type: ignore[arg-type]
        if fired is not None:
            at = fired[:, column]
            ax.plot(steps[at], traces[at, column], "o", color=line.get_color(), markersize=2.5 if thin else 4.5)
        if limits is not None and not (shared and column):
            edges, colour = np.arange(len(steps) + 1) + 0.5, "0.4" if shared else line.get_color()
            ax.stairs(limits[:, column], edges, baseline=None, color=colour, linestyle="--", linewidth=0.9)
    step_axis(ax, longest)
    ax.set_ylabel("Membrane potential")
    if len(chosen) <= _NAMED_TRACES:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), handlelength=1.5)
    return ax


def _spread(threshold: float | Tensor, sequence: Tensor) -> Tensor:
    """The threshold in the shape of the potentials. A layer may have those of more steps than it has run."""
    values, (steps, _, channels) = as_tensor("threshold", threshold), sequence.shape[:3]
    if values.shape == sequence.shape:
        return values
    shape = list(values.shape)
    if values.dim() == 1 and len(values) == channels == steps > 1:
        raise InputError(
            f"threshold has the shape {shape}, which fits both the steps and the channels. Give threshold[:, None] "
            "for steps, or threshold[None] for channels."
        )
    if values.dim() < 2:
        values = values.reshape(1, -1) if values.numel() == channels else values.reshape(-1, 1)
    if values.dim() > 2 or values.shape[1] not in (1, channels) or 1 < len(values) < steps:
        raise InputError(
            f"threshold has the shape {shape}, but potentials has T={steps} steps and C={channels} channels. Give a "
            "number, [C], [T], [T, C], or the shape of potentials."
        )
    rows = values[:steps]
    return rows.reshape(len(rows), 1, -1, *[1] * (sequence.dim() - 3)).expand(sequence.shape)


def thresholds(
    model: nn.Module | Mapping[str, float | Sequence[float] | Tensor],
    *,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the firing threshold of each layer of neurons, from the input to the output.

    Where a layer has a threshold for each channel or time step, the point is their mean and the bar their range.
    Layers without a threshold are left out.

    Args:
        model: A module; or thresholds of any shape by the layer's name, such as ``run.results["thresholds"]``.
        label: A name for the legend, to tell apart several calls on the same axes.
        ax: The axes to draw on. By default those of a new figure, ``ax.figure``, which pyplot does not manage.

    Returns:
        The axes.

    Example:
        ```python
        model = snn.Sequential(snn.LIF(threshold=1.0), snn.LIF(threshold=0.5))
        ax = snn.plot.thresholds(model, label="Initial")
        snn.plot.thresholds({"0": 0.8, "1": [0.3, 0.6]}, label="Learnt", ax=ax)
        ```
    """
    from matplotlib.ticker import MaxNLocator

    if isinstance(model, nn.Module):
        found = {name or type(each).__name__: each.effective_threshold() for name, each in neuron_layers(model).items()}
        model = {name: value for name, value in found.items() if value is not None}
    if not isinstance(model, Mapping):
        raise InputError(f"model is a {type(model).__name__}: give a module, or a dict of thresholds by layer.")
    layers = {str(name): as_tensor(f"model[{name!r}]", value) for name, value in model.items() if value is not None}
    if not layers:
        raise InputError("model has no layer with a threshold, such as snn.LIF, so there is nothing to draw.")
    ax = axes_or_new(ax)
    arrays = [values.cpu().double().numpy() for values in layers.values()]
    means, lows, highs = np.array([(values.mean(), values.min(), values.max()) for values in arrays]).T
    # Names, not positions, so that the layers of several calls line up.
    (line,) = ax.plot(list(layers), means, "o-", label=label)
    if (several := highs > lows).any():
        ax.vlines(np.array(list(layers))[several], lows[several], highs[several], color=line.get_color())
    if several.any() or not ax.get_ylabel():
        ax.set_ylabel("Threshold (mean and range)" if several.any() else "Threshold")
    ax.set_xlabel("Layer")
    if ax.get_yscale() == "linear":
        ax.ticklabel_format(axis="y", useOffset=False)
    # Of very many names show every few, and slant them where they would touch.
    ax.xaxis.set_major_locator(MaxNLocator(_NAMED_LAYERS, integer=True, min_n_ticks=1))
    if sum(len(name.get_text()) for name in ax.get_xticklabels()) > _LEVEL_CHARACTERS:
        for name in ax.get_xticklabels():
            name.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")
    if label is not None:
        ax.legend()
    return ax


def axes_or_new(ax: "Axes | None") -> "Axes":
    """New axes are on a figure that pyplot does not know of, so no window opens and nothing needs closing."""
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    if ax is None:
        return Figure(figsize=(5, 3), layout="constrained").add_subplot()
    if not isinstance(ax, Axes):
        raise InputError(f"ax is of the type {type(ax).__name__}: give one matplotlib Axes, as plt.subplots() returns.")
    return ax


def as_tensor(name: str, values: object) -> Tensor:
    if isinstance(values, Trace | Mapping):
        raise InputError(f"{name} holds all layers: give one layer's tensor, such as trace.membranes['neuron1'].")
    try:
        # Through NumPy, Python's floats keep their precision. The copy has no negative strides.
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name}={reprlib.repr(values)} is not a tensor or an array of numbers.") from None
    if tensor.is_complex():
        raise InputError(f"{name} is complex: give its real part or its magnitude.")
    if not tensor.numel():
        raise InputError(f"{name} has the shape {list(tensor.shape)}, so there is nothing to draw.")
    return tensor


def as_sequence(name: str, values: object) -> Tensor:
    """``[T, B, ...]``, from that or from one sample's ``[T, neurons]``."""
    tensor = as_tensor(name, values)
    if tensor.dim() < 2:
        raise InputError(f"{name} has the shape {list(tensor.shape)}: give [T, B, ...], or one sample's [T, neurons].")
    return tensor[:, None] if tensor.dim() == 2 else tensor


def some_neurons(total: int, most: int) -> Tensor:
    """All indices, or always the same ``most`` of them, in their order."""
    # Drawn, since even strides would hit the same pixel of every channel.
    return torch.randperm(total, generator=torch.Generator().manual_seed(0), device="cpu")[:most].sort().values


def choose_neurons(sequence: Tensor, neurons: Iterable[int] | None, most: int) -> list[int]:
    """The user's indices into the flattened layer, or else at most ``most`` of them."""
    total = sequence[0, 0].numel()
    if neurons is None:
        return some_neurons(total, most).tolist()
    chosen = [_index("neurons", neuron, total) for neuron in neurons] if np.iterable(neurons) else []
    if not chosen:
        raise InputError(f"neurons={reprlib.repr(neurons)} lists no indices: give some, such as [0, 5] or range(20).")
    return chosen


def select(sequence: Tensor, sample: int, neurons: list[int]) -> np.ndarray:
    """``[T, neurons]`` of one sample. Only these leave the device."""
    steps = sequence[:, _index("sample", sample, sequence.shape[1])]
    return steps.reshape(len(steps), -1)[:, neurons].cpu().double().numpy()


def _index(name: str, value: int, total: int) -> int:
    # A mask would otherwise pass for the indices 0 and 1.
    is_mask = isinstance(value, bool) or (isinstance(value, Tensor) and value.dtype == torch.bool)
    if not is_mask:
        with suppress(TypeError, IndexError):
            return range(total)[operator.index(value)]
    raise InputError(f"{name} takes indices from 0 to {total - 1} here, but got {reprlib.repr(value)}.")
