"""Real numbers: a vector of targets for each sample, or for each step."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from snn.data.dataset import Dataset, Split
from snn.errors import InputError, check_range
from snn.losses import ClassLoss
from snn.models import Network
from snn.models.spec import Targets
from snn.registry import register
from snn.tasks.base import (
    Metric,
    Task,
    by_step,
    check_known,
    ending_at_targets,
    given,
    is_by_step,
    one_for_each_sequence,
    relabelled,
)

_LARGEST_OFFSET = 1e5  # standard deviations: float32 then resolves a hundredth of one


@register("task", "regression")
class Regression(Task):
    """The loss sees standardised targets. The mean squared error is in their own units, and both it and R² are means
    over the targets, as in scikit-learn.

    Args:
        per_step: Whether there is a target for each step. By default, if ``y`` has a row for each, and they differ.
        warmup_steps: With one for each step, so many at the start of each sequence are left out, as NaN is.
    """

    metrics = (Metric("mse", maximize=False), Metric("r2", maximize=True))
    unsuited: ClassVar = {ClassLoss: "task=regression needs loss=squared_error, or your own. The others take classes."}

    def __init__(
        self, loss: Callable[..., Tensor], model: Network, per_step: bool | None = None, warmup_steps: int = 0
    ) -> None:
        super().__init__(loss)
        check_range("warmup_steps", warmup_steps, 0)
        self._model, self._per_step, self._warmup_steps = model, per_step, warmup_steps

    def read(self, dataset: Dataset) -> Dataset:
        values, stepwise, note = given(dataset), is_by_step(dataset), ""
        each_row = self._per_step or (self._per_step is None and dataset.series)
        if self._per_step and not stepwise:
            raise InputError(
                f"task.per_step=true needs sequences with a target for each step, but y is {list(values[0].shape)}. "
                f"Give y as [N, T] or [N, T, K] for inputs {list(dataset.train.inputs.shape)}, "
                "or as one [T_i] or [T_i, K] for each sequence."
            )
        if stepwise and values[0].ndim == 2 and self._per_step is False:
            stepwise = False
        elif stepwise and not each_row and (single := one_for_each_sequence(dataset)) is not None:
            values, stepwise, note = single, False, "Each sequence has one value of y, which is its target."
            dataset = ending_at_targets(dataset)
        elif stepwise and self._per_step is False:
            raise InputError("task.per_step=false needs one target for each sequence, but y changes along some.")
        elif stepwise and values[0].ndim == 2 and self._per_step is None:
            note = f"y {list(values[0].shape)} is read as a target for each step, not as one vector (task.per_step)."
        labels = self._each_step(dataset) if stepwise else self._each_sample(values)
        count, tested = (each.shape[-1] for each in labels)
        if count != tested:
            raise InputError(f"y_train has {count} targets, but y_test {tested}: give both all.")
        names = dataset.columns or dataset.names or (["y"] if count == 1 else [f"y{index}" for index in range(count)])
        if len(names) != count:
            raise InputError(f"classes has {len(names)} names, but there are {count} targets: give one for each.")
        return relabelled(dataset, labels, [str(name) for name in names], stepwise, note)

    def describe(self, train: Split) -> Targets:
        values = train.labels.flatten(0, -2).double()
        values = values[~values.isnan().any(1)]
        mean, std = values.mean(0), values.std(0, correction=0)
        if ((std > 0) & (mean.abs() > _LARGEST_OFFSET * std)).any():
            raise InputError(
                "A target varies too little beside its mean for float32, in which the model predicts: subtract an "
                f"offset. The means are {mean.tolist()[:5]}, and the standard deviations {std.tolist()[:5]}."
            )
        return Targets(train.each_step, tuple(mean.tolist()), tuple(std.where(std > 0, 1).tolist()))

    def loss(self, steps: Tensor, targets: Tensor, lengths: Tensor | None = None, **named: Any) -> Tensor:
        return super().loss(self._model._standardized(steps), self._model._standardized(targets), lengths, **named)

    def known(self, targets: Tensor) -> Tensor | None:
        return ~targets[..., 0].isnan() if self._model.targets.each_step else None

    def read_out(self, steps: Tensor, lengths: Tensor | None = None) -> Tensor:
        return steps if self._model.targets.each_step else super().read_out(steps, lengths)

    def evaluation_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (_where_known(predictions - targets, targets) / self._model._target_std).square().mean(1).sum()

    def tally(self, predictions: Tensor, targets: Tensor) -> Sequence[Tensor]:
        """The count; then for each target the squared errors, and the first two moments around the training mean."""
        wide = targets.double()
        errors = _where_known(predictions - wide, targets)
        centred = _where_known(wide - self._model._target_mean, targets)
        sums = torch.cat([errors.square().sum(0), centred.sum(0), centred.square().sum(0)])
        return (~targets[..., 0].isnan()).sum(), *sums.unbind()

    def scores(self, tallies: Sequence[float], samples: int) -> dict[str, float]:
        count, (errors, sums, squares) = self.count(tallies, samples), np.reshape(tallies[1:], (3, -1))
        spreads = squares - sums**2 / count
        # A constant target has no R², and gets 0. What rounding leaves of its spread counts for none.
        r2 = 1 - np.divide(errors, spreads, out=np.ones_like(spreads), where=spreads > 1e-12 * squares)
        return {"mse": fmean(errors) / count, "r2": fmean(r2)}

    def count(self, tallies: Sequence[float], samples: int) -> float:
        return max(1, tallies[0])

    def _each_step(self, dataset: Dataset) -> list[Tensor]:
        values, known = by_step(dataset, self._warmup_steps)
        check_known(known, "task.warmup_steps")
        labels = [torch.full(y.shape, torch.nan, dtype=torch.float32, device="cpu") for y in values]
        for padded, y, steps in zip(labels, values, known, strict=True):
            padded[torch.from_numpy(steps)] = _numbers(y[steps])
        return labels

    def _each_sample(self, values: Sequence[np.ndarray]) -> list[Tensor]:
        if self._warmup_steps:
            raise InputError("task.warmup_steps is for a target at each step, and y has one for each sample.")
        if values[0].ndim > 2:
            raise InputError(f"y is {list(values[0].shape)}: give [N] or [N, K], or for sequences [N, T, K].")
        return [_numbers(y.reshape(len(y), -1)) for y in values]


def _numbers(y: np.ndarray) -> Tensor:
    try:
        numbers = torch.from_numpy(y.astype(np.float64)).float()
    except (TypeError, ValueError) as error:
        raise InputError(f"task=regression needs numbers ({error}): give task=classification or per_step.") from None
    if not numbers.isfinite().all():
        raise InputError("y holds NaN, or a value that is infinite in float32: fill in or drop those samples.")
    return numbers


def _where_known(values: Tensor, targets: Tensor) -> Tensor:
    """``[predictions, K]``, with zeros for those that have no target."""
    return values.masked_fill(targets.isnan(), 0).flatten(0, -2)
