"""What the trainer, the run folder and the report ask of a task."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from snn.errors import InputError


@dataclass(frozen=True)
class Metric:
    """A score of a whole split. It is recorded as ``train_NAME``, ``val_NAME`` and ``test_NAME``."""

    name: str
    maximize: bool
    fraction: bool = False
    """Whether it lies from 0 to 1, and is shown as a percentage."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]\w*", self.name, re.ASCII) or self.name in ("loss", "samples"):
            raise InputError(f"A metric cannot be named {self.name!r}: give a word in lower case, such as mse.")

    def merit(self, value: float) -> float:
        """``value`` with the sign that makes more better."""
        return value if self.maximize else -value

    def format(self, value: float, decimals: int = 2) -> str:
        return f"{value:.{decimals}%}" if self.fraction else f"{value:.{decimals + 2}g}"


def score_keys(metrics: Iterable[Metric]) -> list[str]:
    """The metrics' keys in ``results.json``."""
    return [f"{split}_{metric.name}" for metric in metrics for split in ("test", "val")]


def spell_scores(metrics: Sequence[Metric], values: Mapping[str, float], prefix: str = "", decimals: int = 2) -> str:
    """Such as ``accuracy 91.20%``, from the values whose keys are ``prefix`` and a metric's name."""
    return ", ".join(f"{metric.name} {metric.format(values[prefix + metric.name], decimals)}" for metric in metrics)


class Task(ABC):
    """``steps`` is the model's output at every step, ``[T, B, outputs]``."""

    metrics: ClassVar[tuple[Metric, ...]]
    """The first one chooses the best epoch, and is what a sweeper gets."""

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        """``loss`` is the config's."""
        self._loss = loss

    def targets(self, labels: Tensor) -> Tensor:
        """What the model is to give, from a batch's labels as the data holds them."""
        return labels

    def loss(self, steps: Tensor, targets: Tensor) -> Tensor:
        """What training minimises: a mean over the batch."""
        return self._loss(steps, targets)

    def read_out(self, steps: Tensor) -> Tensor:
        """The predictions, from the steps."""
        return steps.mean(0)

    def predict(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return self.read_out(model(inputs, per_step=True))

    @abstractmethod
    def evaluation_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The validation and test loss, summed over the batch. It ignores the config's loss, so that runs compare."""

    @abstractmethod
    def tally(self, predictions: Tensor, targets: Tensor) -> Sequence[Tensor]:
        """Sums over the batch, from which ``scores`` follow. They stay on the device."""

    def scores(self, tallies: Sequence[float], samples: int) -> dict[str, float]:
        """The metrics, from the tallies of many batches added up. By default each is the mean of one tally."""
        return {metric.name: tally / samples for metric, tally in zip(self.metrics, tallies, strict=True)}

    def is_best(self, epoch: Mapping[str, float], best: Mapping[str, float]) -> bool:
        """Whether an epoch's row beats the best one so far. A tie does, so with no validation split the last wins."""
        metric = self.metrics[0]
        new, old = (metric.merit(row.get(f"val_{metric.name}", 0)) for row in (epoch, best))
        return new >= old or math.isnan(old)
