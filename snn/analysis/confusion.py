"""Which classes a model gets wrong, and what it takes them for."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from snn.analysis.result import Result, table
from snn.analysis.running import LabelledBatches, evaluating, on_device, predicted_class
from snn.analysis.style import (
    DARK,
    legend_below,
    name_rows,
    new_figure,
    paper_style,
)
from snn.errors import InputError
from snn.models import Network

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = 10


@dataclass(frozen=True)
class Errors(Result):
    accuracy: float
    classes: list[str]
    accuracy_by_class: list[float | None]
    """``None`` for a class without samples."""
    confusion: list[list[int]]
    """``confusion[true][predicted]`` is a number of samples."""

    def __str__(self) -> str:
        scored = sorted((value, label) for label, value in enumerate(self.accuracy_by_class) if value is not None)
        rows = []
        for accuracy, label in scored[:_SHOWN]:
            mistakes = [0 if other == label else count for other, count in enumerate(self.confusion[label])]
            most = f"{self.classes[mistakes.index(max(mistakes))]} ({max(mistakes):,})" if any(mistakes) else ""
            rows.append((self.classes[label], f"{accuracy:.2%}", f"{sum(self.confusion[label]):,}", most))
        title = f"Errors, in the {_SHOWN} worst of {len(scored)} classes:" if len(scored) > _SHOWN else "Errors:"
        return title + "\n" + table(("class", "accuracy", "samples", "most often taken for"), *rows)

    def figure(self) -> "Figure":
        return _plot_errors(self)


def measure_errors(model: Network, batches: LabelledBatches) -> Errors:
    """Accuracy by class, and the confusion matrix. Classes go by ``model.classes``, or else by number."""
    pairs = []
    with evaluating(model):
        for inputs, labels in on_device(model, batches):
            logits = model(inputs)
            pairs.append(torch.stack([labels, predicted_class(logits)]).cpu())
    count = logits.shape[1]
    true, predicted = torch.cat(pairs, 1)
    if true.min() < 0 or true.max() >= count:
        raise InputError(
            f"The labels run from {true.min()} to {true.max()}, but the model has {count} classes: "
            f"give labels from 0 to {count - 1}."
        )
    confusion = torch.bincount(true * count + predicted, minlength=count**2).view(count, count).tolist()
    by_class = [row[label] / sum(row) if any(row) else None for label, row in enumerate(confusion)]
    classes = list(model.classes or map(str, range(count)))
    return Errors(len(true), int((true == predicted).sum()) / len(true), classes, by_class, confusion)


@paper_style()
def _plot_errors(errors: Errors) -> "Figure":
    count = len(errors.classes)
    side = min(max(0.36 * count, 2.5), 13)
    figure = new_figure(1.4 * side + 3, side + 1.2)
    matrix, bars = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    confusion = np.array(errors.confusion)
    shares = 100 * confusion / confusion.sum(1, keepdims=True).clip(1)
    image = matrix.imshow(shares, cmap="Blues", vmin=0, vmax=100, aspect="auto", interpolation="none")
    figure.colorbar(image, matrix.inset_axes((1.02, 0, 0.03, 1)), label="Share of the true class (%)")
    figure.set_layout_engine("constrained", wspace=0.08)
    matrix.set(title="Confusion matrix", xlabel="Predicted class", ylabel="True class")
    if count <= 100:  # More names would not be legible.
        names = [name if len(name) <= 24 else name[:23] + "…" for name in errors.classes]
        name_rows(matrix, names)
        matrix.set_xticks(range(count), names, rotation=45 if count <= 30 else 90, ha="right", rotation_mode="anchor")
        matrix.tick_params(labelsize=9 if count <= 50 else 7)
    if count <= 30:
        matrix.set_title("Confusion matrix, with numbers of samples")
        for true, predicted in zip(*confusion.nonzero(), strict=True):
            colour = "white" if shares[true, predicted] > 60 else "black"
            matrix.text(predicted, true, confusion[true, predicted], ha="center", va="center", size=7, color=colour)

    bars.barh(range(count), [100 * (accuracy or 0) for accuracy in errors.accuracy_by_class], **DARK)
    for label, accuracy in enumerate(errors.accuracy_by_class):
        if accuracy is None and count <= 100:
            bars.text(2, label, "no samples", va="center", size=7)
    bars.axvline(100 * errors.accuracy, color="black", linestyle="--", linewidth=1, label=f"All: {errors.accuracy:.1%}")
    bars.set(title="Accuracy by class", xlabel="Accuracy (%)", xlim=(0, 100))
    bars.grid(axis="x")
    legend_below(bars)
    return figure
