"""Real numbers of any shape, for each sample or for each step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from snn.data.dataset import Dataset, Split, are_masks, are_tags, task_for
from snn.errors import InputError, check_range
from snn.layers.padding import masked
from snn.losses import BinaryCrossEntropy, ClassLoss
from snn.models import Network
from snn.models.spec import Targets
from snn.registry import register
from snn.tasks.base import (
    Metric,
    Task,
    as_numbers,
    by_step,
    check_known,
    ending_at_targets,
    given,
    is_by_step,
    one_for_each_sequence,
    relabelled,
)

_LARGEST_OFFSET = 1e5  # standard deviations: float32 then resolves a hundredth of one
_SMALLEST_SIDE = 8  # of a target [H, W] that is an image, though of another size than its input


class Numbers(Task):
    """A task that has a number for each of its outputs, and not one class among them.

    Args:
        per_step: Whether there is a target for each step. By default, if ``y`` has a row for each, and they differ.
        warmup_steps: With one for each step, so many at the start of each sequence are left out, as NaN is.
    """

    _vectors = False  # Whether a y of [N, T] is one for each sample, unless something says otherwise.

    def __init__(
        self, loss: Callable[..., Tensor], model: Network, per_step: bool | None = None, warmup_steps: int = 0
    ) -> None:
        super().__init__(loss)
        check_range("warmup_steps", warmup_steps, 0)
        self._model, self._per_step, self._warmup_steps = model, per_step, warmup_steps

    def read(self, dataset: Dataset) -> Dataset:
        values, stepwise, note, image = given(dataset), is_by_step(dataset), "", dataset.input_shape
        each_row = self._per_step or (self._per_step is None and dataset.series)
        named = dataset.columns or dataset.names or ()
        if self._per_step and not stepwise:
            raise InputError(
                f"task.per_step=true needs sequences with a target for each step, but y is {list(values[0].shape)}. "
                f"Give y as [N, T] or [N, T, K] for inputs {list(dataset.train.inputs.shape)}, "
                "or as one [T_i] or [T_i, K] for each sequence."
            )
        if stepwise and not self._per_step and self._is_whole(values[0], image, len(named)):
            stepwise = False
        elif stepwise and not each_row and values[0].ndim < 4 and (single := one_for_each_sequence(dataset)):
            values, stepwise, note = single, False, "Each sequence has one value of y, which is its target."
            dataset = ending_at_targets(dataset)
        elif stepwise and self._per_step is False:
            if dataset.train.lengths is not None:
                raise InputError("task.per_step=false needs one target for each sequence, but y changes along some.")
            stepwise = False
        elif stepwise and values[0].ndim > 1 and self._per_step is None and not dataset.columns:
            whole = "vector" if values[0].ndim == 2 else "array, such as of horizons"
            note = f"y {list(values[0].shape)} is read as a target for each step, not as one {whole} (task.per_step)."
        labels = self._each_step(dataset) if stepwise else self._each_sample(values)
        labels = [_laid_out(each, 1 + stepwise, image) for each in labels]
        shape, tested = (list(each.shape[1 + stepwise :]) for each in labels)
        if shape != tested:
            raise InputError(f"y_train has {shape} targets, but y_test {tested}: give both all.")
        maps = replace(dataset.train, labels=labels[0], each_step=stepwise).maps
        if not (maps or stepwise) and any(each.isnan().any() for each in labels):
            raise InputError("y holds NaN: fill in or drop those samples.")
        names = _names(named, shape[:1] if maps else shape)
        return relabelled(dataset, labels, names, stepwise, note)

    def known(self, targets: Tensor) -> Tensor | None:
        return ~targets.isnan().flatten(2).all(2) if self._model.targets.each_step else None

    def read_out(self, steps: Tensor, lengths: Tensor | None = None) -> Tensor:
        return steps if self._model.targets.each_step else super().read_out(steps, lengths)

    def count(self, tallies: Sequence[float], samples: int) -> float:
        return max(1, tallies[0])

    def _is_whole(self, y: np.ndarray, image: tuple[int, ...], names: int) -> bool:
        """Whether ``y`` is as long as the sequences only by chance. The number of its ``names`` may tell."""
        named = y.ndim > 1 and names == y[0].size > np.size(y[0, 0])
        vector = y.ndim == 2 and names != 1 and (self._per_step is False or self._vectors)
        return named or vector or (len(image) == 3 and y.shape[1:] == image[1:])

    def _each_step(self, dataset: Dataset) -> list[Tensor]:
        shapes = [y[0].shape[1:] or (1,) for y in given(dataset)]
        values, known = by_step(dataset, self._warmup_steps, gaps=len(dataset.input_shape) == 3 and len(shapes[0]) > 1)
        check_known(known, "task.warmup_steps")
        labels = [torch.full(y.shape, torch.nan, dtype=torch.float32, device="cpu") for y in values]
        for padded, y, steps in zip(labels, values, known, strict=True):
            padded[torch.from_numpy(steps)] = as_numbers(y[steps])
        return [own.unflatten(2, shape) for own, shape in zip(labels, shapes, strict=True)]

    def _each_sample(self, values: Sequence[np.ndarray]) -> list[Tensor]:
        if self._warmup_steps:
            raise InputError("task.warmup_steps is for a target at each step, and y has one for each sample.")
        return [as_numbers(y if y.ndim > 1 else y[:, None]) for y in values]


def _laid_out(labels: Tensor, leading: int, image: tuple[int, ...]) -> Tensor:
    """The targets of images that are images too, as ``[C, H, W]``. A NaN in one channel is one in all."""
    own, size = labels.shape[leading:], image[1:]
    if len(image) != 3 or len(own) < 2 or not (len(own) == 3 or own[-2:] == size or min(own[-2:]) >= _SMALLEST_SIDE):
        return labels
    if len(own) == 3 and (own[2] <= 4 < own[0] or own[:2] == size) and own[1:] != size:
        labels = labels.movedim(-1, -3)
    labels = labels.reshape(*labels.shape[:leading], -1, *labels.shape[-2:])
    return labels.masked_fill(labels.isnan().any(-3, keepdim=True), torch.nan).contiguous()


def _names(names: Sequence[str] | None, shape: list[int]) -> list[str]:
    """One for each output. The user's may be those of the last axis alone."""
    if not names:
        return ["y"] if shape == [1] else [f"y{index}" for index in range(math.prod(shape))]
    if len(names) == math.prod(shape):
        return [str(name) for name in names]
    if len(names) != shape[-1]:
        raise InputError(f"classes has {len(names)} names, but there are {shape[-1]} targets: give one for each.")
    return [f"{name}{list(index)}" for index in np.ndindex(*shape[:-1]) for name in names]


@register("task", "regression")
class Regression(Numbers):
    """The loss sees standardised targets. The mean squared error is in their own units, and both it and R² are means
    over the targets, as in scikit-learn. A map is one target, and its pixels are its samples.
    """

    metrics = (Metric("mse", maximize=False), Metric("r2", maximize=True))
    unsuited: ClassVar = dict.fromkeys(
        (ClassLoss, BinaryCrossEntropy),
        "task=regression needs loss=squared_error, or your own. The others take classes.",
    )

    def read(self, dataset: Dataset) -> Dataset:
        read, y = super().read(dataset), given(dataset)[0]
        if not read.train.each_step and (are_tags(y) or (read.train.maps and are_masks(y))):
            return read.noted(f"y looks like labels, but task=regression takes it for amounts. {task_for(y)}")
        return read

    def describe(self, train: Split) -> Targets:
        shape = tuple(train.labels.shape[1 + train.each_step :])
        size, shape = (shape[1:], ()) if train.maps else ((), shape if shape[1:] else ())
        values = _in_rows(train.labels, Targets(size=size, shape=shape)).double()
        values = values[~values.isnan().any(1)]
        if not len(values):
            raise InputError("All the training targets are NaN: give some that are known.")
        mean, std = values.mean(0), values.std(0, correction=0)
        if ((std > 0) & (mean.abs() > _LARGEST_OFFSET * std)).any():
            raise InputError(
                "A target varies too little beside its mean for float32, in which the model predicts: subtract an "
                f"offset. The means are {mean.tolist()[:5]}, and the standard deviations {std.tolist()[:5]}."
            )
        span = (values.min().item(), values.max().item()) if size else ()
        return Targets(train.each_step, tuple(mean.tolist()), tuple(std.where(std > 0, 1).tolist()), size, shape, span)

    def loss(self, steps: Tensor, targets: Tensor, lengths: Tensor | None = None, **named: Any) -> Tensor:
        steps, targets = self.distilled(steps), self.distilled(targets)
        if self._model.targets.size:  # A pixel that has no target has no error, whichever the loss.
            gaps = targets.isnan() if (known := self.known(targets)) is None else masked(targets.isnan(), known)
            targets = self.read_out(steps.detach(), lengths).where(gaps, targets)
        return super().loss(steps, targets, lengths, **named)

    def distilled(self, outputs: Tensor) -> Tensor:
        return self._model._standardized(outputs)

    def evaluation_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return self._where_known((predictions - targets) / self._model._target_std, targets).square().mean(1).sum()

    def tally(self, predictions: Tensor, targets: Tensor) -> Sequence[Tensor]:
        """The count; then for each target the squared errors, and the first two moments around the training mean."""
        wide, layout = targets.double(), self._model.targets
        errors = self._where_known(predictions - wide, targets)
        centred = self._where_known(wide - self._model._target_mean, targets)
        sums = torch.cat([errors.square().sum(0), centred.sum(0), centred.square().sum(0)])
        # A vector's are single numbers, as in the checkpoints of runs that are under way.
        return (~_in_rows(targets, layout)[:, 0].isnan()).sum(), *([sums] if layout.shape else sums.unbind())

    def scores(self, tallies: Sequence[Any], samples: int) -> dict[str, float]:
        count, (errors, sums, squares) = self.count(tallies, samples), np.reshape(tallies[1:], (3, -1))
        spreads = squares - sums**2 / count
        # A constant target has no R², and gets 0. What rounding leaves of its spread counts for none.
        r2 = 1 - np.divide(errors, spreads, out=np.ones_like(spreads), where=spreads > 1e-12 * squares)
        return {"mse": fmean(errors) / count, "r2": fmean(r2)}

    def _where_known(self, values: Tensor, targets: Tensor) -> Tensor:
        return _in_rows(values.masked_fill(targets.isnan(), 0), self._model.targets)


def _in_rows(values: Tensor, layout: Targets) -> Tensor:
    """``[predictions, outputs]``, where each sample, step and pixel is a prediction."""
    return (values.movedim(-3, -1) if layout.size else values.flatten(-len(layout.shape) or -1)).flatten(0, -2)
