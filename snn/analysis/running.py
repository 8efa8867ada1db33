"""Running a model for a measurement, so that it is left as it was."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from snn.errors import InputError
from snn.models import Network

LabelledBatches = Iterable[tuple[Tensor, Tensor]]
"""Inputs, static ``[B, ...]`` or sequences ``[T, B, ...]``, with their labels ``[B]``. It is read once."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module is back in its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def on_device(model: nn.Module, batches: LabelledBatches) -> Iterator[tuple[Tensor, Tensor]]:
    """The batches on the model's device. Raises if there is none."""
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
    empty = True
    for batch in batches:
        if isinstance(batch, Tensor) or len(batch) != 2:
            raise InputError("batches must give (inputs, labels) pairs. For one batch, write [(inputs, labels)].")
        inputs, labels = (tensor.to(device) for tensor in batch)
        samples = inputs.shape[:1] if is_static(model, inputs) else inputs.shape[1:2]
        if labels.shape != samples:
            raise InputError(
                f"Inputs of shape {list(inputs.shape)} need labels of shape {list(samples)}, but these have "
                f"{list(labels.shape)}. Give one class number for each sample, and sequences as [T, B, ...]."
            )
        empty = False
        yield inputs, labels
    if empty:
        raise InputError("batches is empty. A generator serves one analysis: make a new one, or give a list.")


def is_static(model: nn.Module, inputs: Tensor) -> bool:
    return isinstance(model, Network) and inputs.dim() == len(model.input_shape) + 1


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Rewind PyTorch's generator afterwards, so that the next pass gets the same noise from a random encoder."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def predicted_class(logits: Tensor) -> Tensor:
    """The class with the highest score. ``argmax`` alone would take a NaN for an answer."""
    if not logits.isfinite().all():
        raise InputError("The model's class scores are not finite: look for a NaN in its input or its weights.")
    return logits.argmax(-1)


def add_by_step(total: Tensor | None, batch: Tensor) -> Tensor:
    if total is not None and len(total) != len(batch):
        raise InputError(f"One batch has {len(total)} steps and another {len(batch)}: give them all the same number.")
    return batch if total is None else total + batch
