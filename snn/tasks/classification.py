"""Classes: one for each sample, or one for each step."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snn.data.arrays import encode_labels
from snn.data.dataset import Dataset, task_for
from snn.errors import InputError, check_range
from snn.layers.padding import IGNORED, with_lengths
from snn.losses import BinaryCrossEntropy, SquaredError
from snn.registry import register
from snn.tasks.base import Metric, Task, by_step, check_known, given, is_by_step, relabelled

_log = logging.getLogger(__name__)


def _by_class(labels: np.ndarray, predicted: np.ndarray) -> list[np.ndarray]:
    """The samples that have each class, that are given it, and both."""
    classes = max(labels.max(), predicted.max()) + 1
    return [np.bincount(each, minlength=classes) for each in (labels, predicted, labels[labels == predicted])]


def balanced_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float:
    """The mean recall of the classes that have a sample."""
    held, _, both = _by_class(labels, predicted)
    return float(np.mean(both[held > 0] / held[held > 0]))


def macro_f1(labels: np.ndarray, predicted: np.ndarray) -> float:
    return mean_f1(*_by_class(labels, predicted))


def mean_f1(held: np.ndarray, said: np.ndarray, both: np.ndarray) -> float:
    """Over the classes that occur or are predicted."""
    met = held + said > 0
    return float((2 * both[met] / (held + said)[met]).sum() / max(1, met.sum()))


def mean_auc(columns: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """The mean area under the ROC curve, of each mask of samples and their scores, unless it has all or none."""
    areas = []
    for held, scores in columns:
        if held.any() != held.all():  # It is the share of pairs that are in the right order, where a tie counts half.
            others = np.sort(scores[~held])
            areas.append(np.mean([others.searchsorted(scores[held], side) for side in ("left", "right")]) / len(others))
    return fmean(areas) if areas else math.nan


def macro_auc(labels: np.ndarray, logits: np.ndarray) -> float:
    """Of each class against the rest."""
    # Logarithms of the probabilities in float64, since in float32 all confident predictions would tie at 1.
    parts = torch.from_numpy(logits).split(max(1, 2**20 // logits.shape[1]))
    total = torch.cat([part.double().logsumexp(1) for part in parts]).numpy()
    return mean_auc((labels == label, logits[:, label] - total) for label in np.unique(labels))


def is_imbalanced(labels: np.ndarray) -> bool:
    """Whether one class is three times as frequent as another, by more than a small split's chance."""
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() >= 3 * counts.min() + 10)


@register("task", "classification")
class Classification(Task):
    """The prediction is the class with the largest logit, the mean of its scores over the steps."""

    metrics = (
        Metric("accuracy", maximize=True, fraction=True),
        Metric("balanced_accuracy", True, True, balanced_accuracy, argmax=True, shown=is_imbalanced),
        Metric("f1", True, True, macro_f1, argmax=True, shown=False),
        Metric("auc", True, True, macro_auc, shown=False),
    )
    unsuited: ClassVar = {
        SquaredError: "loss=squared_error is for task=regression. For classes, give loss=mse.",
        BinaryCrossEntropy: "loss=binary_cross_entropy is for task=multilabel. Give that, or loss=cross_entropy.",
    }

    def predict(self, model: nn.Module, inputs: Tensor, lengths: Tensor | None = None) -> Tensor:
        return model(inputs, **with_lengths(lengths))  # A subclass of Network may have its own way to the logits.

    def evaluation_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(predictions, targets, reduction="sum")

    def tally(self, predictions: Tensor, targets: Tensor) -> Sequence[Tensor]:
        truth = targets if targets.dim() == 1 else targets.argmax(1)  # A mixed image counts as its larger share.
        return [(predictions.argmax(1) == truth).sum()]


@register("task", "per_step")
class PerStep(Task):
    """Loss and accuracy are means over the steps that have a label, so a longer sequence counts for more.

    Args:
        ignore: The label of the steps to leave out. NaN, an empty name and a one-hot row of zeros are left out too.
        warmup_steps: So many steps at the start of each sequence are left out.
    """

    metrics = Classification.metrics
    unsuited = Classification.unsuited

    def __init__(self, loss: Callable[..., Tensor], ignore: int | str = IGNORED, warmup_steps: int = 0) -> None:
        super().__init__(loss)
        check_range("warmup_steps", warmup_steps, 0)
        self._ignore, self._warmup_steps = ignore, warmup_steps

    def read(self, dataset: Dataset) -> Dataset:
        if not is_by_step(dataset):
            inputs = "sequences" if dataset.train.sequence else "static inputs"
            raise InputError(
                f"task=per_step needs sequences with a label for each step, but these are {inputs} of the shape "
                f"{list(dataset.train.inputs.shape)} with labels {list(given(dataset)[0].shape)}. Give y with "
                "the inputs' N and T, or as one [T_i] for each sequence. " + task_for(given(dataset)[0])
            )
        (values, counted), names = by_step(dataset, self._warmup_steps), list(dataset.names or ())
        known = [steps & ~self._is_ignored(y, names) for y, steps in zip(values, counted, strict=True)]
        check_known(known, "task.ignore and task.warmup_steps")
        if self._ignore != IGNORED and all(map(np.array_equal, known, counted)):
            _log.warning("task.ignore=%s leaves out nothing: no step has that label.", self._ignore)
        *numbers, classes = encode_labels(values[0][known[0]], values[1][known[1]], dataset.names)
        labels = [torch.full(mask.shape, IGNORED, device="cpu") for mask in known]
        for padded, mask, own in zip(labels, known, numbers, strict=True):
            padded[torch.from_numpy(mask)] = own
        note = "-1 is a class. To leave its steps out, give task.ignore=-1." if "-1" in classes else ""
        return relabelled(dataset, labels, classes, each_step=True, note=note)

    def read_out(self, steps: Tensor, lengths: Tensor | None = None) -> Tensor:
        return steps

    def evaluation_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(predictions.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum")

    def tally(self, predictions: Tensor, targets: Tensor) -> Sequence[Tensor]:
        return (predictions.argmax(2) == targets).sum(), (targets != IGNORED).sum()

    def count(self, tallies: Sequence[float], samples: int) -> float:
        return max(1, tallies[1])

    def known(self, targets: Tensor) -> Tensor:
        return targets != IGNORED

    def _is_ignored(self, y: np.ndarray, names: list[str]) -> np.ndarray:
        """``[N, T]``, from labels ``[N, T, 1]`` or one-hot rows."""
        if y.dtype.kind in "US":
            return y[..., 0].astype(str) == str(self._ignore)
        label = names.index(self._ignore) if isinstance(self._ignore, str) and self._ignore in names else self._ignore
        if y.shape[2] == 1:
            return (y[..., 0] == label) | (y[..., 0] == IGNORED)
        return ~y.any(2) | (y.argmax(2) == label)
