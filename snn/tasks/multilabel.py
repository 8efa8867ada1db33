"""Labels of which any number may hold at once."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snn.data.dataset import Dataset, task_for
from snn.errors import InputError
from snn.losses import ClassLoss, SquaredError
from snn.registry import register
from snn.tasks.base import Metric, given
from snn.tasks.classification import mean_auc, mean_f1
from snn.tasks.regression import Numbers


def macro_auc(labels: np.ndarray, logits: np.ndarray) -> float:
    """The mean area under the ROC curve of each label that holds for some samples, and not for all."""
    return mean_auc(zip(labels.T == 1, logits.T, strict=True))


@register("task", "multilabel")
class Multilabel(Numbers):
    """A label is predicted where its logit is above 0. F1 is the mean over the labels that occur or are predicted,
    and the accuracy counts a sample only if all its labels are right.
    """

    metrics = (
        Metric("f1", maximize=True, fraction=True),
        Metric("accuracy", maximize=True, fraction=True),
        Metric("micro_f1", maximize=True, fraction=True, shown=False),
        Metric("auc", maximize=True, fraction=True, score=macro_auc, shown=False),
    )
    unsuited: ClassVar = dict.fromkeys(
        (ClassLoss, SquaredError), "task=multilabel needs loss=binary_cross_entropy, or your own."
    )
    _kind, _vectors = "multilabel", True

    def read(self, dataset: Dataset) -> Dataset:
        read = super().read(dataset)
        for split, y in zip(read.splits, given(dataset), strict=True):
            labels = split.labels
            if labels.dim() > 2 + split.each_step or not ((labels == 0) | (labels == 1) | labels.isnan()).all():
                shown = labels[self._known(labels)].numpy() if split.each_step else y
                raise InputError(f"task=multilabel needs a 0 or a 1 for each label, as y [N, K]. {task_for(shown)}")
        return read

    def distilled(self, outputs: Tensor) -> Tensor:
        return F.pad(outputs[..., None], (0, 1))  # Each label is a choice between two classes.

    def evaluation_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        each = F.binary_cross_entropy_with_logits(predictions, targets.nan_to_num(), reduction="none")
        return (each.mean(-1) * self._known(targets)).sum()

    def tally(self, predictions: Tensor, targets: Tensor) -> Sequence[Tensor]:
        known = self._known(targets)
        said, held = (predictions > 0) & known[..., None], targets == 1
        by_label = torch.stack([said & held, said, held]).flatten(1, -2).sum(1)
        return known.sum(), ((said == held).all(-1) & known).sum(), by_label

    def scores(self, tallies: Sequence[Any], samples: int) -> dict[str, float]:
        both, said, held = tallies[2]
        return {
            "f1": mean_f1(held, said, both),
            "accuracy": tallies[1] / self.count(tallies, samples),
            "micro_f1": 2 * both.sum() / max(1, said.sum() + held.sum()),
        }

    def _known(self, targets: Tensor) -> Tensor:
        return ~targets.isnan().all(-1)
