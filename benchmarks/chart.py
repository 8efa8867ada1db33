"""A chart of each case's speed-up, with its interval."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.tables import Outcome, label
from snn.plot.style import paper_style, save_figure


def draw(outcomes: Sequence[Outcome], stem: Path) -> None:
    values, lows, highs = zip(*(outcome.speed_up for outcome in outcomes), strict=True)
    with paper_style():
        figure = Figure(figsize=(6.5, 1 + 0.22 * len(outcomes)))
        axes, names = figure.subplots(), [label(outcome.race) for outcome in outcomes]
        axes.barh(names, values)
        axes.hlines(names, lows, highs, color="black", linewidth=1)
        axes.axvline(1, color="0.4", linestyle="--", linewidth=1)
        axes.set(xlabel="Times as fast as the fastest peer, with the 95% interval", ymargin=0.01)
        axes.invert_yaxis()
    save_figure(figure, stem, force=True)
