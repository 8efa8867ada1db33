"""What the results of all analyses can do, and the result of a conversion."""

import os
import textwrap
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snn.files import json_bytes
from snn.outputs import check_outputs, write_output
from snn.plot.style import REFERENCE, figure_files, new_figure, paper_style, save_figure, series_style

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Result(ABC):
    """Plain numbers and names. ``print`` gives a summary. Matplotlib loads with the first figure."""

    samples: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @abstractmethod
    def figure(self) -> "Figure": ...

    def save(self, stem: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write ``stem`` with ``.json``, ``.pdf`` and ``.png`` added.

        They replace an earlier result's unedited files. Any other file raises ``InputError``, unless ``force`` is true.
        """
        stem = Path(stem).expanduser()
        check_outputs(result_files(stem), "Give another name", force=force, flag="force=True")
        write_output(stem.with_name(f"{stem.name}.json"), json_bytes(self.to_json()), "analysis", force=force)
        save_figure(self.figure(), stem, force=force)


def result_files(stem: Path) -> list[tuple[Path, str]]:
    """What ``Result.save`` writes."""
    return [(stem.with_name(f"{stem.name}.json"), "analysis"), *figure_files(stem)]


def table(*rows: tuple[str, ...]) -> str:
    """Aligned text: names in the first column, and numbers in the others."""
    from tabulate import tabulate

    align = ["left"] + ["right"] * (len(rows[0]) - 1)
    return textwrap.indent(tabulate(rows, tablefmt="plain", colalign=align, disable_numparse=True), "  ")


@dataclass(frozen=True)
class ConversionCurve(Result):
    metric: str
    fraction: bool
    """Whether the metric lies from 0 to 1, and is shown as a percentage."""
    ann_score: float
    timesteps: list[int]
    scores: list[float]

    def __str__(self) -> str:
        def spell(score: float) -> str:
            return f"{score:.2%}" if self.fraction else f"{score:.4g}"

        rows = [(f"T={steps}", spell(score)) for steps, score in zip(self.timesteps, self.scores, strict=True)]
        return table(("", self.metric), *rows, ("ANN", spell(self.ann_score)))

    @paper_style()
    def figure(self) -> "Figure":
        figure, unit = new_figure(4.5, 3.5), 100 if self.fraction else 1
        axes, name = figure.subplots(), self.metric.capitalize() if self.fraction else self.metric.upper()
        axes.axhline(unit * self.ann_score, label="Before conversion", **REFERENCE)
        axes.plot(self.timesteps, [unit * score for score in self.scores], label="Spiking", **series_style(0))
        axes.set_xscale("log", base=2)
        axes.set_xticks(self.timesteps, map(str, self.timesteps))
        axes.minorticks_off()
        axes.set(title=f"{name} against time steps", xlabel="Time steps T", ylabel=name + " (%)" * self.fraction)
        axes.grid()
        axes.legend()
        return figure
