"""The figure of the activity analysis."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from snn.analysis.activity import Activity
from snn.analysis.figures import DARK, LIGHT, REFERENCE, legend_below, name_rows
from snn.analysis.style import paper_style, series_style


@paper_style()
def activity_figure(activity: Activity) -> Figure:
    """A model without BNTT, thresholds or membranes gets no panel for them."""
    layers = activity.layers.values()
    wanted: dict[Callable[[Axes, Activity], None], bool] = {
        _rates: True,
        _idle: True,
        _raster: True,
        _membranes: any(layer.membranes for layer in layers),
        _thresholds: any(layer.thresholds for layer in layers),
        _scales: bool(activity.bntt_scales),
    }
    panels = [panel for panel, present in wanted.items() if present]
    rows = (len(panels) + 1) // 2
    figure = Figure(figsize=(9, rows * max(3.4, 1.5 + 0.17 * len(layers))))
    figure.set_layout_engine("constrained", h_pad=0.12, w_pad=0.12)
    for number, panel in enumerate(panels, 1):
        panel(figure.add_subplot(rows, 2, number), activity)
    return figure


def _step_axis(axes: Axes, steps: int) -> None:
    axes.set(xlabel="Step", xlim=(0.5, steps + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _by_layer_and_step(axes: Axes, rows: dict[str, list[float]], factor: float, label: str, digits: int) -> None:
    values = factor * np.array(list(rows.values()))
    layers, steps = values.shape
    top = values.max() or 1
    extent = (0.5, steps + 0.5, layers - 0.5, -0.5)
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=top, extent=extent, aspect="auto", interpolation="none")
    axes.figure.colorbar(image, axes.inset_axes((1.03, 0, 0.04, 1)), label=label)
    if steps <= 8:
        for (row, step), value in np.ndenumerate(values):
            colour = "white" if value > 0.6 * top else "black"
            axes.text(step + 1, row, f"{value:.{digits}f}", ha="center", va="center", size=7, color=colour)
    name_rows(axes, list(rows))
    _step_axis(axes, steps)


def _rates(axes: Axes, activity: Activity) -> None:
    rates = {name: layer.firing_rate_by_step for name, layer in activity.layers.items()}
    _by_layer_and_step(axes, rates, 100, "Firing rate (%)", 1)
    axes.set_title(f"Firing rate: {activity.firing_rate:.1%} over {activity.samples:,} samples")


def _scales(axes: Axes, activity: Activity) -> None:
    _by_layer_and_step(axes, activity.bntt_scales, 1, "Mean absolute scale", 2)
    axes.set_title("BNTT's scales")


def _idle(axes: Axes, activity: Activity) -> None:
    rows = np.arange(len(activity.layers))
    silent, saturated = 100 * np.array([(layer.silent, layer.saturated) for layer in activity.layers.values()]).T
    for offset, values, label, style in (
        (-0.2, silent, "Silent: never fire", DARK),
        (0.2, saturated, "Saturated: always fire", LIGHT),
    ):
        bars = axes.barh(rows + offset, values, 0.4, label=label, **style)
        if len(rows) <= 10:
            axes.bar_label(bars, fmt="%.2f", padding=2, size=7)
    limit = max(1, 1.15 * silent.max(), 1.15 * saturated.max())
    axes.set(title="Silent and saturated neurons", xlabel="Share of the layer's neurons (%)", xlim=(0, limit))
    name_rows(axes, list(activity.layers))
    legend_below(axes)


def _raster(axes: Axes, activity: Activity) -> None:
    for row, layer in enumerate(activity.layers.values()):
        heights = row + np.linspace(-0.45, 0.45, len(layer.raster) + 2)[1:-1]
        spikes = [(step, height) for height, steps in zip(heights, layer.raster, strict=True) for step in steps]
        steps, levels = np.array(spikes).reshape(-1, 2).T
        axes.hlines(levels, steps - 0.3, steps + 0.3, color="black", linewidth=0.6)
        if row % 2 == 0:
            axes.axhspan(row - 0.5, row + 0.5, color="0.92", linewidth=0, zorder=0)
    shown = max(len(layer.raster) for layer in activity.layers.values())
    axes.set_title(f"Spikes on the first sample, {shown} neurons a layer")
    name_rows(axes, list(activity.layers))
    _step_axis(axes, len(layer.firing_rate_by_step))


def _membranes(axes: Axes, activity: Activity) -> None:
    """The first, the middle and the last layer each show one neuron: of those that fired, the least busy."""
    names = [name for name, layer in activity.layers.items() if layer.membranes]
    key = "filled: spike"
    for index, name in enumerate(dict.fromkeys([names[0], names[len(names) // 2], names[-1]])):
        layer = activity.layers[name]
        counts = [len(steps) or np.inf for steps in layer.raster]
        neuron = int(np.argmin(counts))
        charge, fired = np.array(layer.membranes[neuron]), np.array(layer.raster[neuron], dtype=int)
        style = series_style(index)
        axes.plot(range(1, len(charge) + 1), charge, label=name, markerfacecolor="white", **style)
        axes.plot(fired, charge[fired - 1], style["marker"], color=style["color"], markersize=7)
        if len(layer.thresholds) == 1:
            axes.axhline(layer.thresholds[0], **REFERENCE | {"color": style["color"]})
            key = "filled: spike, dotted: threshold"
    axes.set(title=f"One neuron's membrane ({key})", ylabel="Charge before the reset")
    _step_axis(axes, len(charge))
    legend_below(axes, 3)


def _thresholds(axes: Axes, activity: Activity) -> None:
    thresholds = {name: layer.thresholds for name, layer in activity.layers.items() if layer.thresholds}
    for row, values in enumerate(thresholds.values()):
        axes.hlines(row, min(values), max(values), **DARK)
        axes.plot(np.mean(values), row, "o", **DARK)
    several = any(len(values) > 1 for values in thresholds.values())
    axes.set(title="Thresholds", xlabel="Mean and range within the layer" if several else "Threshold")
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.grid()
    name_rows(axes, list(thresholds))
