"""What the trainer, the run folder and the report ask of a task, and the readings of ``y`` that tasks share."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from snn.data.arrays import encode_labels, is_missing
from snn.data.dataset import Dataset, Split, materialize
from snn.data.ragged import padded
from snn.errors import InputError, suggest
from snn.layers.padding import masked, mean_over_steps, with_lengths
from snn.losses import ClassLoss
from snn.models.spec import Targets

NAMES = ("lengths", "inputs", "spikes", "membranes", "extras", "model")
LOSS_ARGUMENTS = f"A loss gets the outputs and the targets, and by name {', '.join(NAMES[:-1])} and {NAMES[-1]}."


@dataclass(frozen=True)
class Metric:
    """A score of a whole split, recorded as ``val_NAME`` and ``test_NAME``. NaN says that it is undefined there.

    Args:
        name: A word in lower case.
        maximize: Whether more is better.
        fraction: Whether it lies from 0 to 1, and is shown as a percentage.
        score: ``score(targets, predictions)``, on NumPy arrays of the whole split, as in scikit-learn. Steps without a
            target are left out. With none, the metric comes from the task's ``tally``, and has a ``train_NAME`` too.
        argmax: Whether ``score`` gets the predicted classes, and not all outputs.
        shown: Whether the console and the report's table have it unasked. With ``score``, it may be a function of
            the split's targets.

    Example:
        ```python
        mae = snn.Metric("mae", maximize=False, score=lambda y, predicted: abs(y - predicted).mean())
        ```
    """

    name: str
    maximize: bool
    fraction: bool = False
    score: Callable[[np.ndarray, np.ndarray], float] | None = field(default=None, compare=False)
    argmax: bool = field(default=False, compare=False)
    shown: bool | Callable[[np.ndarray], bool] = field(default=True, compare=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]\w*", self.name, re.ASCII) or self.name in ("loss", "samples"):
            raise InputError(f"A metric cannot be named {self.name!r}: give a word in lower case, such as mse.")

    @property
    def words(self) -> str:
        return " ".join({"f1": "F1", "auc": "AUC", "miou": "mIoU"}.get(word, word) for word in self.name.split("_"))

    def merit(self, value: float) -> float:
        """``value`` with the sign that makes more better."""
        return value if self.maximize else -value

    def format(self, value: float, decimals: int = 2) -> str:
        return f"{value:.{decimals}%}" if self.fraction else f"{value:.{decimals + 2}g}"


class _Loss(Metric):
    def __post_init__(self) -> None:
        """The name is kept for this one."""

    def format(self, value: float, decimals: int = 2) -> str:
        return f"{value:.4f}"


LOSS = _Loss("loss", maximize=False)


def selected_metric(metrics: Sequence[Metric], key: str | None) -> Metric:
    """The one that ``trainer.select`` names, or else the first."""
    choices = {f"val_{metric.name}": metric for metric in (*metrics, LOSS)}
    if key is None or key in choices:
        return choices[key] if key else metrics[0]
    twin = f"val_{key.removeprefix('test_').removeprefix('train_')}"
    cause = "would choose on the test set, whose score is then too good" if key.startswith("test_") else "is not known"
    raise InputError(f"trainer.select={key} {cause}. Give a validation score. {suggest(twin, choices)}")


def to_show(metrics: Iterable[Metric], selected: Metric) -> list[Metric]:
    return list(dict.fromkeys([*(metric for metric in metrics if metric.shown), selected]))


def score_keys(metrics: Iterable[Metric]) -> list[str]:
    """The metrics' keys in ``results.json``."""
    return [f"{split}_{metric.name}" for metric in metrics for split in ("test", "val")]


def spell_scores(metrics: Sequence[Metric], values: Mapping[str, float], prefix: str = "", decimals: int = 2) -> str:
    """Such as ``accuracy 91.20%``, for the metrics that have a value under ``prefix`` and their name."""
    known = (metric for metric in metrics if values.get(prefix + metric.name) is not None)
    return ", ".join(f"{metric.words} {metric.format(values[prefix + metric.name], decimals)}" for metric in known)


class Task:
    """What a model is trained for. A subclass declares its ``metrics``, and as a rule its ``outputs`` and its ``loss``.

    ``steps`` is the model's output at every step, ``[T, B, outputs]``, and ``lengths`` are a padded batch's, or
    ``None``. Where the targets are images, the outputs are maps ``[T, B, outputs, H, W]``. The further arguments of a
    subclass's ``__init__`` are keys under ``task``.

    Example:
        ```python
        class ByErrors(snn.Task):
            metrics = (snn.Metric("errors", maximize=False, score=lambda y, said: (y != said).sum(), argmax=True),)
        ```
    """

    outputs: Sequence[str] = ()
    """The names of the model's outputs. With them the targets are ``y`` as it is, in float32, and otherwise classes."""
    metrics: ClassVar[tuple[Metric, ...]]
    """The first one chooses the best epoch, and is what a sweeper gets, unless ``trainer.select`` names another."""
    unsuited: ClassVar[dict[type, str]] = {}
    """The kinds of loss that it refuses, each with its message."""
    _kind: ClassVar[Any] = ""

    def __init__(self, loss: Callable[..., Tensor]) -> None:
        """``loss`` is the config's."""
        if not getattr(self, "metrics", None):
            raise InputError(f'{type(self).__name__} has no metrics: give it metrics = (snn.Metric("NAME", ...),).')
        if self.outputs and isinstance(loss, ClassLoss) and type(self).loss is Task.loss:
            raise InputError(f"{type(self).__name__} has targets that are no classes: give it a method loss.")
        for kind, message in self.unsuited.items():
            if isinstance(loss, kind):
                raise InputError(message)
        if type(loss) is nn.CrossEntropyLoss or getattr(loss, "func", loss) is nn.functional.cross_entropy:
            raise InputError(
                "PyTorch's cross-entropy takes [B, K], but a loss gets the outputs of all steps, [T, B, K]. Give "
                "loss=cross_entropy, or a function such as lambda steps, labels: criterion(steps.mean(0), labels)."
            )
        self._loss = loss
        self.named = named_by(loss)
        """Which of the ``NAMES`` the loss asks for."""

    def read(self, dataset: Dataset) -> Dataset:
        """``dataset`` with the labels that this task takes its ``y`` for, and a name for each output as its classes."""
        if self.outputs:
            return relabelled(dataset, [as_numbers(y) for y in given(dataset)], self.outputs)
        if dataset.classes:
            return relabelled(dataset, [split.labels for split in dataset.splits], dataset.classes)
        values = one_for_each_sequence(dataset) if is_by_step(dataset) else given(dataset)
        if values is None:
            raise InputError(
                "The labels are not classes of whole sequences: some change from step to step, or have none. "
                "Give task=per_step for a class at each step, task=multilabel for several at once, or task=regression "
                "for real numbers."
            )
        train, test, classes = encode_labels(values[0], values[1], dataset.names)
        return relabelled(ending_at_targets(dataset), [train, test], classes)

    def describe(self, train: Split) -> Targets:
        """What the outputs of a model stand for that is trained on ``train``."""
        size = tuple(train.labels.shape[-2:]) if train.maps else ()
        return Targets(train.each_step, size=size, kind="own" if self.outputs else self._kind)

    def targets(self, labels: Tensor) -> Tensor:
        """What the model is to give, from a batch's labels as the data holds them."""
        return labels

    def loss(self, steps: Tensor, targets: Tensor, lengths: Tensor | None = None, **named: Any) -> Tensor:
        """A mean over the batch. ``named`` has what else the loss asks for, such as the ``spikes``."""
        if (known := self.known(targets)) is not None:
            # Each step with a target is a sample of one step, and any other one of none. ``named`` keeps its time axis.
            steps, targets, known = steps.flatten(0, 1)[None], masked(targets, known).flatten(0, 1), known.flatten()
            if "lengths" in self.named:
                return self._loss(steps, targets, lengths=known.long(), **named)
            return self._loss(steps[:, known], targets[known], **named) if known.any() else 0 * steps.sum()
        if "lengths" in self.named:
            return self._loss(steps, targets, lengths=lengths, **named)
        if lengths is None:
            return self._loss(steps, targets, **named)
        # A user's loss that knows of no padding gets the samples of each length by themselves.
        groups = [(length, lengths == length) for length in lengths.unique().tolist() if length]
        losses = [
            self._loss(steps[:length, chosen], targets[chosen], **of_samples(named, chosen, length)) * chosen.sum()
            for length, chosen in groups
        ]
        return torch.stack(losses).sum() / (lengths > 0).sum() if losses else 0 * steps.sum()

    def distilled(self, outputs: Tensor) -> Tensor:
        """As a teacher's are compared with a student's: with the classes on the last axis, or standardised."""
        return outputs

    def known(self, targets: Tensor) -> Tensor | None:
        """``[T, B]``, the steps that have a target; or ``None`` where there is one for each sample."""
        return None

    def weight(self, targets: Tensor) -> Tensor | None:
        """How many terms ``loss`` is the mean of, unless that is the number of samples."""
        return None if (known := self.known(targets)) is None else known.sum()

    def read_out(self, steps: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The predictions, from the steps. The trained model, ``snn predict`` and an export give them too."""
        return mean_over_steps(steps, lengths)

    def predict(self, model: nn.Module, inputs: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.read_out(model(inputs, per_step=True, **with_lengths(lengths)), lengths)

    def evaluation_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The validation and test loss, summed over the batch. By default it is ``loss``, of the predictions.

        The built-in tasks ignore the config's loss here, so that runs compare.
        """
        if asked := sorted(self.named - {"lengths"}):
            raise InputError(f"Validation has no {asked[0]} for the loss: give the task a method evaluation_loss.")
        steps = predictions[None] if self.known(targets) is None else predictions
        return self.loss(steps, targets, None) * steps.shape[1]

    def tally(self, predictions: Tensor, targets: Tensor) -> Sequence[Tensor]:
        """Sums over the batch, of any shape, for the metrics that have no ``score``. They stay on the device."""
        return ()

    def scores(self, tallies: Sequence[Any], samples: int) -> dict[str, float]:
        """Those metrics, from many batches' tallies added up as numbers or arrays. By default each is one's mean."""
        names = [metric.name for metric in self.metrics if metric.score is None]
        if len(names) > len(tallies):
            raise InputError(f"The task has {len(tallies)} tallies for the metrics {names}. Give each Metric a score.")
        return {name: tally / self.count(tallies, samples) for name, tally in zip(names, tallies, strict=False)}

    def count(self, tallies: Sequence[float], samples: int) -> float:
        """The number of predictions that ``evaluation_loss`` has added up."""
        return samples


def named_by(loss: Callable[..., Any]) -> frozenset[str]:
    """The first two arguments are the outputs and the targets, though many a loss calls the first ``inputs``."""
    if not callable(loss):
        return frozenset()
    declared = list(inspect.signature(getattr(loss, "forward", loss)).parameters.values())
    leading = {p.name for p in declared[:2] if p.kind <= p.POSITIONAL_OR_KEYWORD}
    bound = loss.keywords.keys() if isinstance(loss, functools.partial) else ()
    rest = [p for p in declared if p.name not in (*leading, *bound) and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if lacking := [p.name for p in rest if p.name not in NAMES and p.default is p.empty]:
        raise InputError(
            f"The loss needs {lacking[0]}, which the trainer does not supply. {LOSS_ARGUMENTS} Give it a default, or "
            "bind it with functools.partial."
        )
    return frozenset(p.name for p in rest if p.name in NAMES)


def of_samples(named: Mapping[str, Any], chosen: Tensor, length: int) -> dict[str, Any]:
    """The first ``length`` steps of the ``chosen`` sequences. Nothing says which axes the ``extras`` have."""

    def cut(value: Any) -> Any:
        return {name: cut(each) for name, each in value.items()} if isinstance(value, dict) else value[:length, chosen]

    return {name: value if name in ("extras", "model") else cut(value) for name, value in named.items()}


def given(dataset: Dataset) -> list[np.ndarray]:
    """``y`` of the training and the test split. Where the reader knows only classes, it is their names."""
    return [np.array(dataset.classes)[split.labels.numpy()] if split.y is None else split.y for split in dataset.splits]


def as_numbers(y: np.ndarray) -> Tensor:
    try:
        numbers = torch.from_numpy(y.astype(np.float64)).float()
    except (TypeError, ValueError):
        raise InputError("This task needs numbers, but y holds names: give task=classification or per_step.") from None
    if numbers.isinf().any():
        raise InputError("y holds a value that is infinite in float32: fill in or drop those samples.")
    return numbers


def is_by_step(dataset: Dataset) -> bool:
    """Whether ``y`` has a row for each step."""
    if dataset.train.y is not None and dataset.train.y.dtype.kind == "O":
        return True
    shapes = [(() if split.y is None else split.y.shape, split.inputs.shape) for split in dataset.splits]
    return dataset.train.sequence and all(y[1:2] == x[1:2] for y, x in shapes)


def by_step(dataset: Dataset, warmup_steps: int = 0, gaps: bool = False) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Both splits' ``y`` as ``[N, T, K]``, and as ``[N, T]`` their steps that have one, if need be with ``gaps``."""
    pairs, lacks = zip(dataset.splits, given(dataset), strict=True), np.all if gaps else np.any
    values = [padded(list(y), s.inputs.shape[1]) if y.dtype == object else y for s, y in pairs]
    values = [y.reshape(*y.shape[:2], -1) for y in values]
    known = [s.valid_steps().numpy() & ~lacks(is_missing(y), 2) for s, y in zip(dataset.splits, values, strict=True)]
    return values, [steps & (np.arange(steps.shape[1]) >= warmup_steps) for steps in known]


def one_for_each_sequence(dataset: Dataset) -> list[np.ndarray] | None:
    """``[N, K]`` for each split, if each sequence has one value: repeated at its steps, or given at just some."""
    found = []
    for split in dataset.splits:
        known = [y[~is_missing(y).any(1)] for y in split.own_steps()]
        if not all(len(y) and (y == y[0]).all() for y in known):
            return None
        found.append(np.stack([y[0] for y in known]))
    return found


def ending_at_targets(dataset: Dataset) -> Dataset:
    """The windows of a series, each cut after the last row that has its one target, so that no later row is seen."""
    if not dataset.series:
        return dataset

    def cut(split: Split) -> Split:
        ends = [np.flatnonzero(~is_missing(y).any(1))[-1] + 1 for y in split.own_steps()]
        split = replace(split, lengths=torch.tensor(ends, device="cpu"))
        return replace(split, inputs=materialize(split.inputs) * split.valid_steps()[..., None])

    return replace(dataset, train=cut(dataset.train), test=cut(dataset.test))


def check_known(known: Sequence[np.ndarray], cure: str) -> None:
    for name, steps in zip(("training", "test"), known, strict=True):
        if not steps.any():
            raise InputError(f"No step of the {name} split has a target that counts. Check y, and {cure}.")


def relabelled(
    dataset: Dataset, labels: Sequence[Tensor], outputs: Sequence[str], each_step: bool = False, note: str = ""
) -> Dataset:
    splits = zip(dataset.splits, labels, strict=True)
    train, test = (replace(split, labels=own, each_step=each_step, y=None) for split, own in splits)
    return dataset.noted(note, train=train, test=test, classes=tuple(outputs))
