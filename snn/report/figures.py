"""The figures of a report. A few groups get a colour each; any others are drawn in grey behind them."""

import math
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from snn.plot.style import integer_ticks, paper_style, printable, series_style
from snn.report.columns import energy_scale
from snn.report.groups import Group, Sweep, by_unit, label
from snn.report.runs import CHANGE, FIRING, THRESHOLD, Run
from snn.tasks.base import Metric

_WIDTH = 7.0  # inches: the text of a two-column paper
_COLOURED, _PANELS, _GREY = 8, 12, "0.82"
_UNJOINED: dict[str, Any] = {"linestyle": ""}
_BANDS = "Lines are means over {}, and bands one standard deviation either side."

Series = Mapping[Group, Sequence[np.ndarray]]
"""For each group, a curve for each seed or fold."""


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    figure: Figure | None
    """None if no finished run has its data."""
    expected: bool = False
    """Whether its absence needs a note."""

    @property
    def stem(self) -> str:
        return f"report-{self.title.lower().replace(' ', '-')}"


@paper_style()
def draw_figures(sweep: Sweep) -> list[Plot]:
    palette = _Palette(sweep)
    caption = f"Points are means over {sweep.units}, and bars one standard deviation either side."
    caption += " A number names a group." if len(sweep.groups) > _COLOURED and not sweep.named else ""
    score = words.capitalize() if (words := sweep.selected.words).islower() else words
    return [
        Plot("Learning curves", _BANDS.format(sweep.units), _learning_curves(palette, sweep), expected=True),
        *_neuron_figures(palette, sweep),
        Plot(f"{score} against energy", caption, _score_against_energy(palette, sweep), expected=True),
    ]


class _Palette:
    """Which groups are coloured, so that each looks the same in every figure."""

    def __init__(self, sweep: Sweep) -> None:
        metric = sweep.selected
        best = sorted(sweep.groups, key=lambda group: -sweep.merits.get(group, -math.inf))
        best = (sweep.groups if sweep.named else best)[:_COLOURED]  # The user's order says which matter.
        best.sort(key=lambda group: group.number)
        # Hollow markers let groups that coincide, as fixed thresholds do, show through each other.
        hollow: dict[str, Any] = {"fillstyle": "none", "markersize": 5}
        self.styles: dict[Group, dict[str, Any]] = {group: series_style(i) | hollow for i, group in enumerate(best)}
        self._keys, self._shown = sweep.keys, sweep.shown
        worse = f"with {'lower' if metric.maximize else 'higher'} validation {metric.words}"
        self._others = worse if len(sweep.merits) == len(sweep.groups) and not sweep.named else "see the table"

    def figure(self, height: float, groups: Collection[Group], *, lines: bool = True) -> Figure:
        """An empty figure with the legend of ``groups`` below, and as much taller as that needs."""
        entries = [(self._name(group), style) for group, style in self.styles.items() if group in groups]
        if others := len(groups) - len(entries):
            grey = {"color": _GREY, "marker": "" if lines else "o"}
            entries.append((f"Other groups ({others}), {self._others}", grey))
        names = [name for name, _ in entries]
        handles = [Line2D([], [], **(style if lines else style | _UNJOINED)) for _, style in entries]
        columns = max(1, min(4, len(names), 112 // (max(map(len, names)) + 10)))
        rows = math.ceil(sum(name.count("\n") + 1 for name in names) / columns)
        figure = Figure(figsize=(_WIDTH, height + 0.18 * rows))
        figure.legend(handles, names, loc="outside lower center", ncols=columns)
        return figure

    def _name(self, group: Group) -> str:
        short = {key: v if len(v) <= 40 else f"{v[:12]}…{v[-27:]}" for key, v in self._shown(group.settings).items()}
        text = group.full_name or f"{group.number}: {label(short, self._keys) or 'all runs'}"
        return textwrap.fill(_drawable(text), 90, max_lines=3, placeholder=" …")

    def bands(self, axes: Axes, series: Series, ticks: int = 5, first: int = 1) -> None:
        grey = []
        for group, runs in series.items():
            length = min(map(len, runs))
            values, x = np.array([run[:length] for run in runs]), first + np.arange(length)
            mean, style = values.mean(axis=0), self.styles.get(group)
            if style is None:
                grey.append(np.column_stack([x, mean]))
                continue
            every = 1 if length <= 12 else length // 4
            axes.plot(x, mean, markevery=(list(self.styles).index(group) * every // len(self.styles), every), **style)
            if len(runs) > 1:
                std = values.std(axis=0, ddof=1)
                if length == 1:  # A band would have no width.
                    axes.errorbar(x, mean, std, color=style["color"], capsize=2)
                axes.fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.15, linewidth=0)
        axes.add_collection(LineCollection(grey, colors=_GREY, linewidths=0.6, zorder=0.8))
        axes.autoscale_view()
        integer_ticks(axes.xaxis, ticks)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid(axis="y")


def _series(sweep: Sweep, curve: Callable[[Run], np.ndarray]) -> Series:
    """The ``curve`` of each seed or fold, without the runs and groups that have no data."""

    def mean(runs: Sequence[Run]) -> np.ndarray:
        curves = list(map(curve, runs))
        return np.mean([values[: min(map(len, curves))] for values in curves], axis=0) if runs[1:] else curves[0]

    known = {group: by_unit([run for run in group.runs if not np.isnan(curve(run)).all()]) for group in sweep.groups}
    return {group: list(map(mean, units)) for group, units in known.items() if units}


def _learning_curves(palette: _Palette, sweep: Sweep) -> Figure | None:
    quantity, scale = _axis(metric := sweep.selected)
    panels = {
        "Training loss": _series(sweep, lambda run: run.curve("train_loss")),
        f"Training {quantity}": _series(sweep, lambda run: scale * run.curve(f"train_{metric.name}")),
        f"Validation {quantity}": _series(sweep, lambda run: scale * run.curve(f"val_{metric.name}")),
    }
    panels = {name: series for name, series in panels.items() if series}
    if not panels:
        return None
    figure = palette.figure(2.5, panels["Training loss"])
    for number, (name, series) in enumerate(panels.items(), 1):
        palette.bands(figure.add_subplot(1, len(panels), number, xlabel="Epoch", ylabel=name), series)
    return figure


def _neuron_figures(palette: _Palette, sweep: Sweep) -> Iterator[Plot]:
    idle = any(layers for run in sweep.runs for layers in run.without_gradient.values())
    bands = _BANDS.format(sweep.units) + (" What got no gradient is left out." if idle else "")
    # Older runs did not record where they began, and fixed thresholds move only by the rounding of their mean.
    known = all(run.initial_means for run in sweep.runs if run.thresholds)
    moved = any((abs(run.by_depth(CHANGE)) > 1e-5).any() for run in sweep.runs)
    tags, changes = {"Threshold": THRESHOLD}, {"Threshold minus initial": CHANGE} if known and moved else {}
    caption = f"The thresholds at the epoch that was tested, averaged over each layer's channels. {bands}"
    yield Plot("Thresholds by depth", caption, _by_depth(palette, sweep, tags | changes))
    caption = f"Each layer's mean threshold{', minus its initial value,' * bool(changes)} after each epoch. {bands}"
    yield Plot("Thresholds by epoch", caption, _by_epoch(palette, sweep, changes or tags))
    caption = f"Each layer's spikes for a neuron and time step, on the test set. {_BANDS.format(sweep.units)}"
    yield Plot("Firing rates by depth", caption, _by_depth(palette, sweep, {"Firing rate (%)": FIRING}))

    names = list(dict.fromkeys(name for run in sweep.runs for name in run.neuron_parameters))
    bands += f" Only the first {_PANELS} parameters are shown." if names[_PANELS:] else ""
    tags = {printable(name): f"parameter/{name}" for name in names[:_PANELS]}
    caption = f"The neurons' other parameters at the epoch that was tested, averaged within each layer. {bands}"
    yield Plot("Neuron parameters by depth", caption, _by_depth(palette, sweep, tags))
    caption = f"Each layer's mean of the neurons' other parameters at the end of each epoch. {bands}"
    yield Plot("Neuron parameters by epoch", caption, _by_epoch(palette, sweep, tags))


def _by_depth(palette: _Palette, sweep: Sweep, tags: Mapping[str, str]) -> Figure | None:
    panels = {name: series for name, tag in tags.items() if (series := _series(sweep, partial(Run.by_depth, tag=tag)))}
    if not panels:
        return None
    figure = palette.figure(1.2 + 1.6 * len(panels), {group for series in panels.values() for group in series})
    grid = figure.subplots(len(panels), sharex=True, squeeze=False)
    for axes, (name, series) in zip(grid.flat, panels.items(), strict=True):
        palette.bands(axes, series, ticks=16)
        axes.set_ylabel(name)
    axes.set_xlabel("Layer of neurons, from the input")
    return figure


def _by_epoch(palette: _Palette, sweep: Sweep, tags: Mapping[str, str]) -> Figure | None:
    """Each quantity gets rows of its own, with a panel for each layer, or for some evenly spaced ones."""
    found = {name: panels for name, tag in tags.items() if (panels := _layer_panels(sweep, tag, len(tags)))}
    if not found:
        return None
    columns = max(math.ceil(len(panels) / math.ceil(len(panels) / 4)) for panels in found.values())
    rows = sum(math.ceil(len(panels) / columns) for panels in found.values())
    groups = {group for panels in found.values() for series in panels.values() for group in series}
    figure, cell = palette.figure(0.9 + 1.5 * rows, groups), 0
    for name, panels in found.items():
        first = None
        for number, (title, series) in enumerate(panels.items()):
            axes = figure.add_subplot(rows, columns, cell + number + 1, sharey=first)
            first, leftmost = first or axes, number % columns == 0
            palette.bands(axes, series, first=0 if tags[name] == CHANGE else 1)
            axes.set(title=title, xlabel="Epoch", ylabel=name if leftmost else "")
            axes.tick_params(labelleft=leftmost)
        cell += columns * math.ceil(len(panels) / columns)
    return figure


def _layer_panels(sweep: Sweep, tag: str, quantities: int) -> dict[str, Series]:
    depth = max((len(run.by_depth(tag)) for run in sweep.runs if run.curves), default=0)
    each = (_series(sweep, partial(Run.by_epoch, tag=tag, depth=at)) for at in range(depth))
    drawn = [(number, series) for number, series in enumerate(each, 1) if series]
    limit = 4 * math.ceil(_PANELS / 4 / quantities)  # whole rows
    shown = np.linspace(0, len(drawn) - 1, min(len(drawn), limit)).round().astype(int)
    return {f"Layer {drawn[at][0]}" + (f" of {depth}" if len(drawn) > limit else ""): drawn[at][1] for at in shown}


def _score_against_energy(palette: _Palette, sweep: Sweep) -> Figure | None:
    quantity, scale = _axis(metric := sweep.selected)
    key = f"test_{metric.name}"
    groups = {g: runs for g in sweep.groups if (runs := [r for r in g.runs if {"energy_pj", key} <= r.scores.keys()])}
    if not groups:
        return None
    unit, factor = energy_scale(sweep)
    figure = palette.figure(3.2, groups, lines=False)
    axes, means = figure.subplots(), {}
    for group, units in zip(groups, map(by_unit, groups.values()), strict=True):
        means_of_units = [np.mean([(run.scores["energy_pj"], run.scores[key]) for run in each], 0) for each in units]
        points = np.array(means_of_units) * (factor, scale)
        x, y = means[group] = tuple(points.mean(axis=0))
        if group not in palette.styles:
            axes.plot(x, y, "o", color=_GREY, markersize=3.5, zorder=0.8)
            continue
        dx, dy = points.std(axis=0, ddof=1) if len(points) > 1 else (None, None)
        axes.errorbar(x, y, dy, dx, capsize=2, elinewidth=0.8, **(palette.styles[group] | _UNJOINED))
    # From the cheapest on, name each grey group that is clearly better than the last one named.
    (bottom, top), best = axes.get_ylim(), -math.inf
    for group, (x, y) in sorted(means.items(), key=lambda item: item[1]):
        if group not in palette.styles and metric.merit(y) > best + (top - bottom) / 25:
            axes.plot(x, y, "o", color="0.35", markersize=3.5, zorder=0.9)
            name = _drawable(group.full_name or str(group.number))
            axes.annotate(name, (x, y), (-4, 0), textcoords="offset points", ha="right", va="center", size=7)
            best = metric.merit(y)
    energies = [x for x, _ in means.values()]
    logarithmic = 0 < 20 * min(energies) < max(energies)
    if logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(energies) < 1e3 * min(energies) else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.ticklabel_format(axis="y" if logarithmic else "both", useOffset=False)
    axes.set_xlabel(f"Estimated energy per sample ({unit}{', log scale' if logarithmic else ''})")
    axes.set_ylabel(f"Test {quantity}")
    axes.grid()
    return figure


def _drawable(text: str) -> str:
    font = get_font(findfont(FontProperties()))
    return "".join(c if font.get_char_index(ord(c)) else f"U+{ord(c):04X} " for c in printable(text))


def _axis(metric: Metric) -> tuple[str, float]:
    """Its label, and the factor on its values."""
    return (f"{metric.words} (%)", 100) if metric.fraction else (metric.words, 1)
