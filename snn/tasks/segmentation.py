"""A class for each pixel."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snn.data.arrays import encode_labels
from snn.data.dataset import Dataset, task_for
from snn.errors import InputError
from snn.layers.padding import IGNORED
from snn.losses import ClassLoss
from snn.registry import register
from snn.tasks.base import Metric, Task, given, relabelled
from snn.tasks.classification import Classification, mean_f1

_VOID, _FAR = 255, 25


@register("task", "segmentation")
class Segmentation(Task):
    """The intersection over union (IoU) and F1, which is Dice's score, are counted over all the pixels of a split, and
    are means over the classes that occur or are predicted.

    Args:
        ignore: The label of the pixels to leave out, beside negative ones and NaN. By default it is 255, unless the
            labels are shades: evenly spaced, or all 25 or more apart.
    """

    metrics = (
        Metric("miou", maximize=True, fraction=True),
        Metric("accuracy", maximize=True, fraction=True),
        Metric("f1", maximize=True, fraction=True, shown=False),
    )
    unsuited, _kind = Classification.unsuited, "segmentation"

    def __init__(self, loss: Callable[..., Tensor], ignore: int | None = None) -> None:
        super().__init__(loss)
        self._ignore = ignore

    def read(self, dataset: Dataset) -> Dataset:
        masks = [_masks(y, dataset.input_shape) for y in given(dataset)]
        if masks[0].shape[1:] != masks[1].shape[1:]:
            raise InputError("The masks have another size in one split than in another: resize them.")
        found = [values[values >= 0] for values in map(np.unique, masks)]
        gaps, ignore = np.diff(np.union1d(*found)), self._ignore
        if ignore is None:
            ignore = _VOID if len(gaps) and np.ptp(gaps) > 1 and gaps.min() < _FAR else IGNORED
        counted = [values[values != ignore] for values in found]
        if not all(map(len, counted)):
            raise InputError("A split has no pixel whose label counts. Check y, and task.ignore.")
        *numbers, classes = encode_labels(counted[0], counted[1], dataset.names)
        if len(classes) > 2**15:
            raise InputError(f"The masks have {len(classes):,} values. For images, give task=regression.")
        labels = []
        for y, values, own in zip(masks, counted, numbers, strict=True):
            table = np.append(own.numpy(), IGNORED).astype(np.int16)
            labels.append(torch.from_numpy(np.stack([_numbered(mask, values, table) for mask in y])))
        share = (labels[0] < 0).sum().item() / labels[0].numel()
        note = f"{share:.1%} of the training pixels have no label, and are left out (task.ignore)." if share else ""
        return relabelled(dataset, labels, classes, note=note)

    def targets(self, labels: Tensor) -> Tensor:
        return labels.long()

    def loss(self, steps: Tensor, targets: Tensor, lengths: Tensor | None = None, **named: Any) -> Tensor:
        if not isinstance(self._loss, ClassLoss):  # A user's, such as Dice's, may need the maps whole.
            return super().loss(steps, targets, lengths, **named)
        # Each pixel is a sample, which has no steps if it has no label.
        own = (targets >= 0) * (len(steps) if lengths is None else lengths[:, None, None])
        loss: Any = self._loss
        return loss(self.distilled(steps).flatten(1, 3), targets.clamp_min(0).flatten(), own.flatten())

    def weight(self, targets: Tensor) -> Tensor:
        return (targets >= 0).sum()

    def distilled(self, outputs: Tensor) -> Tensor:
        return outputs.movedim(-3, -1)

    def evaluation_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(predictions, targets, ignore_index=IGNORED, reduction="none").sum()

    def tally(self, predictions: Tensor, targets: Tensor) -> Sequence[Tensor]:
        """By class, the pixels that have it, that are given it, and both. ``bincount`` would wait for a card."""
        known, said, held = targets >= 0, predictions.argmax(1), targets.clamp_min(0)
        pairs = (held, known), (said, known), (held, said == targets)
        zeros = targets.new_zeros(predictions.shape[1])
        return [zeros.scatter_add(0, label.flatten(), counts.flatten().long()) for label, counts in pairs]

    def scores(self, tallies: Sequence[Any], samples: int) -> dict[str, float]:
        held, said, both = np.array(tallies)[:, tallies[0] + tallies[1] > 0]
        miou = (both / (held + said - both)).sum() / max(1, len(both))
        return {"miou": miou, "accuracy": both.sum() / self.count(tallies, samples), "f1": mean_f1(held, said, both)}

    def count(self, tallies: Sequence[Any], samples: int) -> float:
        return max(1, float(np.sum(tallies[0])))


def _masks(y: np.ndarray, image: tuple[int, ...]) -> np.ndarray:
    """``[N, H, W]``, without the axis of a single channel."""
    masks = y.squeeze(1 if y.shape[1] == 1 else 3) if y.ndim == 4 and 1 in y.shape[1::2] else y
    whole = masks.dtype.kind in "biu" or (masks.dtype.kind == "f" and not np.nan_to_num(masks % 1).any())
    if len(image) != 3 or masks.ndim != 3 or not whole:
        cure = "Of one-hot masks, give the argmax. For images, give task=regression." if y.ndim > 2 else task_for(y)
        raise InputError(
            f"task=segmentation needs images, and masks [N, H, W] of whole numbers, but the inputs are {list(image)} "
            f"and y is {y.dtype} {list(y.shape)}. {cure}"
        )
    return masks.astype(np.uint8) if masks.dtype == bool else masks


def _numbered(mask: np.ndarray, values: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The ``table``'s entry for each pixel that has one of the sorted ``values``, and else its last."""
    places = values.searchsorted(mask).clip(max=len(values) - 1)
    return table[np.where(values[places] == mask, places, -1)]
