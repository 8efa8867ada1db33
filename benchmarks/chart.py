"""A chart of the training cases: speed above and memory below."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Race
from benchmarks.tables import machine, number
from snn.plot.style import paper_style, save_figure, series_style


def draw(races: Sequence[Race], stem: Path) -> None:
    with paper_style():
        figure = Figure(figsize=(1.5 + 2.6 * max(2, len(races)), 5.2))
        figure.suptitle(f"Training VGG9-BNTT: {machine(races[0].environment)}")
        shown = None
        for column, race in zip(figure.subplots(2, len(races), squeeze=False).T, races, strict=True):
            case, rows = race.case, [row for row in race.rows if not row.error]
            names = [row.name for row in rows]
            colours = [series_style(0)["color"] if row.group == "ours" else "0.75" for row in rows]
            measures = {
                "Images/s (more is better)": [case.batch / row.seconds for row in rows],
                "Peak MB (less is better)": [(row.tensors or 0) / 1e6 for row in rows],
            }
            column[0].set_title(f"T={case.timesteps}, batch {case.batch}, {case.precision}", fontsize=9)
            for axes, (label, values) in zip(column, measures.items(), strict=True):
                axes.bar_label(axes.barh(names, values, color=colours), fmt=number, padding=2)
                axes.set(xlabel=label, xmargin=0.25)
                axes.invert_yaxis()
                axes.tick_params(labelleft=names != shown)
            shown = names
    save_figure(figure, stem, force=True)
