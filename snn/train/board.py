"""A run's curves and pictures, as TensorBoard's events."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from snn.analysis.spikes import may_hide_neurons
from snn.config.schema import flatten
from snn.files import patiently, writing
from snn.models import Network
from snn.neurons.base import neuron_layers
from snn.neurons.competitive import Competitive
from snn.plot.layers import raster
from snn.plot.style import new_figure, paper_style
from snn.runs.ownership import event_files, is_lost_attempt, record_events
from snn.tasks.base import Metric
from snn.train.monitor import thresholds
from snn.train.start import FOLDERS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.backends.backend_agg import FigureCanvasAgg

_GROUPS = ("data", "model", "neuron", "norm", "optimizer")
_FIRST = {f"{group}.{key}": group.capitalize() for group in _GROUPS for key in ("name", "_target_")}


class Board:
    """TensorBoard's events. It starts from a checkpoint's ``sizes``, so that no step is in them twice."""

    def __init__(
        self, folder: Path, sizes: Mapping[str, int], step: int, model: nn.Module, metrics: Sequence[Metric]
    ) -> None:
        before = event_files(folder)
        self._files = {path for path in before if path.name in sizes}
        for path in self._files:
            if path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        for path in before - self._files:
            if is_lost_attempt(path, step):
                patiently(os.unlink, path)
        # A TensorBoard that is open has read the lost steps already, and purge_step takes them back.
        self._path = folder / "events.out.tfevents.*"  # Any call may raise the error that the writer's thread has met.
        with writing(self._path):
            self.writer = SummaryWriter(str(folder), purge_step=step + 1 if step else None, filename_suffix=f".{step}")
            self.writer.add_custom_scalars(_layout(model, metrics))
        for path in event_files(folder) - before:
            if path.match(f"*.{os.getpid()}.*.{step}"):
                record_events(path)
                self._files.add(path)
                self._path = path
        self._metric, self._rasters = metrics[0].name, RasterImages()

    def scores(self, split: str, values: Mapping[str, float], step: int) -> None:
        """Of ``train`` or ``val``. TensorBoard opens on the tags that sort first, so two get copies with a capital."""
        self.scalars({f"{split}/{name}": value for name, value in values.items()}, step)
        self.scalars({f"{_title(key)}/{split}": values[key] for key in ("loss", self._metric) if key in values}, step)

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        with writing(self._path):
            for tag, value in values.items():
                self.writer.add_scalar(tag, value, step)

    def pictures(self, rasters: Mapping[str, Tensor], histograms: Mapping[str, Tensor], step: int) -> None:
        with writing(self._path):
            for tag, spikes in rasters.items():
                self.writer.add_image(tag, self._rasters.draw(spikes), step, dataformats="HWC")
            for tag, values in histograms.items():
                self.writer.add_histogram(tag, values, step, bins="sqrt")

    def receptive_fields(self, model: Network, step: int) -> None:
        """Of each competitive layer that has a weight for each pixel."""
        for name, layer in neuron_layers(model).items() if len(shape := model.input_shape) == 3 else ():
            if isinstance(layer, Competitive) and layer.synapse.in_features == math.prod(shape):
                with writing(self._path):
                    picture = layer.receptive_fields(*shape)
                    self.writer.add_image(f"receptive_fields/{name}", picture, step, dataformats="HWC")

    def conclude(self, config: Mapping[str, Any], scores: Mapping[str, float], step: int) -> None:
        """The config and the final scores, for the HParams tab. ``add_hparams`` would make them a second run."""
        # It shows five keys: those that differ, as the folders always would, and then those that sort first.
        keys = {_FIRST.get(key, key): _hyperparameter(value) for key, value in flatten(config) if key not in FOLDERS}
        text = "".join(f"    {line}\n" for line in yaml.safe_dump(config, sort_keys=False).splitlines())
        with writing(self._path):
            # The first is a schema, and TensorBoard would take one run's for all. With none, it joins their keys.
            for summary in hparams(keys, {})[1:]:
                self.writer.file_writer.add_summary(summary, step)  # type: ignore[attr-defined]
            self.writer.add_text("config", text, step)  # Indented, Markdown shows it as it is.
        self.scalars({f"final/{key}": value for key, value in scores.items()}, step)
        # Its five scores are the tags that sort first. A space does so there, and yet leaves the curves on top.
        tags = {f"{split}_{self._metric}": f"{_title(self._metric)} (best epoch)/{split}" for split in ("val", "test")}
        self.scalars({tag: scores[key] for key, tag in tags.items() if key in scores}, step)

    def sizes(self) -> dict[str, int]:
        with writing(self._path):
            self.writer.flush()
            return {path.name: path.stat().st_size for path in sorted(self._files) if path.exists()}

    def close(self) -> None:
        with writing(self._path):
            self.writer.close()


def _title(name: str) -> str:
    """``Accuracy``, but ``MSE``."""
    return name.upper() if len(name) <= 3 else name.capitalize()


def _layout(model: nn.Module, metrics: Sequence[Metric]) -> dict[str, dict[str, list[Any]]]:
    """The Custom Scalars tab, the only one that draws several tags of one run in a chart."""
    names = ["loss", *(metric.name for metric in metrics if not metric.score)]  # The others have no training curve.
    scores = {_title(name): ["Multiline", [f"^(train|val)/{name}$"]] for name in names}
    found = {"threshold": thresholds(model), "firing_rate": neuron_layers(model) or may_hide_neurons(model)}
    layers = {_title(tag).replace("_", " "): ["Multiline", [f"^{tag}/"]] for tag in found if found[tag]}
    return {"Training and validation": scores} | ({"Layers": layers} if layers else {})


def _hyperparameter(value: object) -> float | str:
    """TensorBoard cannot sort a word among numbers. It shows an infinity as an empty cell, and keeps its column."""
    return -math.inf if value is None else value if isinstance(value, int | float | str) else str(value)


_COLUMNS = 256


class RasterImages:
    """Axes and labels take far longer to draw than spikes, so they are drawn once for each shape and kept."""

    def __init__(self) -> None:
        self._frames: dict[torch.Size, tuple[FigureCanvasAgg, Axes, Any]] = {}

    def draw(self, spikes: Tensor) -> np.ndarray:
        """``[H, W, 3]`` in bytes, from ``[T, B, neurons]``: as many samples side by side as stay legible."""
        spikes = spikes[:, : max(1, _COLUMNS // len(spikes))]
        if spikes.shape not in self._frames:
            self._frames[spikes.shape] = _frame(*spikes.shape)
        canvas, axes, empty = self._frames[spikes.shape]
        canvas.restore_region(empty)
        raster(spikes.transpose(0, 1).flatten(0, 1), neurons=range(spikes.shape[2]), ax=axes)
        for line in list(axes.lines):
            axes.draw_artist(line)
            line.remove()
        return np.array(canvas.buffer_rgba())[..., :3]


@paper_style()
def _frame(steps: int, samples: int, neurons: int) -> tuple["FigureCanvasAgg", "Axes", Any]:
    """The canvas, its axes, and its pixels with no spike."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(new_figure(4, 2.8))
    canvas.figure.set_layout_engine("none")
    axes = canvas.figure.add_axes((0.115, 0.16, 0.865, 0.82))
    raster(torch.zeros(steps * samples, neurons, device="cpu"), neurons=range(neurons), ax=axes)
    axes.locator_params(nbins=4)
    if samples > 1:
        starts = 0.5 + steps * np.arange(samples)
        axes.vlines(starts[1:], -0.5, neurons - 0.5, color="0.75", linewidth=0.7)
        axes.set_xticks(starts + steps / 2, map(str, range(1, samples + 1)))
        axes.set_xlabel(f"Sample, each over time steps 1 to {steps}" if steps > 1 else "Sample")
    canvas.draw()
    return canvas, axes, canvas.copy_from_bbox(canvas.figure.bbox)
