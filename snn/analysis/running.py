"""Running a model for a measurement that suits it, so that it is left as it was."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from snn.conversion.binary import WAITS, BinaryForm
from snn.errors import InputError
from snn.layers.padding import IGNORED, checked_lengths
from snn.models import Network
from snn.models.spec import Targets

LabelledBatches = Iterable[tuple[Tensor, ...]]
"""Inputs, static ``[B, ...]`` or sequences ``[T, B, ...]``, with their labels, and if they are padded their lengths.

Labels are ``[B]``, or ``[T, B]`` for a model with one at each step. It is read once.
"""


def on_device(model: nn.Module, batches: LabelledBatches) -> Iterator[tuple[Tensor, Tensor]]:
    """The batches on the model's device, and without padding. Raises if there is none."""
    return ((inputs, labels) for inputs, labels, _ in laid_out(model, batches, sequences_only=True))


def laid_out(
    model: nn.Module, batches: LabelledBatches, sequences_only: bool = False
) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """As ``on_device``, and whether the samples are on the first axis.

    A module that is no ``Network`` may make its own steps from ``[B, ...]``, unless it is to take ``sequences_only``.
    The labels tell, and where they fit both axes the batch before does.
    """
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
    targets, batch, first = targets_of(model), None, False
    for batch in batches:
        if isinstance(batch, Tensor) or len(batch) not in (2, 3):
            raise InputError("batches must give (inputs, labels) pairs. For one batch, write [(inputs, labels)].")
        inputs, labels, *padded = batch
        if isinstance(model, Network) or sequences_only or padded:
            first = is_static(model, inputs)
        else:
            first = labels.shape == inputs.shape[:1] and (first or inputs.dim() < 3 or len(inputs) != inputs.shape[1])
        if padded and first:
            raise InputError("batches must give (inputs, labels) pairs. Only padded sequences add their lengths.")
        samples = inputs.shape[:1] if first else inputs.shape[1 - targets.each_step : 2]
        if labels.shape[: None if targets.task in _OF_CLASSES else len(samples)] != samples:
            raise InputError(
                f"Inputs of shape {list(inputs.shape)} need labels of shape {list(samples)}, but these have "
                f"{list(labels.shape)}. Give one class number for each sample, and sequences as [T, B, ...]."
            )
        for inputs, labels in without_padding(model, [batch]):
            yield inputs.to(device), labels.to(device), first
    if batch is None:
        raise InputError("batches is empty. A generator serves one analysis: make a new one, or give a list.")


def without_padding(model: nn.Module, batches: LabelledBatches) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs and labels, with a padded batch parted into the sequences of each length, the longest first."""
    for inputs, labels, *padded in batches:
        if not padded:
            yield inputs, labels
            continue
        lengths = checked_lengths(padded[0], inputs)
        for length in lengths.unique().flip(0).tolist():
            chosen = (lengths == length).to(labels.device)
            yield inputs[:length, chosen], labels[:length, chosen] if targets_of(model).each_step else labels[chosen]


def targets_of(model: nn.Module) -> Targets:
    return model.targets if isinstance(model, Network) else Targets()


def labelled(model: nn.Module, labels: Tensor) -> Tensor:
    """Which of the ``labels`` count: all, or where each step has one those that are not ignored."""
    return labels != IGNORED if targets_of(model).each_step else torch.ones_like(labels, dtype=torch.bool)


def count_samples(model: nn.Module, inputs: Tensor) -> int:
    return inputs.shape[0 if is_static(model, inputs) else 1]


def is_static(model: nn.Module, inputs: Tensor) -> bool:
    return isinstance(model, Network) and inputs.dim() == len(model.input_shape) + 1


def predicted_class(logits: Tensor) -> Tensor:
    """The class with the highest score. ``argmax`` alone would take a NaN for an answer."""
    if not logits.isfinite().all():
        raise InputError("The model's class scores are not finite: look for a NaN in its input or its weights.")
    return logits.argmax(-1)


def add_by_step(total: Tensor | None, batch: Tensor, *, lasting: bool = False) -> Tensor:
    """After its end, the shorter of the two adds nothing, or if it is ``lasting`` its last step."""
    if total is None:
        return batch
    short, long = sorted((total, batch), key=len)
    return long + torch.cat([short, (short[-1] * lasting).expand_as(long[len(short) :])])


_OF_CLASSES = ("classification", "per_step")
_REASONS = {
    "latency": "it asks how early a sample's one class is known",
    "errors": "it needs one class for each sample or step. snn predict gives the predictions",
    "robustness": "its curves are accuracies, and its attacks aim at one class",
}
_BINARY_REASONS = {
    "latency": f"it stops after each step, and {WAITS}",
    "robustness": "its attacks need gradients and its faults drop whole counts, so it is for the integer model",
}


def unsuitable(analysis: str, model: nn.Module) -> str | None:
    """A sentence that says why, or ``None`` where the analysis serves the model and its task."""
    if isinstance(model, BinaryForm) and analysis in _BINARY_REASONS:
        return f"The {analysis} analysis does not serve a binary form: {_BINARY_REASONS[analysis]}."
    if analysis == "latency" and targets_of(model).own_read_out:
        return "The latency analysis follows the mean over the steps, but this task has its own read_out."
    task = targets_of(model).task
    if analysis not in _REASONS or task in _OF_CLASSES[: 1 if analysis == "latency" else None]:
        return None
    return f"The {analysis} analysis makes no sense for task={task}: {_REASONS[analysis]}."


def check_suitable(analysis: str, model: nn.Module) -> None:
    if reason := unsuitable(analysis, model):
        raise InputError(reason)
