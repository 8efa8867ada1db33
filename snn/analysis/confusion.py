"""Which classes a model gets wrong, and what it takes them for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from snn.analysis.result import Result, table
from snn.analysis.running import LabelledBatches, check_suitable, labelled, on_device, predicted_class, targets_of
from snn.errors import InputError
from snn.layers.introspection import evaluating
from snn.models import Network
from snn.plot.style import DARK, fonts_for, legend_below, name_rows, new_figure, paper_style, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SHOWN = 10
_MOST_DENSE = 2000  # The most classes whose whole matrix is kept, written and drawn.
_BLOCKS = 200  # Beyond that, the figure joins neighbouring classes into so many blocks.


class _Rows(Sequence[list[int]]):
    """A sparse confusion matrix, which makes a row when one is asked for."""

    def __init__(self, cells: Any) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return int(self._cells.shape[0])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._cells[index].toarray().tolist()
        return self._cells[[index]].toarray()[0].tolist()


@dataclass(frozen=True)
class Errors(Result):
    accuracy: float
    classes: list[str]
    accuracy_by_class: list[float | None]
    """``None`` for a class without samples."""
    confusion: Sequence[list[int]]
    """``confusion[true][predicted]`` is a number of samples. A list, for up to 2,000 classes."""
    pairs: list[list[int]]
    """``[true, predicted, samples]`` for each cell of ``confusion`` that is not 0."""
    unit: str = "samples"
    """What is counted: ``steps`` where each has a label."""

    def __str__(self) -> str:
        scored = sorted((value, label) for label, value in enumerate(self.accuracy_by_class) if value is not None)
        rows = []
        for accuracy, label in scored[:_SHOWN]:
            row = self.confusion[label]
            mistakes = [0 if other == label else count for other, count in enumerate(row)]
            taken_for = printable(self.classes[mistakes.index(max(mistakes))])
            most = f"{taken_for} ({max(mistakes):,})" if any(mistakes) else ""
            rows.append((printable(self.classes[label]), f"{accuracy:.2%}", f"{sum(row):,}", most))
        title = f"Errors, in the {_SHOWN} worst of {len(scored)} classes:" if len(scored) > _SHOWN else "Errors:"
        return title + "\n" + table(("class", "accuracy", self.unit, "most often taken for"), *rows)

    def to_json(self) -> dict[str, Any]:
        """With ``confusion``, or for over 2,000 classes with ``pairs`` in its place."""
        values = super().to_json() | {"classes": list(map(printable, self.classes))}
        del values["confusion" if isinstance(self.confusion, _Rows) else "pairs"]
        return {key: value for key, value in values.items() if (key, value) != ("unit", "samples")}

    @paper_style()
    def figure(self) -> "Figure":
        count = len(self.accuracy_by_class)
        side = min(max(0.36 * count, 2.5), 13)
        figure = new_figure(1.4 * side + 3, side + 1.2)
        matrix, bars = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
        block = 1 if count <= _MOST_DENSE else math.ceil(count / _BLOCKS)
        blocks, (true, predicted, samples) = math.ceil(count / block), np.array(self.pairs).T
        confusion = np.zeros((blocks, blocks), int)
        np.add.at(confusion, (true // block, predicted // block), samples)
        totals, end = confusion.sum(1).clip(1), blocks * block - 0.5
        shares = 100 * confusion / totals[:, None]
        box = (-0.5, end, end, -0.5)
        image = matrix.imshow(shares, cmap="Blues", vmin=0, vmax=100, aspect="auto", interpolation="none", extent=box)
        figure.colorbar(image, matrix.inset_axes((1.02, 0, 0.03, 1)), label="Share of the true class (%)")
        figure.set_layout_engine("constrained", wspace=0.08)
        joined = f", in blocks of {block}" if block > 1 else ""
        matrix.set(title=f"Confusion matrix{joined}", xlabel="Predicted class", ylabel="True class")
        if count <= 100:  # More names would not be legible.
            _name_classes(matrix, self.classes)
        if count <= 30:
            matrix.set_title(f"Confusion matrix, with numbers of {self.unit}")
            for row, column, number in self.pairs:
                colour = "white" if shares[row, column] > 60 else "black"
                matrix.text(column, row, number, ha="center", va="center", size=7, color=colour)

        right = np.bincount(true // block, samples * (true == predicted), blocks)
        bars.barh(np.arange(blocks) * block + (block - 1) / 2, 100 * right / totals, 0.8 * block, **DARK)
        for label, accuracy in enumerate(self.accuracy_by_class):
            if accuracy is None and count <= 100:
                bars.text(2, label, f"no {self.unit}", va="center", size=7)
        bars.axvline(100 * self.accuracy, color="black", linestyle="--", linewidth=1, label=f"All: {self.accuracy:.1%}")
        bars.set(title=f"Accuracy by class{joined}", xlabel="Accuracy (%)", xlim=(0, 100))
        bars.grid(axis="x")
        legend_below(bars)
        return figure


def measure_errors(model: Network, batches: LabelledBatches) -> Errors:
    """Measure the confusion matrix and each class's accuracy (its recall).

    Args:
        model: A classifier. It runs in eval mode, and is left unchanged. Classes are named by ``model.classes``, or
            else by their numbers.
        batches: ``(inputs, labels)`` pairs, with preprocessed inputs ``[B, ...]`` or sequences ``[T, B, ...]``. Padded
            sequences add their lengths ``[B]``. Labels are ``[B]``, or ``[T, B]`` with one for each time step.

    Returns:
        ``accuracy``, ``accuracy_by_class``, and the counts ``confusion[true][predicted]``. ``print``, ``figure()`` and
        ``save(stem)`` show them.

    Example:
        ```python
        model = snn.models.vgg9_bntt(width=0.125)
        batches = [(torch.rand(8, 3, 32, 32), torch.arange(8))]
        snn.analysis.measure_errors(model, batches).confusion[3][5]  # Samples of class 3 taken for class 5.
        ```
    """
    from scipy.sparse import csr_array

    check_suitable("errors", model)
    pairs = []
    with evaluating(model):
        for inputs, labels in on_device(model, batches):
            logits = model(inputs)
            pairs.append(torch.stack([labels, predicted_class(logits)])[:, labelled(model, labels)].cpu())
    count, unit = logits.shape[-1], "steps" if targets_of(model).each_step else "samples"
    true, predicted = torch.cat(pairs, 1).numpy()
    if true.min() < 0 or true.max() >= count:
        raise InputError(
            f"The labels run from {true.min()} to {true.max()}, but the model has {count} classes: "
            f"give labels from 0 to {count - 1}."
        )
    cells = csr_array((np.ones(len(true), int), (true, predicted)), (count, count))  # Equal pairs add up.
    filled = np.column_stack([*cells.nonzero(), cells.data]).tolist()
    right, total = cells.diagonal().tolist(), cells.sum(1).tolist()
    by_class = [hits / size if size else None for hits, size in zip(right, total, strict=True)]
    classes = list(model.classes or map(str, range(count)))
    confusion = cells.toarray().tolist() if count <= _MOST_DENSE else _Rows(cells)
    return Errors(len(true), sum(right) / len(true), classes, by_class, confusion, filled, unit)


def _name_classes(matrix: "Axes", classes: list[str]) -> None:
    names = [name if len(name) <= 24 else name[:23] + "…" for name in map(printable, classes)]
    families, missing = fonts_for(names)
    if missing:
        names = [name if missing.isdisjoint(name) else f"#{label}" for label, name in enumerate(names)]
        matrix.set_xlabel("Predicted class\n#: its number, as no installed font has its name")
    name_rows(matrix, names)
    rotation = 45 if len(names) <= 30 else 90
    matrix.set_xticks(range(len(names)), names, rotation=rotation, ha="right", rotation_mode="anchor")
    matrix.tick_params(labelsize=9 if len(names) <= 50 else 7, labelfontfamily=families)
